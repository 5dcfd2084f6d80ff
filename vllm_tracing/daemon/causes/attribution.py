"""Divides one step's time among the requests in it, and among those that waited for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.daemon.causes.step_curve import StepCurve, Work
from vllm_tracing.daemon.causes.usage import RUNNING, WAITING, PrefillCost, RequestUsage

# The waits that other requests are to blame for, by what those requests take.
FOR_SLOTS, FOR_BLOCKS = ("max_num_seqs",), ("kv_cache",)
FOR_TOKENS = ("token_budget", "microbatch_cap", "draft_slots")
FOR_A_STEP = ("running_step",)
FOR_LORA_SLOTS = "lora_slots"
# A step may be this much longer than expected before the rest stops being its prefills' doing.
_MOST_OVERRUN = 1.15


@dataclass(slots=True)
class Prefill:
    """One request's chunks in a step."""

    usage: RequestUsage
    state: str | None  # The request's, at the time.
    sequences: int = 0
    tokens: int = 0
    attention: float = 0.0
    recomputes: bool = False


@dataclass(slots=True)
class FinishedStep:
    """A step that is done. Counts of requests are means over its time."""

    start: int  # The end of the step before, if requests were running in between.
    planned: int
    end: int
    work: Work
    prefills: Sequence[Prefill]
    hidden_work: str | None
    wait_reason: str
    overlaps: bool  # It was planned before the step before it had ended.
    running: float
    waiting: float
    waiting_for_lora: int
    holders: int
    lora_holders: int
    held_tokens: float
    decoders: int
    decoder_tokens: float  # Their lengths together.
    progress: float

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9


class Totals(NamedTuple):
    """What accrues with each step, in seconds.

    A holder's length is its offset plus the engine's progress. So an amount for each token comes
    with a second one, already multiplied by the progress.
    """

    prefill: float = 0.0  # What all prefills added.
    slow_gc: float = 0.0
    slow_cpu: float = 0.0
    slow_unexplained: float = 0.0
    unpriced: float = 0.0  # Steps with a prefill that the model could not price.
    paused: float = 0.0
    # Device time of each decoder.
    decoder: float = 0.0
    decoder_token: float = 0.0
    decoder_progress: float = 0.0
    # What each holder cost one waiting request, and all of them.
    slot: float = 0.0
    block_token: float = 0.0
    block_progress: float = 0.0
    lora_slot: float = 0.0
    slot_delay: float = 0.0
    block_token_delay: float = 0.0
    block_progress_delay: float = 0.0
    lora_slot_delay: float = 0.0

    @property
    def slow(self) -> float:
        return self.slow_gc + self.slow_cpu + self.slow_unexplained


def attribute(
    step: FinishedStep, curve: StepCurve | None, start: int, seconds: float, late_delay: float
) -> tuple[Totals, list[PrefillCost]]:
    """`seconds` is the step's time without any excess. With no `curve`, no prefill is blamed.

    `late_delay` is owed by the running requests alike, to some that the scheduler saw only later.
    """
    work, prefills = step.work, step.prefills
    prefill_tokens = sum([prefill.tokens for prefill in prefills])
    decoding = Work(
        work.sequences - sum([prefill.sequences for prefill in prefills]),
        work.tokens - prefill_tokens,
        0.0,
        work.context,
        False,
    )
    # Terms that no request owns are split by tokens.
    expected = curve.seconds(work) if curve else 0.0
    own_context = added = 0.0
    per_token = seconds / max(work.tokens, 1)
    if curve and expected:
        owned = curve.per_attention * work.attention + curve.per_context * work.context
        per_token *= 1 - owned / expected
        own_context = curve.per_context * work.context * seconds / expected
        if prefills:
            added = (expected - curve.seconds(decoding)) * min(seconds / expected, _MOST_OVERRUN)

    # Those that waited for this step's tokens, or for its end, are owed by its prefills.
    reason, wait_for_prefills = step.wait_reason, 0.0
    if added and reason in FOR_TOKENS:
        wait_for_prefills = seconds * prefill_tokens / work.tokens
    elif reason in FOR_A_STEP:
        wait_for_prefills = added
    prefill_costs, recomputing = [], 0.0
    if prefills:
        shares = _Shares(step, curve if added else None, decoding, added, seconds)
        prefill_costs = shares.costs(start, per_token, wait_for_prefills)
        for prefill, cost in zip(prefills, prefill_costs, strict=True):
            if prefill.recomputes and added:
                recomputing += seconds - cost.loss

    holders, held = step.holders or 1, step.held_tokens or 1
    slot = seconds / holders if reason in FOR_SLOTS else 0.0
    block = seconds / held if reason in FOR_BLOCKS else 0.0
    slot_delay = slot * step.waiting + late_delay / holders
    if reason in FOR_TOKENS or reason in FOR_A_STEP:
        slot_delay += (seconds - wait_for_prefills) * step.waiting / holders
    # A request was preempted for the room that the others hold, so they owe its recomputation.
    block_delay = block * step.waiting + recomputing / held
    lora_slot = seconds / step.lora_holders if step.waiting_for_lora and step.lora_holders else 0.0
    decoder_token = own_context / step.decoder_tokens if step.decoder_tokens > 0 else 0.0
    is_shared = len(prefills) > 1 or (prefills and decoding.sequences)
    totals = Totals(
        prefill=added,
        unpriced=seconds if curve is None and is_shared else 0.0,
        decoder=per_token * decoding.tokens / step.decoders if step.decoders else 0.0,
        decoder_token=decoder_token,
        decoder_progress=decoder_token * step.progress,
        slot=slot,
        block_token=block,
        block_progress=block * step.progress,
        lora_slot=lora_slot,
        slot_delay=slot_delay,
        block_token_delay=block_delay,
        block_progress_delay=block_delay * step.progress,
        lora_slot_delay=lora_slot * step.waiting_for_lora,
    )
    return totals, prefill_costs


