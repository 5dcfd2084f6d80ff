"""Our spans as the OpenTelemetry SDK's objects, and back."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import astuple, replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.encoding import (
    JSON_VALUED,
    RANDOM_FLAG,
    kept_events,
    plain,
    utf8,
)
from vllm_tracing.daemon.export.otlp.model import Attributes, Event, Link, Span
from vllm_tracing.daemon.export.otlp.resource import SCOPE_NAME

_UNSET = sdk.SpanLimits.UNSET
# Limits apply after the processor, in each destination's encoding.
_NO_LIMITS = sdk.SpanLimits(*[_UNSET] * 8)


def kind_of(span: Span) -> trace.SpanKind:
    return trace.SpanKind(span.kind - 1)  # OTLP numbers the kinds from 1, and the API from 0.


def known(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def parent_context(span: Span) -> Context:
    """A context that holds the span's parent and nothing else."""
    parent = _parent(span)
    empty = Context()
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), empty) if parent else empty


def _span_context(
    span: Span, span_id: str, *, is_remote: bool = False, sampled: bool = True
) -> trace.SpanContext:
    return trace.SpanContext(
        int(span.trace_id, 16),
        int(span_id, 16),
        is_remote,
        trace.TraceFlags(trace.TraceFlags.SAMPLED * sampled | RANDOM_FLAG * span.random_trace_id),
        trace.TraceState.from_header([span.trace_state]) if span.trace_state else None,
    )


def _parent(span: Span) -> trace.SpanContext | None:
    if not span.parent_id:
        return None
    return _span_context(span, span.parent_id, is_remote=span.parent_is_remote)


def _link(link: Link) -> trace.Link:
    return trace.Link(trace.SpanContext(int(link.trace_id, 16), int(link.span_id, 16), False))


def _status(span: Span) -> trace.Status:
    return trace.Status(trace.StatusCode.ERROR if span.failed else trace.StatusCode.UNSET)


def _encodable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_encodable, value))
    return utf8(value).decode() if isinstance(value, str) else value


def _limited(attributes: Attributes, count: int, length: int | None) -> tuple[dict[str, Any], int]:
    """The attributes within the limits, and how many went, by the rules of our own encoders."""
    given = known(attributes)
    kept: dict[str, Any] = {}
    for key, value in given.items():
        cut = plain(value, length)
        if len(kept) < count and not (
            key in JSON_VALUED and isinstance(value, str) and cut != value
        ):
            kept[_encodable(key)] = _encodable(cut)
    return kept, len(given) - len(kept)


class _FinishedEvent(sdk.Event):
    dropped_attributes = 0


class _FinishedSpan(sdk.ReadableSpan):
    """The SDK counts drops in its own bounded containers. Ours were counted beforehand."""

    dropped_attributes = dropped_events = dropped_links = 0


class EditableSpan(sdk.Span):
    """What a span processor gets. Unlike the SDK's own, it can still be changed in `on_end`."""

    _attributes: Any

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            self.set_attribute(key, value)

    def set_attribute(self, key: str, value: Any) -> None:
        self._attributes[key] = value

    def update_name(self, name: str) -> None:
        self._name = name

    def finish(self, end_time: int) -> None:
        self._end_time = end_time


class Converter:
    def __init__(self, resource: Attributes) -> None:
        self._resource = Resource(known(resource))
        self._scope = InstrumentationScope(SCOPE_NAME, __version__)
        self._limits = otel.limits()

    def readable(self, span: Span) -> sdk.ReadableSpan:
        """For an exporter: within the limits on attributes, events and links."""
        limits, events = self._limits, []
        for name, time_ns, given in map(astuple, kept_events(span.events, limits.events)):
            attributes, dropped = _limited(
                given, limits.event_attributes, limits.event_value_length
            )
            events.append(_FinishedEvent(_encodable(name), attributes, time_ns))
            events[-1].dropped_attributes = dropped
        attributes, dropped = _limited(
            span.attributes, limits.span_attributes, limits.span_value_length
        )
        links = [_link(link) for link in span.links[: limits.links]]
        result = _FinishedSpan(
            _encodable(span.name),
            context=_span_context(span, span.span_id),
            parent=_parent(span),
            resource=self._resource,
            attributes=attributes,
            events=events,
            links=links,
            kind=kind_of(span),
            status=_status(span),
            start_time=span.start_ns,
            end_time=span.end_ns,
            instrumentation_scope=self._scope,
        )
        result.dropped_attributes = dropped
        result.dropped_events = len(span.events) - len(events)
        result.dropped_links = len(span.links) - len(links)
        return result

    def editable(self, span: Span, *, sampled: bool = True) -> EditableSpan:
        """For a span processor: started, and with all that the finished span holds."""
        events = [sdk.Event(event.name, None, event.time_ns) for event in span.events]
        result = EditableSpan(
            span.name,
            _span_context(span, span.span_id, sampled=sampled),
            parent=_parent(span),
            resource=self._resource,
            attributes=known(span.attributes),
            events=events,
            links=[_link(link) for link in span.links],
            kind=kind_of(span),
            limits=_NO_LIMITS,
            instrumentation_scope=self._scope,
        )
        for event, ours in zip(events, span.events, strict=True):
            event._attributes = known(ours.attributes)  # The SDK would make them immutable.
        result.set_status(_status(span))
        result.start(span.start_ns)
        return result


def with_edits(span: Span, edited: sdk.ReadableSpan) -> Span:
    """Ids, times and the resource stay as they were."""
    attributes, withheld = _copy(edited.attributes), span.withheld
    if withheld is not None:
        # The processor has not seen what back ends get in place of a value that it changed.
        changed = [
            key for key in withheld.attributes if attributes.get(key) != span.attributes.get(key)
        ]
        withheld = replace(withheld, attributes=withheld.attributes | dict.fromkeys(changed))
    return replace(
        span,
        name=edited.name,
        attributes=attributes,
        withheld=withheld,
        events=[Event(e.name, e.timestamp, _copy(e.attributes)) for e in edited.events],
        links=[
            Link(f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}")
            for link in edited.links
        ],
        failed=edited.status.status_code is trace.StatusCode.ERROR,
    )


def _copy(attributes: Mapping[str, Any] | None) -> Attributes:
    return dict(attributes or {})
