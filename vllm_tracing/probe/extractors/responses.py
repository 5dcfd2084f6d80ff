"""What a response told its client, in each of the APIs that vLLM speaks.

Client text cannot forge these patterns, as its quotes and newlines are escaped in the body.
"""

import json
import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from vllm_tracing.schema.records import Usage

MAX_CHOICES = 128
# How far into a chunk the patterns look. It begins with the id, which a client can make long.
HEAD = 64 << 10
_MAX_PARSED_EVENT = 64 << 10

# A stream that began with 200 reports its failure in the body. So do some refusals in old releases.
ERROR_STARTS = (b'data: {"error"', b'{"error"', b"event: error", b"event: response.failed")
# How the OpenAI APIs mark a chunk that ends its choice, and one that does not.
FINISHED, UNFINISHED = b'"finish_reason":"', b'"finish_reason":null'
_ERROR_CODE = re.compile(rb'"code": ?(\d{3})\b')
_INDEX = re.compile(rb'"choices":\[\{"index":(\d{1,9})')
_TOTAL_TOKENS = re.compile(rb'"usage":\{[^{}]*"total_tokens":(\d+)')
_REASONING_TOKENS = re.compile(rb'"reasoning_tokens":(\d+)')
_COHERE_FAILURE = "ERROR"
_NO_USAGE = Usage()


class Dialect(NamedTuple):
    """How to read one API's stream without parsing it."""

    content: re.Pattern[bytes]  # Found in a chunk with text, reasoning or a tool call.
    last: bytes  # Found in a chunk that ends a choice.
    reason: re.Pattern[bytes]


_FINISH_REASON = re.compile(rb'"finish_reason": ?"(\w{1,32})"')
_OPENAI = Dialect(
    content=re.compile(rb'"(?:content|reasoning|reasoning_content|text)":"[^"]|"tool_calls":\[\{'),
    last=FINISHED,
    reason=_FINISH_REASON,
)
_DIALECTS = {
    "/inference/v1/generate": _OPENAI._replace(content=re.compile(rb'"token_ids":\[\d')),
    "/v1/messages": Dialect(
        content=re.compile(rb'"(?:text|thinking|partial_json)":"[^"]|"type":"tool_use"'),
        last=b"event: message_delta\n",
        reason=re.compile(rb'"stop_reason":"(\w{1,32})"'),
    ),
    "/v1/responses": Dialect(
        content=re.compile(
            rb'^event: response\.(?:\w+\.delta\n.*"delta":"[^"]'
            rb'|output_item\.added\n.*"type":"\w+_call")'
        ),
        last=b'"input_tokens_details":',
        # The output's items have a status too. The response's own comes after them.
        reason=re.compile(rb'(?s:.*)"status":"(\w{1,32})"'),
    ),
    "/cohere/v2/chat": Dialect(
        content=re.compile(rb'"type": ?"(?:content-delta|tool-plan-delta|tool-call-start)"'),
        last=b'"message-end"',
        reason=_FINISH_REASON,
    ),
}


def dialect_of(route: str | None) -> Dialect:
    return _DIALECTS.get(route or "", _OPENAI)


def is_event_stream(headers: list[Any]) -> bool:
    for name, value in headers:
        if name == b"content-type":
            return bool(value.find(b"text/event-stream") >= 0)
    return False


class Answer:
    """The finish reasons, error and token counts that one response holds."""

    def __init__(self) -> None:
        self._reasons: dict[int, str] = {}
        self.error_code: int | None = None  # An error in the body, which the status may not show.
        self.error: Any = None  # Its JSON.
        self.usage = _NO_USAGE

    def finish_reasons(self) -> list[str] | None:
        if len(self._reasons) == 1:
            return [*self._reasons.values()]
        return [self._reasons[index] for index in sorted(self._reasons)] or None

    def read_last_chunk(self, chunk: bytes, dialect: Dialect) -> None:
        at = chunk.find(dialect.last)
        if dialect.last == FINISHED:
            reason = dialect.reason.match(chunk, at)
        elif chunk.startswith(b"event: response."):
            reason = dialect.reason.match(chunk, max(at - _MAX_PARSED_EVENT, 0), at)
        else:
            reason = dialect.reason.search(chunk, max(at - HEAD, 0), at + HEAD)
        found = _INDEX.search(chunk, 0, HEAD)
        index = int(found[1]) if found else 0
        if reason and index < MAX_CHOICES:
            self._reasons[index] = text = reason[1].decode()
            if text == _COHERE_FAILURE:
                self.error_code = 500
        if reasoning := _REASONING_TOKENS.search(chunk, at, at + HEAD):
            self.usage = replace(self.usage, reasoning=int(reasoning[1]) or None)

    def read_error_chunk(self, chunk: bytes) -> None:
        code = _ERROR_CODE.search(chunk[-256:])
        self.error_code = int(code[1]) if code else 500
        if self.error is None and len(chunk) <= _MAX_PARSED_EVENT:
            try:
                self.error = json.loads(chunk[chunk.find(b"{") :])
            except ValueError:  # Several events came in one chunk.
                self.error = None

    def read_scores(self, body: bytes) -> None:
        """Scoring handlers keep no copy of their usage, and some count the query many times."""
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
        self._reasons = {n: why[:32] for n, why in enumerate(reasons) if isinstance(why, str)}


def _member(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value
