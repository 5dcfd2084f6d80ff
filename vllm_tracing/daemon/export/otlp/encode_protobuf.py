"""Spans in protobuf's wire format, written directly.

Each tag byte is `field_number << 3 | wire_type`, from OTLP's trace.proto and common.proto.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp.encoding import (
    LOCAL_FLAGS,
    RANDOM_FLAG,
    REMOTE_FLAGS,
    AttributeEncoder,
    Cache,
    Plain,
    SpanEncoder,
    kept_events,
    utf8,
)
from vllm_tracing.daemon.export.otlp.model import Attributes, Link, Span
from vllm_tracing.daemon.export.otlp.otel_settings import Limits
from vllm_tracing.daemon.export.otlp.resource import SCOPE_NAME

_FIELD_1, _FIELD_2 = b"\x0a", b"\x12"  # Length-delimited, as all but the varints below are.
_STRING, _BOOL, _INT, _DOUBLE, _ARRAY = b"\x0a", b"\x10", b"\x18", b"\x21", b"\x2a"
_TRACE_STATE, _PARENT, _NAME = b"\x1a", b"\x22", b"\x2a"
_ATTRIBUTE, _EVENT, _LINK = b"\x4a", b"\x5a", b"\x6a"
_DROPPED_ATTRIBUTES, _DROPPED_EVENTS, _DROPPED_LINKS = b"\x50", b"\x60", b"\x70"
_EVENT_ATTRIBUTE, _EVENT_DROPPED_ATTRIBUTES = b"\x1a", b"\x20"
_STATUS_ERROR = b"\x7a\x02\x18\x02"

_double = struct.Struct("<d").pack
_tagged_time = struct.Struct("<BQ").pack
_tagged_numbers = struct.Struct("<BBBQBQ2sI").pack
# Most lengths and counts are this small.
_SHORT = [bytes((n,) if n < 128 else (n & 127 | 128, n >> 7)) for n in range(4096)]


def _varint(number: int) -> bytes:
    if number < 4096:
        return _SHORT[number]
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _field(tag: bytes, body: bytes) -> bytes:
    length = len(body)
    return tag + (_SHORT[length] if length < 4096 else _varint(length)) + body


def _any_value(value: Plain) -> bytes:
    if isinstance(value, str):
        return _field(_STRING, utf8(value))
    if isinstance(value, bool):
        return _BOOL + _SHORT[value]
    if isinstance(value, int):
        return _INT + _varint(value & 0xFFFF_FFFF_FFFF_FFFF)
    if isinstance(value, float):
        return _DOUBLE + _double(value)
    return _field(_ARRAY, b"".join([_field(_FIELD_1, _any_value(item)) for item in value]))


def _ids(of: Span | Link) -> bytes:
    trace_id, span_id = of.trace_id, of.span_id
    # Ids of another length would shift every later field, and spoil the whole batch.
    if len(trace_id) != 32 or len(span_id) != 16:
        raise ValueError("an id has the wrong length")
    return bytes.fromhex(f"0a10{trace_id}1208{span_id}")


class ProtobufEncoder(SpanEncoder):
    """A pair carries its length but no tag, as the tag depends on the message that holds it."""

    separator = b""

    def __init__(self, resource: Attributes, limits: Limits) -> None:
        super().__init__(limits)
        self._keys = Cache[str](lambda key: _field(_FIELD_1, utf8(key)))
        self._span_names = Cache[str](lambda name: _field(_NAME, utf8(name)))
        self._event_names = Cache[str](lambda name: _field(_FIELD_2, utf8(name)))
        pairs, _ = AttributeEncoder(self, len(resource))(resource)
        self._resource = _field(_FIELD_1, _FIELD_1.join([b"", *pairs]))
        scope = _field(_FIELD_1, utf8(SCOPE_NAME)) + _field(_FIELD_2, utf8(__version__))
        self._scope = _field(_FIELD_1, scope)

    def pair(self, key: str, value: Plain) -> bytes:
        return _field(b"", self._keys[key] + _field(_FIELD_2, _any_value(value)))

    def float_encoder(self, key: str) -> Callable[[float], bytes]:
        head = self.pair(key, 0.0)[:-8]
        return partial(struct.Struct(f"<{len(head)}sd").pack, head)

    def span(self, span: Span) -> bytes:
        flags = REMOTE_FLAGS if span.parent_is_remote else LOCAL_FLAGS
        if span.random_trace_id:
            flags |= RANDOM_FLAG
        parts = [
            _ids(span),
            self._span_names[span.name],
            _tagged_numbers(
                0x30, span.kind, 0x39, span.start_ns, 0x41, span.end_ns, b"\x85\x01", flags
            ),
        ]
        if span.parent_id:
            parts.append(_field(_PARENT, bytes.fromhex(span.parent_id)))
        if span.trace_state:
            parts.append(_field(_TRACE_STATE, utf8(span.trace_state)))
        if span.attributes:
            pairs, dropped = self._span_attributes(span.attributes)
            if pairs:
                parts += _ATTRIBUTE, _ATTRIBUTE.join(pairs)
            if dropped:
                parts += _DROPPED_ATTRIBUTES, _varint(dropped)
        if span.events:
            events, names = kept_events(span.events, self._limits.events), self._event_names
            for event in events:
                body = _tagged_time(0x09, event.time_ns) + names[event.name]
                if event.attributes:
                    pairs, dropped = self._event_attributes(event.attributes)
                    body = _EVENT_ATTRIBUTE.join([body, *pairs])
                    if dropped:
                        body += _EVENT_DROPPED_ATTRIBUTES + _varint(dropped)
                parts += _EVENT, _varint(len(body)), body
            if dropped := len(span.events) - len(events):
                parts += _DROPPED_EVENTS, _varint(dropped)
        if span.links:
            links = span.links[: self._limits.links]
            parts += [_field(_LINK, _ids(link)) for link in links]
            if dropped := len(span.links) - len(links):
                parts += _DROPPED_LINKS, _varint(dropped)
        if span.failed:
            parts.append(_STATUS_ERROR)
        return _field(_FIELD_2, b"".join(parts))

    def request(self, fragments: Sequence[bytes]) -> bytes:
        scope_spans = b"".join([self._scope, *fragments])
        return _field(_FIELD_1, self._resource + _field(_FIELD_2, scope_spans))
