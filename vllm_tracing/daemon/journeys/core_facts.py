"""What `llm_core` says of one engine request: its phases, its events and its work."""

from collections.abc import Sequence
from itertools import zip_longest

from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.outcome import Conclusion
from vllm_tracing.daemon.journeys.progress import TimedPhase, clamp
from vllm_tracing.daemon.journeys.summary import MAX_PHASE_SPANS, CoreSummary, seconds
from vllm_tracing.schema.core import Core, Milestone
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import CORE_SPAN_ID, REQUEST_SPAN_ID, TRACE_ID, ApiEnd, CoreEnd


def cores_of(
    journey: Journey, results: list[Conclusion], overall: Conclusion, wall: int
) -> list[CoreSummary]:
    cores = []
    for index, (key, child) in enumerate(journey.children.items()):
        ran, api_end, result = child.core, child.api_end, results[index]
        # vLLM cancels the rest of a request that fails or is refused; name the real cause.
        if result.outcome == "client_disconnect":
            result = overall
        stand_in = ran and ran.queued.stand_in
        parent_id = "" if stand_in and journey.foreign else key[REQUEST_SPAN_ID]
        span = Core(key[TRACE_ID], key[CORE_SPAN_ID], parent_id, 0, 0)
        core, finished = CoreSummary(span, child, result), Milestone("FINISHED", 0)
        if ran is not None and ran.end is not None:
            # Only its API side knows whether it has a caller.
            if ran.miss is not ran.miss_for_caller and not journey.begins_its_trace:
                ran.miss = ran.miss_for_caller
            _add_progress(core, finished, ran, ran.end)
            _add_work(span, ran, ran.end)
            span.partial |= api_end is None and not journey.foreign
        elif api_end is not None and not journey.remote_cores and not child.never_ran:
            _add_unrecorded(core, finished, api_end, journey.cores_in_step_since)
        else:
            continue
        span.start_ns, span.end_ns, finished.time = core.start + wall, core.end + wall, core.end
        span.id = child.start.engine_request_id
        for milestone in core.milestones:
            milestone.max_tokens = child.start.max_tokens
        finished.finish_status = _finish_status(core, ran.end.ending if ran and ran.end else None)
        if finished.finish_status == "error":
            span.error_type = result.error_type or "error"
        elif finished.finish_status == "aborted":
            span.abort_unconfirmed = result.outcome == "abort" and bool(stand_in or not api_end)
            span.abort_reason = None if span.abort_unconfirmed else result.outcome
        cores.append(core)
    return cores


def _add_progress(core: CoreSummary, finished: Milestone, ran: CoreRequest, end: CoreEnd) -> None:
    span, api_end, tokens = core.span, core.child.api_end, ran.decode_done
    core.start = clamp(core.child.start.time, 0, ran.queued.time)
    core.end = max(end.at[1], ran.phases.all[-1].start, ran.milestones[-1].time)
    if api_end is not None and api_end.output_tokens is not None:
        # After a stop string the core runs on a little; those tokens are in no response.
        is_natural = api_end.ending is not None and api_end.ending.is_natural
        if tokens is None or is_natural or api_end.output_tokens > tokens:
            tokens = api_end.output_tokens
    answered = tokens or (api_end is not None and api_end.first_output is not None)
    contradicted = (tokens and not ran.first_token) or (answered and not ran.scheduled)
    if ran.followed and not contradicted and not (ran.partial and ran.preemptions):
        core.phases = ran.phases.closed(core.start, core.end, ran.busy_on_arrival)
        span.recomputed_tokens, finished.phase = ran.recomputed, core.phases[-1].name
        for phase in core.phases[MAX_PHASE_SPANS:]:
            span.phases_omitted += phase.merged
    span.partial = ran.partial or not core.phases or end.ending is None
    core.longest_gap, span.longest_gap = ran.tokens.longest_gap, seconds(ran.tokens.longest_gap)
    finished.step = end.at[0] if end.ending else None
    finished.prefill_total, finished.decode_done = ran.prefill_total, tokens
    if not contradicted and (ran.first_token or not ran.partial):
        finished.prefill_done = ran.prefill_done
    core.milestones = [*ran.milestones, finished]
    if ran.followed:
        span.preemptions = finished.preemptions = ran.preemptions
    else:
        for milestone in core.milestones:
            milestone.step = None


def _add_unrecorded(
    core: CoreSummary, finished: Milestone, api_end: ApiEnd, in_step_since: int | None
) -> None:
    """The core died or froze before it reported this one, or its records were lost."""
    handoff, core.milestones = api_end.start, [finished]
    core.start, core.end, core.span.partial = handoff.time, max(api_end.time, handoff.time), True
    finished.prefill_total, finished.decode_done = handoff.prompt_tokens, api_end.output_tokens
    if in_step_since and in_step_since <= handoff.time and api_end.first_output is None:
        # The core reads its input between steps, and has finished none since this came.
        waits = {"running_step": core.end - core.start}
        core.phases = [TimedPhase("queue", core.start, waits, end=core.end)]
        finished.phase, finished.prefill_done, finished.preemptions = "queue", 0, 0


def _finish_status(core: CoreSummary, in_core: Ending | None) -> str | None:
    api_end, result = core.child.api_end, core.result
    # The API side's comes first, as only it knows of a stop string.
    for ending in (api_end.ending if api_end else None, in_core):
        if ending is not None and ending.is_natural:
            return ending.finish_status
    if in_core is Ending.ERROR and result.ending is not Ending.SHUTDOWN:
        return in_core.finish_status
    return None if result.ending is None or result.succeeded else result.ending.finish_status


def _add_work(span: Core, ran: CoreRequest, end: CoreEnd) -> None:
    span.engine, span.events_omitted = ran.engine.rank, ran.milestones_omitted
    if end.cache_hits:
        span.local_cached_tokens, span.external_cached_tokens = end.cache_hits
    if (miss := ran.miss) is not None:
        span.miss_reason, span.missed_tokens = miss.reason, miss.tokens or None
        span.miss_age = seconds(miss.age)
    if ran.prefix_serials:
        span.prefix_parts, span.prefix_stride = _as_ranges(ran.prefix_serials), ran.prefix_stride
    if drafts := end.drafts or (ran.engine.drafts and _drafts_from_steps(ran, end.output_tokens)):
        span.drafted_tokens, span.accepted_tokens = drafts


def _as_ranges(serials: Sequence[int]) -> str:
    ranges, first = [], serials[0]
    for serial, following in zip_longest(serials, serials[1:]):
        if following != serial + 1:
            ranges.append(f"{first}-{serial}" if serial != first else str(first))
            first = following
    return ",".join(ranges)


def _drafts_from_steps(ran: CoreRequest, output: int | None) -> tuple[int | None, int] | None:
    """Each step gives one token, and one more for each draft that is accepted."""
    if ran.partial or not ran.scheduled or not output or ran.preemptions:
        return None
    if ran.engine.history.settings.get("per_request_spec_decode_metrics", "none") != "none":
        return None  # vLLM's own count includes drafts past the output's end, so do not mix them.
    drafted = None if ran.tokens.uneven_steps else ran.engine.drafts * ran.tokens.decode_steps
    return drafted, max(output - 1 - ran.tokens.decode_steps, 0)
