"""`llm_core` and its phases."""

from collections.abc import Sequence

from vllm_tracing import names
from vllm_tracing.journeys.core import Milestone
from vllm_tracing.journeys.core_summary import CoreSummary
from vllm_tracing.otlp.model import Attributes, Event, Link, Span
from vllm_tracing.records import CORE_SPAN_ID, NO_SPAN, REQUEST_SPAN_ID, TRACE_ID
from vllm_tracing.telemetry.values import new_id, seconds

_PHASE_SPANS = {phase: f"vllm.{phase}" for phase in names.CORE_PHASES}
_DETAILS = {"SCHEDULED": "schedule.kind", "FINISHED": "finish.status"}


def core_spans(
    core: CoreSummary, wall: int, state: str, foreign: bool, name_culprits: bool
) -> list[Span]:
    child, start = core.child, core.child.start
    status = core.milestones[-1].detail
    unconfirmed = status == "aborted" and child.api_end is None and core.verdict.outcome == "abort"
    attributes: Attributes = {
        "vllm.request.id": start.engine_request_id,
        "vllm.abort.reason": core.verdict.outcome
        if status == "aborted" and not unconfirmed
        else None,
        "vllm.abort.unconfirmed": unconfirmed or None,
        "vllm.partial": core.partial or (child.api_end is None and not foreign) or None,
        "error.type": (core.verdict.error_type or "error") if status == "error" else None,
    }
    links = _add_causes(core, attributes, name_culprits)
    trace_id, span_id = child.join_key[TRACE_ID], child.join_key[CORE_SPAN_ID]
    parent_id = child.join_key[REQUEST_SPAN_ID]
    spans = [
        Span(
            trace_id,
            span_id,
            "" if parent_id == NO_SPAN else parent_id,
            names.CORE_SPAN,
            core.start + wall,
            core.end + wall,
            attributes,
            [_journey_event(milestone, start.max_tokens, wall) for milestone in core.milestones],
            links,
            failed=status == "error",
            trace_state=state,
            parent_is_remote=foreign and parent_id != NO_SPAN,
        )
    ]
    for name, begin, end, waits in core.phases:
        reason: Attributes = {}
        if name in ("queue", "preempted"):
            reason["vllm.wait.reason"] = max(waits, key=waits.__getitem__) if waits else "unknown"
        times = begin + wall, end + wall
        span = _PHASE_SPANS[name]
        spans.append(Span(trace_id, new_id(), span_id, span, *times, reason, trace_state=state))
    return spans


def _add_causes(core: CoreSummary, attributes: Attributes, name_culprits: bool) -> Sequence[Link]:
    core_request = core.child.core
    if core_request is None or core_request.end is None:
        return ()
    attributes["vllm.engine.index"] = core_request.engine.rank
    attributes["vllm.preemption.count"] = (
        core_request.preemptions if core_request.followed else None
    )
    attributes["vllm.preemption.recomputed_tokens"] = (
        core_request.recomputed if core.phases else None
    )
    if hits := core_request.end.cache_hits:
        attributes["vllm.cache.local_tokens"], attributes["vllm.cache.external_tokens"] = hits
    if drafts := core_request.end.drafts:
        attributes["vllm.spec_decode.drafted_tokens"] = drafts[0]
        attributes["vllm.spec_decode.accepted_tokens"] = drafts[1]
    stall = core_request.stall
    if stall is None:
        return ()
    attributes["vllm.stall.longest_gap"] = seconds(stall.longest_gap)
    attributes["vllm.stall.time"] = seconds(stall.lost)
    attributes["vllm.stall.culprit.prefill_tokens"] = stall.culprit_tokens
    if stall.culprit is None or not name_culprits:
        return ()
    attributes["vllm.stall.culprit.request_id"] = stall.culprit.request_id
    if stall.culprit.span_id == NO_SPAN:
        return ()
    return [Link(stall.culprit.trace_id, stall.culprit.span_id)]


def _journey_event(milestone: Milestone, max_tokens: int | None, wall: int) -> Event:
    name, time, step, phase, prefill_done, prefill_total, decode_done, preemptions, detail = (
        milestone
    )
    attributes: Attributes = {
        "scheduler.step": step,
        "phase": phase,
        "prefill.done_tokens": prefill_done,
        "prefill.total_tokens": prefill_total,
        "decode.done_tokens": decode_done,
        "decode.max_tokens": max_tokens,
        "num_preemptions": preemptions,
    }
    if detail is not None:
        attributes[_DETAILS[name]] = detail
    return Event("journey." + name, time + wall, attributes)
