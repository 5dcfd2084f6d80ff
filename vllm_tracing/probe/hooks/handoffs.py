"""The start of an engine request on the API side: which trace it belongs to, and its record."""

import time
from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import frontend as extract
from vllm_tracing.probe.extractors import request_ids, shape
from vllm_tracing.probe.extractors.fields import UNREADABLE
from vllm_tracing.probe.extractors.refusals import Refusal
from vllm_tracing.probe.hooks.calls import Call, call_is_untraced, current_call
from vllm_tracing.probe.hooks.owned import ATTRIBUTE
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import CORE_SPAN_ID, MAX_ID_LENGTH, CallStart, Handoff, Parent
from vllm_tracing.transport.sender import sender

_DAY = 86400 * 10**9
_read_state = extract.STATE.of
# Where an engine request belongs: its join key, parent and name, and its offline conversation.
Place = tuple[str, Parent | None, str | None, Any]
_UNTRACED: Any = ()


class Adding(Struct, gc=False):
    """One `AsyncLLM.add_request`. A streaming-input task keeps this object after it."""

    request_id: Any
    headers: Mapping[str, Any] | None
    arrival: int
    was_paused: bool
    earlier: "Adding | None"
    opened: list[str] = []
    under_way: bool = True


current_add: ContextVar[Adding | None] = ContextVar("vllm_tracing.add", default=None)
# Set within a method of `LLM`: the conversations of a `chat` whose engine requests are to come.
current_chats: ContextVar[deque[Any] | None] = ContextVar("vllm_tracing.chats", default=None)


class FrontendRequest(Struct, gc=False):
    start: Handoff
    call: Call | None
    detokenizer: Any  # An abort drops vLLM's state before we can read the tokens so far.
    prompt_tokens: int | None  # With the further chunks of a streaming input.
    first_output: int | None = None
    cached: int | None = None
    dimensions: int | None = None
    captures: bool = False
    messages: str | None = None


class Handoffs:
    def __init__(self) -> None:
        self.model: str | None = None
        self.content_limit = settings.content_limit()
        self._tenants, self._policy = TenantSource(), context.Policy(sender.origin)

    def open(
        self, request: Any, request_id: str, state: Any, headers: Any, arrived: Any, pooling: Any
    ) -> FrontendRequest | None:
        """`state` is vLLM's for it, whose `family` is the parent of several choices."""
        family, name, detokenizer, choice, prompt_tokens, max_tokens, temperature, top_p, lora = (
            _read_state(state)
        )
        name = name or extract.external_id(family, request_id)
        operation = "text_completion" if pooling is None else extract.pooling_operation(pooling)
        call, adding, now = current_call(), current_add.get(), monotonic_ns()
        arrival = chat = tenant = role = None
        if call is not None:
            call.hand_off(self._policy, name or "")
            within = call.start
            join_key, parent = within.request_key + context.new_span_id(), within.parent
            if max_tokens == 1:
                role = request_ids.role(name or "")
            if call.attempts is not None and name:
                call.attempts[name] = join_key
            name, tenant = within.request_id, within.tenant
        else:
            headers = headers or (adding and adding.headers)
            if (place := self._place(family, headers, name, adding)) is _UNTRACED:
                return None
            join_key, parent, name, chat = place
            if chat is not None:
                operation = "chat"
            if headers:
                tenant = self._tenants.in_headers(context.lower_cased(headers))
            # vLLM's arrival time is the wall clock's, and the caller may have supplied it.
            arrival = now - int((time.time() - arrived) * 1e9) if arrived else now
            if not now - _DAY < arrival < now:
                arrival = now
        if adding is not None:
            adding.opened.append(request_id)
        start = Handoff(
            join_key,
            parent,
            arrival,
            now,
            self.model,
            name,
            request_id if len(request_id) <= MAX_ID_LENGTH else request_ids.shortened(request_id),
            0 if family is None else choice,
            1 if family is None else extract.choices(family),
            prompt_tokens,
            max_tokens,
            temperature,
            top_p,
            lora and lora[:MAX_ID_LENGTH],
            operation,
            tenant,
            role,
            shape.of_engine_request(request, request_id) if family is None or not choice else None,
        )
        opened = FrontendRequest(start, call, detokenizer, prompt_tokens)
        if self.content_limit and (call is None or not call.has_bodies):
            opened.captures = True
            opened.messages = None if start.choice else self._messages(state, chat)
        return opened

    def _place(self, family: Any, headers: Any, name: str | None, adding: Adding | None) -> Place:
        """For a request outside any call."""
        if family is not None and (sibling := getattr(family, ATTRIBUTE, None)) is not None:
            if sibling is _UNTRACED:
                return _UNTRACED  # type: ignore[no-any-return]
            return sibling[0][: CORE_SPAN_ID.start] + context.new_span_id(), *sibling[1:]
        chats = current_chats.get()
        chat = chats.popleft() if chats else None
        place: Place = _UNTRACED
        if not ((adding.was_paused if adding else sender.paused) or call_is_untraced.get()):
            caller = (headers and self._policy.caller_in(headers)) or context.current_span()
            join_key, parent = self._policy.new_join_key(caller), caller.parent if caller else None
            place = join_key, parent, name and name[:MAX_ID_LENGTH], chat
        if family is not None and family is not UNREADABLE:
            setattr(family, ATTRIBUTE, place)
        return place

    def _messages(self, state: Any, chat: Any) -> str | None:
        with guard.guarded("content capture"):
            from vllm_tracing.schema import messages

            if chat is not None:
                return messages.chat_messages(chat, self.content_limit)
            if text := extract.prompt_text(state):  # None for token ids, which stay undecoded.
                return messages.prompt_messages(text, self.content_limit)
        return None

    def new_call(self, arrival: int, headers: Any = None, **facts: Any) -> Call:
        """One without HTTP. `facts` are fields of `CallStart`."""
        caller = (headers and self._policy.caller_in(headers)) or context.current_span()
        start = CallStart(
            request_key=self._policy.new_join_key(caller)[: CORE_SPAN_ID.start],
            parent=caller.parent if caller else None,
            time=arrival,
            model=self.model,
            tenant=self._tenants.in_headers(context.lower_cased(headers or {})),
            **facts,
        )
        return Call(start, {}, self._tenants)

    def note_refusal(
        self, refusal: Refusal, arrival: int, headers: Any = None, **facts: Any
    ) -> None:
        """For a request outside any call that was refused before it became an engine request."""
        if current_call() is not None or not (sender.paused or call_is_untraced.get()):
            self.new_call(arrival, headers, **facts).end(None, refusal)
            sender.send()
