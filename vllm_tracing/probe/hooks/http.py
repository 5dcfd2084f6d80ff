"""The hook around the HTTP app: one `llm_request` for each inference request."""

from collections.abc import Iterator
from itertools import islice
from time import monotonic, monotonic_ns
from typing import Any

from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import config, refusals, responses, routes
from vllm_tracing.probe.extractors.refusals import Refusal
from vllm_tracing.probe.hooks import headers as request_headers
from vllm_tracing.probe.hooks.calls import Call, call_is_untraced, current_call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.owned import ATTRIBUTE, Owned
from vllm_tracing.probe.hooks.renderer_threads import TimedSubmit
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.probe.hooks.wire import StreamWatch
from vllm_tracing.schema import settings
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import (
    CORE_SPAN_ID,
    DECISION,
    MAX_ID_LENGTH,
    REFUSED_BY_CALLER,
    CallStart,
)
from vllm_tracing.transport.sender import sender
from vllm_tracing.transport.trackers import MAX_SNAPSHOT_ROWS

_POST, _GET = {"method": "POST"}, {"method": "GET"}
_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start")


class AppState(Owned):
    def __init__(self, app: Any) -> None:
        self.open: set[Call] = set()
        self.model = config.model_of_app(app)
        self.allowed = request_headers.AllowList()
        self.tenants = TenantSource(config.api_keys(app))
        self.traceresponse = settings.TRACERESPONSE.get()
        self.content_limit = settings.content_limit()
        self._submits: list[TimedSubmit] = []
        with guard.guarded("the renderer's threads"):
            self._submits = [TimedSubmit(*pool) for pool in routes.renderer_threads(app)]
        sender.start(self)
        self.policy = context.Policy(sender.origin)
        self.wanted_headers = request_headers.wanted(
            self.policy.header_names, self.allowed.header_names, self.tenants.header_names
        )
        super().__init__(app)

    def entries(self) -> int:
        return len(self.open)

    def rows(self) -> Iterator[tuple[str, int | None]]:
        calls = list(islice(self.open, MAX_SNAPSHOT_ROWS))
        return ((call.start.request_key, None) for call in calls)

    def retire(self) -> None:
        for submit in self._submits:
            submit.remove()
        loop_watch.stop()
        super().retire()


def choose(app: Any, scope: Any, receive: Any, send: Any) -> Any:
    if scope is None:  # uvicorn calls the app with no arguments, to see if it is a factory.
        return None
    if scope["type"] != "websocket" and (scope["type"] != "http" or scope["method"] != "POST"):
        return None
    state = getattr(app, ATTRIBUTE, None)
    if state is None and not routes.is_vllm_app(app):
        return None
    paused = sender.paused
    if call_is_untraced.get() != paused:
        call_is_untraced.set(paused)
    if paused:
        return None
    if (path := scope["path"]) not in routes.OPERATIONS:
        path = routes.route_of(app, scope)
    return Exchange(state or AppState(app), path, scope, receive, send).run


def json_response(response: Any, content: Any) -> None:
    """Sees a response before it is serialized, so that a large one need not be parsed."""
    call = current_call.get()
    if call is not None and call.scope is not None and type(content) is dict:
        call.answer.read_document(content)
        if call.capture is not None:
            with guard.guarded("content capture"):
                call.capture.response_document(content)


