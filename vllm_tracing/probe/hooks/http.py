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
from vllm_tracing.probe.hooks.calls import Call, call_is_untraced, current_call, enter_call
from vllm_tracing.probe.hooks.headers import HeaderReader
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.owned import ATTRIBUTE, Owned
from vllm_tracing.probe.hooks.renderer_threads import TimedSubmit
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.probe.hooks.wire import Wire
from vllm_tracing.schema import records as r
from vllm_tracing.schema import settings
from vllm_tracing.schema.endings import Ending
from vllm_tracing.transport.sender import sender
from vllm_tracing.transport.trackers import MAX_SNAPSHOT_ROWS

_POST, _GET = {"method": "POST"}, {"method": "GET"}
_REQUEST_KEY = slice(r.CORE_SPAN_ID.start)
_WATCHER = "the event loop's watcher"


def choose(app: Any, scope: Any, receive: Any, send: Any) -> Any:
    if scope is None:  # uvicorn calls the app with no arguments, to see if it is a factory.
        return None
    if scope.get("method") != "POST" and scope["type"] != "websocket":
        return None
    state = getattr(app, ATTRIBUTE, None)
    if state is None and not routes.is_vllm_app(app):
        return None
    if (paused := sender.paused) != call_is_untraced.get():
        call_is_untraced.set(paused)
    return None if paused else (state or AppState(app)).begin(app, scope, receive, send)


def json_response(response: Any, content: Any) -> None:
    """Sees a response before it is serialized, so that a large one need not be parsed."""
    call = current_call()
    if call is not None and call.wire is not None and type(content) is dict:
        call.wire.answer.read_document(content)
        if call.wire.capture is not None:
            call.wire.capture.response_document(content)


class AppState(Owned):
    def __init__(self, app: Any) -> None:
        self.open: set[Call] = set()
        self._model = config.model_of_app(app)
        self._tenants = TenantSource(config.api_keys(app))
        self._traceresponse = settings.TRACERESPONSE.get()
        self._content_limit = settings.content_limit()
        self._will_send = False
        self._pools: list[TimedSubmit] = []
        with guard.guarded("the renderer's threads"):
            self._pools = [TimedSubmit(*pool) for pool in routes.renderer_threads(app)]
        sender.start(self)
        self._policy = context.Policy(sender.origin)
        self._headers = HeaderReader(self._policy.header_names, self._tenants.header_names)
        super().__init__(app)

    def rows(self) -> Iterator[tuple[str, int | None]]:
        calls = list(islice(self.open, MAX_SNAPSHOT_ROWS))
        return ((call.start.request_key, None) for call in calls)

    def retire(self) -> None:
        for pool in self._pools:
            pool.remove()
        loop_watch.stop()
        super().retire()

    def begin(self, app: Any, scope: Any, receive: Any, send: Any) -> Any:
        now, route, attributes = monotonic_ns(), scope["path"], _POST
        if route not in routes.OPERATIONS:
            route = routes.route_of(app, scope)
        if scope["type"] != "http":
            operation = "realtime" if route == routes.REALTIME else None
            route, attributes = None, _GET
        elif (operation := routes.OPERATIONS.get(route)) is None and route not in routes.OPERATIONS:
            route = None
        caller = context.current_span(only_recording=True)
        name = tenant = None
        if headers := self._headers.wanted(scope["headers"]):
            caller = caller or self._policy.caller_in(headers)
            attributes = attributes | self._headers.attributes(headers)
            name = headers.get("x-request-id", "")[: r.MAX_ID_LENGTH] or None
            tenant = self._tenants.in_headers(headers)
        key = self._policy.new_join_key(caller)[_REQUEST_KEY]
        parent = caller.parent if caller else None
        start = r.CallStart(
            key, parent, now, route, operation, self._model, name, attributes, tenant
        )
        call = Call(start, scope, self._tenants)
        call.wire = wire = Wire(call, receive, send, self._traceresponse)
        if self._content_limit and route and key[r.DECISION] != r.REFUSED_BY_CALLER:
            from vllm_tracing.probe.content.capture import HttpCapture

            wire.capture = HttpCapture(self._content_limit)
        return partial(self._serve, call, wire, scope)

    async def _serve(self, call: Call, wire: Wire, scope: Any, wrapped: Any, *_: Any) -> Any:
        self.open.add(call)
        try:
            if loop_watch.call_began(call.start.time):
                # It may have come during the block, and lain in the kernel since.
                arrival = monotonic_ns() - routes.unread_for(wire.server_send)
                call.start = replace(call.start, time=min(arrival, call.start.time))
        except Exception as error:
            guard.failed(_WATCHER, error)
        if call.start.route is not None:
            sender.note(call.start)
        earlier = current_call()
        enter_call(call)
        error_type: type[BaseException] | None = None
        try:
            return await wrapped(scope, wire.receive, wire.send)
        except BaseException as error:
            error_type = type(error)
            raise
        finally:
            enter_call(earlier)
            self.open.discard(call)
            try:
                loop_watch.call_ending()
            except Exception as error:
                guard.failed(_WATCHER, error)
            try:
                for pool in self._pools:  # Its job was cancelled, and will never begin.
                    if pool.queued and (since := pool.queued.pop(call, None)):
                        pool.note_wait(call, since, monotonic_ns())
                if wire.is_traced():
                    _end(call, wire, scope, error_type)
                    # One write serves all the calls that end in one turn of the loop.
                    if not self.open or error_type or loop_watch.loop is None:
                        self._send()
                    elif not self._will_send:
                        self._will_send = True
                        loop_watch.loop.call_soon(self._send)
            except Exception as error:
                guard.failed("the end of an HTTP request", error)
            call.scope = call.wire = None

    def _send(self) -> None:
        self._will_send = False
        sender.send()


def _end(call: Call, wire: Wire, scope: Any, error_type: type[BaseException] | None) -> None:
    if call.start.route is None:
        known = routes.REALTIME if call.start.operation else None
        call.start = replace(call.start, route=routes.matched_route(scope) or known)
    stream, answer = wire.finish(), wire.answer
    response_id = usage = content = refusal = None
    try:
        response_id, usage = routes.response_id_and_usage(scope)
    except Exception as error:
        guard.failed("the response's usage", error)
    if wire.capture is not None:
        with guard.guarded("content capture"):
            content = wire.capture.result()
    call.attributes["client_finish_reasons"] = answer.finish_reasons()
    call.attributes["body_size"] = wire.body_size or None
    if wire.status != 200 or error_type or call.refusal or answer.error_code or answer.error:
        refusal = _what_went_wrong(call.refusal, wire, error_type)
    call.end(wire.status, refusal, response_id, usage or answer.usage, content, stream)


def _what_went_wrong(
    raised: Refusal | None, wire: Wire, error_type: type[BaseException] | None
) -> Refusal | None:
    if wire.left_early:
        return Refusal(Ending.CLIENT_DISCONNECT)
    began_well = wire.status is not None and wire.status < 400
    # After a 200, the code in the body can be wrong or missing. And a 503 does not say why.
    if raised is not None and (began_well or raised.ending is Ending.OVERLOADED):
        return raised
    code = wire.answer.error_code if began_well else wire.status
    stated = refusals.of_response(code or 0, wire.answer.error)
    if stated is not None and not stated.ending.is_failure:
        return raised if raised and raised.kind and raised.ending is stated.ending else stated
    return stated if error_type is None else refusals.of_escaped(error_type)
