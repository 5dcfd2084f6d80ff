"""Captured prompts and outputs, as the GenAI conventions' message lists.

Every result is valid JSON of at most `limit` UTF-8 bytes. Media is named, never copied, and
token ids are never decoded. Standard library only.
"""

from collections.abc import Iterable

from vllm_tracing.schema.messages.encoding import encode_input, encode_output
from vllm_tracing.schema.messages.model import (
    ChatMessage,
    conversation,
    finish_reason,
    items,
    message,
    text_parts,
)


def prompt_messages(text: str, limit: int) -> str:
    """A plain prompt, as one user message."""
    return encode_input([ChatMessage("user", text_parts(text))], limit)


def chat_messages(messages: object, limit: int) -> str:
    """A conversation in any form that `LLM.chat` or the chat routes accept."""
    latest, omitted = conversation(items(messages), limit, message)
    return encode_input(latest, limit, omitted)


def output_messages(choices: Iterable[tuple[str, str | None]], limit: int) -> str:
    """One assistant message for each text and finish reason. No reason means it was cut off."""
    return encode_output(
        [ChatMessage("assistant", text_parts(text), finish_reason(why)) for text, why in choices],
        limit,
    )
