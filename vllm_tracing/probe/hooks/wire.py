"""When a streamed response's chunks were sent."""

from collections.abc import Awaitable
from time import monotonic_ns
from typing import Any

from vllm_tracing.probe.extractors.responses import FINISHED, HEAD, UNFINISHED, Dialect
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.schema.records import Stream

_RECENTLY = 300_000_000
_WHOLE = slice(None)


class StreamTimer:
    def __init__(self, dialect: Dialect, flow: Any) -> None:
        """`flow` is the web server's flow control, if it shows one."""
        self.dialect, self.flow = dialect, flow
        self.last = self.gap = 0  # When the latest chunk was sent, and the longest gap so far.
        self.tail, self.tail_at = b"", _WHOLE  # How the chunks that finish nothing end.
        self._first_content = self._gap_end = 0
        # Waits for the client: in all, since the last chunk, in the longest gap, before content.
        self._wait = self._recent_wait = self._wait_in_gap = self._wait_before_content = 0
        self._lagged_in_gap = self._lagged_before_content = False

    def sent(self, chunk: bytes, now: int) -> None:
        if not chunk or chunk[0] == 58:  # A colon begins a keep-alive comment, which shows nothing.
            return
        if self.last:
            if now - self.last > self.gap:
                self.gap, self._gap_end = now - self.last, now
                self._wait_in_gap = self._recent_wait
                self._lagged_in_gap = loop_watch.last_lag > self.last
        elif self.dialect.content.search(chunk, 0, HEAD):
            self._first_content = self._gap_end = now
            self._wait_before_content = self._wait
            self._lagged_before_content = loop_watch.last_lag > now - _RECENTLY
        else:
            return
        self.last, self._recent_wait = now, 0

    def is_steady_after(self, chunk: bytes) -> bool:
        """Whether a further chunk with the same `tail` changes only `last`, and at times `gap`."""
        if not self.last or self.flow is None or self.dialect.last != FINISHED:
            return False
        if (at := chunk.rfind(UNFINISHED)) < 0:
            return False
        self.tail, self.tail_at = chunk[at:], slice(at - len(chunk), None)
        return True

    async def sent_once_read(self, chunk: bytes, sending: Awaitable[None]) -> None:
        """The socket's buffers are full, so the chunk leaves only when the client reads."""
        began = monotonic_ns()
        try:
            await sending
        finally:
            now = monotonic_ns()
            self._wait += now - began
            self._recent_wait += now - began
            self.sent(chunk, now)

    def result(self) -> Stream | None:
        if not self._first_content:
            return None
        return Stream(
            first_content=self._first_content,
            gap_start=self._gap_end - self.gap,
            gap_end=self._gap_end,
            client_wait=None if self.flow is None else self._wait,
            client_wait_in_gap=self._wait_in_gap,
            client_wait_before_content=self._wait_before_content,
            lagged_in_gap=self._lagged_in_gap,
            lagged_before_content=self._lagged_before_content,
        )
