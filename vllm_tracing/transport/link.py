"""A sender's connection to the export process: making it, watching it and making it again."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator

from vllm_tracing import guard
from vllm_tracing.schema.records import NO_ORIGIN, Record
from vllm_tracing.transport import address, commands, frames, launch, procfs, protocol
from vllm_tracing.transport.outbox import Outbox

TICK = 0.25
# In ticks, not seconds, so that a pause of the whole container is not taken for silence.
WAKE_AFTER_TICKS, KILL_AFTER_TICKS = 12, 120
# A running export process puts a deleted socket file back well within this.
_REPAIR_TICKS = 8
# An exit waits this long for an export process that is silent: it may be starved, or starting.
_LONGEST_SILENCE_AT_EXIT = 10.0


class Uplink:
    """Used by the sender's thread, but for `signal` and `hang_up`."""

    def __init__(
        self,
        outbox: Outbox,
        server: str,
        introductions: Callable[[], list[Record]],
        ancestor_is_connected: bool,
    ) -> None:
        self.server = server
        self.export_pid = 0
        self.has_answered = False
        self.unconfirmed = 0  # Ended requests that an export process took, and died holding.
        self._outbox, self._introductions = outbox, introductions
        # The application may change its variables before the thread gets to use them.
        self._environment = dict(os.environ)
        self._path: str | None = None
        self.origin = NO_ORIGIN
        with contextlib.suppress(OSError):  # The first try to connect will report it.
            self._path = address.socket_path(server)
            self.origin = address.origin_of(self._path)
        self._repair_ticks = _REPAIR_TICKS if ancestor_is_connected else 0
        self._retry_at = 0.0
        self._failed_starts = self._silent_ticks = self._confirmed = 0
        self._incompatible = self._hung_up = False
        self._reader: protocol.FrameReader | None = None
        self._decoder = frames.Decoder[commands.Command](commands.Command)
        self._delivering_until = 0.0

    @property
    def is_hopeless(self) -> bool:
        """Whether waiting for the export process would be in vain."""
        return self._failed_starts > 2 or self._incompatible

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether the export process is alive, and has a destination that takes traces."""
        return time.monotonic() < self._delivering_until and not self.is_hopeless

    def connect(self) -> bool:
        """Whether there is a connection now. Failed tries are spaced out."""
        if self._outbox.connection is None and time.monotonic() >= self._retry_at:
            try:
                self._open()
            except BlockingIOError:
                return False  # Another process is starting or repairing it.
            except (OSError, subprocess.SubprocessError) as error:
                guard.warn(
                    "launch", f"Cannot start the export process, so no traces leave: {error}"
                )
            self._failed_starts += 1  # Until it greets us.
            self._retry_at = time.monotonic() + min(2 ** (self._failed_starts - 1), 60)
        return self._outbox.connection is not None

    def _open(self) -> None:
        path = self._path or address.socket_path(self.server)
        address.make_private(os.path.dirname(path))
        if self._repair_ticks and not os.path.exists(path):
            # A second export process would get one half of each trace.
            self._repair_ticks -= 1
            raise BlockingIOError
        connection = launch.connect_or_launch(path, self.origin, self._environment)
        if self._hung_up:  # The sender was stopped while we launched.
            connection.close()
            return
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
        self.export_pid = self._silent_ticks = self._confirmed = self._repair_ticks = 0
        self._incompatible, self._reader = False, protocol.FrameReader(connection)
        self._heard(is_delivering=True)
        introductions, _ = frames.encode(self._introductions())
        self._outbox.attach(connection, protocol.greeting() + introductions)

    def listen(self) -> Iterator[commands.Command]:
        """Waits one tick for commands, or for room in the socket."""
        if (reader := self._reader) is None:
            return
        poller = select.poll()
        poller.register(reader.connection, select.POLLIN | select.POLLOUT * self._outbox.is_blocked)
        if not poller.poll(TICK * 1000):
            self._count_silence()
            return
        try:
            whole = reader.receive()
        except BlockingIOError:
            return
        if whole is None:
            self._lost()
            return
        self._silent_ticks = 0
        if reader.greeting and not (self.export_pid or self._incompatible):
            self._greeted(reader.greeting)
        for command in self._decoder.decode(whole):
            if isinstance(command, commands.Heartbeat):
                self._outbox.refused = command.spool_is_full
                self._heard(is_delivering=command.is_delivering)
            elif isinstance(command, commands.Receipt):
                self._confirmed = command.requests
            else:
                yield command

    def _heard(self, *, is_delivering: bool) -> None:
        self._delivering_until = time.monotonic() + _LONGEST_SILENCE_AT_EXIT * is_delivering

    def _greeted(self, greeting: protocol.Greeting) -> None:
        if greeting.is_compatible:
            self.export_pid, self._failed_starts, self.has_answered = greeting.pid, 0, True
            return
        self._incompatible = self._outbox.refused = True
        guard.warn_once(
            "version",
            f"This process runs {protocol.ours()}, but its export process runs {greeting}. "
            "Serving goes on, untraced until the server is restarted.",
        )

    def _count_silence(self) -> None:
        self._silent_ticks += 1
        if self.export_pid and self._silent_ticks % WAKE_AFTER_TICKS == 0:
            hung = self._silent_ticks >= KILL_AFTER_TICKS
            # One that is only busy needs no waking. Without /proc, assume that it does.
            if hung or procfs.state_of(self.export_pid) in (*procfs.STOPPED, None):
                action = "replacing" if hung else "waking"
                guard.warn(action, f"The export process is silent; {action} it.")
                self.signal(signal.SIGKILL if hung else signal.SIGCONT)

    def _lost(self) -> None:
        self._reader = None
        self._outbox.detach()
        self.unconfirmed += max(self._outbox.ends_written - self._confirmed, 0)
        if not self._hung_up:
            guard.warn(
                "export process",
                "The export process ended; starting another. "
                "Requests in flight get partial traces.",
            )

    def signal(self, number: int) -> None:
        # The open socket shows that this pid is still the export process.
        if self._outbox.connection is not None and (pid := self.export_pid):
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def hang_up(self) -> None:
        self._hung_up = True
        if (connection := self._outbox.connection) is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
