"""The engine requests that one OutputProcessor has open, and the records of their start and end."""

import time
from collections.abc import Iterator, Mapping
from itertools import islice
from time import monotonic_ns
from typing import Any

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import frontend as extract
from vllm_tracing.probe.extractors import request_ids, shape
from vllm_tracing.probe.extractors.fields import UNREADABLE
from vllm_tracing.probe.extractors.refusals import Refusal
from vllm_tracing.probe.hooks.calls import (
    Call,
    call_is_untraced,
    current_add,
    current_call,
    current_chats,
)
from vllm_tracing.probe.hooks.headers import lower_cased
from vllm_tracing.probe.hooks.owned import ATTRIBUTE, Owned
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.schema import settings
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import (
    CORE_SPAN_ID,
    JOIN_HEADER,
    MAX_ID_LENGTH,
    ApiEnd,
    ApiInfo,
    CallStart,
    Handoff,
    Parent,
)
from vllm_tracing.transport.sender import sender
from vllm_tracing.transport.trackers import MAX_SNAPSHOT_ROWS

_DAY = 86400 * 10**9
_note = sender.note
_read_request, _read_state = extract.REQUEST.of, extract.STATE.of
# While the server is being stopped, these are all its doing.
_ENDINGS_OF_A_STOP = (Ending.CORE_ABORT, Ending.CLIENT_DISCONNECT, Ending.ENGINE_ERROR)
# Where an engine request belongs: its join key, parent and name, and its offline conversation.
Place = tuple[str, Parent | None, str | None, Any]
_UNTRACED: Any = ()


class FrontendRequest(Struct):
    start: Handoff
    call: Call | None
    detokenizer: Any  # An abort drops vLLM's state before we can read the tokens so far.
    prompt_tokens: int | None  # With the further chunks of a streaming input.
    first_output: int | None = None
    cached: int | None = None
    dimensions: int | None = None
    captures: bool = False
    messages: str | None = None


