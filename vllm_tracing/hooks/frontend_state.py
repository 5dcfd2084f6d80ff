"""The engine requests that one OutputProcessor has open, and the notes on their start and end."""

import time
from collections.abc import Iterator, Mapping
from time import monotonic_ns
from typing import Any

from vllm_tracing import context, guard, settings
from vllm_tracing.extractors import frontend as extract
from vllm_tracing.extractors import request_ids
from vllm_tracing.extractors.fields import UNREADABLE
from vllm_tracing.hooks.calls import HttpCall, current_add, current_call, current_chats
from vllm_tracing.hooks.owned import ATTRIBUTE, Owned
from vllm_tracing.records import (
    CORE_SPAN_ID,
    JOIN_HEADER,
    MAX_ID_LENGTH,
    ApiEnd,
    ApiInfo,
    Handoff,
    Parent,
)
from vllm_tracing.transport.sender import sender

_DAY = 86400 * 10**9
_ID_TAIL = 32
# Its token, its parent, its name, and the HttpCall or offline conversation that it came by.
Place = tuple[str, Parent | None, str | None, Any]


class OpenRequest:
    __slots__ = ("cached", "detokenizer", "dimensions", "first_output", "messages", "more", "start")

    def __init__(self, start: Handoff, detokenizer: Any, messages: str | None) -> None:
        self.start = start
        # Kept because an abort drops vLLM's state before we can read the tokens so far.
        self.detokenizer = detokenizer
        self.messages = messages
        self.first_output: int | None = None
        self.cached: int | None = None
        self.dimensions: int | None = None
        self.more: int | None = 0  # Prompt tokens from later streaming-input chunks.


def _shortened(request_id: str) -> str:
    """Keeps the end, where vLLM tells one engine request from the next and marks a beam."""
    return request_id[: MAX_ID_LENGTH - _ID_TAIL] + request_id[-_ID_TAIL:]


