"""The verdict on `llm_request`, in the form that a given reader may see."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_tracing.daemon.causes import wording
from vllm_tracing.daemon.causes.blame import CULPRIT_SHARE
from vllm_tracing.daemon.causes.remedies import remedy
from vllm_tracing.daemon.causes.slow_steps import UNEXPLAINED
from vllm_tracing.daemon.causes.verdict import Blame, Causes
from vllm_tracing.daemon.journeys import slow_step_summary
from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.stages import time_within
from vllm_tracing.daemon.journeys.summary import HeldStream, Summary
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


def verdict_of(summary: Summary, causes: Causes, may_see: MaySee) -> tuple[Verdict, dict[str, str]]:
    """With the keys of its culprit and of whoever held up its stream, by their spans' ids."""
    verdict = Verdict(causes.times, causes.name, causes.slowdown)
    verdict.ttft_ledger, verdict.ttft_cause = causes.until_first_token, causes.first_token_name
    verdict.device_time, verdict.delayed_others = causes.device_time, causes.delayed_others
    verdict.unpriced = causes.unpriced
    if clues := slow_step_summary.clues_of(summary, causes):
        verdict.slow_step_rank = slow_step_summary.rank_of(clues, causes)
    held = summary.held
    if held is not None and held.time / 1e9 < threshold(causes.seconds):
        held = None
    if held is None and not causes.is_notable:
        return verdict, {}

    blame, keys = causes.culprit, []
    is_named = blame is not None and may_see(blame.tenant)
    verdict.unusual, verdict.shared_by = causes.is_unusual, causes.shared_by
    if blame is not None:
        verdict.culprit = _culprit(blame, is_named)
        keys += [blame.usage.key] if blame.usage and is_named else []
    details = _details(summary, is_named)
    if held is not None:
        block = block_behind(held, summary.blocks, causes.seconds)
        if block and block.blocker and may_see(block.blocker.tenant):
            keys.append(block.blocker.request_key)
        at_first_chunk, blocker = held.at == "first_chunk", _blocker_in_words(block, may_see)
        details = replace(
            details, hold=wording.StreamHold(held.by, at_first_chunk, held.time / 1e9, blocker)
        )
    if clues or UNEXPLAINED in causes.times:
        asides, verdict.slow_step_detail = slow_step_summary.asides(summary, causes, clues, may_see)
        details = replace(details, asides=asides)
    verdict.text = wording.describe(causes, details)
    history = ran.engine.history if (ran := summary.last_run) else None
    subject, chunk = remedy(causes, details, history, summary.start, summary.end)
    # The size of a chunk tells of another request's prompt.
    known = {**(history.settings if history else {}), LONGEST_CHUNK: chunk if is_named else None}
    if advice := advice_for(subject, known):
        verdict.advice, verdict.advice_for = advice.text, subject
    return verdict, {key[REQUEST_SPAN_ID]: key for key in keys if key[REQUEST_SPAN_ID] != NO_SPAN}


def _culprit(blame: Blame, is_named: bool) -> Culprit:
    culprit, usage = Culprit(blame.seconds, blame.cause), blame.usage
    if usage is not None and usage.key[REQUEST_SPAN_ID] != NO_SPAN and settings.names_culprits():
        culprit.span_id = usage.key[REQUEST_SPAN_ID]
    if is_named:
        culprit.request_id = usage.request_id if usage else None
        culprit.tenant, culprit.prefill_tokens = blame.tenant, blame.tokens or None
    return culprit


def _details(summary: Summary, is_named: bool) -> wording.Details:
    longest_wait = max(summary.thread_waits, key=lambda wait: wait.end - wait.start, default=None)
    for_media = longest_wait is not None and longest_wait.name == FOR_MEDIA
    # Positive if the loop stood idle for most of the time in which it was blocked.
    idle = sum([(b.end - b.start) * (1 if b.by == BY_UNKNOWN else -1) for b in summary.blocks])
    outside = wording.Details(is_named, loop_was_idle=idle > 0, waited_for_media=for_media)
    if (ran := summary.last_run) is None:
        return outside
    core = summary.followed[-1]
    return replace(
        outside,
        longest_gap=core.span.longest_gap,
        preemptions=ran.preemptions,
        preempted_for=ran.preempted_for,
        recomputed_tokens=ran.recomputed,
        miss=ran.miss,
        room_elsewhere=core.span.other_engine_had_room,
        slowed_by=ran.engine.history.timer.slowed_by(core.start, core.end),
    )


def block_behind(held: HeldStream, blocks: Sequence[Block], duration: float) -> Block | None:
    """The block of the event loop that held up a stream, by the rule for any culprit."""
    if held.by != "api_busy" or not blocks:
        return None
    # One request often blocks in pieces, as when a collection interrupts the parsing of its body.
    pieces: dict[object, list[Block]] = {}
    for block in blocks:
        pieces.setdefault((block.by, block.blocker), []).append(block)
    own = max(pieces.values(), key=lambda blocks: time_within(blocks, held.start, held.end))
    enough = max(threshold(duration) * 1e9, held.time * CULPRIT_SHARE)
    return own[0] if time_within(own, held.start, held.end) >= enough else None


def _blocker_in_words(block: Block | None, may_see: MaySee) -> str | None:
    if block is None or (blocker := block.blocker) is None:
        return "a garbage collection" if block and block.by == BY_GC else None
    if not may_see(blocker.tenant):
        return "another request"
    name = blocker.request_id
    return f"request {name}" if name else f"trace {blocker.request_key[TRACE_ID]}"
