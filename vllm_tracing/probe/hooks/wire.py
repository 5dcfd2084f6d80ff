"""A streamed response's chunks: when they were sent, and what they told the client.

Times are in seconds here, as floats cost less than large integers, and each token needs one.
"""

from time import monotonic
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import responses, routes
from vllm_tracing.probe.extractors.responses import DONE, FINISHED, HEAD, UNFINISHED
from vllm_tracing.probe.hooks.calls import Call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.schema.records import Stream

_RECENTLY = 0.3
_COMMENT = ord(":")  # It begins a keep-alive, which shows the client nothing.
_NOWHERE = slice(0)


class StreamWatch:
    def __init__(self, call: Call, send: Any) -> None:
        self._call, self.flow = call, routes.flow_control(send)
        self._dialect = responses.DIALECTS.get(call.start.route, responses.OPENAI)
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
        if type(chunk) is not bytes or chunk[0] == _COMMENT:
            return
        call, dialect = self._call, self._dialect
        if self.last:
            if now - self.last > self.gap:
                self.longest_gap_ended(now)
            self.last, self._recent_wait = now, 0.0
        elif dialect.content.search(chunk, chunk.find(dialect.before_content), HEAD):
            self.last = self._first_content = self._gap_end = now
            self._wait_before_content, self._recent_wait = self._wait, 0.0
            self._lagged_before_content = loop_watch.last_lag > now - _RECENTLY
        if chunk == DONE:
            return
        if dialect.last != FINISHED or (at := chunk.rfind(UNFINISHED)) < 0:
            call.answer.read_chunk(chunk, dialect)
        elif self.last and call.capture is None:
            self.tail, self.tail_at = chunk[at:], slice(at - len(chunk), None)
        if call.capture is not None:
            call.capture.response_chunk(chunk)

    def longest_gap_ended(self, now: float) -> None:
        self.gap, self._gap_end = now - self.last, now
        self._wait_in_gap = self._recent_wait
        self._lagged_in_gap = loop_watch.last_lag > self.last

    async def send_once_read(self, send: Any, message: Any) -> None:
        """The socket's buffers are full, so the chunk leaves only when the client reads."""
        loop_watch.last_progress = began = monotonic()
        self.tail = None  # Only `sent` forgets a recent wait.
        try:
            await send(message)
        finally:
            with guard.guarded("an HTTP response"):
                waited = monotonic() - began
                self._wait += waited
                self._recent_wait += waited
                self.sent(message["body"])

    def result(self) -> Stream | None:
        if not self._first_content:
            return None
        return Stream(
            first_content=int(self._first_content * 1e9),
            gap_start=int((self._gap_end - self.gap) * 1e9),
            gap_end=int(self._gap_end * 1e9),
            client_wait=None if self.flow is routes.NO_FLOW_CONTROL else int(self._wait * 1e9),
            client_wait_in_gap=int(self._wait_in_gap * 1e9),
            client_wait_before_content=int(self._wait_before_content * 1e9),
            lagged_in_gap=self._lagged_in_gap,
            lagged_before_content=self._lagged_before_content,
        )
