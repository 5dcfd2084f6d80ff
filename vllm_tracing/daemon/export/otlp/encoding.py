"""What the encoders share: odd values, and the caches that make them fast.

The SDK's encoder builds a protobuf object for every key and value. Most of our attributes recur
from request to request, so these encoders keep the finished bytes and join them.
"""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from vllm_tracing.daemon.export.otlp.model import Attributes

K = TypeVar("K")
Encode = Callable[[Any], bytes]

CACHE_ENTRIES = 512  # For each attribute.
_MOST_KEYS = 1024
_LONGEST_CACHED = 256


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
    return utf8(value if isinstance(value, str) else str(value)).decode()


def exportable(value: Any) -> Any:
    """Nested values as they would be exported."""
    if isinstance(value, dict):
        return {exportable(key): exportable(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [exportable(each) for each in value]
    return value and plain(value)


class AttributeEncoder:
    """Attributes as a run of `KeyValue`s.

    A format gives two functions of a key: one makes the encoder of any value under that key, and
    one a faster encoder of floats, which hardly ever recur.
    """

    def __init__(self, for_any: Callable[[str], Encode], for_floats: Callable[[str], Encode]):
        self._for_any, self._for_floats = for_any, for_floats
        # By key and then by type, as True == 1.
        self._encoders: dict[str, dict[type, Encode]] = {}

    def encode(self, attributes: Attributes) -> bytes:
        known, pairs = self._encoders, []
        for key, value in attributes.items():
            try:
                pairs.append(known[key][type(value)](value))
            except KeyError:
                pairs.append(self._learn(key, type(value))(value))
        return b"".join(pairs)

    def _learn(self, key: str, kind: type) -> Encode:
        if len(self._encoders) > _MOST_KEYS:
            self._encoders.clear()
        if key not in self._encoders:
            encode = self._for_any(key)
            one_word = Cache[str](lambda word: encode([word]))
            self._encoders[key] = {
                **{kind: Cache(encode).__getitem__ for kind in (str, int, bool)},
                float: self._for_floats(key),
                list: partial(_encode_list, encode, one_word),
                type(None): lambda _: b"",
                object: encode,
            }
        by_type = self._encoders[key]
        return by_type.setdefault(kind, by_type[object])


def _encode_list(encode: Encode, one_word: Cache[str], value: list[Any]) -> bytes:
    return one_word[value[0]] if len(value) == 1 and type(value[0]) is str else encode(value)
