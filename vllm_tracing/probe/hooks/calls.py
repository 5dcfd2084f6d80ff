"""The call that an engine request belongs to, carried in the caller's context."""

from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import request_ids, routes, shape
from vllm_tracing.probe.extractors.refusals import Refusal
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.schema import records as r
from vllm_tracing.transport.sender import sender

if TYPE_CHECKING:
    from vllm_tracing.probe.hooks.wire import Wire

# A tool loop renders again for each turn. Later turns than this allows are not split into parts.
MAX_PARTS = 64


class Call:
    """An HTTP request, a WebSocket connection or a row of `run-batch`.

    Tasks that it started keep this object, so it lets go of everything large at its end.
    """

    def __init__(self, start: r.CallStart, scope: Any, tenants: TenantSource) -> None:
        self.start, self._tenants = start, tenants
        self.scope: Mapping[str, Any] | None = scope  # None once it has ended.
        self.has_bodies = bool(scope)  # Otherwise content is captured from its engine requests.
        self.wire: Wire | None = None
        self.attributes: dict[str, Any] = {}
        self.handed_off = self._has_blocked = False
        self.refusal: Refusal | None = None
        self._early_end: r.CallEnd | None = None  # A success before any engine request began.
        # For a transcription that may be tried again: each attempt's join key, by its id.
        self.attempts: dict[str, str] | None = None
        self.discarded: tuple[str, ...] = ()
        # Its time before the engine: the parts so far, the one under way, and media being fetched.
        self.parts: list[Any] = []  # A tuple is encoded as a `PreprocessPart` is, and costs less.
        self.part: str | None = None
        self._part_since = self.fetches = self.fetching_since = self.last_job_end = 0

    def read_body(self, body: Any) -> None:
        """`body` is the model that vLLM parsed and validated."""
        self.attributes = shape.of_body(body)
        if self._tenants.is_in_the_body and (tenant := self._tenants.of_user(shape.user(body))):
            self.start = replace(self.start, tenant=tenant)

    def add_part(self, name: str, start: int, end: int) -> None:
        if len(self.parts) < MAX_PARTS:
            self.parts.append((name, start, end))

    def switch_part(self, name: str | None) -> None:
        now = monotonic_ns()
        if self.part and len(self.parts) < MAX_PARTS:
            self.parts.append((self.part, self._part_since, now))
        self.part, self._part_since = name, now

    def hand_off(self, policy: context.Policy, external_id: str) -> None:
        """Its first engine request gives it an id. With a second, it may have several choices."""
        if self.handed_off or self.scope is None:
            if self.wire is not None:
                self.wire.read_every_chunk()
            return
        self.handed_off = True
        name = routes.response_id(self.scope) or request_ids.call_id(external_id)
        self.start = start = replace(self.start, request_id=name[: r.MAX_ID_LENGTH])
        # The application's own server span begins inside our wrapper, and shows only now.
        if caller := context.current_span(only_recording=True):
            trace = policy.new_join_key(caller)[: r.REQUEST_SPAN_ID.start]
            key = trace + start.request_key[r.REQUEST_SPAN_ID]
            self.start = replace(start, request_key=key, parent=caller.parent)
        if caller or start.route is None:
            sender.note(self.start)
        if self._has_blocked:
            self.name_as_blocker()

    def name_as_blocker(self) -> None:
        start, self._has_blocked = self.start, True
        route = start.route or routes.matched_route(self.scope or {})
        has_span = self.handed_off or start.route is not None
        sender.note(r.Blocker(start.request_key, start.request_id, start.tenant, route, has_span))

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        # A background request can be refused after its 200 was sent, so the recorded outcome
        # must be corrected.
        if (end := self._early_end) is not None:
            self._early_end = None
            self.end(end.status, refusal, end.response_id, end.usage, end.content, end.stream)

    def end(
        self,
        status: int | None,
        refusal: Refusal | None,
        response_id: str | None = None,
        usage: r.Usage | None = None,
        content: tuple[str | None, str | None] | None = None,
        stream: r.Stream | None = None,
    ) -> None:
        # The client may have left during a part or a fetch.
        if self.part:
            self.switch_part(None)
        now, attributes, outcome, error_type = monotonic_ns(), self.attributes, None, None
        if self.fetches:
            self.add_part("fetch", self.fetching_since, now)
        if refusal is not None:
            outcome, error_type, kind, parameter = refusal
            attributes = attributes | {"refusal_kind": kind, "refusal_parameter": parameter}
        end = r.CallEnd(
            self.start,
            now,
            status,
            outcome,
            error_type,
            response_id,
            usage,
            content,
            attributes or None,
            stream,
            self.parts.copy(),
            self.discarded,
        )
        if refusal is None and not self.handed_off:
            self._early_end = end
        if self._has_blocked:
            self.name_as_blocker()
        sender.note(end)


CALL: ContextVar[Call | None] = ContextVar("vllm_tracing.call", default=None)
current_call, enter_call = CALL.get, CALL.set  # Python would bind them anew at each use.
# True in a call that arrived while tracing was paused.
call_is_untraced: ContextVar[bool] = ContextVar("vllm_tracing.untraced", default=False)
