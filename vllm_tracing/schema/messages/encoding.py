"""Messages as JSON within a size limit. Cuts are made inside texts, never in the JSON."""

import json
from collections.abc import Callable
from typing import Any

from vllm_tracing.schema.messages.model import (
    REASONING,
    SMALLEST_ITEM,
    TEXT,
    TOOL_CALL,
    TOOL_RESULT,
    ChatMessage,
    MessagePart,
)

CUT_MARK = "…"
# On the first message kept, when the limit left no room for some of the others.
OMITTED_KEY = "omitted_messages"

# Enough of an older message's text to recognise it.
_STUB_CHARACTERS = 48

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def encode_input(messages: list[ChatMessage], limit: int, omitted: int = 0) -> str:
    """The latest messages get the room first; up to half of it is held back for older ones.

    `omitted` counts the messages before these, which were not even read.
    """
    if not omitted and (whole := _whole(messages, limit)):
        return whole
    total = len(messages) + omitted
    latest_first = messages[::-1][: limit // SMALLEST_ITEM]
    stubs: list[int] = []
    held_back = 0
    for message in latest_first[1:]:
        size = _size(_message(message, _STUB_CHARACTERS, limit // SMALLEST_ITEM)) + 1
        if held_back + size > limit // 2:
            break
        stubs.append(size)
        held_back += size
    room = limit - _size([{OMITTED_KEY: total}])
    kept: list[dict[str, Any]] = []
    for position, message in enumerate(latest_first):
        fitted = _fit([message], room - held_back)
        if not fitted or (kept and message.parts and not fitted[0]["parts"]):
            break
        kept += fitted
        room -= _size(fitted[0]) + 1
        held_back -= stubs[position] if position < len(stubs) else 0
    return _finish(kept[::-1], total)


def encode_output(messages: list[ChatMessage], limit: int, omitted: int = 0) -> str:
    """The choices share the room evenly. `omitted` counts those after these."""
    if not omitted and (whole := _whole(messages, limit)):
        return whole
    total = len(messages) + omitted
    room = limit - _size([{OMITTED_KEY: total}])
    count = _largest(
        lambda count: _size([_message(message, 0, 1) for message in messages[:count]]) <= room,
        min(len(messages), limit // SMALLEST_ITEM),
    )
    return _finish(_fit(messages[: max(count, 1)], room - 1), total)


def _whole(messages: list[ChatMessage], limit: int) -> str | None:
    least = sum(SMALLEST_ITEM + sum(len(part.text) for part in m.parts) for m in messages)
    if least > limit:
        return None
    data = _utf8([_message(message, limit, len(message.parts)) for message in messages])
    return data.decode() if len(data) <= limit else None


def _finish(kept: list[dict[str, Any]], total: int) -> str:
    if 0 < len(kept) < total:
        kept[0][OMITTED_KEY] = total - len(kept)
    return _utf8(kept).decode()


def _fit(messages: list[ChatMessage], room: int) -> list[dict[str, Any]]:
    """All the messages, with as many parts and then as much text as `room` takes; or none."""

    def shown(characters: int, parts: int) -> list[dict[str, Any]]:
        return [_message(message, characters, parts) for message in messages]

    def fits(characters: int, parts: int) -> bool:
        return _size(shown(characters, parts)) - len("[]") <= room

    most_parts = max((len(message.parts) for message in messages), default=0)
    parts = _largest(lambda parts: fits(0, parts), min(most_parts, room // SMALLEST_ITEM))
    longest = max((len(part.text) for m in messages for part in m.parts[:parts]), default=0)
    if longest <= room and fits(longest, most_parts):
        return shown(longest, most_parts)
    if not fits(0, parts):
        return []
    return shown(_largest(lambda characters: fits(characters, parts), min(longest, room)), parts)


def _largest(fits: Callable[[int], bool], most: int) -> int:
    """A number up to `most` that fits, within 1% of the largest; 0 if none does."""
    if most > 0 and fits(most):
        return most
    low, high = 0, most
    while high - low > max(1, low // 100):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _message(message: ChatMessage, characters: int, parts: int) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "role": message.role,
        "parts": [_part(part, characters) for part in message.parts[:parts]],
    }
    if message.finish_reason:
        shown["finish_reason"] = message.finish_reason
    return shown


def _part(part: MessagePart, characters: int) -> dict[str, Any]:
    cut = part.cut or len(part.text) > characters
    text = part.text[:characters] + CUT_MARK if cut else part.text
    shown: dict[str, Any] = {"type": part.kind}
    if part.call_id:
        shown["id"] = part.call_id
    if part.kind in (TEXT, REASONING):
        shown["content"] = text
    elif part.kind == TOOL_RESULT:
        shown["response"] = text
    elif part.kind == TOOL_CALL:
        shown["name"] = part.name
        shown["arguments"] = text if cut else _arguments(text)
    return shown


def _arguments(text: str) -> object:
    """An object, as the conventions prefer, unless the model wrote something else."""
    # Deep nesting is more than some back ends' parsers take.
    if not text.lstrip().startswith("{") or text.count("{") + text.count("[") > 100:
        return text
    try:
        arguments: object = json.loads(text)
        _encode(arguments)  # NaN and Infinity parse, but are not JSON.
    except ValueError:
        return text
    return arguments


def _utf8(value: object) -> bytes:
    # JSON from a client can hold half a surrogate pair, which UTF-8 cannot.
    return _encode(value).encode(errors="replace")


def _size(value: object) -> int:
    return len(_utf8(value))
