"""A summary's spans: `llm_request`, then each `llm_core` with its phases."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from vllm_tracing.daemon.export.otlp.model import (
    KIND_INTERNAL,
    KIND_SERVER,
    Event,
    Link,
    Span,
    Withheld,
)
from vllm_tracing.daemon.export.spans.values import new_id, span_of
from vllm_tracing.daemon.journeys.progress import clamp
from vllm_tracing.daemon.journeys.summary import MAX_PHASE_SPANS, CoreSummary, Summary
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import name_of, to_attributes
from vllm_tracing.schema.core import Core, Phase
from vllm_tracing.schema.records import TRACE_ID
from vllm_tracing.schema.request import Request

_WAIT_REASON, _BLOCKED_ROUTE = name_of(Phase, "wait_reason"), name_of(Request, "blocked_route")
_OUTPUT = name_of(Request, "output_tokens")
_OUTPUT_COUNTS = _OUTPUT, *(alias for alias, name in Request.aliases.items() if name == _OUTPUT)
_PHASE_SPANS = {name: f"vllm.{name}" for name in names.CORE_PHASES}
_EVENTS = {name.removeprefix("journey."): name for name in names.CORE_EVENTS}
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
    # A core runs on for a few tokens after a stop string, so alone it cannot know the usage.
    is_usage_unknown = request.core_only and request.outcome is None
    is_shielded = summary.for_caller is not None or summary.hides_route or is_usage_unknown
    return span_of(
        request,
        events=_events(summary, request),
        links=_links(summary.linked) if summary.linked else (),
        kind=KIND_SERVER if request.method else KIND_INTERNAL,
        failed=request.error_type is not None,
        parent_is_remote=summary.parent is not None and summary.parent.is_remote,
        withheld=_withheld(summary, request, is_usage_unknown) if is_shielded else None,
    )


def _links(keys: Mapping[str, str]) -> list[Link]:
    return [Link(key[TRACE_ID], span_id) for span_id, key in keys.items()]


def _withheld(summary: Summary, request: Request, is_usage_unknown: bool) -> Withheld:
    """What its caller may not learn of other tenants, and what its response may contradict."""
    instead: dict[str, Any] = {_BLOCKED_ROUTE: None} if summary.hides_route else {}
    if is_usage_unknown:
        instead |= dict.fromkeys(_OUTPUT_COUNTS)
    if summary.for_caller is None or request.verdict is None:
        return Withheld(instead)
    verdict, allowed = summary.for_caller
    shown, everything = to_attributes(verdict), to_attributes(request.verdict)
    instead |= {name: shown.get(name) for name, v in everything.items() if shown.get(name) != v}
    return Withheld(instead, [it for it in _links(summary.linked) if it.span_id not in allowed])


def _events(summary: Summary, request: Request) -> list[Event]:
    events, wall = [Event("api.ARRIVED", request.start_ns, {})], summary.wall
    if summary.answers:
        time = clamp(summary.answers[0].start.time, summary.start, summary.end)
        events.append(Event("api.HANDOFF_TO_CORE", time + wall, {}))
    if summary.first_output is not None:
        events.append(Event("api.FIRST_RESPONSE_FROM_CORE", summary.first_output + wall, {}))
    if request.outcome == "success":
        events.append(Event("api.DEPARTED", request.end_ns, {}))
    elif request.outcome is not None:
        events.append(Event("api.ABORTED", request.end_ns, {"reason": request.outcome}))
    return events


def _add_core(spans: list[Span], summary: Summary, core: CoreSummary) -> None:
    span, wall = core.span, summary.wall
    # A milestone is flat, so all of them can become attributes in one call.
    events = [
        Event(_EVENTS[fields.pop("name")], fields.pop("time") + wall, fields)
        for fields in msgspec.to_builtins(core.milestones)
    ]
    failed, withheld = span.error_type is not None, _PREFIX if span.prefix_parts else None
    is_remote = summary.journey.foreign and bool(span.parent_id)
    spans.append(
        span_of(span, events=events, failed=failed, parent_is_remote=is_remote, withheld=withheld)
    )
    for phase in core.phases[:MAX_PHASE_SPANS]:
        attributes: dict[str, Any] = {}
        if (waits := phase.waits) is not None:
            attributes[_WAIT_REASON] = max(waits, key=waits.__getitem__) if waits else "unknown"
        name, start, end = _PHASE_SPANS[phase.name], phase.start + wall, phase.end + wall
        spans.append(Span(span.trace_id, new_id(), span.span_id, name, start, end, attributes))
