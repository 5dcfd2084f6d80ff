"""This process's end of the socket. The engine's thread appends and writes, and never waits.

A small courier thread does the rest: it connects, starts or revives the export process, sends
what a full socket or a quiet engine left behind, and answers questions.
"""

import atexit
import contextlib
import itertools
import os
import select
import signal
import socket
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from vllm_tracing import guard, settings
from vllm_tracing.records import NO_ORIGIN, Flush, Health, Record, Snapshot, Stopping
from vllm_tracing.transport import address, frames, launch

MAX_BACKLOG = 16 << 20
MAX_SNAPSHOT_ROWS = 8192
EXIT_WAIT = 3.0
TICK_MS = 250
# In ticks, not seconds, so that a pause of the whole container is not taken for silence.
WAKE_AFTER_TICKS, KILL_AFTER_TICKS = 12, 120
_BATCH = 512
# These are few, and tell of the losses and of the exit.
_NEVER_DROPPED = (Flush, Health, Snapshot, Stopping)
_NEAREST_SENDER = settings.INTERNAL_PREFIX + "SENDER_PID"
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


class Tracker(Protocol):
    """Whatever holds per-request state."""

    introduction: Record | None

    def entries(self) -> int: ...

    def rows(self) -> Iterable[tuple[str, int | None]]: ...

    def retire(self) -> None: ...


