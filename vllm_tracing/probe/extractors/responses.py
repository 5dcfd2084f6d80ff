"""What a response told its client, in each of the APIs that vLLM speaks.

Client text cannot forge these patterns, as its quotes and newlines are escaped in the body.
"""

import json
import re
from collections import deque
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.schema.records import Usage

MAX_CHOICES = 128
# How far into a chunk the patterns look. It begins with the id, which a client can make long.
HEAD = 64 << 10
_MAX_PARSED_EVENT = 64 << 10

# A stream that began with 200 reports its failure in the body. So do some refusals in old releases.
_ERROR_STARTS = (b'data: {"error"', b'{"error"', b"event: error", b"event: response.failed")
_DONE = b"data: [DONE]\n\n"
_FINISHED = b'"finish_reason":"'  # How the OpenAI APIs mark a chunk that ends its choice.
_ERROR_CODE = re.compile(rb'"code": ?(\d{3})\b')
_INDEX = re.compile(rb'\[\{"index":(\d{1,9})')
_TOTAL_TOKENS = re.compile(rb'"usage":\{[^{}]*"total_tokens":(\d+)')
_REASONING_TOKENS = re.compile(rb'"reasoning_tokens":(\d+)')
_COHERE_FAILURE = "ERROR"


class Dialect(Struct, frozen=True):
    """How to read one API's stream without parsing it."""

    content: re.Pattern[bytes]  # Found in a chunk with text, reasoning or a tool call.
    last: bytes  # Found in a chunk that ends a choice.
    reason: re.Pattern[bytes]  # It matches from `before_last` bytes before that, to `after_last`.
    before_last: int = 0
    after_last: int = HEAD
    before_content: bytes = b""  # The search for content can skip all up to this.


OPENAI = Dialect(
    content=re.compile(rb'"(?:content|reasoning|reasoning_content|text)":"[^"]|"tool_calls":\[\{'),
    last=_FINISHED,
    reason=re.compile(rb'"finish_reason":"(\w{1,32})"'),
    before_content=b"[",
)
DIALECTS: dict[str | None, Dialect] = {
    "/inference/v1/generate": replace(
        OPENAI, content=re.compile(rb'"token_ids":\[\d'), before_content=b""
    ),
    "/v1/messages": Dialect(
        content=re.compile(rb'"(?:text|thinking|partial_json)":"[^"]|"type":"tool_use"'),
        last=b"event: message_delta\n",
        reason=re.compile(rb'(?s:.*?)"stop_reason":"(\w{1,32})"'),
    ),
    "/v1/responses": Dialect(
        content=re.compile(
            rb'^event: response\.(?:\w+\.delta\n.*"delta":"[^"]'
            rb'|output_item\.added\n.*"type":"\w+_call")'
        ),
        last=b'"input_tokens_details":',
        # The output's items have a status too. The response's own comes after them.
        reason=re.compile(rb'(?s:.*)"status":"(\w{1,32})"'),
        before_last=_MAX_PARSED_EVENT,
        after_last=0,
    ),
    "/cohere/v2/chat": Dialect(
        content=re.compile(rb'"type": ?"(?:content-delta|tool-plan-delta|tool-call-start)"'),
        last=b'"message-end"',
        reason=re.compile(rb'(?s:.*?)"finish_reason": ?"(\w{1,32})"'),
        before_last=HEAD,
    ),
}


def is_event_stream(headers: list[Any]) -> bool:
    return b"text/event-stream" in dict(headers).get(b"content-type", b"")


class Answer(Struct, gc=False):
    """The finish reasons, error and token counts that one response holds."""

    reasons: dict[int, str] = {}  # By the choice's index.
    error_code: int | None = None  # An error in the body, which the status may not show.
    error: Any = None  # Its JSON.
    usage: Usage = Usage()

    def finish_reasons(self) -> list[str] | None:
        if len(self.reasons) == 1:
            return [*self.reasons.values()]
        return [self.reasons[index] for index in sorted(self.reasons)] or None

    def read_chunks(self, messages: deque[Any], dialect: Dialect, *, of_one_choice: bool) -> None:
        """Takes ASGI messages from the end, until it knows how each choice ended."""
        while messages and not (of_one_choice and self.reasons and not self.error_code):
            chunk = messages.pop().get("body")
            if not chunk or chunk == _DONE or type(chunk) is not bytes:
                continue
            if chunk.startswith(_ERROR_STARTS):
                self._read_error(chunk)
            if (at := chunk.find(dialect.last)) < 0:
                continue
            reason = dialect.reason.match(chunk, at - dialect.before_last, at + dialect.after_last)
            index = 0
            if dialect.last is not _FINISHED:
                if reasoning := _REASONING_TOKENS.search(chunk, at, at + HEAD):
                    self.usage = Usage(reasoning=int(reasoning[1]) or None)
            elif not of_one_choice and (found := _INDEX.search(chunk, chunk.find(b"["), HEAD)):
                index = int(found[1])
            if reason and index < MAX_CHOICES:
                self.reasons[index] = text = reason[1].decode()
                if text == _COHERE_FAILURE:
                    self.error_code = 500

    def _read_error(self, chunk: bytes) -> None:
        code = _ERROR_CODE.search(chunk[-256:])
        self.error_code = int(code[1]) if code else 500
        if self.error is None and len(chunk) <= _MAX_PARSED_EVENT:
            try:
                self.error = json.loads(chunk[chunk.find(b"{") :])
            except ValueError:  # Several events came in one chunk.
                self.error = None

    def read_body(self, body: bytes, *, has_scores: bool) -> None:
        """Scoring handlers keep no copy of their usage, and some count the query many times."""
        if body.startswith(_ERROR_STARTS):
            self._read_error(body)
        elif has_scores:
            if found := _TOTAL_TOKENS.search(body, 0, HEAD) or _TOTAL_TOKENS.search(body[-HEAD:]):
                self.usage = Usage(input=int(found[1]))

    def read_document(self, document: dict[str, Any]) -> None:
        """A whole JSON response, before it is serialized."""
        if isinstance(choices := document.get("choices"), list):
            reasons = [_member(choice, "finish_reason") for choice in choices[:MAX_CHOICES]]
        elif document.get("object") == "response":
            reasons = [document.get("status")] if not document.get("background") else []
            reasoning = _member(document, "usage", "output_tokens_details", "reasoning_tokens")
            if type(reasoning) is int:
                self.usage = Usage(reasoning=reasoning or None)
        else:
            reasons = [document.get("stop_reason") or document.get("finish_reason")]
            if not {"error", "message", "detail"}.isdisjoint(document):
                self.error = document
        self.reasons = {n: why[:32] for n, why in enumerate(reasons) if isinstance(why, str)}


def _member(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
