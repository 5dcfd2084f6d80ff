"""Spans in OTLP JSON: hex ids, numbers for enums, 64-bit integers as strings. ASCII only."""

import json
import math
from json.encoder import encode_basestring_ascii
from typing import Any

import msgspec

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp.encoding import Cache, Encode, attribute_encoder, plain
from vllm_tracing.daemon.export.otlp.model import SCOPE_NAME, Attributes, Event, Link, Span

# Several times faster than repr().
_number = msgspec.json.Encoder().encode
_DROPPED = b',"droppedAttributesCount":%d,"droppedEventsCount":%d,"droppedLinksCount":%d'


def _string(text: str) -> bytes:
    return encode_basestring_ascii(plain(text)).encode()


def _any_value(value: Any) -> bytes:
    kind = type(value := plain(value))
    if kind is str:
        return b'{"stringValue":%b}' % _string(value)
    if kind is int:
        return b'{"intValue":"%d"}' % value
    if kind is bool:
        return b'{"boolValue":%b}' % _number(value)
    if kind is float:
        if math.isfinite(value):
            return b'{"doubleValue":%b}' % _number(value)
        return b'{"doubleValue":"%b"}' % json.dumps(value).encode()  # "NaN" or "Infinity".
    return b'{"arrayValue":{"values":[%b]}}' % b",".join(map(_any_value, value))


def _for_any(key: str) -> Encode:
    """Each pair begins with its comma."""
    head = b',{"key":%b,"value":' % _string(key)
    return lambda value: head + _any_value(value) + b"}"


def _for_floats(key: str) -> Encode:
    head, slow = b',{"key":%b,"value":{"doubleValue":' % _string(key), _for_any(key)
    return lambda value: head + _number(value) + b"}}" if math.isfinite(value) else slow(value)


def _ids(of: Span | Link) -> bytes:
    trace_id, span_id = of.trace_id, of.span_id
    if len(trace_id) != 32 or len(span_id) != 16 or not (trace_id + span_id).isalnum():
        raise ValueError("an id is malformed")
    return f'{{"traceId":"{trace_id}","spanId":"{span_id}"'.encode()


_pairs, _names = attribute_encoder(_for_any, _for_floats), Cache(_string)


def key_values(attributes: Attributes) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % _pairs(attributes)[1:])


class JsonEncoder:
    def __init__(self, resource: Attributes) -> None:
        self._head = (
            b'{"resourceSpans":[{"resource":{"attributes":[%b]},'
            b'"scopeSpans":[{"scope":{"name":%b,"version":%b},"spans":['
        ) % (_pairs(resource)[1:], _string(SCOPE_NAME), _string(__version__))

    def trace(self, spans: list[Span]) -> bytes:
        return b",".join(map(self._span, spans))

    def batch(self, traces: list[bytes]) -> bytes:
        """An `ExportTraceServiceRequest`."""
        return b"%b%b]}]}]}" % (self._head, b",".join(traces))

    def _span(self, span: Span) -> bytes:
        parts = [_ids(span)]
        if span.parent_id:
            parts += b',"parentSpanId":', _string(span.parent_id)
        if span.trace_state:
            parts += b',"traceState":', _string(span.trace_state)
        parts.append(
            b',"flags":%d,"name":%b,"kind":%d,"startTimeUnixNano":"%d","endTimeUnixNano":"%d"'
            % (span.flags(), _names[span.name], span.kind, span.start_ns, span.end_ns)
        )
        if span.attributes:
            parts.append(b',"attributes":[%b]' % _pairs(span.attributes)[1:])
        if span.events:
            parts.append(b',"events":[%b]' % b",".join(map(self._event, span.events)))
        if span.links:
            parts.append(b',"links":[%b}]' % b"},".join(map(_ids, span.links)))
        if span.dropped:
            parts.append(_DROPPED % msgspec.structs.astuple(span.dropped))
        parts.append(b',"status":{"code":2}}' if span.failed else b"}")
        return b"".join(parts)

    def _event(self, event: Event) -> bytes:
        text = b'{"timeUnixNano":"%d","name":%b' % (event.time_ns, _names[event.name])
        if event.attributes:
            text += b',"attributes":[%b]' % _pairs(event.attributes)[1:]
        if event.dropped_attributes:
            text += b',"droppedAttributesCount":%d' % event.dropped_attributes
        return text + b"}"


class JsonLinesEncoder(JsonEncoder):
    """The format of the trace file: one request on each line, for each trace."""

    def batch(self, traces: list[bytes]) -> bytes:
        return b"".join([JsonEncoder.batch(self, [trace]) + b"\n" for trace in traces])
