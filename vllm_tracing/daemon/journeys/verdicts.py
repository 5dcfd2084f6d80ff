"""Draws up a finished journey's ledger, has its verdict decided, and gathers what that may say."""

from vllm_tracing.daemon.causes.attribution import FOR_ROOM, FOR_TOKENS
from vllm_tracing.daemon.causes.blame import Share, Window, queue_cause
from vllm_tracing.daemon.causes.ledger import Ledger
from vllm_tracing.daemon.causes.prefixes import SKIPPED
from vllm_tracing.daemon.causes.slow_step_log import Trait, Visit
from vllm_tracing.daemon.causes.usage import RequestUsage, prefills_within
from vllm_tracing.daemon.causes.verdict import Finding, decide
from vllm_tracing.daemon.causes.wording import Details
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.progress import TimedPhase
from vllm_tracing.daemon.journeys.summary import CoreSummary, Stage, Summary, time_within
from vllm_tracing.schema.causes import TOKENIZER, threshold
from vllm_tracing.schema.records import BY_UNKNOWN, FOR_MEDIA, LOAD_FAILED, Blocker
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict

_LIMITS = (*FOR_TOKENS, *FOR_ROOM)
_BEHIND_A_STEP = {"running_step": 1}
# Nanoseconds. With async scheduling, any request ends a little way into the next step.
_UNFINISHED = 250_000_000
# Parameters that add work to a step which its tokens do not show, by the fields of `Request`.
_KINDS = {
    "logprobs": "logprobs",
    "prompt_logprobs": "prompt logprobs",
    "structured_output": "structured output",
    "seed": "a seed",
    **{f"{kind}_penalty": "a penalty" for kind in ("frequency", "presence", "repetition")},
}


def find_causes(summary: Summary, request: Request) -> Finding:
    ledger, verdict = _ledger_of(summary), Verdict()
    delay = -ledger.held_by_itself
    # Records that were lost may have held some of its steps.
    for engine, usage in () if request.partial else summary.journey.usages:
        costs = engine.history.costs_of(usage)
        verdict.device_time = (verdict.device_time or 0.0) + costs.device
        delay += costs.delayed_others
    if verdict.device_time is not None or summary.blocked_others:
        verdict.delayed_others = max(delay, 0.0) + summary.blocked_others / 1e9
    last = summary.followed[-1].child.core if summary.followed else None
    finding = decide(verdict, ledger, last.engine.history if last else None, request.tenant)
    for core in summary.followed:
        if (ran := core.child.core) and ran.engine.history.timer.slow_steps.has_runs:
            _note_visit(core, ran)
        if ran and core.phases and len(ran.engine.peers) > 1:
            _note_room_elsewhere(core, ran, ledger.seconds)
        if finding.passed_over:
            _rename_waits_as_priority(core, finding.passed_over)
    return finding


def details_of(summary: Summary) -> Details:
    longest_wait = max(summary.thread_waits, key=lambda wait: wait.end - wait.start, default=None)
    for_media = longest_wait is not None and longest_wait.name == FOR_MEDIA
    # Positive if the loop stood idle for most of the time in which it was blocked.
    idle = sum([(b.end - b.start) * (1 if b.by == BY_UNKNOWN else -1) for b in summary.blocks])
    details = Details(summary.hold, idle > 0, for_media)
    if summary.followed and (ran := summary.followed[-1].child.core):
        span = summary.followed[-1].span
        details.longest_gap = span.longest_gap or 0.0
        details.room_elsewhere = span.other_engine_had_room or 0.0
        details.usage, details.miss, details.recomputed_tokens = ran.usage, ran.miss, ran.recomputed
        details.preemptions, details.preempted_for = ran.preemptions, ran.preempted_for
    return details


