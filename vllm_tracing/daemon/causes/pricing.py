"""Divides one step's time among the requests in it, and among those that waited for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.daemon.causes.accounts import RUNNING, WAITING, Account, Charge
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work

# The waits that other requests are to blame for, by what those requests take.
FOR_SLOTS, FOR_BLOCKS = ("max_num_seqs",), ("kv_cache",)
FOR_TOKENS = ("token_budget", "microbatch_cap", "draft_slots")
FOR_A_STEP = ("running_step",)
FOR_LORA_SLOTS = "lora_slots"
# A step may be this much longer than expected before the rest stops being its prefills' doing.
_MOST_STRETCH = 1.15


@dataclass(slots=True)
class Prefill:
    """One account's chunks in a step."""

    account: Account
    state: str | None  # The account's, at the time.
    sequences: int = 0
    tokens: int = 0
    attention: float = 0.0
    recomputes: bool = False


@dataclass(slots=True)
class Step:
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
    slot_debt: float = 0.0
    block_token_debt: float = 0.0
    block_progress_debt: float = 0.0
    lora_slot_debt: float = 0.0

    @property
    def slow(self) -> float:
        return self.slow_gc + self.slow_cpu + self.slow_unexplained


def price(
    step: Step, curve: StepCurve | None, start: int, seconds: float, late_debt: float
) -> tuple[Totals, list[Charge]]:
    """`seconds` is the step's time without any excess. With no `curve`, no prefill is blamed.

    `late_debt` is owed by the running requests alike, to some that the scheduler saw only later.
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
            added = (expected - curve.seconds(decoding)) * min(seconds / expected, _MOST_STRETCH)

    # Those that waited for this step's tokens, or for its end, are owed by its prefills.
    reason, owed_by_prefills = step.wait_reason, 0.0
    if added and reason in FOR_TOKENS:
        owed_by_prefills = seconds * prefill_tokens / work.tokens
    elif reason in FOR_A_STEP:
        owed_by_prefills = added
    charges, recomputing = [], 0.0
    if prefills:
        shares = _Shares(step, curve if added else None, decoding, added, seconds)
        charges = shares.charge(start, per_token, owed_by_prefills)
        for prefill, charge in zip(prefills, charges, strict=True):
            if prefill.recomputes and added:
                recomputing += seconds - charge.loss

    holders, held = step.holders or 1, step.held_tokens or 1
    slot = seconds / holders if reason in FOR_SLOTS else 0.0
    block = seconds / held if reason in FOR_BLOCKS else 0.0
    slot_debt = slot * step.waiting + late_debt / holders
    if reason in FOR_TOKENS or reason in FOR_A_STEP:
        slot_debt += (seconds - owed_by_prefills) * step.waiting / holders
    # A request was preempted for the room that the others hold, so they owe its recomputation.
    block_debt = block * step.waiting + recomputing / held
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
        slot_debt=slot_debt,
        block_token_debt=block_debt,
        block_progress_debt=block_debt * step.progress,
        lora_slot_debt=lora_slot * step.waiting_for_lora,
    )
    return totals, charges


class _Shares:
    """Splits what a step's prefills added: to each its own attention, and the rest by tokens."""

    def __init__(
        self, step: Step, curve: StepCurve | None, decoding: Work, added: float, seconds: float
    ) -> None:
        self._step, self._added = step, added
        prefills = step.prefills
        self._shares = self._alone = self._attention = [0.0] * len(prefills)
        if curve is None:
            return
        expected, base = curve.seconds(step.work), curve.seconds(decoding)
        stretch = added / (expected - base)
        attention = [curve.per_attention * prefill.attention for prefill in prefills]
        self._attention = [own * seconds / expected for own in attention]
        if len(prefills) == 1:
            self._shares = self._alone = [added]
            return
        per_token = (expected - base - sum(attention)) / (step.work.tokens - decoding.tokens)
        self._shares = [
            (own + per_token * prefill.tokens) * stretch
            for own, prefill in zip(attention, prefills, strict=True)
        ]
        sequences, tokens, _, context, _ = decoding
        self._alone = [
            stretch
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

    def charge(self, start: int, per_token: float, owed_to_waiters: float) -> list[Charge]:
        """Also adds to each account's debt. No request owes anything to itself."""
        step, added = self._step, self._added
        # A decoding request loses all of each share. One in prefill loses this part of the others'.
        parts = [
            max(added - alone, 0.0) / (added - share) if added - share > 1e-12 else 0.0
            for share, alone in zip(self._shares, self._alone, strict=True)
        ]
        counted = [prefill.state == RUNNING for prefill in step.prefills]
        victims = max(step.running - sum(counted), 0)
        victims += sum([part for part, counts in zip(parts, counted, strict=True) if counts])
        charges = []
        for index, prefill in enumerate(step.prefills):
            account, share, part = prefill.account, self._shares[index], parts[index]
            wait_share = owed_to_waiters * share / added if added else 0.0
            account.debt += share * max(victims - part * counted[index], 0)
            account.debt += wait_share * max(step.waiting - (prefill.state == WAITING), 0)
            account.prefill += max(share, wait_share)
            device = per_token * prefill.tokens + self._attention[index]
            others = added - share
            charges.append(
                Charge(
                    start,
                    step.end,
                    account,
                    prefill.tokens,
                    share,
                    wait_share,
                    self._alone[index],
                    others,
                    others * part,
                    device,
                )
            )
        return charges