class FrontendState(Owned):
    def __init__(self, processor: Any) -> None:
        self.open: dict[str, OpenRequest] = {}
        self.without_output: set[str] = set()
        self.stranded = 0  # Requests that are over, and that vLLM still holds.
        self.model: str | None = None
        self.stopping = self.failed = self.has_news = False
        self._joins: bool | None = None  # Whether our token can travel to the core.
        self._content_limit = settings.content_limit()
        sender.start(self)
        self.policy = context.Policy(sender.origin)
        super().__init__(processor)

    def introduce(self, introduction: ApiInfo) -> None:
        self.introduction, self.model = introduction, introduction.model
        sender.note(introduction)

    def caller(self, headers: Mapping[str, Any] | None) -> context.Caller | None:
        if not headers and (adding := current_add.get()) is not None:
            headers = adding.headers
        return (self.policy.caller_in(headers) if headers else None) or context.current_span()

    def begin(self, request: Any, states: Mapping[str, Any] | None) -> None:
        request_id, headers, arrival_time, pooling = extract.REQUEST.of(request)
        if request_id is None:
            return
        if not self._joins or headers is UNREADABLE:
            headers = self._check_joining(request, headers)
        if (known := self.open.get(request_id)) is not None:
            join_key = known.start.join_key
            self._next_chunk(request_id, known, extract.chunk_tokens(request), states)
        else:
            state = UNREADABLE if states is None else states.get(request_id, UNREADABLE)
            join_key = self._open(request_id, state, headers, arrival_time, pooling)
        if self._joins:
            # A new dict, as the choices of one prompt share the old one. Only our string goes in.
            request.trace_headers = (
                {**headers, JOIN_HEADER: join_key} if headers else {JOIN_HEADER: join_key}
            )

    def _place(self, family: Any, headers: Any, name: str | None) -> Place:
        if (call := current_call.get()) is not None:
            within = call.join(self.policy, name or "")
            return (
                within.request_key + context.new_span_id(),
                within.parent,
                within.request_id,
                call,
            )
        if family is not None and (sibling := getattr(family, ATTRIBUTE, None)):
            return sibling[0][: CORE_SPAN_ID.start] + context.new_span_id(), *sibling[1:]
        caller, chats = self.caller(headers), current_chats.get()
        chat = chats.popleft() if chats else None
        place = self.policy.new_join_key(caller), caller and caller.parent, name, chat
        if family is not None and family is not UNREADABLE:
            setattr(family, ATTRIBUTE, place)
        return place

    def _check_joining(self, request: Any, headers: Any) -> Any:
        """Without our token the core tells of a request alone, as one on another host does."""
        if self._joins is not False:
            self._joins = headers is not UNREADABLE and extract.takes_our_header(request)
            if not self._joins:
                self.introduce(ApiInfo(self.model, remote_cores=True))
        return None if headers is UNREADABLE else headers

    def _next_chunk(
        self, request_id: str, known: OpenRequest, tokens: int | None, states: Any
    ) -> None:
        known.more = None if known.more is None or tokens is None else known.more + tokens
        # The closing chunk of an idle streaming-input session ends it right here.
        if states is not None and request_id not in states:
            self.end(request_id, "stop")
        elif states is None and tokens == 0:
            self.end(request_id, None)

    def _open(
        self, request_id: str, state: Any, headers: Any, arrived: float | None, pooling: Any
    ) -> str:
        family, name = extract.ORIGIN.of(state)
        name = external_id = name or extract.external_id(family, request_id)
        join_key, parent, name, via = self._place(family, headers, name)
        now = monotonic_ns()
        detokenizer, choice, prompt_tokens, max_tokens, temperature, top_p, lora = extract.STATE.of(
            state
        )
        operation = "text_completion" if pooling is None else extract.pooling_operation(pooling)
        arrival = messages = role = None
        if type(via) is not HttpCall:
            # vLLM's arrival time is the wall clock's, and the caller may have supplied it.
            arrival = now - int((time.time() - arrived) * 1e9) if arrived else now
            if not now - _DAY < arrival < now:
                arrival = now
            if via is not None:
                operation = "chat"
            if self._content_limit and not choice:
                messages = self._input_messages(state, via)
        else:
            role = request_ids.role(external_id or "", max_tokens)
        start = Handoff(
            join_key,
            parent,
            arrival,
            now,
            self.model,
            name and name[:MAX_ID_LENGTH],
            request_id if len(request_id) <= MAX_ID_LENGTH else _shortened(request_id),
            0 if family is None else choice,
            1 if family is None else extract.choices(family),
            prompt_tokens,
            max_tokens,
            temperature,
            top_p,
            lora and lora[:MAX_ID_LENGTH],
            operation,
            via.start.tenant if type(via) is HttpCall else None,
            role,
        )
        self.open[request_id] = OpenRequest(start, detokenizer, messages)
        self.without_output.add(request_id)
        sender.note(start)
        if (adding := current_add.get()) is not None:
            adding.opened.append(request_id)
        return join_key

    def _input_messages(self, state: Any, chat: Any) -> str | None:
        with guard.guarded("content capture"):
            from vllm_tracing import content

            if chat is not None:
                return content.chat_messages(chat, self._content_limit)
            if text := extract.prompt_text(state):  # None for token ids, which stay undecoded.
                return content.prompt_messages(text, self._content_limit)
        return None

    def end(self, request_id: str, ending: str | None, error_type: str | None = None) -> None:
        """The one way out, for every kind of end. Ending twice is harmless."""
        request = self.open.pop(request_id, None)
        if request is None:
            return
        self.without_output.discard(request_id)
        self.has_news = True
        if self.stopping and ending in ("core_abort", "client_disconnect", "engine_error"):
            ending, error_type = "shutdown", None
        start, more, content = request.start, request.more, None
        if self._content_limit and start.arrival is not None:
            text = extract.output_text(request.detokenizer)
            content = request.messages, text and text[: self._content_limit]
        sender.note(
            ApiEnd(
                start,
                monotonic_ns(),
                ending,
                request.first_output,
                None if more is None else start.prompt_tokens and start.prompt_tokens + more,
                extract.output_tokens(request.detokenizer),
                request.cached,
                request.dimensions,
                error_type,
                content,
            )
        )

    def end_all(self, ending: str, error_type: str | None) -> None:
        for request_id in list(self.open):
            self.end(request_id, ending, error_type)
        sender.send()

    def departed(self, states: Mapping[str, Any] | None) -> list[str]:
        """Those that left vLLM by a way that has no hook."""
        if states is None or len(self.open) + self.stranded <= len(states):
            return []
        gone = [request_id for request_id in list(self.open) if request_id not in states]
        self.stranded = len(states) - (len(self.open) - len(gone))
        return gone

    def entries(self) -> int:
        return len(self.open) + len(self.without_output)

    def rows(self) -> Iterator[tuple[str, int | None]]:
        for request in list(self.open.values()):
            yield request.start.join_key, extract.output_tokens(request.detokenizer)