class FrontendState(Owned):
    def __init__(self, processor: Any) -> None:
        self.open: dict[str, FrontendRequest] = {}
        self.without_output: dict[str, FrontendRequest] = {}
        self.stranded: set[str] = set()  # Requests that are over, and that vLLM still holds.
        self.model: str | None = None
        self.stopping = self.failed = self.has_news = False
        self.last_failure = 0
        self._joins: bool | None = None  # Whether the join key can travel to the core.
        self._content_limit = settings.content_limit()
        self.tenants = TenantSource()
        sender.start(self)
        self.policy = context.Policy(sender.origin)
        super().__init__(processor)

    def introduce(self, introduction: ApiInfo) -> None:
        self.introduction, self.model = introduction, introduction.model
        sender.note(introduction)

    def caller(self, headers: Mapping[str, Any] | None) -> context.Caller | None:
        return (self.policy.caller_in(headers) if headers else None) or context.current_span()

    def begin(self, request: Any, states: Mapping[str, Any] | None) -> None:
        request_id, headers, arrival_time, pooling = _read_request(request)
        if request_id is None:
            return
        if not self._joins or headers is UNREADABLE:
            headers = self._check_joining(request, headers)
        start: Handoff | None
        if (known := self.open.get(request_id)) is not None:
            start = known.start
            self._next_chunk(request_id, known, extract.chunk_tokens(request), states)
        else:
            state = UNREADABLE if states is None else states.get(request_id, UNREADABLE)
            start = self._open(request, request_id, state, headers, arrival_time, pooling)
        if self._joins and start is not None:
            join_key = start.join_key if start.tenant is None else start.join_key + start.tenant
            # A new dict, as the choices of one prompt share the old one. Only our string goes in.
            request.trace_headers = (
                {**headers, JOIN_HEADER: join_key} if headers else {JOIN_HEADER: join_key}
            )

    def _check_joining(self, request: Any, headers: Any) -> Any:
        """Without the join key the core reports a request alone, as one on another host does."""
        if self._joins is not False:
            self._joins = headers is not UNREADABLE and extract.takes_our_header(request)
            if not self._joins:
                self.introduce(ApiInfo(self.model, remote_cores=True))
        return None if headers is UNREADABLE else headers

    def _next_chunk(
        self, request_id: str, known: FrontendRequest, tokens: int | None, states: Any
    ) -> None:
        so_far = known.prompt_tokens
        known.prompt_tokens = None if tokens is None else so_far and so_far + tokens
        # The closing chunk of an idle streaming-input session ends it right here.
        if states is not None and request_id not in states:
            self.end(request_id, Ending.STOP)
        elif states is None and tokens == 0:
            self.end(request_id, None)

    def _place(self, family: Any, headers: Any, name: str | None) -> Place:
        """For a request outside any call. `family` is vLLM's parent of several choices."""
        if family is not None and (sibling := getattr(family, ATTRIBUTE, None)) is not None:
            if sibling is _UNTRACED:
                return _UNTRACED  # type: ignore[no-any-return]
            return sibling[0][: CORE_SPAN_ID.start] + context.new_span_id(), *sibling[1:]
        chats = current_chats.get()
        chat = chats.popleft() if chats else None
        place: Place = _UNTRACED
        if not (sender.paused or call_is_untraced.get()):
            caller = self.caller(headers) if headers else context.current_span()
            place = self.policy.new_join_key(caller), caller.parent if caller else None, name, chat
        if family is not None and family is not UNREADABLE:
            setattr(family, ATTRIBUTE, place)
        return place

    def _open(
        self,
        request: Any,
        request_id: str,
        state: Any,
        headers: Any,
        arrived: float | None,
        pooling: Any,
    ) -> Handoff | None:
        family, name, detokenizer, choice, prompt_tokens, max_tokens, temperature, top_p, lora = (
            _read_state(state)
        )
        name = name or extract.external_id(family, request_id)
        operation = "text_completion" if pooling is None else extract.pooling_operation(pooling)
        call, adding = current_call.get(), current_add.get()
        arrival = chat = tenant = role = parameters = None
        now = monotonic_ns()
        if call is not None:
            call.hand_off(self.policy, name or "")
            within = call.start
            join_key, parent = within.request_key + context.new_span_id(), within.parent
            if max_tokens == 1:
                role = request_ids.role(name or "")
            if call.attempts is not None and name:
                call.attempts[name] = join_key
            name, tenant = within.request_id, within.tenant
        else:
            if adding is not None:
                if request_id in adding.untraced:
                    return None
                headers = headers or adding.headers
            if (place := self._place(family, headers, name)) is _UNTRACED:
                if adding is not None:
                    adding.untraced.add(request_id)
                return None
            join_key, parent, name, chat = place
            if chat is not None:
                operation = "chat"
            if headers:
                tenant = self.tenants.in_headers(lower_cased(headers))
            # vLLM's arrival time is the wall clock's, and the caller may have supplied it.
            arrival = now - int((time.time() - arrived) * 1e9) if arrived else now
            if not now - _DAY < arrival < now:
                arrival = now
        if adding is not None:
            adding.opened.append(request_id)
        if family is None or not choice:
            parameters = shape.of_engine_request(request, request_id)
        if len(engine_request_id := request_id) > MAX_ID_LENGTH:
            engine_request_id = request_ids.shortened(request_id)
        # With more keywords Python would build a dictionary of them, at five times the cost.
        start = Handoff(
            join_key,
            parent,
            arrival,
            now,
            self.model,
            name and name[:MAX_ID_LENGTH],
            engine_request_id,
            choice=0 if family is None else choice,
            choices=1 if family is None else extract.choices(family),
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            lora=lora and lora[:MAX_ID_LENGTH],
            operation=operation,
            tenant=tenant,
            role=role,
            shape=parameters,
        )
        opened = FrontendRequest(start, call, detokenizer, prompt_tokens)
        self.open[request_id] = self.without_output[request_id] = opened
        _note(start)
        if self._content_limit:
            self._capture(opened, state, call, chat)
        return start

    def _capture(self, opened: FrontendRequest, state: Any, call: Call | None, chat: Any) -> None:
        opened.captures = call is None or not call.has_bodies
        if not opened.captures or opened.start.choice:
            return
        with guard.guarded("content capture"):
            from vllm_tracing.schema import messages

            if chat is not None:
                opened.messages = messages.chat_messages(chat, self._content_limit)
            elif text := extract.prompt_text(state):  # None for token ids, which stay undecoded.
                opened.messages = messages.prompt_messages(text, self._content_limit)

    def end(self, request_id: str, ending: Ending | None, error_type: str | None = None) -> None:
        """The one way out, for every kind of end. Ending twice is harmless."""
        request = self.open.pop(request_id, None)
        if request is None:
            return
        if request.first_output is None:
            self.without_output.pop(request_id, None)
        # The end of its call will follow, and each write wakes the export process.
        if request.call is None or request.call.scope is None:
            self.has_news = True
        if self.stopping and ending in _ENDINGS_OF_A_STOP:
            ending, error_type = Ending.SHUTDOWN, None
        content = None
        if request.captures:
            text = extract.output_text(request.detokenizer)
            content = request.messages, text and text[: self._content_limit]
        end = ApiEnd(
            start=request.start,
            time=monotonic_ns(),
            ending=ending,
            first_output=request.first_output,
            prompt_tokens=request.prompt_tokens,
            output_tokens=extract.output_tokens(request.detokenizer),
            cached_tokens=request.cached,
            dimensions=request.dimensions,
            error_type=error_type,
            content=content,
        )
        _note(end)

    def end_all(self, ending: Ending, error_type: str | None) -> None:
        self.last_failure = monotonic_ns()
        for request_id in list(self.open):
            self.end(request_id, ending, error_type)
        sender.send()

    def note_refusal(
        self,
        refusal: Refusal,
        arrival: int,
        *,
        operation: str | None = None,
        request_id: str | None = None,
        headers: Mapping[str, Any] | None = None,
    ) -> None:
        """For a request outside any call that was refused before it became an engine request."""
        if current_call.get() is None and (sender.paused or call_is_untraced.get()):
            return
        caller = self.caller(headers)
        start = CallStart(
            request_key=self.policy.new_join_key(caller)[: CORE_SPAN_ID.start],
            parent=caller.parent if caller else None,
            time=arrival,
            operation=operation,
            model=self.model,
            request_id=request_id and request_id[:MAX_ID_LENGTH],
            tenant=self.tenants.in_headers(lower_cased(headers or {})),
        )
        Call(start, None, self.tenants).end(None, refusal)

    def call_of(self, request_id: Any) -> Call | None:
        request = self.open.get(request_id)
        return request.call if request else None

    def some_departed(self, states: Mapping[str, Any]) -> bool:
        """Whether a request has left vLLM without passing a hook. This only compares counts."""
        return len(self.open) + len(self.stranded) > len(states)

    def end_departed(self, states: Mapping[str, Any] | None, ending: Ending | None) -> None:
        """The last resort, as it looks at every open request. No known release needs it."""
        if states is not None and self.some_departed(states):
            self.stranded = {request_id for request_id in self.stranded if request_id in states}
            if self.some_departed(states):
                for request_id in [known for known in self.open if known not in states]:
                    self.end(request_id, ending)

    def entries(self) -> int:
        return len(self.open) + len(self.without_output)

    def rows(self) -> Iterator[tuple[str, int | None]]:
        for request in list(islice(self.open.values(), MAX_SNAPSHOT_ROWS)):
            yield request.start.join_key, extract.output_tokens(request.detokenizer)
