"""What the builders of spans have in common."""

import random
from collections.abc import Iterable
from typing import Any

from vllm_tracing.daemon.export.otlp.model import Link, Span
from vllm_tracing.schema.attributes import Spanned, to_attributes
from vllm_tracing.schema.records import NO_SPAN, REQUEST_SPAN_ID, TRACE_ID

MAX_CORES = 128


def new_id(size: int = 8) -> str:
    return random.getrandbits(8 * size).to_bytes(size, "big").hex()


def new_trace() -> tuple[str, str, str]:
    """The trace id, span id and parent id of a span that begins a trace."""
    return new_id(16), new_id(), ""


def span_of(item: Spanned, name: str | None = None, **more: Any) -> Span:
    return Span(
        item.trace_id,
        item.span_id,
        item.parent_id,
        name or item.span_name,
        item.start_ns,
        item.end_ns,
        to_attributes(item),
        **more,
    )


def seconds(end: int | None, start: int | None = 0) -> float | None:
    if end is None or start is None:
        return None
    return (end - start) / 1e9 if end > start else 0.0


def links_to(keys: Iterable[str]) -> list[Link]:
    """To the `llm_request` of each of these join keys or request keys, if it has one."""
    links = dict.fromkeys(Link(key[TRACE_ID], key[REQUEST_SPAN_ID]) for key in keys)
    return [link for link in links if link.span_id != NO_SPAN]
