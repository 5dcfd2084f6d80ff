"""Spans in OTLP JSON: hex ids, numbers for enums, 64-bit integers as strings. ASCII only."""

import json
import math
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii

import msgspec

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
from vllm_tracing.daemon.export.otlp.model import Attributes, Event, Link, Span
from vllm_tracing.daemon.export.otlp.otel_settings import Limits
from vllm_tracing.daemon.export.otlp.resource import SCOPE_NAME

# Several times faster than repr().
_number = msgspec.json.Encoder().encode


def _string(text: str) -> bytes:
    return encode_basestring_ascii(text if text.isascii() else utf8(text).decode()).encode()


def _any_value(value: Plain) -> bytes:
    if isinstance(value, str):
        return b'{"stringValue":%b}' % _string(value)
    if isinstance(value, bool):
        return b'{"boolValue":true}' if value else b'{"boolValue":false}'
    if isinstance(value, int):
        return b'{"intValue":"%d"}' % value
    if isinstance(value, float):
        if math.isfinite(value):
            return b'{"doubleValue":%b}' % _number(value)
        return b'{"doubleValue":"%b"}' % json.dumps(value).encode()  # "NaN" or "Infinity".
    return b'{"arrayValue":{"values":[%b]}}' % b",".join(map(_any_value, value))


def _ids(of: Span | Link) -> bytes:
    trace_id, span_id = of.trace_id, of.span_id
    if len(trace_id) != 32 or len(span_id) != 16 or not (trace_id + span_id).isalnum():
        raise ValueError("an id is malformed")
    return f'{{"traceId":"{trace_id}","spanId":"{span_id}"'.encode()


def _attributes(pairs: list[bytes], dropped: int) -> bytes:
    listed = b',"attributes":[%b]' % b",".join(pairs)
    return b'%b,"droppedAttributesCount":%d' % (listed, dropped) if dropped else listed


class JsonEncoder(SpanEncoder):
    separator = b","

    def __init__(self, resource: Attributes, limits: Limits) -> None:
        super().__init__(limits)
        self._strings = Cache(_string)
        pairs, _ = AttributeEncoder(self, len(resource))(resource)
        self._head = (
            b'{"resourceSpans":[{"resource":{"attributes":[%b]},'
            b'"scopeSpans":[{"scope":{"name":%b,"version":%b},"spans":['
        ) % (b",".join(pairs), _string(SCOPE_NAME), _string(__version__))

    def pair(self, key: str, value: Plain) -> bytes:
        return b'{"key":%b,"value":%b}' % (self._strings[key], _any_value(value))

    def float_encoder(self, key: str) -> Callable[[float], bytes]:
        head = b'{"key":%b,"value":{"doubleValue":' % self._strings[key]

        def encode(value: float) -> bytes:
            return head + _number(value) + b"}}" if math.isfinite(value) else self.pair(key, value)

        return encode

    def span(self, span: Span) -> bytes:
        parts = [_ids(span)]
        if span.parent_id:
            parts += b',"parentSpanId":', _string(span.parent_id)
        if span.trace_state:
            parts += b',"traceState":', _string(span.trace_state)
        flags = REMOTE_FLAGS if span.parent_is_remote else LOCAL_FLAGS
        if span.random_trace_id:
            flags |= RANDOM_FLAG
        parts.append(
            b',"flags":%d,"name":%b,"kind":%d,"startTimeUnixNano":"%d","endTimeUnixNano":"%d"'
            % (flags, self._strings[span.name], span.kind, span.start_ns, span.end_ns)
        )
        if span.attributes:
            parts.append(_attributes(*self._span_attributes(span.attributes)))
        if span.events:
            events = [self._event(event) for event in kept_events(span.events, self._limits.events)]
            parts.append(b',"events":[%b]' % b",".join(events))
            if dropped := len(span.events) - len(events):
                parts.append(b',"droppedEventsCount":%d' % dropped)
        if span.links:
            links = [_ids(link) + b"}" for link in span.links[: self._limits.links]]
            parts.append(b',"links":[%b]' % b",".join(links))
            if dropped := len(span.links) - len(links):
                parts.append(b',"droppedLinksCount":%d' % dropped)
        parts.append(b',"status":{"code":2}}' if span.failed else b"}")
        return b"".join(parts)

    def _event(self, event: Event) -> bytes:
        listed = _attributes(*self._event_attributes(event.attributes)) if event.attributes else b""
        name = self._strings[event.name]
        return b'{"timeUnixNano":"%d","name":%b%b}' % (event.time_ns, name, listed)

    def request(self, fragments: Sequence[bytes]) -> bytes:
        return b"%b%b]}]}]}" % (self._head, b",".join(fragments))

    def lines(self, traces: Sequence[bytes]) -> bytes:
        """The format of the trace file: one request on each line, for each encoded trace."""
        return b"".join([b"%b%b]}]}]}\n" % (self._head, trace) for trace in traces])
