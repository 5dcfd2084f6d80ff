"""`llm_core` and its phases."""

from collections.abc import Sequence
from itertools import groupby

from vllm_tracing.daemon.export.otlp.model import Attributes, Event, Link, Span
from vllm_tracing.daemon.export.spans.values import links_to, new_id, seconds
from vllm_tracing.daemon.journeys.core import CoreRequest, Milestone
from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.daemon.journeys.phases import WAITING
from vllm_tracing.schema import names
from vllm_tracing.schema.records import CORE_SPAN_ID, NO_SPAN, REQUEST_SPAN_ID, TRACE_ID

MAX_PHASE_SPANS = 1024
_PHASE_SPANS = {phase: f"vllm.{phase}" for phase in names.CORE_PHASES}
_DETAILS = {"SCHEDULED": "schedule.kind", "FINISHED": "finish.status"}


def core_spans(
    core: CoreSummary,
    wall: int,
    *,
    trace_state: str,
    is_foreign: bool,
    is_followed: bool,
    name_culprits: bool,
) -> list[Span]:
    """`is_foreign` says that its `llm_request` is exported by another process, or by none."""
    child, start = core.child, core.child.start
    status = core.milestones[-1].detail
    unconfirmed = status == "aborted" and child.api_end is None and core.result.outcome == "abort"
    attributes: Attributes = {
        "vllm.request.id": start.engine_request_id,
        "vllm.abort.reason": core.result.outcome
        if status == "aborted" and not unconfirmed
        else None,
        "vllm.abort.unconfirmed": unconfirmed or None,
        "vllm.partial": core.partial or (child.api_end is None and not is_foreign) or None,
        "error.type": (core.result.error_type or "error") if status == "error" else None,
    }
    if is_followed:
        attributes["vllm.followed"] = True
    _add_work(core, attributes)
    links = _add_stall(core, attributes, name_culprits)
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
            trace_state=trace_state,
            parent_is_remote=is_foreign and parent_id != NO_SPAN,
            file_attributes=_prefix_parts(child.core),
        )
    ]
    for phase in core.phases[:MAX_PHASE_SPANS]:
        reason: Attributes = {}
        if phase.name in WAITING:
            waits = phase.waits or {"unknown": 0}
            reason["vllm.wait.reason"] = max(waits, key=waits.__getitem__)
        times = phase.start + wall, phase.end + wall
        name = _PHASE_SPANS[phase.name]
        spans.append(
            Span(trace_id, new_id(), span_id, name, *times, reason, trace_state=trace_state)
        )
    return spans


def _add_work(core: CoreSummary, attributes: Attributes) -> None:
    ran = core.child.core
    if ran is None or ran.end is None:
        return
    attributes["vllm.engine.index"] = ran.engine.rank
    attributes["vllm.preemption.count"] = ran.preemptions if ran.followed else None
    attributes["vllm.preemption.recomputed_tokens"] = ran.recomputed if core.phases else None
    if hits := ran.end.cache_hits:
        attributes["vllm.cache.local_tokens"], attributes["vllm.cache.external_tokens"] = hits
    if (miss := ran.miss) is not None:
        attributes["vllm.cache.miss.reason"] = miss.reason
        attributes["vllm.cache.miss.tokens"] = miss.tokens or None
        attributes["vllm.cache.miss.age"] = seconds(miss.age)
    if drafts := ran.end.drafts or _drafts_from_steps(ran):
        drafted, accepted = drafts
        attributes["vllm.spec_decode.drafted_tokens"] = drafted
        attributes["vllm.spec_decode.accepted_tokens"] = accepted
    if core.other_engine_had_room is not None:
        attributes["vllm.wait.other_engine_had_room"] = core.other_engine_had_room
    if len(core.phases) > MAX_PHASE_SPANS:
        omitted = sum([phase.merged for phase in core.phases[MAX_PHASE_SPANS:]])
        attributes["vllm.phases.omitted"] = omitted
    if ran.milestones_omitted:
        attributes["vllm.events.omitted"] = ran.milestones_omitted


def _prefix_parts(ran: CoreRequest | None) -> Attributes | None:
    """What a replay needs to know which prompts began alike."""
    if ran is None or not ran.prefix_serials:
        return None
    ranges = []
    for _, run in groupby(enumerate(ran.prefix_serials), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (serial for _, serial in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return {
        "vllm.cache.prefix.parts": ",".join(ranges),
        "vllm.cache.prefix.stride": ran.prefix_stride,
    }


def _drafts_from_steps(ran: CoreRequest) -> tuple[int | None, int] | None:
    """Each step gives one token, and one more for each draft that is accepted."""
    settings = ran.engine.books.settings
    if settings.get("per_request_spec_decode_metrics", "none") != "none":
        return None  # vLLM's own count includes drafts past the output's end, so do not mix them.
    each = settings.get("num_speculative_tokens")
    tokens, output = ran.tokens, ran.end.output_tokens if ran.end else None
    if not each or tokens is None or not output or ran.preemptions:
        return None
    drafted = None if tokens.uneven_steps else each * tokens.decode_steps
    return drafted, max(output - 1 - tokens.decode_steps, 0)


def _add_stall(core: CoreSummary, attributes: Attributes, name_culprits: bool) -> Sequence[Link]:
    attributes["vllm.stall.longest_gap"] = seconds(core.longest_gap)
    attributes["vllm.stall.time"] = core.stall.seconds if core.stall else None
    culprit = core.stall.culprit if core.stall else None
    if culprit is None or culprit.account is None:
        return ()
    attributes["vllm.stall.culprit.prefill_tokens"] = culprit.tokens
    if not name_culprits:
        return ()
    attributes["vllm.stall.culprit.request_id"] = culprit.account.request_id
    return links_to([culprit.account.key])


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
