"""Draws up a finished journey's ledger from its stages."""

from vllm_tracing.daemon.causes.blame import Share, Window, queue_cause
from vllm_tracing.daemon.causes.ledger import Ledger
from vllm_tracing.daemon.causes.prefixes import SKIPPED
from vllm_tracing.daemon.causes.usage import RequestUsage, prefills_within
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.phases import TimedPhase
from vllm_tracing.daemon.journeys.stages import time_within
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema.causes import TOKENIZER
from vllm_tracing.schema.records import LOAD_FAILED, Blocker
from vllm_tracing.schema.request import Request

_BEHIND_A_STEP = {"running_step": 1}


def ledger_of(summary: Summary, request: Request) -> Ledger:
    # The first output of a beam search is no token that its client sees.
    first_token = None if summary.is_beam_search else summary.first_output
    ledger = Ledger(summary.start, summary.end, first_token)
    if not summary.stages:
        ledger.spent("unknown", summary.start, summary.end)
    for stage in summary.stages:
        ran, phase = stage.core.child.core if stage.core else None, stage.phase
        if phase is None or stage.name == "idle":
            ledger.spent(stage.name, stage.start, stage.end)
        elif ran is None or ran.partial or phase.merged > 1:
            _without_steps(ledger, phase, stage.start, stage.end)
        else:
            _with_steps(ledger, ran, phase, stage.start, stage.end)
    if summary.thread_waits:
        ledger.move(request.preprocess["wait"], ["preprocess"], TOKENIZER)
        ledger.shares[TOKENIZER] = [
            _share_of(blocker, time / 1e9)
            for wait in summary.thread_waits
            for blocker, time in summary.journey.loop.thread_holders(wait, summary.key)
        ]
    if summary.blocks:
        _take_out_blocked_loop(ledger, summary)
    return ledger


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
        if (until := min(began, end)) > start:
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
    for name in ("preprocess", "respond"):
        stages = [stage for stage in summary.stages if stage.name == name]
        for block in summary.blocks:
            overlap = time_within(stages, block.start, block.end) / 1e9
            seconds = ledger.move(overlap, [name], "api_blocked")
            if seconds and block.blocker is not None:
                shares.append(_share_of(block.blocker, seconds))


def _share_of(blocker: Blocker, seconds: float) -> Share:
    usage = RequestUsage(blocker.request_key)
    usage.request_id, usage.tenant = blocker.request_id, blocker.tenant
    return Share(usage, seconds)
