"""The hook around the HTTP app: one `llm_request` for each inference request."""

import re
from asyncio import CancelledError
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from vllm_tracing import context, guard, settings
from vllm_tracing.extractors import config
from vllm_tracing.extractors import frontend as extract
from vllm_tracing.hooks import headers as request_headers
from vllm_tracing.hooks.calls import HttpCall, current_call
from vllm_tracing.hooks.owned import ATTRIBUTE, Owned
from vllm_tracing.hooks.tenants import Tenants
from vllm_tracing.records import (
    CORE_SPAN_ID,
    DECISION,
    MAX_ID_LENGTH,
    REFUSED_BY_CALLER,
    REQUEST_SPAN_ID,
    SAMPLED,
    TRACE_ID,
    CallEnd,
    CallStart,
    Usage,
)
from vllm_tracing.transport.sender import sender

# These get a span even when refused. Any other POST gets one if it reaches the engine.
OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/chat/completions/batch": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/cohere/v2/chat": "chat",
    "/v1/completions": "text_completion",
    "/inference/v1/generate": "text_completion",
    "/v1/embeddings": "embeddings",
    "/v2/embed": "embeddings",
    "/pooling": "pooling",
    "/classify": "classify",
    "/score": "score",
    "/v1/score": "score",
    "/generative_scoring": "score",
    "/rerank": "rerank",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
    "/v1/audio/transcriptions": "transcription",
    "/v1/audio/translations": "translation",
    "/invocations": None,
}
# A stream that began with 200 reports its failure in the body. So do some refusals in old releases.
_ERROR_BODIES = (b'data: {"error"', b'{"error"', b"event: error", b"event: response.failed")
_ERROR_CODE = re.compile(rb'"code": ?(\d{3})\b')


class AppState(Owned):
    def __init__(self, app: Any) -> None:
        self.open: set[HttpCall] = set()
        self.model = config.model_of_app(app)
        self.allowed = request_headers.AllowList()
        self.tenants = Tenants(config.api_keys(app))
        self.traceresponse = settings.TRACERESPONSE.get()
        self.content_limit = settings.content_limit()
        sender.start(self)
        self.policy = context.Policy(sender.origin)
        super().__init__(app)

    def entries(self) -> int:
        return len(self.open)

    def rows(self) -> Iterator[tuple[str, int | None]]:
        return ((call.start.request_key, None) for call in list(self.open))


def choose(app: Any, scope: Any, receive: Any, send: Any) -> Any:
    if scope is None:  # uvicorn calls the app with no arguments, to see if it is a factory.
        return None
    if scope["type"] != "http" or scope["method"] != "POST":
        return None
    if not (hasattr(app, ATTRIBUTE) or extract.is_vllm_app(app)):
        return None
    return Exchange(AppState.of(app), scope, receive, send, extract.root_path(app)).run


