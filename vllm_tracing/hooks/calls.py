"""The call that an engine request belongs to, carried in the caller's context."""

import re
from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any

from vllm_tracing import context
from vllm_tracing.extractors import frontend as extract
from vllm_tracing.records import MAX_ID_LENGTH, REQUEST_SPAN_ID, CallEnd, CallStart
from vllm_tracing.transport.sender import sender

_PROMPT_NUMBER = re.compile(r"-\d+$")


class HttpCall:
    """One HTTP request. Tasks that it started keep this object, so it is emptied at the end."""

    def __init__(self, start: CallStart, scope: Mapping[str, Any]) -> None:
        self.start = start
        self.scope: Mapping[str, Any] | None = scope
        self.handed_off = False
        self.refusal: tuple[str, str] | None = None  # The outcome, and the error's type.
        self.early_end: CallEnd | None = None  # A success before any engine request began.

    def join(self, policy: context.Policy, external_id: str) -> CallStart:
        """Called for each engine request that it makes."""
        if not self.handed_off and self.scope is not None:
            self.handed_off = True
            # Pooling handlers leave no note of their id, but derive each prompt's from it.
            name = extract.response_id(self.scope) or _PROMPT_NUMBER.sub("", external_id)
            self.start = self.start._replace(request_id=name[:MAX_ID_LENGTH])
            # The application's own server span begins inside our wrapper, and shows only now.
            if caller := context.current_span(only_recording=True):
                request_key = policy.new_join_key(caller)[: REQUEST_SPAN_ID.start]
                request_key += self.start.request_key[REQUEST_SPAN_ID]
                self.start = self.start._replace(request_key=request_key, parent=caller.parent)
            sender.note(self.start)
        return self.start

    def turned_away(self, outcome: str, error_type: str) -> None:
        """A background request gets here after its response, and that said all was well."""
        self.refusal = self.refusal or (outcome, error_type)
        if (end := self.early_end) is not None:
            self.early_end = None
            sender.note(end._replace(time=monotonic_ns(), outcome=outcome, error_type=error_type))


class Adding:
    """One `AsyncLLM.add_request`. A streaming-input task keeps this object after it."""

    def __init__(self, headers: Mapping[str, Any] | None) -> None:
        self.headers = headers
        self.opened: list[str] = []
        self.under_way = True


current_call: ContextVar[HttpCall | None] = ContextVar("vllm_tracing.call", default=None)
current_add: ContextVar[Adding | None] = ContextVar("vllm_tracing.add", default=None)
current_chats: ContextVar[deque[Any] | None] = ContextVar("vllm_tracing.chats", default=None)
