"""Draws up a finished journey's ledger from its stages, and has its verdict decided."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter

from msgspec.structs import astuple

from vllm_tracing.daemon.causes import verdict
from vllm_tracing.daemon.causes.attribution import FOR_TOKENS
from vllm_tracing.daemon.causes.blame import CULPRIT_SHARE, Share, Shares
from vllm_tracing.daemon.causes.ledger import FOR_ROOM, Ledger, LedgerSegment
from vllm_tracing.daemon.causes.prefixes import SKIPPED
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.journeys.core_summary import CoreSummary, TimedPhase
from vllm_tracing.daemon.journeys.event_loop import Block, time_within
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.phases import WAITING
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.daemon.journeys.slow_step_summary import note_visit
from vllm_tracing.schema.causes import TOKENIZER, threshold
from vllm_tracing.schema.records import LOAD_FAILED, Blocker

_LIMITS = (*FOR_TOKENS, *FOR_ROOM)
_START = attrgetter("start")


def find_causes(journey: Journey, request: RequestSummary | None) -> Causes | None:
    """Call it once: it closes the journey's usages."""
    try:
        for engine, _ in journey.usages:
            engine.history.flush(journey.last_core_end)
        if request is None or request.parent:  # Only its API side knows whether it has a caller.
            for child in journey.children.values():
                if child.core is not None:
                    child.core.miss = child.core.miss_for_caller
        return None if request is None else _of_request(journey, request)
    finally:
        journey.close()


def _of_request(journey: Journey, request: RequestSummary) -> Causes:
    # The first output of a beam search is no token that its client sees.
    ledger = Ledger(_segments(request), None if request.is_beam_search else request.first_output)
    api_shares = {
        TOKENIZER: _take_out_thread_waits(ledger, request),
        "api_blocked": _take_out_blocked_loop(ledger, request),
    }
    ran = request.last_core.child.core if request.last_core else None
    history = ran.engine.history if ran else None
    # Records that were lost may have held some of its steps.
    usages = () if request.partial else journey.usages
    costs = [engine.history.costs_of(usage) for engine, usage in usages]
    in_engines = max(sum([cost.delayed_others for cost in costs]) - ledger.held_by_itself, 0.0)
    is_known = costs or request.blocked_others
    causes = verdict.decide(
        ledger,
        start=request.start,
        end=request.end,
        tenant=request.tenant,
        delayed_others=in_engines + request.blocked_others / 1e9 if is_known else None,
        baseline=history.baseline if history else None,
        api_shares=api_shares,
    )
    causes.device_time = sum([cost.device for cost in costs]) if costs else None
    if history and history.last_problem and ledger.unpriced + ledger.unsplit:
        when, problem = history.last_problem
        causes.unpriced = problem if when >= request.start else None
    for core in request.followed:
        note_visit(core)
        _note_room_elsewhere(core, causes)
        if causes.passed_over:
            _rename_waits_as_priority(core, causes.passed_over)
    return causes


def _segments(request: RequestSummary) -> Iterator[LedgerSegment]:
    if not request.stages:
        yield LedgerSegment("unknown", request.start, request.end)
    for name, start, end, core in map(astuple, request.stages):
        if core is None or name == "idle":
            yield LedgerSegment(name, start, end)
        else:
            at = bisect_right(core.phases, start, key=_START) - 1
            yield from _segments_of(core, max(at, 0), start, end)


def _segments_of(core: CoreSummary, at: int, start: int, end: int) -> Iterator[LedgerSegment]:
    ran, phase = core.child.core, core.phases[at]
    if ran is None or ran.partial or phase.merged > 1:
        # Its steps cannot be looked up, but a wait may still have its reasons.
        waits = phase.waits or {}
        whole, length = sum(waits.values()), end - start
        for reason, waited in waits.items():
            until = start + length * waited // whole
            yield LedgerSegment(f"queue_{reason}", start, until)
            start = until
        if not whole:
            yield LedgerSegment("preempted" if phase.name == "recompute" else "unknown", start, end)
        return
    history = ran.engine.history
    if (until := min(_first_step(phase, ran.usage) or start, end)) > start:
        yield LedgerSegment("queue", start, until, history, ran.usage, {"running_step": 1}, until)
        start = until
    name, missed, failed = phase.name, 0.0, 0.0
    if name == "prefill" and ran.first_computed:
        failed = ran.failed_to_load / ran.first_computed
        # A request that may not read the cache has asked for that work.
        if ran.miss is not None and ran.miss.reason != SKIPPED and not failed:
            missed = min(ran.miss.tokens / ran.first_computed, 1.0)
    elif name == "recompute" and core.phases[at - 1].start == ran.load_failed_at:
        name = LOAD_FAILED
    waits_or_none = (phase.waits or {}) if name in WAITING else None
    yield LedgerSegment(
        name, start, end, history, ran.usage, waits_or_none, ran.queued.time, missed, failed
    )