class Exchange:
    """Watches one request's messages go by, and changes none unless `traceresponse` is on."""

    def __init__(self, app: AppState, path: str, scope: Any, receive: Any, send: Any) -> None:
        now = monotonic_ns()
        self._app, self._scope, self._receive, self._send = app, scope, receive, send
        self._status: int | None = None
        self._stream: StreamWatch | None = None
        self._left_early, self._body_size = False, 0
        if scope["type"] == "http":
            route = path if path in routes.OPERATIONS else None
            operation, attributes = routes.OPERATIONS.get(path), _POST
        else:
            route, operation, attributes = None, routes.WEBSOCKET_OPERATIONS.get(path), _GET
        caller = context.current_span(only_recording=True)
        request_id = tenant = None
        if headers := request_headers.decoded(scope["headers"], app.wanted_headers):
            caller = caller or app.policy.caller_in(headers)
            attributes = attributes | app.allowed.attributes(headers)
            request_id = headers.get("x-request-id", "")[:MAX_ID_LENGTH] or None
            tenant = app.tenants.in_headers(headers)
        start = CallStart(
            request_key=app.policy.new_join_key(caller)[: CORE_SPAN_ID.start],
            parent=caller.parent if caller else None,
            time=now,
            route=route,
            operation=operation,
            model=app.model,
            request_id=request_id,
            attributes=attributes,
            tenant=tenant,
        )
        self._path, self._call = path, Call(start, scope, app.tenants)
        if app.content_limit and route and start.request_key[DECISION] != REFUSED_BY_CALLER:
            from vllm_tracing.probe.content.capture import HttpCapture

            self._call.capture = HttpCapture(app.content_limit)

    async def run(self, wrapped: Any, args: Any, kwargs: Any) -> Any:
        call = self._call
        self._app.open.add(call)
        try:
            if loop_watch.call_began(call.start.time):
                # It may have come during the block, and lain in the kernel since.
                arrival = monotonic_ns() - routes.unread_for(self._send)
                call.start = replace(call.start, time=min(arrival, call.start.time))
        except Exception as error:
            guard.failed("the event loop's watcher", error)
        if call.start.route is not None:
            sender.note(call.start)
        earlier = current_call.get()
        current_call.set(call)
        error_type: type[BaseException] | None = None
        try:
            return await wrapped(self._scope, self._watch_receive, self._watch_send)
        except BaseException as error:
            error_type = type(error)
            raise
        finally:
            current_call.set(earlier)
            self._app.open.discard(call)
            try:
                loop_watch.call_ending()
            except Exception as error:
                guard.failed("the event loop's watcher", error)
            try:
                if self._is_traced():
                    self._end(error_type)
            except Exception as error:
                guard.failed("the end of an HTTP request", error)
            call.release()

    async def _watch_receive(self) -> Any:
        message = await self._receive()
        try:
            if message["type"] == "http.disconnect":
                self._left_early = self._left_early or self._status is None
            elif body := message.get("body"):
                self._body_size += len(body)
                if self._call.capture is not None:
                    self._call.capture.request_chunk(body)
        except Exception as error:
            self._call.capture = None
            guard.failed("an HTTP request's body", error)
        return message

    def _watch_send(self, message: Any) -> Any:
        """This runs for every streamed token, so it is no coroutine and does the least it can."""
        try:
            if (stream := self._stream) is None:
                message = self._read(message)
            elif chunk := message.get("body"):
                if stream.flow.write_paused:
                    return stream.send_once_read(self._send, message)
                if chunk[stream.tail_at] != stream.tail:
                    stream.sent(chunk)
                else:
                    loop_watch.last_progress = now = monotonic()
                    if now - stream.last > stream.gap:
                        stream.longest_gap_ended(now)
                    stream.last = now
        except Exception as error:
            self._call.capture = self._stream = None
            guard.failed("an HTTP response", error)
        return self._send(message)

    def _read(self, message: Any) -> Any:
        """Any message but a stream's chunk. Returns what to send."""
        if message["type"] in _RESPONSE_STARTS:
            return self._starting(message)
        call = self._call
        if message["type"] == "websocket.accept":
            self._status = 101
        elif type(body := message.get("body")) is bytes and body:
            call.answer.read_body(body, has_scores=call.start.operation in ("score", "rerank"))
            if call.capture is not None:
                call.capture.response_chunk(body)
        return message

    def _starting(self, message: Any) -> Any:
        # Once the client has gone, vLLM sends an empty 200 that nobody gets.
        if not self._left_early:
            self._status = int(message["status"])
        start, headers = self._call.start, message.get("headers", ())
        if isinstance(headers, list) and responses.is_event_stream(headers):
            self._stream = StreamWatch(self._call, self._send)
        if not (self._app.traceresponse and self._is_traced()):
            return message
        added = context.response_headers(start.request_key, start.parent)
        return {**message, "headers": [*headers, *added]}

    def _is_traced(self) -> bool:
        call = self._call
        if call.handed_off or call.start.route is not None:
            return True
        refused = call.refusal is not None or (self._status or 0) >= 400
        return refused and call.start.operation is not None  # A WebSocket.

    def _end(self, error_type: type[BaseException] | None) -> None:
        call, answer = self._call, self._call.answer
        if call.start.route is None:
            known = self._path if call.start.operation else None
            call.start = replace(call.start, route=routes.matched_route(self._scope) or known)
        response_id = usage = content = None
        try:
            response_id, usage = routes.response_id_and_usage(self._scope)
        except Exception as error:
            guard.failed("the response's usage", error)
        if call.capture is not None:
            with guard.guarded("content capture"):
                content = call.capture.result()
        call.attributes["client_finish_reasons"] = answer.finish_reasons()
        call.attributes["body_size"] = self._body_size or None
        call.end(
            self._status,
            self._what_went_wrong(error_type),
            response_id and response_id[:MAX_ID_LENGTH],
            usage or answer.usage,
            content,
            self._stream.result() if self._stream else None,
        )

    def _what_went_wrong(self, error_type: type[BaseException] | None) -> Refusal | None:
        if self._left_early:
            return Refusal(Ending.CLIENT_DISCONNECT)
        raised, answer = self._call.refusal, self._call.answer
        began_well = self._status is not None and self._status < 400
        if began_well and not (raised or error_type or answer.error_code or answer.error):
            return None
        # After a 200, the code in the body can be wrong or missing. And a 503 does not say why.
        if raised is not None and (began_well or raised.ending is Ending.OVERLOADED):
            return raised
        code = answer.error_code if began_well else self._status
        stated = refusals.of_response(code or 0, answer.error)
        if stated is not None and not stated.ending.is_failure:
            return raised if raised and raised.kind and raised.ending is stated.ending else stated
        return stated if error_type is None else refusals.of_escaped(error_type)
