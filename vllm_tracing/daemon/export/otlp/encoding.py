"""What the encoders share: odd values, and the caches that make them fast.

The SDK's encoder builds a protobuf object for every key and value. Most of our attributes recur
from request to request, so these encoders keep the finished bytes and join them.
"""

import numbers
from collections.abc import Callable
from typing import Any, Protocol

from vllm_tracing.daemon.export.otlp.model import Attributes, Span

Encode = Callable[[Any], bytes]

CACHE_ENTRIES = 512  # For each attribute.
_LONGEST_CACHED = 256
_MOST_KEYS = 1024


class Encoder(Protocol):
    def trace(self, spans: list[Span]) -> bytes:
        """The bytes that wait in a queue."""

    def batch(self, traces: list[bytes]) -> bytes:
        """What the client sends."""


class Cache(dict[Any, bytes]):
    """Encodes on a miss. Starts afresh when full, which costs less than tracking use."""

    def __init__(self, encode: Encode) -> None:
        self._encode = encode

    def __missing__(self, key: Any) -> bytes:
        encoded = self._encode(key)
        if len(encoded) <= _LONGEST_CACHED:
            if len(self) >= CACHE_ENTRIES:
                self.clear()
            self[key] = encoded
        return encoded


def plain(value: Any) -> Any:
    """The nearest value that OTLP can hold: exactly a str, bool, int, float, or list of these."""
    kind = type(value)
    if (kind is str and value.isascii()) or kind is bool or kind is float:
        return value
    if kind is int or isinstance(value, numbers.Integral):
        whole = int(value)
        if -(2**63) <= whole < 2**63:
            return whole
        # str() refuses integers of thousands of digits.
        return str(whole) if whole.bit_length() < 2000 else hex(whole)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value if item is not None]
    # A lone surrogate becomes "?": a receiver would refuse the whole batch over it.
    return (value if isinstance(value, str) else str(value)).encode(errors="replace").decode()


def exportable(value: Any) -> Any:
    """Nested values as they would be exported."""
    if isinstance(value, dict):
        return {exportable(key): exportable(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [exportable(each) for each in value]
    return value and plain(value)


def attribute_encoder(
    for_any: Callable[[str], Encode], for_floats: Callable[[str], Encode]
) -> Callable[[Attributes], bytes]:
    """Attributes as a run of `KeyValue`s.

    A format gives two functions of a key: one makes the encoder of any value under that key, and
    one a faster encoder of floats, which hardly ever recur.
    """
    known: dict[str, dict[type, Encode]] = {}  # By key and then by type, as True == 1.

    def learn(key: str, kind: type) -> Encode:
        if len(known) > _MOST_KEYS:
            known.clear()
        if kind not in (by_type := known.setdefault(key, {})):
            by_type[kind] = for_floats(key) if kind is float else _cached(for_any(key), kind)
        return by_type[kind]

    def encode(attributes: Attributes) -> bytes:
        try:
            return b"".join([known[key][type(value)](value) for key, value in attributes.items()])
        except KeyError:
            return b"".join([learn(key, type(value))(value) for key, value in attributes.items()])

    return encode


def _cached(encode: Encode, kind: type) -> Encode:
    if kind in (str, int, bool):
        return Cache(encode).__getitem__
    if kind is list:  # Most hold one word, such as a finish reason.
        words = Cache(lambda word: encode([word]))
        return lambda v: words[v[0]] if len(v) == 1 and type(v[0]) is str else encode(v)
    return lambda value: b"" if value is None else encode(value)
