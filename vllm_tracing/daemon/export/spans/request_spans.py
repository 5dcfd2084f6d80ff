"""A summary's spans: `llm_request`, then each `llm_core` with its phases."""

from msgspec.structs import replace

from vllm_tracing.daemon.export.otlp.model import (
    KIND_INTERNAL,
    KIND_SERVER,
    Attributes,
    Event,
    Link,
    Span,
    Withheld,
)
from vllm_tracing.daemon.export.spans.values import new_id, span_of
from vllm_tracing.daemon.journeys.summary import MAX_PHASE_SPANS, CoreSummary, Summary
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import name_of, to_attributes
from vllm_tracing.schema.core import Core, Phase
from vllm_tracing.schema.records import TRACE_ID
from vllm_tracing.schema.request import Request

_WAIT_REASON = name_of(Phase, "wait_reason")
_PHASE_SPANS = {name: f"vllm.{name}" for name in names.CORE_PHASES}
# Only a replay needs these.
_PREFIX = Withheld({name_of(Core, "prefix_parts"): None, name_of(Core, "prefix_stride"): None})


def spans_of(summary: Summary) -> list[Span]:
    spans = [_request_span(summary, summary.request)] if summary.request else []
    for core in summary.written_cores:
        _add_core(spans, summary, core)
    if (parent := summary.parent) and (parent.trace_state or parent.has_random_trace_id):
        state, is_random = parent.trace_state, parent.has_random_trace_id
        return [replace(span, trace_state=state, random_trace_id=is_random) for span in spans]
    return spans


def _request_span(summary: Summary, request: Request) -> Span:
    links, withheld = [], None
    for span_id, key in summary.linked.items():
        links.append(Link(key[TRACE_ID], span_id))
    if summary.for_caller is not None and request.verdict is not None:
        verdict, allowed = summary.for_caller
        shown, everything = to_attributes(verdict), to_attributes(request.verdict)
        withheld = Withheld(
            {name: shown.get(name) for name, v in everything.items() if shown.get(name) != v},
            [link for link in links if link.span_id not in allowed],
        )
    if summary.hides_route:
        withheld = withheld or Withheld({})
        withheld.attributes[name_of(Request, "blocked_route")] = None
    return span_of(
        request,
        events=_events(summary, request),
        links=links,
        kind=KIND_SERVER if request.method else KIND_INTERNAL,
        failed=request.error_type is not None,
        parent_is_remote=summary.parent is not None and summary.parent.is_remote,
        withheld=withheld,
    )


def _events(summary: Summary, request: Request) -> list[Event]:
    events = [Event("api.ARRIVED", request.start_ns, {})]
    if summary.answers:
        time = min(max(summary.answers[0].start.time, summary.start), summary.end)
        events.append(Event("api.HANDOFF_TO_CORE", time + summary.wall, {}))
    if summary.first_output is not None:
        events.append(
            Event("api.FIRST_RESPONSE_FROM_CORE", summary.first_output + summary.wall, {})
        )
    if request.outcome == "success":
        events.append(Event("api.DEPARTED", request.end_ns, {}))
    elif request.outcome is not None:
        events.append(Event("api.ABORTED", request.end_ns, {"reason": request.outcome}))
    return events


def _add_core(spans: list[Span], summary: Summary, core: CoreSummary) -> None:
    span, wall = core.span, summary.wall
    events = [Event(f"journey.{m.name}", m.time + wall, to_attributes(m)) for m in core.milestones]
    spans.append(
        span_of(
            span,
            events=events,
            failed=span.error_type is not None,
            parent_is_remote=summary.journey.foreign and bool(span.parent_id),
            withheld=_PREFIX if span.prefix_parts else None,
        )
    )
    for phase in core.phases[:MAX_PHASE_SPANS]:
        attributes: Attributes = {}
        if (waits := phase.waits) is not None:
            attributes[_WAIT_REASON] = max(waits, key=waits.__getitem__) if waits else "unknown"
        name, start, end = _PHASE_SPANS[phase.name], phase.start + wall, phase.end + wall
        spans.append(Span(span.trace_id, new_id(), span.span_id, name, start, end, attributes))
