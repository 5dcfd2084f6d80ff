"""Has a finished journey's verdict decided, and gathers what its sentences need."""

from collections.abc import Sequence

from vllm_tracing.daemon.causes.attribution import FOR_ROOM, FOR_TOKENS
from vllm_tracing.daemon.causes.slow_step_log import Trait, Visit
from vllm_tracing.daemon.causes.verdict import CULPRIT_SHARE, Finding, decide
from vllm_tracing.daemon.causes.wording import Details, StreamHold
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.ledgers import ledger_of
from vllm_tracing.daemon.journeys.stages import time_within
from vllm_tracing.daemon.journeys.summary import CoreSummary, HeldStream, Summary
from vllm_tracing.schema.causes import threshold
from vllm_tracing.schema.records import BY_GC, BY_UNKNOWN, FOR_MEDIA
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict

_LIMITS = (*FOR_TOKENS, *FOR_ROOM)
# Parameters that add work to a step which its tokens do not show, by the fields of `Request`.
_KINDS = {
    "logprobs": "logprobs",
    "prompt_logprobs": "prompt logprobs",
    "structured_output": "structured output",
    "seed": "a seed",
    **{f"{kind}_penalty": "a penalty" for kind in ("frequency", "presence", "repetition")},
}


def find_causes(summary: Summary, request: Request) -> Finding:
    ledger, verdict, ran = ledger_of(summary, request), Verdict(), summary.last_run
    delay = -ledger.held_by_itself
    # Records that were lost may have held some of its steps.
    for engine, usage in () if request.partial else summary.journey.usages:
        costs = engine.history.costs_of(usage)
        verdict.device_time = (verdict.device_time or 0.0) + costs.device
        delay += costs.delayed_others
    if verdict.device_time is not None or summary.blocked_others:
        verdict.delayed_others = max(delay, 0.0) + summary.blocked_others / 1e9
    finding = decide(verdict, ledger, ran.engine.history if ran else None, request.tenant)
    for core in summary.followed:
        if (ran := core.child.core) and ran.engine.history.timer.slow_steps.has_runs:
            _note_visit(core, ran)
        if ran and core.phases and len(ran.engine.peers) > 1:
            _note_room_elsewhere(core, ran, ledger.seconds)
        if finding.passed_over:
            _rename_waits_as_priority(core, finding.passed_over)
    return finding


def details_of(summary: Summary, finding: Finding) -> Details | None:
    """None if there is nothing to say, as for most requests."""
    held, duration, hold = summary.held, finding.ledger.seconds, None
    if held is not None and held.time / 1e9 >= threshold(duration):
        hold = StreamHold(held.by, held.at == "first_chunk", held.time / 1e9)
        if block := block_behind(held, summary.blocks, duration):
            hold.blocker, hold.by_collection = block.blocker, block.by == BY_GC
    elif not finding.is_notable:
        return None
    longest_wait = max(summary.thread_waits, key=lambda wait: wait.end - wait.start, default=None)
    # Positive if the loop stood idle for most of the time in which it was blocked.
    idle = sum([(b.end - b.start) * (1 if b.by == BY_UNKNOWN else -1) for b in summary.blocks])
    details = Details(hold, idle > 0, longest_wait is not None and longest_wait.name == FOR_MEDIA)
    if (ran := summary.last_run) is not None:
        span = summary.followed[-1].span
        details.longest_gap = span.longest_gap or 0.0
        details.room_elsewhere = span.other_engine_had_room or 0.0
        details.usage, details.miss, details.recomputed_tokens = ran.usage, ran.miss, ran.recomputed
        details.preemptions, details.preempted_for = ran.preemptions, ran.preempted_for
    return details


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


def _note_visit(core: CoreSummary, ran: CoreRequest) -> None:
    if ran.scheduled and ran.first_token and (handoff := core.child.handoff):
        traits = {Trait(_KINDS[field]) for field in _KINDS.keys() & (handoff.shape or {})}
        if handoff.lora:
            traits.add(Trait(f"the adapter {handoff.lora}", is_a_name=True))
        visit = Visit(ran.usage, ran.scheduled[1], ran.first_token[1], core.end, traits)
        ran.engine.history.timer.slow_steps.visited(visit)


def _note_room_elsewhere(core: CoreSummary, ran: CoreRequest, duration: float) -> None:
    """With data parallelism: for how much of its wait in the queue another engine had room."""
    queue = core.phases[0]
    waited = sum([(queue.waits or {}).get(reason, 0) for reason in _LIMITS]) / 1e9
    others = [engine for engine in ran.engine.peers if engine is not ran.engine]
    is_parallel = ran.engine.history.settings.get("data_parallel_size", 1) > 1
    if is_parallel and waited >= threshold(duration):
        room = max(engine.seconds_with_room(queue.start, queue.end) for engine in others)
        core.span.other_engine_had_room = room or None


def _rename_waits_as_priority(core: CoreSummary, share: float) -> None:
    """So that the phases' reasons and the metric of waits agree with the ledger."""
    for phase in core.phases:
        if (waits := phase.waits) is not None:
            for reason in waits.keys() & {*_LIMITS, "running_step"}:
                moved = round(waits[reason] * share)
                waits[reason] -= moved
                waits["priority"] = waits.get("priority", 0) + moved
