"""This process's end of the socket. The engine's thread appends and writes, and never waits.

One small thread does the rest: it connects, starts or revives the export process, sends what a
full socket or a quiet engine left behind, and carries out commands.
"""

import atexit
import contextlib
import itertools
import math
import multiprocessing.util
import os
import queue
import signal
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from vllm_tracing import guard
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import NO_ORIGIN, Flush, Health, LiveSettings, Record, Stopping
from vllm_tracing.transport import address, checkpoint, commands
from vllm_tracing.transport.link import TICK, Uplink
from vllm_tracing.transport.outbox import Outbox
from vllm_tracing.transport.trackers import Tracker, snapshot_of

EXIT_WAIT = 3.0
# The processes of a server learn of a pause at slightly different times.
_JUST_PAUSED = 10.0
# The pid and the socket's name of the nearest ancestor that sends records.
_NEAREST_SENDER = settings.INTERNAL_PREFIX + "SENDER"


class RecordSender:
    def __init__(self) -> None:
        self._outbox = Outbox()
        self.note: Callable[[Record], None] = self._outbox.pending.append
        self.send = self._outbox.send
        self.trackers: weakref.WeakKeyDictionary[Tracker, None] = weakref.WeakKeyDictionary()
        # Each runs on the sender's thread. A new command needs only an entry here.
        self.handlers: dict[type, Callable[[Any], None]] = {
            commands.SendSnapshot: self._send_snapshot,
            commands.FlushResult: self._flush_answered,
            commands.Goodbye: self._dismissed,
            LiveSettings: self._settings_changed,
        }
        self.after_restore: Callable[[], None] = lambda: None
        self._live = LiveSettings()
        self._reset()

    def _reset(self) -> None:
        self._outbox.reset()
        self._link: Uplink | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._flushes: dict[int, queue.SimpleQueue[bool]] = {}  # Where each awaits its answer.
        self._flush_numbers = itertools.count(1)
        self._failures_reported = guard.failures.total()
        self._parent_waits_at_exit = False
        self.origin = NO_ORIGIN
        self.paused = False  # By `vllm-tracing set`: the hooks take on no new request.
        self._resumed_at = -math.inf
        if self._live.changes:
            settings.override({})
        self._live = LiveSettings()

    def forget_parent(self) -> None:
        """In a forked child, whose copy of the socket would hold back the parent's end-of-file."""
        self.trackers.clear()
        self._reset()

    def send_now(self, record: Record) -> None:
        self.note(record)
        self.send()

    @property
    def is_started(self) -> bool:
        return self._thread is not None

    def was_just_paused(self) -> bool:
        return self.paused or time.monotonic() - self._resumed_at < _JUST_PAUSED

    def parent_sends(self) -> bool:
        """Whether this process's parent reports for the same server. Ask before `start`."""
        return os.environ.get(_NEAREST_SENDER) == f"{os.getppid()} {address.server_name()}"

    def start(self, tracker: Tracker | None = None) -> None:
        """With no tracker, an engine is about to be built, and its cores will follow our choice."""
        if tracker is None:
            self._choose_server()
        else:
            self.trackers[tracker] = None
            if tracker.introduction is not None:
                self.note(tracker.introduction)
        if self.is_started:
            return
        server = address.server_name()
        pid, _, ancestors_server = os.environ.get(_NEAREST_SENDER, "").partition(" ")
        inherited = ancestors_server == server and pid != str(os.getpid())
        self._parent_waits_at_exit = self.parent_sends()
        os.environ[_NEAREST_SENDER] = f"{os.getpid()} {server}"
        self._link = Uplink(self._outbox, server, self._introductions, inherited)
        self.origin = self._link.origin
        arguments = self._link, self._stop, checkpoint.release_file()
        thread = threading.Thread(
            target=self._run, args=arguments, name="vllm-tracing", daemon=True
        )
        thread.start()
        self._thread = thread
        atexit.unregister(self.stop)
        atexit.register(self.stop)
        if tracker is None and not self._parent_waits_at_exit and multiprocessing.parent_process():
            # A script's forked worker runs no `atexit` function in most releases of Python.
            multiprocessing.util.Finalize(None, self.stop, exitpriority=0)

    def _choose_server(self) -> None:
        wanted = address.server_for_settings()
        if self._link is not None and self._link.server != wanted:
            if self.trackers:
                guard.warn_once(
                    "changed settings",
                    "The tracing variables have changed, but an earlier engine of this process "
                    "still exists, so traces keep going where its settings say.",
                )
                return
            self.stop()
        address.join_server(wanted)

    def stop(self) -> None:
        """Close what is open as `shutdown`, wait while traces are delivered, and leave nothing."""
        with guard.guarded("exit"):
            thread, link = self._thread, self._link
            if thread is None or link is None:
                return
            atexit.unregister(self.stop)
            self.note(Stopping(time.monotonic_ns(), leaving=True))
            link.signal(signal.SIGCONT)  # If it is stopped, we may be the last who can wake it.
            with contextlib.suppress(KeyboardInterrupt):
                # A container, a batch job or a service that ends with us kills the export process,
                # and we cannot tell if one will. A child leaves the wait to its parent.
                if self.drain() and not self._parent_waits_at_exit:
                    asked = self._outbox.connection  # A new export process would never answer.
                    self.wait_for_delivery(
                        EXIT_WAIT,
                        or_while=lambda: (
                            self._outbox.connection is asked and link.is_worth_waiting_for
                        ),
                    )
            lost = self._outbox.unsent() + self._outbox.dropped
            if lost and link.has_answered and not self._stop.is_set():
                guard.log.warning(f"About {lost} records dropped: the export process is behind.")
            self._stop.set()
            link.hang_up()
            thread.join(0.5)
            self._reset()

    def drain(self) -> bool:
        """For a process that is ending: write the rest, for as long as the socket takes bytes."""
        outbox, written, deadline = self._outbox, -1, 0.0
        while True:
            self.send()
            if outbox.is_empty or self._stop.is_set():
                return True
            if outbox.bytes_written != written:
                written, deadline = outbox.bytes_written, time.monotonic() + EXIT_WAIT
            if self._link is None or self._link.is_hopeless or time.monotonic() > deadline:
                return False
            time.sleep(0.002)

    def wait_for_delivery(
        self, timeout: float, or_while: Callable[[], bool] = lambda: False
    ) -> bool:
        if self._link is None:
            return True
        if self._link.is_hopeless:
            return False
        number, timeout = next(self._flush_numbers), min(timeout, threading.TIMEOUT_MAX / 2)
        answers = self._flushes[number] = queue.SimpleQueue()
        try:
            self.send_now(Flush(number, timeout))
            while not (self._stop.is_set() and answers.empty()):
                with contextlib.suppress(queue.Empty):
                    return answers.get(timeout=max(timeout, 0))
                if not or_while():
                    break
                timeout = TICK
            return False
        finally:
            self._flushes.pop(number, None)

    def _run(self, link: Uplink, stop: threading.Event, release_file: str | None) -> None:
        if release_file is not None and not os.path.exists(release_file):
            while not os.path.exists(release_file):
                if stop.wait(TICK):
                    return
            with guard.guarded("the restore of a snapshot"):
                self.after_restore()
        while not stop.is_set():
            with guard.guarded("the sender"):
                self._outbox.make_room_for(sum(len(each.open) for each in self._each_tracker()))
                connected = link.connect()
                self._report_health(link)
                self.send()
                if connected:
                    for command in link.listen():
                        if handler := self.handlers.get(type(command)):
                            handler(command)
                    continue
            stop.wait(TICK)

    def _each_tracker(self) -> list[Tracker]:
        """Unlike a loop over them, `keyrefs` bears another thread's adding one."""
        return [tracker for reference in self.trackers.keyrefs() if (tracker := reference())]

    def _introductions(self) -> list[Record]:
        """What a new export process must know before any other record."""
        known = [tracker.introduction for tracker in self._each_tracker()]
        return [self._live, *(record for record in known if record is not None)]

    def _report_health(self, link: Uplink) -> None:
        outbox, failures = self._outbox, guard.failures.total() - self._failures_reported
        if outbox.is_full:
            guard.warn(
                "backlog", f"The export process is behind: {outbox.dropped} records dropped."
            )
        elif (outbox.dropped or failures or link.unconfirmed) and not link.is_hopeless:
            self._failures_reported += failures
            records, requests = outbox.take_dropped()
            self.note(Health(records, failures, link.unconfirmed, requests))
            link.unconfirmed = 0

    def _send_snapshot(self, _: commands.SendSnapshot) -> None:
        with guard.guarded("a snapshot"):  # The commands that came with it must still be handled.
            self.note(snapshot_of(self._each_tracker()))

    def _flush_answered(self, result: commands.FlushResult) -> None:
        if answers := self._flushes.get(result.number):
            answers.put(result.delivered)

    def _dismissed(self, _: commands.Goodbye) -> None:
        self._stop.set()
        for answers in list(self._flushes.values()):
            answers.put(False)

    def _settings_changed(self, live: LiveSettings) -> None:
        if live.revision > self._live.revision:
            self._live = live
            settings.override(live.values)
            if self.paused:
                self._resumed_at = time.monotonic()
            self.paused = live.values.get(settings.ENABLED.variable) == "false"
        self.note(self._live)


sender = RecordSender()
os.register_at_fork(after_in_child=sender.forget_parent)
