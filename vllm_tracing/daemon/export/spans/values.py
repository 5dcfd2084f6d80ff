"""What the builders of spans have in common."""

import random
from typing import Any

from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.schema.attributes import Spanned, to_attributes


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
