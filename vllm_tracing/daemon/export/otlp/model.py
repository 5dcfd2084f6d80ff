"""Finished spans as plain values, which every encoder reads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

Value = str | bool | int | float | Sequence[str]
# A None value means "unknown": encoders leave the attribute out.
if TYPE_CHECKING:
    Attributes = dict[str, Value | None]
else:  # The recorder must give back whatever it was given.
    Attributes = dict[str, Any]

SCOPE_NAME = "vllm_tracing"
# OTLP's numbers.
KIND_INTERNAL = 1
KIND_SERVER = 2
# W3C's flag by which a caller says that its trace id is random.
RANDOM_FLAG = 0x02


class _Frozen(Struct, frozen=True, array_like=True, gc=False):
    """Copy one with `msgspec.structs.replace`."""


class Event(_Frozen, frozen=True):
    name: str
    time_ns: int
    attributes: Attributes
    dropped_attributes: int = 0


class Link(_Frozen, frozen=True):
    trace_id: str
    span_id: str


class Withheld(_Frozen, frozen=True):
    """What only trace files and dumps get of a span."""

    attributes: Attributes  # What any other destination gets in their place.
    links: Sequence[Link] = ()


class Dropped(_Frozen, frozen=True):
    """How many of a span's parts went over the limits."""

    attributes: int = 0
    events: int = 0
    links: int = 0


class Span(_Frozen, frozen=True):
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
    random_trace_id: bool = False
    withheld: Withheld | None = None
    dropped: Dropped | None = None

    def flags(self) -> int:
        # 0x1 is W3C's "sampled". OTLP adds 0x100, "it is known whether the parent is remote", and
        # 0x200, "the parent is remote".
        flags = 0x301 if self.parent_is_remote else 0x101
        return flags | RANDOM_FLAG if self.random_trace_id else flags

    def for_back_ends(self) -> "Span":
        if self.withheld is None:
            return self
        # A span processor may have removed some.
        instead = {k: v for k, v in self.withheld.attributes.items() if k in self.attributes}
        links = [link for link in self.links if link not in self.withheld.links]
        return replace(self, attributes=self.attributes | instead, links=links)
