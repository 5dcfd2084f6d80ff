"""Watches one HTTP request's messages go by, and changes none unless `traceresponse` is on.

Times are in seconds here, as floats cost less than large integers, and each token needs one.
"""

from collections import deque
from time import monotonic
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import responses, routes
from vllm_tracing.probe.hooks.calls import Call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.schema.records import Stream

_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start")
_COMMENT = ord(":")  # It begins a keep-alive, which shows the client nothing.
_RECENTLY = 0.3
_EVERY_CHUNK = -1.0
# After its finish reason or its error, a stream has only its usage and a few closing events.
_LAST_CHUNKS = 8


class Wire:
    def __init__(self, call: Call, receive: Any, send: Any, *, traceresponse: bool) -> None:
        self._call, self._receive, self.server_send = call, receive, send
        self._traceresponse = traceresponse
        self.status: int | None = None
        self.left_early = False  # The client hung up before the response began.
        self.body_size = 0
        self._dialect: responses.Dialect | None = None  # Set for a stream of events.
        self._flow: Any = routes.NO_FLOW_CONTROL
        # Of one choice only the last chunks are read, and another only ends a gap.
        self._unread: deque[Any] = deque((), _LAST_CHUNKS)
        self._reads_all = call.capture is not None
        self._ordinary_gap = _EVERY_CHUNK  # A chunk that comes later than this is looked at.
        self._last = self._first_content = self._gap = self._gap_end = 0.0
        # Waits for the client: in all, since the last chunk, in the longest gap, before content.
        self._wait = self._recent_wait = self._wait_in_gap = self._wait_before_content = 0.0
        self._lagged_in_gap = self._lagged_before_content = False

    async def receive(self) -> Any:
        message = await self._receive()
        try:
            if message["type"] == "http.disconnect":
                self.left_early = self.left_early or self.status is None
            elif body := message.get("body"):
                self.body_size += len(body)
                if self._call.capture is not None:
                    self._call.capture.request_chunk(body)
        except Exception as error:
            self._call.capture = None
            guard.failed("an HTTP request's body", error)
        return message

    def send(self, message: Any) -> Any:
        """This runs for every token, so it is no coroutine, and does nothing that can fail."""
        now, send = monotonic(), self.server_send
        if now - self._last > self._ordinary_gap or self._flow.write_paused:
            return self._read_and_send(message, now)
        self._last = loop_watch.last_progress = now
        self._unread.append(message)
        return send(message)

    def read_every_chunk(self) -> None:
        self._reads_all, self._ordinary_gap = True, _EVERY_CHUNK

    def is_traced(self) -> bool:
        call = self._call
        if call.handed_off or call.start.route is not None:
            return True
        refused = call.refusal is not None or (self.status or 0) >= 400
        return refused and call.start.operation is not None  # A WebSocket.

    def _read_and_send(self, message: Any, now: float) -> Any:
        try:
            if self._dialect is None:
                message = self._read(message)
            elif type(chunk := message.get("body")) is bytes and chunk:
                if self._flow.write_paused:
                    return self._send_once_read(message, self._dialect)
                self._chunk_sent(message, self._dialect, now)
        except Exception as error:
            self._call.capture = self._dialect = None
            self._first_content, self._ordinary_gap = 0.0, _EVERY_CHUNK
            guard.failed("an HTTP response", error)
        return self.server_send(message)

    def _read(self, message: Any) -> Any:
        """Any message but a stream's chunk. Returns what to send."""
        call = self._call
        if message["type"] in _RESPONSE_STARTS:
            # Once the client has gone, vLLM sends an empty 200 that nobody gets.
            if not self.left_early:
                self.status = int(message["status"])
            headers = message.get("headers", ())
            if isinstance(headers, list) and responses.is_event_stream(headers):
                self._dialect = responses.DIALECTS.get(call.start.route, responses.OPENAI)
                self._flow = routes.flow_control(self.server_send)
            if self._traceresponse and self.is_traced():
                added = context.response_headers(call.start.request_key, call.start.parent)
                return {**message, "headers": [*headers, *added]}
        elif message["type"] == "websocket.accept":
            self.status = 101
        elif type(body := message.get("body")) is bytes and body:
            call.answer.read_body(body, has_scores=call.start.operation in ("score", "rerank"))
        return message

    def _chunk_sent(self, message: Any, dialect: responses.Dialect, now: float) -> None:
        chunk, loop_watch.last_progress = message["body"], now
        if chunk[0] == _COMMENT:
            # The first comes after the longest silence so far. Later ones need not.
            self.read_every_chunk()
        elif self._last:
            if now - self._last > self._gap:
                self._gap, self._gap_end = now - self._last, now
                self._wait_in_gap = self._recent_wait
                self._lagged_in_gap = loop_watch.last_lag > self._last
            self._last, self._recent_wait = now, 0.0
            if not self._reads_all:
                self._ordinary_gap = self._gap
        elif dialect.content.search(chunk, chunk.find(dialect.before_content), responses.HEAD):
            self._last = self._first_content = self._gap_end = now
            self._wait_before_content, self._recent_wait = self._wait, 0.0
            self._lagged_before_content = loop_watch.last_lag > now - _RECENTLY
            self._reads_all |= not self._call.handed_off  # We cannot know how many choices it has.
        self._unread.append(message)
        if self._reads_all:
            self._read_chunks(dialect)
            if self._call.capture is not None:
                self._call.capture.stream_chunk(chunk)

    async def _send_once_read(self, message: Any, dialect: responses.Dialect) -> None:
        """The socket's buffers are full, so the chunk leaves only when the client reads."""
        loop_watch.last_progress = began = monotonic()
        try:
            await self.server_send(message)
        finally:
            with guard.guarded("an HTTP response"):
                now = monotonic()
                self._wait += now - began
                self._recent_wait += now - began
                self._chunk_sent(message, dialect, now)

    def _read_chunks(self, dialect: responses.Dialect) -> None:
        unread, answer = self._unread, self._call.answer
        while unread:
            chunk = unread.pop().get("body")
            if type(chunk) is bytes and len(chunk) > len(responses.DONE):
                answer.read_chunk(chunk, dialect)
                if answer.reasons and not (self._reads_all or answer.error_code):
                    unread.clear()

    def finish(self) -> Stream | None:
        """Completes the call's answer. Returns a stream's times, if it had content."""
        if self._dialect is not None:
            self._read_chunks(self._dialect)
        if not self._first_content:
            return None
        return Stream(
            first_content=int(self._first_content * 1e9),
            gap_start=int((self._gap_end - self._gap) * 1e9),
            gap_end=int(self._gap_end * 1e9),
            client_wait=None if self._flow is routes.NO_FLOW_CONTROL else int(self._wait * 1e9),
            client_wait_in_gap=int(self._wait_in_gap * 1e9),
            client_wait_before_content=int(self._wait_before_content * 1e9),
            lagged_in_gap=self._lagged_in_gap,
            lagged_before_content=self._lagged_before_content,
        )
