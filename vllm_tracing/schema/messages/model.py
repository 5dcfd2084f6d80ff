"""One message model, read from the chat, Responses and Anthropic forms.

The input is whatever a client sent, so no field is trusted to have its documented type. It can be
huge, and is read on the server's event loop, so `limit`, the size of the result, bounds the work.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

TEXT = "text"
REASONING = "reasoning"
TOOL_CALL = "tool_call"
TOOL_RESULT = "tool_call_response"

# No part or message is smaller in JSON, which bounds how many are worth looking at.
SMALLEST_ITEM = 16

# vLLM's own word for a generation that did not reach its end.
CUT_OFF = "abort"

_FINISH_REASONS = {
    "tool_calls": TOOL_CALL,
    "function_call": TOOL_CALL,
    "tool_use": TOOL_CALL,
    "end_turn": "stop",
    "stop_sequence": "stop",
    "completed": "stop",
    "max_tokens": "length",
    "incomplete": "length",
    "failed": "error",
    "cancelled": CUT_OFF,
}
# A word in a part's type, and what we call it. To the conventions, a `file` part has a file id.
_MEDIA = {
    "image": "image",
    "audio": "audio",
    "video": "video",
    "file": "document",
    "document": "document",
    "embeds": "embeddings",
}


@dataclass(slots=True)
class MessagePart:
    """`text` is the content, a call's arguments or a tool's result. Media has none."""

    kind: str
    text: str = ""
    call_id: str = ""
    name: str = ""
    cut: bool = False


@dataclass(slots=True)
class ChatMessage:
    role: str
    parts: list[MessagePart]
    finish_reason: str = ""


Reader = Callable[[Any, int], ChatMessage | None]


def get(source: object, *names: str) -> Any:
    """The first of these keys or attributes that is set. Offline callers may pass objects."""
    for name in names:
        value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        if value is not None:
            return value
    return None


def items(value: object) -> Sequence[Any]:
    # Never another iterable: reading a generator would take its items away from vLLM.
    return value if isinstance(value, list | tuple) else ()


def label(value: object, most: int = 128) -> str:
    return value[:most] if isinstance(value, str) else ""


def finish_reason(value: object) -> str:
    reason = label(value, 32)
    return _FINISH_REASONS.get(reason, reason) or CUT_OFF


def text_parts(text: object, kind: str = TEXT) -> list[MessagePart]:
    return [MessagePart(kind, text)] if isinstance(text, str) and text else []


def conversation(entries: Sequence[Any], limit: int, read: Reader) -> tuple[list[ChatMessage], int]:
    """The latest messages, and how many entries before them could not have fitted.

    An entry that is a list is one conversation of a batch.
    """
    found: list[ChatMessage] = []
    room = limit
    for position in reversed(range(len(entries))):
        inner = items(entries[position]) or (entries[position],)
        for place in reversed(range(len(inner))):
            if room < 0:
                return found[::-1], position + place + 1
            room -= SMALLEST_ITEM
            if one := read(inner[place], limit):
                found.append(one)
                room -= SMALLEST_ITEM * max(len(one.parts) - 1, 0)
    return found[::-1], 0


def first_items(value: object, limit: int) -> Sequence[Any]:
    """As many as could fit, and one more to show that there was no room for all."""
    return items(value)[: limit // SMALLEST_ITEM + 1]


def message(source: object, limit: int) -> ChatMessage | None:
    """A chat or Anthropic message, or an item of the Responses API."""
    role = label(get(source, "role"), 32)
    if not role:
        return _responses_item(source, limit)
    content = get(source, "content")
    if role in ("tool", "function"):
        return ChatMessage(role, _tool_result(get(source, "tool_call_id"), content, limit))
    parts = text_parts(get(source, "reasoning", "reasoning_content"), REASONING)
    parts += content_parts(content, limit)
    parts += text_parts(get(source, "refusal"))
    parts += [tool_call(call, limit) for call in first_items(get(source, "tool_calls"), limit)]
    if legacy_call := get(source, "function_call"):
        parts.append(tool_call(legacy_call, limit))
    return ChatMessage(role, parts)


def _responses_item(item: object, limit: int) -> ChatMessage | None:
    kind = label(get(item, "type"))
    if kind == "reasoning":
        blocks = first_items(get(item, "content") or get(item, "summary"), limit)
        parts = [part for block in blocks for part in text_parts(get(block, "text"), REASONING)]
        return ChatMessage("assistant", parts)
    if kind.endswith("_call_output"):
        return ChatMessage("tool", _tool_result(get(item, "call_id"), get(item, "output"), limit))
    if kind.endswith("_call"):
        return ChatMessage("assistant", [tool_call(item, limit)])
    return None


def tool_call(call: object, limit: int) -> MessagePart:
    function = get(call, "function", "custom") or call
    arguments = get(function, "arguments", "input")
    if not isinstance(arguments, str):
        arguments = _as_json(arguments, limit)
    name = label(get(function, "name")) or label(get(call, "type"))
    return MessagePart(TOOL_CALL, arguments, label(get(call, "call_id", "id")), name)


def _as_json(value: object, limit: int) -> str:
    """It stops once past the limit, where it will be cut in any case."""
    text = ""
    try:
        encoder = json.JSONEncoder(ensure_ascii=False, default=_type_name)
        for piece in () if value is None else encoder.iterencode(value):
            text += piece
            if len(text) > limit:
                break
    except (TypeError, ValueError, RecursionError):
        return _type_name(value)
    return text


def _type_name(value: object) -> str:
    return f"<{type(value).__name__}>"


def _tool_result(call_id: object, content: object, limit: int) -> list[MessagePart]:
    if isinstance(content, Mapping) and _media_kind(content) is None:
        return [MessagePart(TOOL_RESULT, _as_json(content, limit), label(call_id))]
    parts = [part for block in _blocks(content, limit) for part in _plain_parts(block)]
    text = "\n".join(part.text[: limit + 1] for part in parts if part.kind == TEXT)
    cut = len(items(content)) > len(first_items(content, limit))
    result = MessagePart(TOOL_RESULT, text, label(call_id), cut=cut)
    return [result, *(part for part in parts if part.kind != TEXT)]


def content_parts(content: object, limit: int) -> list[MessagePart]:
    parts: list[MessagePart] = []
    room = limit
    for block in _blocks(content, limit):
        kind = label(get(block, "type"))
        if kind in ("tool_use", "server_tool_use"):
            parts.append(tool_call(block, limit))
        elif kind == "tool_result":
            parts += _tool_result(get(block, "tool_use_id"), get(block, "content"), limit)
            room -= len(items(get(block, "content")))
        else:
            parts += _plain_parts(block)
        if room < 0:
            break
    return parts


def _blocks(content: object, limit: int) -> Sequence[Any]:
    if isinstance(content, list | tuple):
        return first_items(content, limit)
    return () if content is None else (content,)


def _plain_parts(block: object) -> list[MessagePart]:
    """Only fields known to hold text are read, so that new kinds of media cannot leak."""
    if isinstance(block, str):
        return text_parts(block)
    if media := _media_kind(block):
        return [MessagePart(media)]
    text = get(block, "text", "thinking", "refusal")
    if not isinstance(text, str):
        return [MessagePart("other")]
    thought = label(get(block, "type")) in ("thinking", "reasoning_text")
    return text_parts(text, REASONING if thought else TEXT)


def _media_kind(block: object) -> str | None:
    declared = label(get(block, "type"))
    if declared:
        return next((kind for word, kind in _MEDIA.items() if word in declared), None)
    # vLLM also takes a part with no type, such as {"image_pil": image}.
    for word, kind in _MEDIA.items():
        keys = (f"{word}_url", f"{word}_pil", f"{word}_embeds", f"input_{word}")
        if get(block, *keys) is not None:
            return kind
    return None