class Sender:
    def __init__(self) -> None:
        self._pending: deque[Record] = deque()
        self.note = self._pending.append
        self.trackers: weakref.WeakSet[Tracker] = weakref.WeakSet()
        self._socket: socket.socket | None = None
        self._reset()

    def _reset(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None
        self._pending.clear()
        self._backlog: deque[tuple[memoryview, int]] = deque()  # With the requests that they end.
        self._backlog_bytes = self._dropped = 0
        self._ends_written = self._ends_settled = self._unconfirmed = 0
        self._sending_parent: str | None = None
        self._failures_reported = guard.failures.total()
        self._writing = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._answered = threading.Condition()
        self._answers: dict[int, bool | None] = {}
        self._flush_numbers = itertools.count(1)
        self._export_pid = self._silent_ticks = self._failed_starts = 0
        self._received = b""
        self.origin = NO_ORIGIN

    def forget_parent(self) -> None:
        """In a forked child, whose copy of the socket would hold back the parent's end-of-file."""
        self.trackers.clear()
        self._reset()

    def start(self, tracker: Tracker | None = None) -> None:
        if tracker is not None:
            self.trackers.add(tracker)
            if tracker.introduction is not None:
                self.note(tracker.introduction)
        if self._thread is None:
            with contextlib.suppress(OSError):  # The courier will report it.
                self.origin = address.origin_of(address.socket_path())
            self._sending_parent = os.environ.get(_NEAREST_SENDER)
            os.environ[_NEAREST_SENDER] = str(os.getpid())
            thread = threading.Thread(target=self._run, name="vllm-tracing", daemon=True)
            thread.start()
            self._thread = thread
            atexit.unregister(self.stop)
            atexit.register(self.stop)

    def stop(self) -> None:
        """Close what is open as `shutdown`, wait briefly for delivery, and leave nothing."""
        with guard.guarded("exit"):
            thread = self._thread
            if thread is None:
                return
            atexit.unregister(self.stop)
            self.note(Stopping(time.monotonic_ns(), leaving=True))
            self._signal(signal.SIGCONT)  # If it is stopped, we may be the last who can wake it.
            with contextlib.suppress(KeyboardInterrupt):
                if self._sending_parent == str(os.getppid()):
                    self._drain()  # The parent will wait, and two waits would add up.
                else:
                    # If vLLM is a container's first process, the export process dies with it.
                    self.wait_for_delivery(EXIT_WAIT)
            self._stop.set()
            if self._socket is not None:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            thread.join(0.5)
            self._reset()

    def _drain(self) -> None:
        deadline = time.monotonic() + EXIT_WAIT / 3
        while (self._pending or self._backlog) and time.monotonic() < deadline:
            self.send()
            time.sleep(0.005)

    def wait_for_delivery(self, timeout: float) -> bool:
        if self._thread is None:
            return True
        if self._failed_starts > 2:
            return False
        number = next(self._flush_numbers)
        with self._answered:
            self._answers[number] = None
            try:
                self.note(Flush(number))
                self.send()
                self._answered.wait_for(
                    lambda: self._answers[number] is not None or self._stop.is_set(), timeout
                )
                return bool(self._answers[number])
            finally:
                del self._answers[number]

    def send(self) -> None:
        """Write what the socket takes right now."""
        if not self._writing.acquire(blocking=False):
            return
        try:
            pending = self._pending
            while pending:
                self._queue([pending.popleft() for _ in range(min(len(pending), _BATCH))])
            self._write()
        finally:
            self._writing.release()

    def _queue(self, records: list[Record]) -> None:
        if self._backlog_bytes > MAX_BACKLOG:
            kept = [record for record in records if type(record) in _NEVER_DROPPED]
            self._dropped += len(records) - len(kept)
            if not (records := kept):
                return
        data, left_out = frames.encode(records)
        self._dropped += left_out
        self._backlog.append((memoryview(data), frames.count_ends(records)))
        self._backlog_bytes += len(data)

    def _write(self) -> None:
        while self._backlog and self._socket is not None:
            data, ends = self._backlog[0]
            try:
                sent = self._socket.send(data, _SEND_FLAGS)
            except OSError:
                return  # Full, or broken; the courier deals with both.
            self._backlog_bytes -= sent
            if sent < len(data):
                self._backlog[0] = (data[sent:], ends)
                return
            self._backlog.popleft()
            self._ends_written += ends

    def _run(self) -> None:
        stop = self._stop
        retry_at = 0.0
        while not stop.is_set():
            with guard.guarded("the sender"):
                if self._socket is None and time.monotonic() >= retry_at:
                    retry_at = time.monotonic() + self._connect()
                self._report_health()
                self.send()
                if self._socket is not None:
                    self._listen(self._socket)
                    continue
            stop.wait(TICK_MS / 1000)

    def _connect(self) -> float:
        """Returns the seconds before another try."""
        try:
            connection = launch.connect_or_launch(address.socket_path())
        except BlockingIOError:
            return 0.0
        except (OSError, subprocess.SubprocessError) as error:
            guard.warn("launch", f"Cannot start the export process, so no traces leave: {error}")
        else:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            self._export_pid = self._silent_ticks = 0
            self._received = b""
            known = [t.introduction for t in list(self.trackers) if t.introduction is not None]
            with self._writing:
                greeting, _ = frames.encode(known)
                self._backlog.appendleft((memoryview(greeting), 0))
                self._backlog_bytes += len(greeting)
                self._socket = connection
        self._failed_starts += 1  # Until it says that it is ready.
        return float(min(2 ** (self._failed_starts - 1), 60))

    def _listen(self, connection: socket.socket) -> None:
        poller = select.poll()
        poller.register(connection, select.POLLIN | (select.POLLOUT if self._backlog else 0))
        if not poller.poll(TICK_MS):
            self._mind_silence()
            return
        try:
            data = connection.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._disconnect(connection)
            return
        self._silent_ticks = 0
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            word, number = line.split()
            self._obey(word, int(number))

    def _obey(self, word: bytes, number: int) -> None:
        if word == frames.READY:
            self._export_pid, self._failed_starts = number, 0
        elif word == frames.ASK_SNAPSHOT:
            self.note(self._snapshot())
        elif word == frames.SETTLED:
            self._ends_settled = number
        elif word == frames.GOODBYE:
            self._stop.set()
            with self._answered:
                self._answered.notify_all()
        else:
            with self._answered:
                if number in self._answers:
                    self._answers[number] = word == frames.DELIVERED
                    self._answered.notify_all()

    def _mind_silence(self) -> None:
        self._silent_ticks += 1
        if self._export_pid and self._silent_ticks % WAKE_AFTER_TICKS == 0:
            hung = self._silent_ticks >= KILL_AFTER_TICKS
            action = "replacing" if hung else "waking"
            guard.warn(action, f"The export process is silent; {action} it.")
            self._signal(signal.SIGKILL if hung else signal.SIGCONT)

    def _signal(self, number: int) -> None:
        # The open socket shows that this pid is still the export process.
        if self._socket is not None and (pid := self._export_pid):
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def _disconnect(self, connection: socket.socket) -> None:
        with self._writing:
            self._socket = None
            connection.close()
            self._unconfirmed += max(self._ends_written - self._ends_settled, 0)
            self._ends_written = self._ends_settled = 0
            if self._backlog:  # The next process needs the whole of a frame that was half sent.
                rest, ends = self._backlog[0]
                self._backlog[0] = (whole := memoryview(rest.obj), ends)
                self._backlog_bytes += len(whole) - len(rest)
        if not self._stop.is_set():
            guard.warn(
                "export process",
                "The export process ended; starting another. "
                "Requests in flight get partial traces.",
            )

    def _report_health(self) -> None:
        failures = guard.failures.total() - self._failures_reported
        has_news = self._dropped or failures or self._unconfirmed
        if has_news and self._backlog_bytes <= MAX_BACKLOG // 2:
            with self._writing:
                dropped, self._dropped = self._dropped, 0
            self._failures_reported += failures
            self.note(Health(dropped, failures, self._unconfirmed))
            self._unconfirmed = 0
        elif self._dropped:
            guard.warn("backlog", f"The export process is behind: {self._dropped} records dropped.")

    def _snapshot(self) -> Snapshot:
        now = time.monotonic_ns()
        trackers = list(self.trackers)
        every_row = itertools.chain.from_iterable(tracker.rows() for tracker in trackers)
        rows = list(itertools.islice(every_row, MAX_SNAPSHOT_ROWS))
        entries = sum(tracker.entries() for tracker in trackers)
        return Snapshot(now, entries, rows, len(rows) < MAX_SNAPSHOT_ROWS)


sender = Sender()
os.register_at_fork(after_in_child=sender.forget_parent)
