"""Draws up a finished journey's ledger from its stages, and has its verdict decided."""

from vllm_tracing.daemon.causes import verdict
from vllm_tracing.daemon.causes.attribution import FOR_TOKENS
from vllm_tracing.daemon.causes.blame import Share, Shares
from vllm_tracing.daemon.causes.ledger import FOR_ROOM, Ledger, LedgerSegment
from vllm_tracing.daemon.causes.prefixes import SKIPPED
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.phases import TimedPhase
from vllm_tracing.daemon.journeys.slow_step_summary import note_visit
from vllm_tracing.daemon.journeys.stages import time_within
from vllm_tracing.daemon.journeys.summary import CoreSummary, Summary
from vllm_tracing.schema.causes import TOKENIZER, threshold
from vllm_tracing.schema.records import LOAD_FAILED, Blocker
from vllm_tracing.schema.request import Request

_LIMITS = (*FOR_TOKENS, *FOR_ROOM)


def find_causes(summary: Summary, request: Request) -> Causes:
    # The first output of a beam search is no token that its client sees.
    ledger = Ledger(_segments(summary), None if summary.is_beam_search else summary.first_output)
    api_shares = {}
    if summary.thread_waits:
        api_shares[TOKENIZER] = _take_out_thread_waits(ledger, summary, request.preprocess["wait"])
    if summary.blocks:
        api_shares["api_blocked"] = _take_out_blocked_loop(ledger, summary)
    history = ran.engine.history if (ran := summary.last_run) else None
    # Records that were lost may have held some of its steps.
    usages = () if request.partial else summary.journey.usages
    device_time = in_engines = 0.0
    for engine, usage in usages:
        costs = engine.history.costs_of(usage)
        device_time, in_engines = device_time + costs.device, in_engines + costs.delayed_others
    delayed_others = max(in_engines - ledger.held_by_itself, 0.0) + summary.blocked_others / 1e9
    causes = verdict.decide(
        ledger,
        start=summary.start,
        end=summary.end,
        tenant=request.tenant,
        delayed_others=delayed_others if usages or summary.blocked_others else None,
        baseline=history.baseline if history else None,
        api_shares=api_shares,
    )
    causes.device_time = device_time if usages else None
    if history and history.last_problem and ledger.unpriced + ledger.unsplit:
        when, problem = history.last_problem
        causes.unpriced = problem if when >= summary.start else None
    for core in summary.followed:
        note_visit(core)
        _note_room_elsewhere(core, causes)
        if causes.passed_over:
            _rename_waits_as_priority(core, causes.passed_over)
    return causes


def _segments(summary: Summary) -> list[LedgerSegment]:
    segments = []
    for stage in summary.stages:
        ran, phase = stage.core.child.core if stage.core else None, stage.phase
        if phase is None or stage.name == "idle":
            segments.append(LedgerSegment(stage.name, stage.start, stage.end))
        elif ran is None or ran.partial or phase.merged > 1:
            segments += _without_steps(phase, stage.start, stage.end)
        else:
            segments += _with_steps(ran, phase, stage.start, stage.end)
    return segments or [LedgerSegment("unknown", summary.start, summary.end)]


def _without_steps(phase: TimedPhase, start: int, end: int) -> list[LedgerSegment]:
    """Its steps cannot be looked up, but a wait may still have its reasons."""
    waits = phase.waits or {}
    if not (whole := sum(waits.values())):
        return [LedgerSegment("preempted" if phase.name == "recompute" else "unknown", start, end)]
    segments, length = [], end - start
    for reason, waited in waits.items():
        segments.append(LedgerSegment(f"queue_{reason}", start, start + length * waited // whole))
        start = segments[-1].end
    return segments


def _with_steps(ran: CoreRequest, phase: TimedPhase, start: int, end: int) -> list[LedgerSegment]:
    history, usage, segments = ran.engine.history, ran.usage, []
    if (
        phase.first_step
        and (until := min(_first_step(phase, phase.first_step, usage), end)) > start
    ):
        waits = {"running_step": 1}
        segments.append(LedgerSegment("queue", start, until, history, usage, waits, until))
        start = until
    name, missed, failed = LOAD_FAILED if phase.after_failed_load else phase.name, 0.0, 0.0
    if name == "prefill" and ran.first_computed:
        failed = ran.failed_to_load / ran.first_computed
        # A request that may not read the cache has asked for that work.
        if ran.miss is not None and ran.miss.reason != SKIPPED and not failed:
            missed = min(ran.miss.tokens / ran.first_computed, 1.0)
    segments.append(
        LedgerSegment(
            name, start, end, history, usage, phase.waits, ran.queued.time, missed, failed
        )
    )
    return segments


def _first_step(phase: TimedPhase, began: int, usage: RequestUsage) -> int:
    """A step begins with its launch, and in lock step not before the other ranks' has ended."""
    first = next(usage.prefills_within(began, phase.end), None)
    return first[0].start if first and usage.members == 1 else began


def _take_out_thread_waits(ledger: Ledger, summary: Summary, seconds: float) -> Shares:
    """Returns the shares of the requests whose jobs held the threads."""
    shares: Shares = {}
    ledger.move(seconds, ["preprocess"], TOKENIZER)
    for wait in summary.thread_waits:
        for blocker, time in summary.journey.loop.thread_holders(wait, summary.key):
            _share_of(shares, blocker).seconds += time / 1e9
    return shares


def _share_of(shares: Shares, blocker: Blocker) -> Share:
    usage = RequestUsage(blocker.request_key)
    usage.request_id, usage.tenant = blocker.request_id, blocker.tenant
    return shares.setdefault(usage.identity, Share(usage))


def _take_out_blocked_loop(ledger: Ledger, summary: Summary) -> Shares:
    """Returns the shares of the requests that blocked it."""
    shares: Shares = {}
    for name in ("preprocess", "respond"):
        stages = [stage for stage in summary.stages if stage.name == name]
        for block in summary.blocks:
            overlap = time_within(stages, block.start, block.end) / 1e9
            seconds = ledger.move(overlap, [name], "api_blocked")
            if seconds and block.blocker is not None:
                _share_of(shares, block.blocker).seconds += seconds
    return shares


def _note_room_elsewhere(core: CoreSummary, causes: Causes) -> None:
    """With data parallelism: for how much of its wait in the queue another engine had room."""
    ran = core.child.core
    if ran is None or len(ran.engine.peers) < 2 or not core.phases:
        return
    queue = core.phases[0]
    waited = sum([(queue.waits or {}).get(reason, 0) for reason in _LIMITS]) / 1e9
    others = [engine for engine in ran.engine.peers if engine is not ran.engine]
    is_parallel = ran.engine.history.settings.get("data_parallel_size", 1) > 1
    if is_parallel and waited >= threshold(causes.seconds):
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
