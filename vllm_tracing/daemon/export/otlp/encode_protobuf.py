"""Spans in protobuf's wire format, written directly.

Each tag byte is `field_number << 3 | wire_type`, from OTLP's trace.proto and common.proto.
"""

import struct
from functools import partial
from typing import Any

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp.encoding import Cache, Encode, attribute_encoder, plain
from vllm_tracing.daemon.export.otlp.model import SCOPE_NAME, Attributes, Link, Span

_FIELD_1, _FIELD_2 = b"\x0a", b"\x12"  # Length-delimited, as all but the varints below are.
_STRING, _BOOL, _INT, _DOUBLE, _ARRAY = b"\x0a", b"\x10", b"\x18", b"\x21", b"\x2a"
_TRACE_STATE, _PARENT, _NAME = b"\x1a", b"\x22", b"\x2a"
_ATTRIBUTE, _EVENT, _LINK = b"\x4a", b"\x5a", b"\x6a"
_DROPPED_ATTRIBUTES, _DROPPED_EVENTS, _DROPPED_LINKS = b"\x50", b"\x60", b"\x70"
_EVENT_TIME, _EVENT_ATTRIBUTE, _EVENT_DROPPED_ATTRIBUTES = b"\x09", b"\x1a", b"\x20"
_STATUS_ERROR = b"\x7a\x02\x18\x02"

_double = struct.Struct("<d").pack
_fixed64 = struct.Struct("<Q").pack
_tagged_numbers = struct.Struct("<BBBQBQHI").pack
# Most lengths and counts are this small.
_SHORT = [bytes((n,) if n < 128 else (n & 127 | 128, n >> 7)) for n in range(4096)]
_CONTINUED = [bytes([n | 128]) for n in range(128)]


def _varint(number: int) -> bytes:
    if number < 4096:
        return _SHORT[number]
    return _CONTINUED[number & 127] + _varint(number >> 7)


def _field(tag: bytes, body: bytes) -> bytes:
    length = len(body)
    return tag + (_SHORT[length] if length < 4096 else _varint(length)) + body


def _text(tag: bytes, text: str) -> bytes:
    return _field(tag, plain(text).encode())


def _any_value(value: Any) -> bytes:
    kind = type(value := plain(value))
    if kind is str:
        return _field(_STRING, value.encode())
    if kind is int:
        return _INT + _varint(value if value >= 0 else value + 2**64)
    if kind is bool:
        return _BOOL + _varint(value)
    if kind is float:
        return _DOUBLE + _double(value)
    return _field(_ARRAY, b"".join([_field(_FIELD_1, _any_value(item)) for item in value]))


def _for_any(tag: bytes, key: str) -> Encode:
    # All that precedes a value depends only on its length.
    name = _text(_FIELD_1, key)
    heads = Cache(lambda size: _field(tag, name + _field(_FIELD_2, bytes(size)))[:-size])
    return lambda value: heads[len(body := _any_value(value))] + body


def _for_floats(tag: bytes, key: str) -> Encode:
    head = _for_any(tag, key)(0.0)[:-8]
    return partial(struct.Struct(f"<{len(head)}sd").pack, head)


def _ids(of: Span | Link) -> bytes:
    trace_id, span_id = of.trace_id, of.span_id
    # Ids of another length would shift every later field, and spoil the whole batch.
    if len(trace_id) != 32 or len(span_id) != 16:
        raise ValueError("an id has the wrong length")
    return bytes.fromhex(f"0a10{trace_id}1208{span_id}")


_resource_attributes, _span_attributes, _event_attributes = (
    attribute_encoder(partial(_for_any, tag), partial(_for_floats, tag))
    for tag in (_FIELD_1, _ATTRIBUTE, _EVENT_ATTRIBUTE)
)
_span_names = Cache(partial(_text, _NAME))
_event_heads = Cache(lambda name: _text(_FIELD_2, name) + _EVENT_TIME)
_SCOPE = _field(_FIELD_1, _text(_FIELD_1, SCOPE_NAME) + _text(_FIELD_2, __version__))


class ProtobufEncoder:
    def __init__(self, resource: Attributes) -> None:
        self._resource = _field(_FIELD_1, _resource_attributes(resource))

    def trace(self, spans: list[Span]) -> bytes:
        return b"".join(map(self._span, spans))

    def batch(self, traces: list[bytes]) -> bytes:
        """An `ExportTraceServiceRequest`."""
        size = len(_SCOPE) + sum(map(len, traces))
        head = self._resource + _FIELD_2 + _varint(size)
        # One join, as a batch is too large to copy for each message that holds it.
        return b"".join([_FIELD_1, _varint(len(head) + size), head, _SCOPE, *traces])

    def _span(self, span: Span) -> bytes:
        # The kind, the start, the end and the flags, each after its tag.
        numbers = 0x30, span.kind, 0x39, span.start_ns, 0x41, span.end_ns, 0x0185, span.flags()
        parts = [_ids(span), _span_names[span.name], _tagged_numbers(*numbers)]
        if span.parent_id:
            parts += _PARENT, _SHORT[len(span.parent_id) // 2], bytes.fromhex(span.parent_id)
        if span.trace_state:
            parts.append(_text(_TRACE_STATE, span.trace_state))
        if span.attributes:
            parts.append(_span_attributes(span.attributes))
        for event in span.events:
            body = _event_heads[event.name] + _fixed64(event.time_ns)
            if event.attributes:
                body += _event_attributes(event.attributes)
            if event.dropped_attributes:
                body += _EVENT_DROPPED_ATTRIBUTES + _varint(event.dropped_attributes)
            parts += _EVENT, _varint(len(body)), body
        for link in span.links:
            parts.append(_field(_LINK, _ids(link)))
        if dropped := span.dropped:
            parts += _DROPPED_ATTRIBUTES, _varint(dropped.attributes)
            parts += _DROPPED_EVENTS, _varint(dropped.events)
            parts += _DROPPED_LINKS, _varint(dropped.links)
        if span.failed:
            parts.append(_STATUS_ERROR)
        return _field(_FIELD_2, b"".join(parts))
