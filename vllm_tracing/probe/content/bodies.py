"""The messages in a whole JSON request or response, whichever API it belongs to."""

import json
from typing import Any

from vllm_tracing.schema.messages.model import (
    TOOL_CALL,
    ChatMessage,
    MessagePart,
    content_parts,
    conversation,
    finish_reason,
    first_items,
    get,
    items,
    label,
    message,
    text_parts,
)

# Completions, Responses and embeddings, then the scoring and reranking routes.
_TEXT_FIELDS = "prompt input query queries text_1 data_1 documents text_2 data_2 items".split()


def parse_object(data: bytes | bytearray) -> dict[str, Any] | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def request_messages(body: dict[str, Any], limit: int) -> tuple[list[ChatMessage], int]:
    """The latest messages, and how many before them could not have fitted."""
    system = content_parts(get(body, "system", "instructions"), limit)
    sources = [([ChatMessage("system", system)] if system else [], 0)]
    sources.append(conversation(items(body.get("messages")), limit, message))
    for field in _TEXT_FIELDS:
        entries = items(value := body.get(field)) or [value]
        if not isinstance(entries[0], int | list):  # Token ids are not even walked through.
            sources.append(conversation(entries, limit, _input))
    messages: list[ChatMessage] = []
    omitted = 0
    for found, before in sources:
        if before:  # These fill the room, so nothing earlier will be shown.
            omitted, messages = omitted + len(messages) + before, []
        messages += found
    return messages, omitted


def _input(entry: object, limit: int) -> ChatMessage | None:
    if isinstance(entry, str):
        return ChatMessage("user", text_parts(entry))
    if not isinstance(entry, dict):
        return None
    if "role" in entry or "type" in entry:
        return message(entry, limit)
    parts = content_parts(entry.get("content"), limit)
    return ChatMessage("user", parts) if parts else None


def response_messages(body: dict[str, Any], limit: int) -> tuple[list[ChatMessage], int]:
    """One message for each of the first choices, and how many more there are.

    An error has none, and neither has a call that goes on in the background.
    """
    if "choices" in body:
        messages = [_choice(choice, limit) for choice in first_items(body["choices"], limit)]
        return messages, len(items(body["choices"])) - len(messages)
    if body.get("type") == "message":
        parts = content_parts(body.get("content"), limit)
        return [ChatMessage("assistant", parts, finish_reason(body.get("stop_reason")))], 0
    output, _ = conversation(items(body.get("output")), limit, message)
    parts = [part for item in output for part in item.parts]
    return [ChatMessage("assistant", parts, status_reason(body, parts))] if parts else [], 0


def _choice(choice: object, limit: int) -> ChatMessage:
    chat = message(get(choice, "message"), limit)
    parts = chat.parts if chat else text_parts(get(choice, "text"))
    return ChatMessage("assistant", parts, finish_reason(get(choice, "finish_reason")))


def status_reason(response: object, parts: list[MessagePart]) -> str:
    """The Responses API has a status in place of a finish reason."""
    reason = finish_reason(get(response, "status"))
    if label(get(get(response, "incomplete_details"), "reason")) == "content_filter":
        return "content_filter"
    return TOOL_CALL if reason == "stop" and parts and parts[-1].kind == TOOL_CALL else reason
