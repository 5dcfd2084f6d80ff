"""The call that an engine request belongs to, carried in the caller's context."""

from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import request_ids, routes, shape
from vllm_tracing.probe.extractors.refusals import Refusal
from vllm_tracing.probe.extractors.responses import Answer
from vllm_tracing.probe.hooks.part_timer import PartTimer
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.schema.records import (
    MAX_ID_LENGTH,
    REQUEST_SPAN_ID,
    Blocker,
    CallEnd,
    CallStart,
    Stream,
    Usage,
)
from vllm_tracing.transport.sender import sender

if TYPE_CHECKING:
    from vllm_tracing.probe.content.capture import HttpCapture
    from vllm_tracing.probe.hooks.wire import Wire


class Call(Struct, eq=False):
    """An HTTP request, a WebSocket connection or a row of `run-batch`.

    Tasks that it started keep this object, so it lets go of everything large at its end.
    """

    start: CallStart
    scope: Mapping[str, Any] | None  # None once it has ended.
    tenants: TenantSource
    has_bodies: bool = True  # Otherwise content is captured from its engine requests.
    attributes: dict[str, Any] = {}
    answer: Answer = field(default_factory=Answer)
    timer: PartTimer = field(default_factory=PartTimer)
    handed_off: bool = False
    has_blocked: bool = False  # It has blocked the event loop.
    refusal: Refusal | None = None
    early_end: CallEnd | None = None  # A success before any engine request began.
    wire: "Wire | None" = None
    capture: "HttpCapture | None" = None
    # For a transcription that may be tried again: each attempt's join key, by its id.
    attempts: dict[str, str] | None = None
    discarded: tuple[str, ...] = ()

    def read_body(self, body: Any) -> None:
        """`body` is the model that vLLM parsed and validated."""
        self.attributes |= shape.of_body(body)
        if self.tenants.is_in_the_body and (tenant := self.tenants.of_user(shape.user(body))):
            self.start = replace(self.start, tenant=tenant)

    def hand_off(self, policy: context.Policy, external_id: str) -> None:
        """Its first engine request gives it an id. With a second, it may have several choices."""
        if self.handed_off or self.scope is None:
            if self.wire is not None:
                self.wire.read_every_chunk()
            return
        self.handed_off = True
        name = routes.response_id(self.scope) or request_ids.call_id(external_id)
        self.start = start = replace(self.start, request_id=name[:MAX_ID_LENGTH])
        # The application's own server span begins inside our wrapper, and shows only now.
        if caller := context.current_span(only_recording=True):
            trace = policy.new_join_key(caller)[: REQUEST_SPAN_ID.start]
            key = trace + start.request_key[REQUEST_SPAN_ID]
            self.start = replace(start, request_key=key, parent=caller.parent)
        if caller or start.route is None:
            sender.note(self.start)
        if self.has_blocked:
            self.name_as_blocker()

    def name_as_blocker(self) -> None:
        start, self.has_blocked = self.start, True
        blocker = Blocker(
            request_key=start.request_key,
            request_id=start.request_id,
            tenant=start.tenant,
            route=start.route or routes.matched_route(self.scope or {}),
            has_span=self.handed_off or start.route is not None,
        )
        sender.note(blocker)

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        # A background request can be refused after its 200 was sent, so the recorded outcome
        # must be corrected.
        if (end := self.early_end) is not None:
            self.early_end = None
            corrected = replace(
                end,
                time=monotonic_ns(),
                outcome=refusal.ending,
                error_type=refusal.error_type,
                attributes=self.attributes | refusal.attributes(),
            )
            sender.note(corrected)

    def end(
        self,
        status: int | None,
        refusal: Refusal | None,
        response_id: str | None = None,
        usage: Usage | None = None,
        content: tuple[str | None, str | None] | None = None,
        stream: Stream | None = None,
    ) -> None:
        now = monotonic_ns()
        if refusal is not None:
            self.attributes |= refusal.attributes()
        end = CallEnd(
            start=self.start,
            time=now,
            status=status,
            outcome=refusal.ending if refusal else None,
            error_type=refusal.error_type if refusal else None,
            response_id=response_id,
            usage=usage,
            content=content,
            attributes=self.attributes or None,
            stream=stream,
            preprocess=self.timer.finish(now),
            discarded=self.discarded,
        )
        if refusal is None and not self.handed_off:
            self.early_end = end
        if self.has_blocked:
            self.name_as_blocker()
        sender.note(end)
        sender.send()

    def release(self) -> None:
        self.scope = self.wire = self.capture = self.answer.error = None
        self.timer.leave_queues()


class Adding(Struct):
    """One `AsyncLLM.add_request`. A streaming-input task keeps this object after it."""

    request_id: Any
    headers: Mapping[str, Any] | None
    arrival: int
    earlier: "Adding | None"
    opened: list[str] = []
    untraced: set[str] = set()  # Those that began while tracing was paused.
    under_way: bool = True


current_call: ContextVar[Call | None] = ContextVar("vllm_tracing.call", default=None)
current_add: ContextVar[Adding | None] = ContextVar("vllm_tracing.add", default=None)
# The conversations of an offline `chat` whose engine requests are still to come.
current_chats: ContextVar[deque[Any] | None] = ContextVar("vllm_tracing.chats", default=None)
# True in a call that arrived while tracing was paused.
call_is_untraced: ContextVar[bool] = ContextVar("vllm_tracing.untraced", default=False)
