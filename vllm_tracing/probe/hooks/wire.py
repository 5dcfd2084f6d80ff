"""Watches one HTTP request's messages go by, and changes none unless `traceresponse` is on.

Times are in seconds here, as floats cost less than large integers, and each token needs one.
"""

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any

from vllm_tracing import guard
from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import responses, routes
from vllm_tracing.probe.hooks.calls import Call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.schema.records import Stream

if TYPE_CHECKING:
    from vllm_tracing.probe.content.capture import HttpCapture

_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start")
_COMMENT = ord(":")  # It begins a keep-alive, which shows the client nothing.
_RECENTLY = 0.3
_EVERY_CHUNK = -1.0
_LONGEST_ORDINARY_GAP = 0.5  # vLLM sends a keep-alive after a silence of a second or more.
# After its finish reason or its error, a stream has only its usage and a few closing events.
_LAST_CHUNKS = 8
_SITE = "an HTTP response"


class Wire:
    def __init__(self, call: Call, receive: Any, send: Any, traceresponse: bool) -> None:
        self._call, self._receive, self.server_send = call, receive, send
        self._traceresponse = traceresponse
        self.capture: HttpCapture | None = None
        self.answer = responses.Answer()
        self.status: int | None = None
        self.left_early = False  # The client hung up before the response began.
        self.body_size = 0
        self._dialect: responses.Dialect | None = None  # Set for a stream of events.
        self._flow: Any = routes.NO_FLOW_CONTROL
        # Of one choice only the last chunks are read, and another only if it ends the longest gap.
        self._latest: deque[Any] = deque((), _LAST_CHUNKS)
        self._reads_all = False
        self._ordinary_gap = _EVERY_CHUNK  # A chunk that comes later than this is looked at.
        self._last = self._first_content = self._gap = self._gap_end = 0.0
        # Waits for the client: in all, since the last chunk, in the longest gap, before content.
        self._wait = self._recent_wait = self._wait_in_gap = self._wait_before_content = 0.0
        self._lagged_in_gap = self._lagged_before_content = False

    async def receive(self) -> Any:
        message = await self._receive()
        try:
            if body := message.get("body"):
                self.body_size += len(body)
                if self.capture is not None:
                    self.capture.request_chunk(body)
            elif self.status is None and message["type"] == "http.disconnect":
                self.left_early = True
        except Exception as error:
            self._give_up("an HTTP request's body", error)
        return message

    def send(self, message: Any) -> Any:
        """This runs for every token, so it is no coroutine, and does nothing that can fail."""
        if self._flow.write_paused:
            return self._send_once_read(message)
        loop_watch.last_progress = now = monotonic()
        if now - self._last <= self._ordinary_gap:
            self._last = now
            self._latest.append(message)
        elif self._dialect is None:
            message = self._read(message)
        else:
            self._chunk_sent(message, self._dialect, now)
        send = self.server_send
        return send(message)

    def read_every_chunk(self) -> None:
        self._reads_all, self._ordinary_gap = True, _EVERY_CHUNK

    def is_traced(self) -> bool:
        call = self._call
        if call.handed_off or call.start.route is not None:
            return True
        refused = call.refusal is not None or (self.status or 0) >= 400
        return refused and call.start.operation is not None  # A WebSocket.

    def _read(self, message: Any) -> Any:
        """Any message but a stream's chunk. Returns what to send."""
        start = self._call.start
        try:
            if message["type"] in _RESPONSE_STARTS:
                # Once the client has gone, vLLM sends an empty 200 that nobody gets.
                if not self.left_early:
                    self.status = int(message["status"])
                headers = message.get("headers", ())
                if type(headers) is list and responses.is_event_stream(headers):
                    self._dialect = responses.DIALECTS.get(start.route, responses.OPENAI)
                    self._flow = routes.flow_control(self.server_send)
                    self._reads_all |= self.capture is not None
                if self._traceresponse and self.is_traced():
                    added = context.response_headers(start.request_key, start.parent)
                    return {**message, "headers": [*headers, *added]}
            elif message["type"] == "websocket.accept":
                self.status = 101
            elif type(body := message.get("body")) is bytes:
                self.answer.read_body(body, has_scores=start.operation in ("score", "rerank"))
        except Exception as error:
            self._give_up(_SITE, error)
        return message

    def _chunk_sent(self, message: Any, dialect: responses.Dialect, now: float) -> None:
        try:
            if not (chunk := message.get("body")) or type(chunk) is not bytes:
                return
            if chunk[0] == _COMMENT:
                # The first comes after a silence that is not ordinary. Later ones need not.
                self.read_every_chunk()
            elif last := self._last:
                if now - last > self._gap:
                    self._gap, self._gap_end = now - last, now
                    self._wait_in_gap = self._recent_wait
                    self._lagged_in_gap = loop_watch.last_lag > last
                self._last, self._recent_wait = now, 0.0
                if not self._reads_all:
                    self._ordinary_gap = min(self._gap, _LONGEST_ORDINARY_GAP)
            elif dialect.content.search(chunk, chunk.find(dialect.before_content), responses.HEAD):
                self._last = self._first_content = self._gap_end = now
                self._wait_before_content, self._recent_wait = self._wait, 0.0
                self._lagged_before_content = loop_watch.last_lag > now - _RECENTLY
                if not self._call.handed_off:  # We cannot know how many choices it has.
                    self._reads_all = True
            self._latest.append(message)
            if self._reads_all:
                self.answer.read_chunks(self._latest, dialect, of_one_choice=False)
                if self.capture is not None:
                    self.capture.stream_chunk(chunk)
        except Exception as error:
            self._give_up(_SITE, error)

    async def _send_once_read(self, message: Any) -> None:
        """The socket's buffers are full, so the chunk leaves only when the client reads."""
        loop_watch.last_progress = began = monotonic()
        try:
            await self.server_send(message)
        finally:
            loop_watch.last_progress = now = monotonic()
            self._wait += now - began
            self._recent_wait += now - began
            if self._dialect is not None:
                self._chunk_sent(message, self._dialect, now)

    def _give_up(self, site: str, error: Exception) -> None:
        self.capture = self._dialect = None
        self._first_content, self._ordinary_gap = 0.0, _EVERY_CHUNK
        guard.failed(site, error)

    def finish(self) -> Stream | None:
        """Completes the answer. Returns a stream's times, if it had content."""
        if self._dialect is not None:
            self.answer.read_chunks(self._latest, self._dialect, of_one_choice=not self._reads_all)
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
