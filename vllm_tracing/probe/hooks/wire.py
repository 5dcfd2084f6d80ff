"""When a streamed response's chunks were sent.

Times are in seconds here, as floats cost less than large integers, and each token needs one.
"""

from collections.abc import Awaitable
from time import monotonic
from typing import Any

from vllm_tracing.probe.extractors.responses import HEAD, Dialect
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.schema.records import Stream

_RECENTLY = 0.3
_COMMENT = ord(":")  # It begins a keep-alive, which shows the client nothing.
_NOWHERE = slice(0)


class StreamTimer:
    def __init__(self, dialect: Dialect, flow: Any) -> None:
        """`flow` is the web server's flow control, if it shows one."""
        self.dialect, self.flow = dialect, flow
        # A chunk that has `tail` at `tail_at` finishes nothing, and needs only its time noted.
        self.tail: bytes | None = None
        self.tail_at = _NOWHERE
        self.last = self.gap = 0.0  # When the latest chunk was sent, and the longest gap so far.
        self._first_content = self._gap_end = 0.0
        # Waits for the client: in all, since the last chunk, in the longest gap, before content.
        self._wait = self._recent_wait = self._wait_in_gap = self._wait_before_content = 0.0
        self._lagged_in_gap = self._lagged_before_content = False

    def sent(self, chunk: bytes) -> None:
        loop_watch.last_progress = now = monotonic()
        if chunk[0] == _COMMENT:
            return
        if self.last:
            if now - self.last > self.gap:
                self.longest_gap_ended(now)
        elif self.dialect.content.search(chunk, chunk.find(self.dialect.before_content), HEAD):
            self._first_content = self._gap_end = now
            self._wait_before_content = self._wait
            self._lagged_before_content = loop_watch.last_lag > now - _RECENTLY
        else:
            return
        self.last, self._recent_wait = now, 0.0

    def longest_gap_ended(self, now: float) -> None:
        self.gap, self._gap_end = now - self.last, now
        self._wait_in_gap = self._recent_wait
        self._lagged_in_gap = loop_watch.last_lag > self.last

    async def sent_once_read(self, chunk: bytes, sending: Awaitable[None]) -> None:
        """The socket's buffers are full, so the chunk leaves only when the client reads."""
        loop_watch.last_progress = began = monotonic()
        self.tail = None  # Only `sent` forgets a recent wait.
        try:
            await sending
        finally:
            waited = monotonic() - began
            self._wait += waited
            self._recent_wait += waited
            self.sent(chunk)

    def result(self) -> Stream | None:
        if not self._first_content:
            return None
        return Stream(
            first_content=int(self._first_content * 1e9),
            gap_start=int((self._gap_end - self.gap) * 1e9),
            gap_end=int(self._gap_end * 1e9),
            client_wait=None if self.flow is None else int(self._wait * 1e9),
            client_wait_in_gap=int(self._wait_in_gap * 1e9),
            client_wait_before_content=int(self._wait_before_content * 1e9),
            lagged_in_gap=self._lagged_in_gap,
            lagged_before_content=self._lagged_before_content,
        )
