"""The hook around the HTTP app: one `llm_request` for each inference request."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from time import monotonic_ns
from typing import Any

from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import config, refusals, routes
from vllm_tracing.probe.extractors.refusals import Refusal
from vllm_tracing.probe.hooks import headers as request_headers
from vllm_tracing.probe.hooks.calls import Call, call_is_untraced, current_call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.owned import ATTRIBUTE, Owned
from vllm_tracing.probe.hooks.renderer_threads import TimedSubmit
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.probe.hooks.wire import Wire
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
    state = state or AppState(app)
    call = _new_call(state, path, scope)
    call.wire = wire = Wire(call, receive, send, traceresponse=state.traceresponse)
    return partial(_serve, state, call, wire)


def json_response(response: Any, content: Any) -> None:
    """Sees a response before it is serialized, so that a large one need not be parsed."""
    call = current_call.get()
    if call is not None and call.scope is not None and type(content) is dict:
        call.answer.read_document(content)
        if call.capture is not None:
            with guard.guarded("content capture"):
                call.capture.response_document(content)


def _new_call(app: AppState, path: str, scope: Any) -> Call:
    now = monotonic_ns()
    if scope["type"] == "http":
        route = path if path in routes.OPERATIONS else None
        operation, attributes = routes.OPERATIONS.get(path), _POST
    else:
        route, operation, attributes = None, "realtime" if path == routes.REALTIME else None, _GET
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
    call = Call(start, scope, app.tenants)
    if app.content_limit and route and start.request_key[DECISION] != REFUSED_BY_CALLER:
        from vllm_tracing.probe.content.capture import HttpCapture

        call.capture = HttpCapture(app.content_limit)
    return call


async def _serve(app: AppState, call: Call, wire: Wire, wrapped: Any, *_: Any) -> Any:
    scope: Any = call.scope
    app.open.add(call)
    try:
        if loop_watch.call_began(call.start.time):
            # It may have come during the block, and lain in the kernel since.
            arrival = monotonic_ns() - routes.unread_for(wire.server_send)
            call.start = replace(call.start, time=min(arrival, call.start.time))
    except Exception as error:
        guard.failed("the event loop's watcher", error)
    if call.start.route is not None:
        sender.note(call.start)
    earlier = current_call.get()
    current_call.set(call)
    error_type: type[BaseException] | None = None
    try:
        return await wrapped(scope, wire.receive, wire.send)
    except BaseException as error:
        error_type = type(error)
        raise
    finally:
        current_call.set(earlier)
        app.open.discard(call)
        try:
            loop_watch.call_ending()
        except Exception as error:
            guard.failed("the event loop's watcher", error)
        try:
            if wire.is_traced():
                _end(call, wire, scope, error_type)
        except Exception as error:
            guard.failed("the end of an HTTP request", error)
        call.release()


def _end(call: Call, wire: Wire, scope: Any, error_type: type[BaseException] | None) -> None:
    if call.start.route is None:
        known = routes.REALTIME if call.start.operation else None
        call.start = replace(call.start, route=routes.matched_route(scope) or known)
    stream, answer = wire.finish(), call.answer
    response_id = usage = content = None
    try:
        response_id, usage = routes.response_id_and_usage(scope)
    except Exception as error:
        guard.failed("the response's usage", error)
    if call.capture is not None:
        with guard.guarded("content capture"):
            content = call.capture.result()
    call.attributes["client_finish_reasons"] = answer.finish_reasons()
    call.attributes["body_size"] = wire.body_size or None
    refusal = _what_went_wrong(call, wire, error_type)
    response_id = response_id and response_id[:MAX_ID_LENGTH]
    call.end(wire.status, refusal, response_id, usage or answer.usage, content, stream)


def _what_went_wrong(
    call: Call, wire: Wire, error_type: type[BaseException] | None
) -> Refusal | None:
    if wire.left_early:
        return Refusal(Ending.CLIENT_DISCONNECT)
    raised, answer = call.refusal, call.answer
    began_well = wire.status is not None and wire.status < 400
    if began_well and not (raised or error_type or answer.error_code or answer.error):
        return None
    # After a 200, the code in the body can be wrong or missing. And a 503 does not say why.
    if raised is not None and (began_well or raised.ending is Ending.OVERLOADED):
        return raised
    code = answer.error_code if began_well else wire.status
    stated = refusals.of_response(code or 0, answer.error)
    if stated is not None and not stated.ending.is_failure:
        return raised if raised and raised.kind and raised.ending is stated.ending else stated
    return stated if error_type is None else refusals.of_escaped(error_type)