def _ledger_of(summary: Summary) -> Ledger:
    # The first output of a beam search is no token that its client sees.
    first_token = None if summary.is_beam_search else summary.first_output
    ledger = Ledger(summary.start, summary.end, first_token)
    if not summary.stages:
        ledger.spent("unknown", summary.start, summary.end)
    for stage in summary.stages:
        if stage.core is None or (phase := stage.phase) is None or stage.name == "idle":
            ledger.spent(stage.name, stage.start, stage.end)
        elif (ran := stage.core.child.core) is None or ran.partial or phase.merged > 1:
            _without_steps(ledger, phase, stage.start, stage.end)
        else:
            until = _end_of_known_steps(ran, stage)
            _with_steps(ledger, ran, phase, stage.start, until)
            if until < stage.end:
                ledger.spent("unknown", until, stage.end)
    if summary.thread_waits and (source := summary.journey.source):
        for wait in summary.thread_waits:
            ledger.move((wait.end - wait.start) / 1e9, ["preprocess"], TOKENIZER, wait.start)
        ledger.shares[TOKENIZER] = [
            _share_of(blocker, time / 1e9)
            for wait in summary.thread_waits
            for blocker, time in source.loop.thread_holders(wait, summary.key)
        ]
    if summary.blocks:
        _take_out_blocked_loop(ledger, summary)
    return ledger


def _end_of_known_steps(ran: CoreRequest, stage: Stage) -> int:
    """If the engine froze or died in a step, nothing shows what that step's time went to."""
    since = ran.engine.in_step_since
    return max(since, stage.start) if since and stage.end > since + _UNFINISHED else stage.end


def _without_steps(ledger: Ledger, phase: TimedPhase, start: int, end: int) -> None:
    """Its steps cannot be looked up, but a wait may still have its reasons."""
    waits, length = phase.waits or {}, end - start
    if not (whole := sum(waits.values())):
        ledger.spent("preempted" if phase.name == "recompute" else "unknown", start, end)
        return
    for reason, waited in waits.items():
        ledger.spent(queue_cause(reason), start, start := start + length * waited // whole)


def _with_steps(ledger: Ledger, ran: CoreRequest, phase: TimedPhase, start: int, end: int) -> None:
    history, usage = ran.engine.history, ran.usage
    if phase.waits is not None:
        if any(phase.waits.values()):
            ledger.cut(phase.name, Window(history, usage, start, end, phase.waits, ran.queued.time))
        else:
            ledger.spent("queue_unknown", start, end)
        return
    if began := phase.first_step:
        # A step begins with its launch, and in lock step not before the other ranks' has ended.
        if usage.members == 1 and (own := prefills_within(usage.prefill_costs, began, phase.end)):
            began = own[0].start
        if (until := began if began < end else end) > start:
            ledger.cut("queue", Window(history, usage, start, until, _BEHIND_A_STEP, until))
            start = until
    name, redone = LOAD_FAILED if phase.after_failed_load else phase.name, None
    if name == "prefill" and ran.first_computed:
        if ran.failed_to_load:
            redone = {LOAD_FAILED: ran.failed_to_load / ran.first_computed}
        # A request that may not read the cache has asked for that work.
        elif ran.miss is not None and ran.miss.reason != SKIPPED:
            redone = {"cache_miss": min(ran.miss.tokens / ran.first_computed, 1.0)}
    ledger.cut(name, Window(history, usage, start, end), redone)


def _take_out_blocked_loop(ledger: Ledger, summary: Summary) -> None:
    shares = ledger.shares["api_blocked"] = []
    for stage in summary.stages:
        for block in summary.blocks if stage.name in ("preprocess", "respond") else ():
            overlap = time_within([stage], block.start, block.end) / 1e9
            seconds = ledger.move(overlap, [stage.name], "api_blocked", stage.start)
            if seconds and block.blocker is not None:
                shares.append(_share_of(block.blocker, seconds))


def _share_of(blocker: Blocker, seconds: float) -> Share:
    return Share(RequestUsage(blocker.request_key, blocker.request_id, blocker.tenant), seconds)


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
