"""OpenTelemetry's limits on a span. They apply once, ahead of any encoder or plug-in exporter."""

from typing import Any

from msgspec.structs import replace

from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.encoding import plain
from vllm_tracing.daemon.export.otlp.model import Attributes, Dropped, Event, Span
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.request_log import PREFIX as LOG_PREFIX

# Cut short, these would no longer be JSON. They are made to fit where they are captured.
_JSON_VALUED = name_of(Request, "input_messages"), name_of(Request, "output_messages")


class SpanLimits:
    def __init__(self) -> None:
        count, self._event_length = otel.ATTRIBUTE_COUNT.get(), otel.VALUE_LENGTH.get()
        self._span_length = _either(otel.SPAN_VALUE_LENGTH.get(), self._event_length)
        self._span_attributes = _either(otel.SPAN_ATTRIBUTE_COUNT.get(), count)
        self._event_attributes = _either(otel.EVENT_ATTRIBUTE_COUNT.get(), count)
        self._events, self._links = otel.EVENT_COUNT.get(), otel.LINK_COUNT.get()

    def apply(self, spans: list[Span]) -> list[Span]:
        for span in spans:
            fits = (
                self._span_length is None
                and len(span.attributes) <= self._span_attributes
                and len(span.events) <= self._events
                and len(span.links) <= self._links
            )
            for event in span.events:
                fits = fits and len(event.attributes) <= self._event_attributes
            if not fits:
                return list(map(self._cut, spans))
        return spans

    def _cut(self, span: Span) -> Span:
        events = []
        # The middle events go: the two ends show how a request began and ended.
        head = self._events // 2
        tail = max(head, len(span.events) - (self._events - head))
        for event in (*span.events[:head], *span.events[tail:]):
            kept, lost = _within(event.attributes, self._event_attributes, self._event_length)
            events.append(Event(event.name, event.time_ns, kept, lost))
        kept, lost = _within(span.attributes, self._span_attributes, self._span_length)
        links = span.links[: self._links]
        dropped = Dropped(lost, len(span.events) - len(events), len(span.links) - len(links))
        return replace(span, attributes=kept, events=events, links=links, dropped=dropped)


def _either(specific: int | None, general: Any) -> Any:
    return general if specific is None else specific


def _within(attributes: Attributes, count: int, length: int | None) -> tuple[Attributes, int]:
    """The attributes that are kept, and how many were dropped."""
    known = {key: plain(value) for key, value in attributes.items() if value is not None}
    kept: Attributes = {}
    for key, value in known.items():
        # The request log is no text for a person, and would be useless if cut.
        short = value if key.startswith(LOG_PREFIX) else _shortened(value, length)
        spoiled = key in _JSON_VALUED and isinstance(value, str) and short != value
        if len(kept) < count and not spoiled:
            kept[key] = short
    return kept, len(known) - len(kept)


def _shortened(value: Any, length: int | None) -> Any:
    if isinstance(value, list):
        return [_shortened(item, length) for item in value]
    return value[:length] if isinstance(value, str) else value
