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

# OTLP's numbers.
KIND_INTERNAL = 1
KIND_SERVER = 2


class _Value(Struct, frozen=True, array_like=True, gc=False):
    """Copy one with `msgspec.structs.replace`."""


class Event(_Value, frozen=True):
    name: str
    time_ns: int
    attributes: Attributes


class Link(_Value, frozen=True):
    trace_id: str
    span_id: str


class Withheld(_Value, frozen=True):
    """What only trace files and dumps get of a span."""

    attributes: Attributes  # What any other destination gets in their place.
    links: Sequence[Link] = ()


class Span(_Value, frozen=True):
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
    withheld: Withheld | None = None

    def for_back_ends(self) -> "Span":
        if self.withheld is None:
            return self
        # A span processor may have removed some.
        instead = {k: v for k, v in self.withheld.attributes.items() if k in self.attributes}
        links = [link for link in self.links if link not in self.withheld.links]
        return replace(self, attributes=self.attributes | instead, links=links)