class _Shares:
    """Splits what a step's prefills added: to each its own attention, and the rest by tokens."""

    def __init__(
        self,
        step: FinishedStep,
        curve: StepCurve | None,
        decoding: Work,
        added: float,
        seconds: float,
    ) -> None:
        self._step, self._added = step, added
        prefills = step.prefills
        self._shares = self._alone = self._attention = [0.0] * len(prefills)
        if curve is None:
            return
        expected, base = curve.seconds(step.work), curve.seconds(decoding)
        scale = added / (expected - base)
        attention = [curve.per_attention * prefill.attention for prefill in prefills]
        self._attention = [own * seconds / expected for own in attention]
        if len(prefills) == 1:
            self._shares = self._alone = [added]
            return
        per_token = (expected - base - sum(attention)) / (step.work.tokens - decoding.tokens)
        self._shares = [
            (own + per_token * prefill.tokens) * scale
            for own, prefill in zip(attention, prefills, strict=True)
        ]
        sequences, tokens, _, context, _ = decoding
        self._alone = [
            scale
            * (
                curve.seconds(
                    Work(
                        sequences + one.sequences, tokens + one.tokens, one.attention, context, True
                    )
                )
                - base
            )
            for one in prefills
        ]

    def costs(self, start: int, per_token: float, wait_for_prefills: float) -> list[PrefillCost]:
        """Also adds to each request's `delayed_others`. No request delays itself."""
        step, added = self._step, self._added
        # A decoding request loses all of each share. One in prefill loses this part of the others'.
        parts = [
            max(added - alone, 0.0) / (added - share) if added - share > 1e-12 else 0.0
            for share, alone in zip(self._shares, self._alone, strict=True)
        ]
        counted = [prefill.state == RUNNING for prefill in step.prefills]
        victims = max(step.running - sum(counted), 0)
        victims += sum([part for part, counts in zip(parts, counted, strict=True) if counts])
        prefill_costs = []
        for index, prefill in enumerate(step.prefills):
            usage, share, part = prefill.usage, self._shares[index], parts[index]
            wait_share = wait_for_prefills * share / added if added else 0.0
            usage.delayed_others += share * max(victims - part * counted[index], 0)
            usage.delayed_others += wait_share * max(step.waiting - (prefill.state == WAITING), 0)
            usage.prefill += max(share, wait_share)
            device = per_token * prefill.tokens + self._attention[index]
            others = added - share
            prefill_costs.append(
                PrefillCost(
                    start,
                    step.end,
                    usage,
                    prefill.tokens,
                    share,
                    wait_share,
                    self._alone[index],
                    others,
                    others * part,
                    device,
                )
            )
        return prefill_costs
