"""Puts a stream of server-sent events back together, in memory bounded by the limit."""

from typing import Any

from vllm_tracing.probe.content.bodies import parse_object, status_reason
from vllm_tracing.schema.messages.model import (
    CUT_OFF,
    REASONING,
    SMALLEST_ITEM,
    TEXT,
    TOOL_CALL,
    ChatMessage,
    MessagePart,
    finish_reason,
    get,
    items,
    label,
)

# A line is parsed whole, on the server's event loop. A longer one than this is skipped.
MAX_UNFINISHED_LINE = 1 << 20

_RESPONSES_DELTAS = {
    "response.output_text.delta": TEXT,
    "response.refusal.delta": TEXT,
    "response.reasoning_text.delta": REASONING,
    "response.reasoning_summary_text.delta": REASONING,
    "response.function_call_arguments.delta": TOOL_CALL,
    "response.mcp_call_arguments.delta": TOOL_CALL,
}
_RESPONSES_ENDS = ("response.completed", "response.incomplete", "response.failed")
_ANTHROPIC_DELTAS = {"text": TEXT, "thinking": REASONING, "partial_json": TOOL_CALL}


def _index(value: object) -> int:
    return value if isinstance(value, int) else 0


class StreamReader:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line: bytearray | None = bytearray()  # None while a line is being skipped.
        self._choices: dict[int, ChatMessage] = {}
        self._parts: dict[tuple[int, str, int], MessagePart] = {}
        self._characters = 0
        self._failed = False

    def feed(self, chunk: bytes) -> None:
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            if self._line is not None and len(line) <= MAX_UNFINISHED_LINE:
                self._read_line(bytes(self._line) + line)
            self._line = bytearray()
        if self._line is not None:
            self._line += rest
            if len(self._line) > MAX_UNFINISHED_LINE:
                self._line = None

    def messages(self) -> list[ChatMessage]:
        self.feed(b"\n")
        choices = [self._choices[index] for index in sorted(self._choices)]
        if self._failed and not any(choice.parts for choice in choices):
            return []
        unfinished = "error" if self._failed else CUT_OFF
        return [ChatMessage(c.role, c.parts, c.finish_reason or unfinished) for c in choices]

    def _read_line(self, line: bytes) -> None:
        event = parse_object(line[5:]) if line.startswith(b"data:") else None
        if not event:
            return
        kind = label(event.get("type"))
        if event.get("error") or "error" in (kind, event.get("object")):
            self._failed = True
        elif "choices" in event:
            for choice in items(event["choices"]):
                self._read_choice(choice)
        elif kind.startswith("response."):
            self._read_responses(kind, event)
        elif kind.startswith(("message_", "content_block_")):
            self._read_anthropic(kind, event)

    def _read_choice(self, choice: object) -> None:
        index, delta = _index(get(choice, "index")), get(choice, "delta")
        message = self._choice(index)
        self._append(index, REASONING, 0, get(delta, "reasoning", "reasoning_content"))
        self._append(index, TEXT, 0, get(delta, "content") or get(choice, "text"))
        for call in items(get(delta, "tool_calls")):
            slot, function = _index(get(call, "index")), get(call, "function")
            self._name_call(index, slot, get(call, "id"), get(function, "name"))
            self._append(index, TOOL_CALL, slot, get(function, "arguments"))
        if message and (reason := get(choice, "finish_reason")):
            message.finish_reason = finish_reason(reason)

    def _read_responses(self, kind: str, event: dict[str, Any]) -> None:
        message, slot = self._choice(0), _index(event.get("output_index"))
        item = event.get("item")
        if kind in _RESPONSES_DELTAS:
            self._append(0, _RESPONSES_DELTAS[kind], slot, event.get("delta"))
        elif kind == "response.output_item.added" and label(get(item, "type")).endswith("_call"):
            self._name_call(0, slot, get(item, "call_id", "id"), get(item, "name", "type"))
        elif message and kind in _RESPONSES_ENDS:
            message.finish_reason = status_reason(event.get("response"), message.parts)
            self._failed |= kind == "response.failed"

    def _read_anthropic(self, kind: str, event: dict[str, Any]) -> None:
        message, slot = self._choice(0), _index(event.get("index"))
        block = get(event, "content_block", "delta")
        if get(block, "type") == "tool_use":
            self._name_call(0, slot, get(block, "id"), get(block, "name"))
        for field, part_kind in _ANTHROPIC_DELTAS.items():
            self._append(0, part_kind, slot, get(block, field))
        if message and (reason := get(block, "stop_reason")):
            message.finish_reason = finish_reason(reason)

    def _choice(self, index: int) -> ChatMessage | None:
        if index not in self._choices and len(self._choices) <= self._limit // SMALLEST_ITEM:
            self._choices[index] = ChatMessage("assistant", [])
        return self._choices.get(index)

    def _part(self, index: int, kind: str, slot: int) -> MessagePart | None:
        key = (index, kind, slot)
        if key not in self._parts and len(self._parts) <= self._limit // SMALLEST_ITEM:
            if message := self._choice(index):
                self._parts[key] = MessagePart(kind)
                message.parts.append(self._parts[key])
        return self._parts.get(key)

    def _name_call(self, index: int, slot: int, call_id: object, name: object) -> None:
        if part := self._part(index, TOOL_CALL, slot):
            part.call_id = part.call_id or label(call_id)
            part.name = part.name or label(name)

    def _append(self, index: int, kind: str, slot: int, text: object) -> None:
        if not isinstance(text, str) or not text:
            return
        part = self._part(index, kind, slot)
        if part is None or part.cut:
            return
        part.text += text
        self._characters += len(text)
        if self._characters > 2 * self._limit:
            self._trim()

    def _trim(self) -> None:
        """Cut the longest texts to an even share of the limit, which is all they can ever get."""
        room = self._limit
        shortest_first = sorted(self._parts.values(), key=lambda part: len(part.text))
        for position, part in enumerate(shortest_first):
            share = room // (len(shortest_first) - position)
            if len(part.text) > share:
                part.text, part.cut = part.text[:share], True
            room -= len(part.text)
        self._characters = self._limit - room