def _first_step(phase: TimedPhase, usage: RequestUsage) -> int | None:
    """A step begins with its launch, and in lock step not before the other ranks' has ended."""
    if phase.first_step is None:
        return None
    first = next(usage.prefills_within(phase.first_step, phase.end), None)
    return first[0].start if first and usage.members == 1 else phase.first_step


def _take_out_thread_waits(ledger: Ledger, request: RequestSummary) -> Shares:
    """Returns the shares of the requests whose jobs held the threads."""
    shares: Shares = {}
    if request.thread_waits:
        ledger.move(request.preprocess["wait"] / 1e9, ["preprocess"], TOKENIZER)
        for blocker, time in request.thread_holders:
            _share_of(shares, blocker).seconds += time / 1e9
    return shares


def _share_of(shares: Shares, blocker: Blocker) -> Share:
    usage = RequestUsage(blocker.request_key)
    usage.request_id, usage.tenant = blocker.request_id, blocker.tenant
    return shares.setdefault(usage.identity, Share(usage))


def _take_out_blocked_loop(ledger: Ledger, request: RequestSummary) -> Shares:
    """Returns the shares of the requests that blocked it."""
    shares: Shares = {}
    blocks = request.blocks
    for name in ("preprocess", "respond") if blocks else ():
        stages = [stage for stage in request.stages if stage.name == name]
        for block in blocks:
            overlap = time_within(stages, block.start, block.end) / 1e9
            seconds = ledger.move(overlap, [name], "api_blocked")
            if seconds and block.blocker is not None:
                _share_of(shares, block.blocker).seconds += seconds
    return shares


def _note_room_elsewhere(core: CoreSummary, causes: Causes) -> None:
    """With data parallelism: for how much of its wait in the queue another engine had room."""
    ran = core.child.core
    if (
        ran is None
        or not core.phases
        or ran.engine.history.settings.get("data_parallel_size", 1) < 2
    ):
        return
    queue = core.phases[0]
    waited = sum([(queue.waits or {}).get(reason, 0) for reason in _LIMITS]) / 1e9
    others = [engine for engine in ran.engine.peers if engine is not ran.engine]
    if others and waited >= threshold(causes.seconds):
        room = max(engine.seconds_with_room(queue.start, queue.end) for engine in others)
        core.other_engine_had_room = room or None


def _rename_waits_as_priority(core: CoreSummary, share: float) -> None:
    """So that the phases' reasons and the metric of waits agree with the ledger."""
    for phase in core.phases:
        if (waits := phase.waits) is not None:
            for reason in waits.keys() & {*_LIMITS, "running_step"}:
                moved = round(waits[reason] * share)
                waits[reason] -= moved
                waits["priority"] = waits.get("priority", 0) + moved


def culprits_of(request: RequestSummary, causes: Causes) -> list[tuple[str, str | None]]:
    """The key and tenant of its culprit, then of whoever held up its stream."""
    culprit, block = causes.culprit, block_behind_hold(request, causes)
    found = [(culprit.usage.key, culprit.tenant)] if culprit and culprit.usage else []
    if block and block.blocker:
        found.append((block.blocker.request_key, block.blocker.tenant))
    return found


def block_behind_hold(request: RequestSummary, causes: Causes) -> Block | None:
    """The block of the event loop that held up its stream, by the rule for any culprit."""
    held = request.held
    if held is None or held.by != "api_busy" or not request.blocks:
        return None
    # One request often blocks in pieces, as when a collection interrupts the parsing of its body.
    pieces: dict[object, list[Block]] = {}
    for block in request.blocks:
        pieces.setdefault((block.by, block.blocker), []).append(block)
    own = max(pieces.values(), key=lambda blocks: time_within(blocks, held.start, held.end))
    block, share = own[0], time_within(own, held.start, held.end)
    enough = max(threshold(causes.seconds) * 1e9, held.time * CULPRIT_SHARE)
    return block if share >= enough else None
