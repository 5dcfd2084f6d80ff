"""The verdict on `llm_request`, in the form that a given reader may see."""

from collections.abc import Callable
from dataclasses import replace

from vllm_tracing.daemon.causes import wording
from vllm_tracing.daemon.causes.remedies import remedy
from vllm_tracing.daemon.causes.slow_steps import UNEXPLAINED
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.export.otlp.model import Link
from vllm_tracing.daemon.export.spans.values import links_to, seconds
from vllm_tracing.daemon.journeys import slow_step_summary
from vllm_tracing.daemon.journeys.cause_summary import block_behind_hold, culprits_of
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema import settings
from vllm_tracing.schema.advice import LONGEST_CHUNK
from vllm_tracing.schema.causes import advice_for, threshold
from vllm_tracing.schema.records import (
    BY_GC,
    BY_UNKNOWN,
    FOR_MEDIA,
    NO_SPAN,
    REQUEST_SPAN_ID,
    TRACE_ID,
)
from vllm_tracing.schema.verdict import Culprit, Verdict

# Whether the reader may learn of a tenant's requests.
MaySee = Callable[[str | None], bool]


def verdict_of(request: RequestSummary, causes: Causes, may_see: MaySee) -> Verdict:
    verdict = Verdict(
        ledger=causes.times,
        cause=causes.name,
        slowdown=causes.slowdown,
        ttft_ledger=causes.until_first_token,
        ttft_cause=causes.first_token_name,
        unpriced=causes.unpriced,
        device_time=causes.device_time,
        delayed_others=causes.delayed_others,
    )
    clues = slow_step_summary.clues_of(request, causes)
    if clues:
        verdict.slow_step_rank = slow_step_summary.rank_of(clues, causes)
    hold = _hold(request, causes, may_see)
    if not causes.is_notable and hold is None:
        return verdict
    is_named = causes.culprit is not None and may_see(causes.culprit.tenant)
    details = _details(request, hold, is_named)
    verdict.unusual, verdict.shared_by = causes.is_unusual, causes.shared_by
    verdict.culprit = _culprit(causes, is_named)
    if clues or UNEXPLAINED in causes.times:
        asides, verdict.slow_step_detail = slow_step_summary.asides(request, causes, clues, may_see)
        details = replace(details, asides=asides)
    verdict.text = wording.describe(causes, details)
    ran = request.last_core.child.core if request.last_core else None
    history = ran.engine.history if ran else None
    subject, chunk = remedy(causes, details, history, request.start, request.end)
    # The size of a chunk tells of another request's prompt.
    known = {**(history.settings if history else {}), LONGEST_CHUNK: chunk if is_named else None}
    if advice := advice_for(subject, known):
        verdict.advice, verdict.advice_for = advice.text, subject
    return verdict


def culprit_links(request: RequestSummary, causes: Causes, may_see: MaySee) -> list[Link]:
    return links_to(key for key, tenant in culprits_of(request, causes) if may_see(tenant))


def _culprit(causes: Causes, is_named: bool) -> Culprit | None:
    if (found := causes.culprit) is None:
        return None
    culprit = Culprit(seconds=found.seconds, cause=found.cause)
    if found.usage is not None and found.usage.key[REQUEST_SPAN_ID] != NO_SPAN:
        culprit.span_id = found.usage.key[REQUEST_SPAN_ID] if settings.names_culprits() else None
    if is_named:
        culprit.request_id = found.usage.request_id if found.usage else None
        culprit.tenant, culprit.prefill_tokens = found.tenant, found.tokens or None
    return culprit


def _details(
    request: RequestSummary, hold: wording.StreamHold | None, is_named: bool
) -> wording.Details:
    core = request.last_core
    ran = core.child.core if core else None
    longest_wait = max(request.thread_waits, key=lambda wait: wait.end - wait.start, default=None)
    for_media = longest_wait is not None and longest_wait.name == FOR_MEDIA
    # Positive if the loop stood idle for most of the time in which it was blocked.
    idle = sum([(b.end - b.start) * (1 if b.by == BY_UNKNOWN else -1) for b in request.blocks])
    outside = wording.Details(
        name_culprit=is_named, hold=hold, loop_was_idle=idle > 0, waited_for_media=for_media
    )
    if core is None or ran is None:
        return outside
    return replace(
        outside,
        longest_gap=seconds(core.longest_gap),
        preemptions=ran.preemptions,
        preempted_for=ran.preempted_for,
        recomputed_tokens=ran.recomputed,
        miss=ran.miss,
        room_elsewhere=core.other_engine_had_room,
        slowed_by=ran.engine.history.timer.slowed_by(core.start, core.end),
    )


def _hold(request: RequestSummary, causes: Causes, may_see: MaySee) -> wording.StreamHold | None:
    held = request.held
    if held is None or held.time / 1e9 < threshold(causes.seconds):
        return None
    block, blocker = block_behind_hold(request, causes), None
    if block is not None and block.by == BY_GC:
        blocker = "a garbage collection"
    elif block is not None and block.blocker is not None:
        request_key, request_id = block.blocker.request_key, block.blocker.request_id
        name = f"request {request_id}" if request_id else f"trace {request_key[TRACE_ID]}"
        blocker = name if may_see(block.blocker.tenant) else "another request"
    return wording.StreamHold(held.by, held.at == "first_chunk", held.time / 1e9, blocker)
