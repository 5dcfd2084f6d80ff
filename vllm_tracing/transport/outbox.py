"""The records of one vLLM process on their way into the socket. Nothing here waits."""

import socket
import threading
from collections import deque

import msgspec

from vllm_tracing.schema.records import Record
from vllm_tracing.transport import frames
from vllm_tracing.transport.shedding import Shedding

MAX_BACKLOG = 16 << 20
# A stop ends every open request at once, so the backlog may also hold this much for each.
BACKLOG_FOR_EACH_REQUEST = 512
_BATCH = 512
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


class _Unsent(msgspec.Struct, gc=False):
    data: bytes
    records: int = 0  # 0 for a greeting.
    ends: int = 0  # The requests that they end.
    written: int = 0


class Outbox:
    """Any thread may append to `pending` and call `send`."""

    def __init__(self) -> None:
        self.pending: list[Record] = []
        self.connection: socket.socket | None = None
        self.reset()

    def reset(self) -> None:
        if self.connection is not None:
            self.connection.close()
        self.connection = None
        self.pending.clear()
        self.refused = False  # The export process cannot take records now.
        self.bytes_written = self.ends_written = 0
        self.dropped = self._requests_dropped = 0
        self._backlog: deque[_Unsent] = deque()
        self._backlog_bytes = 0
        self._limit = MAX_BACKLOG
        self._shedding: Shedding | None = None
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not (self.pending or self._backlog)

    @property
    def is_blocked(self) -> bool:
        """Whether the socket did not take all that it was offered."""
        return bool(self._backlog)

    @property
    def is_full(self) -> bool:
        return self._backlog_bytes > self._limit

    def take_dropped(self) -> tuple[int, int]:
        """The records, and the requests that they ended."""
        with self._lock:
            dropped = self.dropped, self._requests_dropped
            self.dropped = self._requests_dropped = 0
        return dropped

    def unsent(self) -> int:
        return len(self.pending) + sum(each.records for each in list(self._backlog))

    def make_room_for(self, open_requests: int) -> None:
        self._limit = max(self._limit, MAX_BACKLOG + open_requests * BACKLOG_FOR_EACH_REQUEST)

    def send(self) -> None:
        """Write what the socket takes right now."""
        if not self._lock.acquire(False):
            return
        try:
            pending = self.pending
            while True:
                if records := pending[:_BATCH]:
                    del pending[: len(records)]
                    self._queue(records)
                self._write()
                if not pending:
                    return
        finally:
            self._lock.release()

    def attach(self, connection: socket.socket, greeting: bytes) -> None:
        with self._lock:
            self._backlog.appendleft(_Unsent(greeting))
            self._backlog_bytes += len(greeting)
            self.connection, self.refused, self.ends_written = connection, False, 0

    def detach(self) -> None:
        with self._lock:
            if self.connection is not None:
                self.connection.close()
            self.connection = None
            if self._backlog:
                # The next process needs the whole of a half-sent frame, and gets a new greeting.
                self._backlog[0].written = 0
                if not self._backlog[0].records:
                    self._backlog_bytes -= len(self._backlog.popleft().data)

    def _queue(self, records: list[Record]) -> None:
        if self.refused or (self._backlog and self.is_full):
            self._shedding = self._shedding or Shedding()
            kept = self._shedding.kept(records, allowance=self._limit)
            self.dropped += len(records) - len(kept)
            self._requests_dropped += frames.count_ends(records) - frames.count_ends(kept)
            if not (records := kept):
                return
        else:
            self._shedding = None
        data, left_out = frames.encode(records)
        if self._shedding is not None:
            self._shedding.spent += len(data)
        self.dropped += left_out
        self._backlog.append(_Unsent(data, len(records), frames.count_ends(records)))
        self._backlog_bytes += len(data)

    def _write(self) -> None:
        while self._backlog and self.connection is not None:
            first = self._backlog[0]
            rest = memoryview(first.data)[first.written :] if first.written else first.data
            try:
                sent = self.connection.send(rest, _SEND_FLAGS)
            except OSError:
                return  # Full or broken; the sender's thread deals with both.
            first.written += sent
            self.bytes_written += sent
            if first.written < len(first.data):
                return
            self._backlog.popleft()
            self._backlog_bytes -= len(first.data)
            self.ends_written += first.ends
