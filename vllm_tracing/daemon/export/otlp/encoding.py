"""What the two span encoders share: limits, odd values, and the caches that make them fast.

The SDK's encoder builds a protobuf object for every key and value. Most of our attributes recur
from request to request, so these encoders keep the finished bytes and join them.
"""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import Any, TypeVar

from vllm_tracing.daemon.export.otlp.model import Attributes, Event, Span
from vllm_tracing.daemon.export.otlp.otel_settings import Limits
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.request_log import PREFIX as LOG_PREFIX

K = TypeVar("K")
Plain = str | bool | int | float | list["Plain"]

_Encode = Callable[[Any], bytes]

CACHE_ENTRIES = 512  # For each attribute.
_MOST_PLANS = 1024
_LONGEST_CACHED = 256
# Cut short, these would no longer be JSON. They are made to fit where they are captured.
JSON_VALUED = name_of(Request, "input_messages"), name_of(Request, "output_messages")
# A span's flags. 0x1 is W3C's "sampled". OTLP adds 0x100, "it is known whether the parent is
# remote", and 0x200, "the parent is remote".
LOCAL_FLAGS, REMOTE_FLAGS = 0x101, 0x301
RANDOM_FLAG = 0x02


class Cache(dict[K, bytes]):
    """Encodes on a miss. Starts afresh when full, which costs less than tracking use."""

    def __init__(self, encode: Callable[[K], bytes]) -> None:
        self._encode = encode

    def __missing__(self, key: K) -> bytes:
        encoded = self._encode(key)
        if len(encoded) <= _LONGEST_CACHED:
            if len(self) >= CACHE_ENTRIES:
                self.clear()
            self[key] = encoded
        return encoded


def utf8(text: str) -> bytes:
    """A lone surrogate becomes "?": a receiver would refuse the whole batch over it."""
    return text.encode("utf-8", "replace")


def plain(value: Any, length_limit: int | None = None) -> Plain:
    """The nearest value that OTLP can hold."""
    if isinstance(value, str):
        return value[:length_limit]
    if isinstance(value, bool):
        return value
    if isinstance(value, (int, numbers.Integral)):
        whole = int(value)
        if -(2**63) <= whole < 2**63:
            return whole
        # str() refuses integers of thousands of digits.
        return (str(whole) if whole.bit_length() < 2000 else hex(whole))[:length_limit]
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, (list, tuple)):
        return [plain(item, length_limit) for item in value if item is not None]
    return str(value)[:length_limit]


def exportable(value: Any) -> Any:
    """Nested values as they would be exported."""
    if isinstance(value, dict):
        return {exportable(key): exportable(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [exportable(each) for each in value]
    return utf8(value).decode() if isinstance(value, str) else value and plain(value)


def kept_events(events: Sequence[Event], limit: int) -> Sequence[Event]:
    """Over the limit, the middle goes: the two ends show how a request began and ended."""
    if len(events) <= limit:
        return events
    return [*events[: limit // 2], *events[len(events) - (limit + 1) // 2 :]]


class AttributeEncoder:
    """Encodes each attribute as one `KeyValue`, within the limits."""

    def __init__(
        self, encoder: "SpanEncoder", count_limit: int, length_limit: int | None = None
    ) -> None:
        self._pair = encoder.pair
        self._count_limit, self._length_limit = count_limit, length_limit
        self._one_word = Cache[tuple[str, str]](lambda item: self._encode(item[0], [item[1]]))
        self._float_for = encoder.float_encoder
        self._plans: dict[tuple[Any, ...], list[_Encode]] = {}
        self._encoders: dict[tuple[str, type], _Encode] = {}

    def __call__(self, attributes: Attributes) -> tuple[list[bytes], int]:
        """The encoded attributes, and how many were dropped."""
        values = attributes.values()
        shape = (*attributes, *map(type, values))  # Spans share a few of these.
        if (plan := self._plans.get(shape)) is None:
            if len(self._plans) >= _MOST_PLANS or len(self._encoders) >= _MOST_PLANS:
                self._plans, self._encoders = {}, {}
            plan = self._plans[shape] = list(map(self._encoder, attributes, map(type, values)))
        pairs = [encode(value) for encode, value in zip(plan, values)]  # noqa: B905
        if len(pairs) <= self._count_limit and all(pairs):
            return pairs, 0
        kept = list(filter(None, pairs))[: self._count_limit]
        return kept, sum([value is not None for value in values]) - len(kept)

    def _encoder(self, key: str, kind: type) -> _Encode:
        """True == 1, so each type has its own."""
        if (key, kind) not in self._encoders:
            encode: _Encode = partial(self._encode, key)
            if kind is float:
                encode = self._float_for(key)
            elif kind in (str, int, bool, NoneType):
                encode = Cache(encode).__getitem__
            elif kind is list:
                encode = partial(self._encode_list, key)
            self._encoders[key, kind] = encode
        return self._encoders[key, kind]

    def _encode_list(self, key: str, value: list[Any]) -> bytes:
        is_one_word = len(value) == 1 and type(value[0]) is str
        return self._one_word[key, value[0]] if is_one_word else self._encode(key, value)

    def _encode(self, key: str, value: Any) -> bytes:
        """Empty if it is unknown, or must be dropped."""
        if value is None:
            return b""
        if type(value) is str and self._length_limit is None:
            return self._pair(key, value)
        # The request log is no text for a person, and would be useless if cut.
        limited = plain(value, None if key.startswith(LOG_PREFIX) else self._length_limit)
        if key in JSON_VALUED and isinstance(value, str) and limited != value:
            return b""
        return self._pair(key, limited)


class SpanEncoder(ABC):
    """Spans to fragments, and fragments to an `ExportTraceServiceRequest`."""

    # What goes between two fragments. Joined fragments are again a fragment.
    separator: bytes

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._span_attributes = AttributeEncoder(
            self, limits.span_attributes, limits.span_value_length
        )
        self._event_attributes = AttributeEncoder(
            self, limits.event_attributes, limits.event_value_length
        )

    @abstractmethod
    def pair(self, key: str, value: Plain) -> bytes: ...

    @abstractmethod
    def float_encoder(self, key: str) -> Callable[[float], bytes]: ...

    @abstractmethod
    def span(self, span: Span) -> bytes: ...

    @abstractmethod
    def request(self, fragments: Sequence[bytes]) -> bytes: ...
