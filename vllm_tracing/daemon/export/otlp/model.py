"""Finished spans as plain values, which every encoder reads."""

from collections.abc import Sequence
from typing import NamedTuple

Value = str | bool | int | float | Sequence[str]
# A None value means "unknown": encoders leave the attribute out.
Attributes = dict[str, Value | None]

# OTLP's numbers.
KIND_INTERNAL = 1
KIND_SERVER = 2


class Event(NamedTuple):
    name: str
    time_ns: int
    attributes: Attributes


class Link(NamedTuple):
    trace_id: str
    span_id: str


class Span(NamedTuple):
    """Ids are lower-case hex, times are Unix nanoseconds, and a root's `parent_id` is ''."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    events: Sequence[Event] = ()
    links: Sequence[Link] = ()
    kind: int = KIND_INTERNAL
    failed: bool = False
    trace_state: str = ""
    parent_is_remote: bool = False
    # The W3C flag by which the caller says that its trace id is random.
    random_trace_id: bool = False
    # Written to trace files and dumps only. No other destination, and no plug-in, sees these.
    file_attributes: Attributes | None = None
