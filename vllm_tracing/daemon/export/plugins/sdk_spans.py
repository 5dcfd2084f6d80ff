"""Our spans as the OpenTelemetry SDK's objects, and the calls that its interfaces expect."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import astuple, replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp import model
from vllm_tracing.daemon.export.otlp.encoding import plain
from vllm_tracing.daemon.export.otlp.model import Attributes, Dropped, Event, Link, Span
from vllm_tracing.daemon.export.plugins.loading import PluginError

# Ours apply after the processor, and before an exporter.
_NO_LIMITS = sdk.SpanLimits(*[sdk.SpanLimits.UNSET] * 8)
_KINDS = {model.KIND_INTERNAL: trace.SpanKind.INTERNAL, model.KIND_SERVER: trace.SpanKind.SERVER}


def _known(attributes: Attributes) -> dict[str, Any]:
    """As the SDK holds them."""
    values = {plain(key): plain(value) for key, value in attributes.items() if value is not None}
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}


def _parent_context(span: Span) -> Context:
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
        trace.TraceFlags(sampled | model.RANDOM_FLAG * span.random_trace_id),
        trace.TraceState.from_header([span.trace_state]) if span.trace_state else None,
    )


def _parent(span: Span) -> trace.SpanContext | None:
    if not span.parent_id:
        return None
    return _span_context(span, span.parent_id, is_remote=span.parent_is_remote)


class _SdkEvent(sdk.Event):
    dropped_attributes = 0


class SdkSpan(sdk.Span):
    """Unlike the SDK's own, it can still be changed in `on_end`, and is told what was dropped."""

    _attributes: Any
    dropped_attributes = dropped_events = dropped_links = 0

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._attributes.update(attributes)

    def set_attribute(self, key: str, value: Any) -> None:
        self._attributes[key] = value

    def update_name(self, name: str) -> None:
        self._name = name


class Converter:
    def __init__(self, resource: Attributes) -> None:
        self._resource = Resource(_known(resource))
        self._scope = InstrumentationScope(model.SCOPE_NAME, __version__)

    def editable(self, span: Span, *, sampled: bool = True) -> SdkSpan:
        """Started, and with all that the finished span holds."""
        events = [_SdkEvent(plain(event.name), None, event.time_ns) for event in span.events]
        linked = [(int(link.trace_id, 16), int(link.span_id, 16)) for link in span.links]
        result = SdkSpan(
            plain(span.name),
            _span_context(span, span.span_id, sampled=sampled),
            parent=_parent(span),
            resource=self._resource,
            events=events,
            links=[trace.Link(trace.SpanContext(*ids, is_remote=False)) for ids in linked],
            kind=_KINDS[span.kind],
            limits=_NO_LIMITS,
            instrumentation_scope=self._scope,
        )
        # The SDK would check each value once more, and make those of events immutable.
        result._attributes = _known(span.attributes)
        for event, ours in zip(events, span.events, strict=True):
            event._attributes = _known(ours.attributes)
            event.dropped_attributes = ours.dropped_attributes
        if span.failed:
            result.set_status(trace.StatusCode.ERROR)
        result.start(span.start_ns)
        return result

    def export(self, exporter: Any, spans: list[Span]) -> None:
        batch = [self.editable(span) for span in spans]
        for span, ended in zip(spans, batch, strict=True):
            dropped, ended._end_time = astuple(span.dropped or Dropped()), span.end_ns
            ended.dropped_attributes, ended.dropped_events, ended.dropped_links = dropped
        if exporter.export(batch) is SpanExportResult.FAILURE:
            raise PluginError("it reported a failure")

    def sample(self, sampler: Any, spans: list[Span]) -> list[Span]:
        root, given = spans[0], _known(spans[0].attributes)
        trace_id, kind = int(root.trace_id, 16), _KINDS[root.kind]
        result = sampler.should_sample(
            _parent_context(root), trace_id, root.name, kind, {**given}, []
        )
        if not result.decision.is_sampled():
            return []
        added = {key: value for key, value in (result.attributes or {}).items() if key not in given}
        state = result.trace_state.to_header() if result.trace_state else root.trace_state
        root = replace(root, attributes=root.attributes | added)
        return [replace(span, trace_state=state) for span in (root, *spans[1:])]

    def process(self, processors: list[Any], spans: list[Span], sampled: bool = True) -> list[Span]:
        """As in a live trace, parents start before their children and end after them."""
        pairs = [(span, self.editable(span, sampled=sampled)) for span in spans]
        for span, editable in pairs:
            for processor in processors:
                processor.on_start(editable, parent_context=_parent_context(span))
        for span, editable in reversed(pairs):
            editable._end_time = span.end_ns
            for processor in processors:
                if hasattr(processor, "_on_ending"):  # The SDK's experimental hook for edits.
                    processor._on_ending(editable)
            for processor in processors:
                processor.on_end(editable)
        return [with_edits(span, editable) for span, editable in pairs]


def with_edits(span: Span, edited: Any) -> Span:
    """Ids, times and the resource stay as they were."""
    attributes, withheld = dict(edited.attributes or {}), span.withheld
    if withheld is not None:
        # The processor has not seen what back ends get in place of a value that it changed.
        given = _known(span.attributes)
        changed = [key for key in withheld.attributes if attributes.get(key) != given.get(key)]
        withheld = replace(withheld, attributes=withheld.attributes | dict.fromkeys(changed))
    return replace(
        span,
        name=edited.name,
        attributes=attributes,
        withheld=withheld,
        events=[Event(e.name, e.timestamp, dict(e.attributes or {})) for e in edited.events],
        links=[
            Link(f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}")
            for link in edited.links
        ],
        failed=edited.status.status_code is trace.StatusCode.ERROR,
    )