class Exchange:
    """Watches one request's messages go by, and changes none unless `traceresponse` is on."""

    def __init__(self, app: AppState, scope: Any, receive: Any, send: Any, root: str) -> None:
        now = monotonic_ns()
        self._app, self._scope, self._receive, self._send = app, scope, receive, send
        self._status: int | None = None
        self._code_in_body: int | None = None
        self._left_early = False
        path = scope["path"]
        if path not in OPERATIONS:
            path = path.removeprefix(root or scope.get("root_path", ""))
        headers = request_headers.decoded(scope["headers"])
        caller = context.current_span(only_recording=True) or app.policy.caller_in(headers)
        start = CallStart(
            app.policy.new_join_key(caller)[: CORE_SPAN_ID.start],
            caller and caller.parent,
            now,
            path if path in OPERATIONS else None,
            OPERATIONS.get(path),
            app.model,
            headers.get("x-request-id", "")[:MAX_ID_LENGTH] or None,
            {"http.request.method": "POST", **app.allowed.attributes(headers)},
            app.tenants.in_headers(headers),
        )
        self._call = HttpCall(start, scope)
        self._scores = start.operation in ("score", "rerank")
        self._usage: Usage | None = None
        self._capture = None
        if app.content_limit and start.route and start.request_key[DECISION] != REFUSED_BY_CALLER:
            from vllm_tracing.content import HttpCapture

            self._capture = HttpCapture(app.content_limit)

    async def run(self, wrapped: Any, args: Any, kwargs: Any) -> Any:
        self._app.open.add(self._call)
        if self._call.start.route is not None:
            sender.note(self._call.start)
        earlier = current_call.get()
        current_call.set(self._call)
        error_type: type[BaseException] | None = None
        try:
            return await wrapped(self._scope, self._watch_receive, self._watch_send)
        except BaseException as error:
            error_type = type(error)
            raise
        finally:
            current_call.set(earlier)
            self._app.open.discard(self._call)
            self._call.scope = None
            with guard.guarded("the end of an HTTP request"):
                self._end(error_type)

    async def _watch_receive(self) -> Any:
        message = await self._receive()
        try:
            if message["type"] == "http.disconnect":
                self._left_early = self._left_early or self._status is None
            elif self._capture is not None:
                self._capture.request_chunk(message.get("body", b""))
        except Exception as error:
            self._capture = None
            guard.failed("an HTTP request's body", error)
        return message

    def _watch_send(self, message: Any) -> Any:
        """Not a coroutine, since this runs for every streamed token."""
        try:
            body = message.get("body")
            if body is None:
                if message["type"] == "http.response.start":
                    message = self._starting(message)
            else:
                if type(body) is bytes and body.startswith(_ERROR_BODIES):
                    code = _ERROR_CODE.search(body[-256:])
                    self._code_in_body = int(code[1]) if code else 500
                if self._scores:
                    self._usage = extract.usage_in_scores(body) or self._usage
                if self._capture is not None:
                    self._capture.response_chunk(bytes(body))
        except Exception as error:
            self._capture = None
            guard.failed("an HTTP response", error)
        return self._send(message)

    def _starting(self, message: Any) -> Any:
        # Once the client has gone, vLLM sends an empty 200 that nobody gets.
        if not self._left_early:
            self._status = int(message["status"])
        if not (self._app.traceresponse and self._is_traced()):
            return message
        request_key = self._call.start.request_key
        sampled = request_key[DECISION] == SAMPLED
        value = f"00-{request_key[TRACE_ID]}-{request_key[REQUEST_SPAN_ID]}-0{sampled:d}"
        added = (b"traceresponse", value.encode())
        return {**message, "headers": [*message.get("headers", ()), added]}

    def _is_traced(self) -> bool:
        return self._call.handed_off or self._call.start.route is not None

    def _end(self, error_type: type[BaseException] | None) -> None:
        if not self._is_traced():
            return
        now, start = monotonic_ns(), self._call.start
        if start.route is None:
            start = start._replace(route=getattr(self._scope.get("route"), "path", None))
        response_id = usage = content = None
        with guard.guarded("the response's usage"):
            usage = extract.response_usage(self._scope) or self._usage
            response_id = extract.response_id(self._scope)
        if self._capture is not None:
            with guard.guarded("content capture"):
                content = self._capture.result()
        response_id = response_id and response_id[:MAX_ID_LENGTH]
        outcome, error = self._verdict(error_type)
        end = CallEnd(start, now, self._status, outcome, error, response_id, usage, content)
        if outcome is None and not self._call.handed_off:
            self._call.early_end = end
        sender.note(end)
        sender.send()

    def _verdict(self, error_type: type[BaseException] | None) -> tuple[str | None, str | None]:
        code = self._status or 0
        if code < 400:
            code = self._code_in_body or code
        if self._left_early:
            return "client_disconnect", None
        # After a 200, the code in the body can be wrong or missing.
        if self._call.refusal is not None and (self._status or 500) < 400:
            return self._call.refusal
        if 400 <= code < 500:
            return "validation_error", None
        if error_type is not None and issubclass(error_type, CancelledError | SystemExit):
            return "shutdown", None  # The server cancels a request's task only when it stops.
        if error_type is not None and error_type.__name__ == "ClientDisconnect":
            return "client_disconnect", None
        if error_type is not None or code >= 500:
            return "engine_error", error_type.__name__ if error_type else str(code)
        return None, None
