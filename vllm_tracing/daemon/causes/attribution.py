"""Divides one step's time among the requests in it, and among those that waited for it.

T(batch) is the step model's time for a batch, scaled to what this step took. With ranks in lock
step it is the slowest rank's. For one request in the step:

    others' prefill = T(the batch)               - T(its own part and the decoders)
    others' decode  = T(its own part + decoders) - T(its own part alone)
    its own work    = T(its own part alone)

A prefill is to blame for what leaving it out would have saved, and for a share by tokens of what
the prefills added only together. A decoder is to blame for its context, and for an equal share of
what the decoders' number added.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_tracing.daemon.causes.finished_step import Batch, FinishedStep, Held, Prefill
from vllm_tracing.daemon.causes.holders import Rate
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work
from vllm_tracing.daemon.causes.step_timing import LOCK_STEP, StepTiming
from vllm_tracing.daemon.causes.usage import RUNNING, WAITING, PrefillCost

# The waits that other requests are to blame for, by what those requests take.
FOR_SLOTS, FOR_BLOCKS = ("max_num_seqs",), ("kv_cache",)
FOR_TOKENS = ("token_budget", "microbatch_cap", "draft_slots")
FOR_A_STEP = ("running_step",)
FOR_LORA_SLOTS = "lora_slots"
# A step may take this many times its expected time before the rest stops being anyone's doing.
_MOST_OVERRUN = 1.15
_NO_WORK = Work(0, 0, 0.0, 0.0, False)


class Totals(NamedTuple):
    """The seconds that a step adds for every running request alike."""

    prefill: float = 0.0  # What all prefills added.
    decode: float = 0.0  # What all decoders added.
    unpriced: float = 0.0  # Time in which others' prefill may hide.
    unsplit: float = 0.0  # Shared steps in which others' decoding cannot be told from its own.


class Attribution(NamedTuple):
    totals: Totals
    prefills: list[PrefillCost]  # This rank's own come first.
    # For each decoder: its device time, and what it cost one running request and all of them.
    device: Rate
    decode: Rate
    decode_delay: Rate
    # For each holder: what it cost one waiting request, and all others.
    room: Rate
    room_delay: Rate
    lora_slot: Rate
    lora_slot_delay: Rate


def added_by_prefills(curve: StepCurve, seconds: float, work: Work, decoding: Work) -> float:
    """How much of a step that took `seconds` would have been saved without its prefills."""
    if not (expected := curve.seconds(work)):
        return 0.0
    return max(expected - curve.seconds(decoding), 0.0) * min(seconds / expected, _MOST_OVERRUN)


def slowest(curve: StepCurve, works: Sequence[Work]) -> Work:
    if len(works) == 1:
        return works[0]
    return max(works, key=lambda work: (curve.seconds(work), work.tokens))


def for_room(reason: str, seconds: float, held: Held) -> Rate:
    """A wait for a slot is every holder's doing alike, and one for KV blocks by their lengths."""
    return Rate(
        each=seconds / (held.holders or 1) if reason in FOR_SLOTS else 0.0,
        per_token=seconds / (held.tokens or 1) if reason in FOR_BLOCKS else 0.0,
    )


def attribute(step: FinishedStep, timing: StepTiming, start: int, late_delay: float) -> Attribution:
    """Also adds to the prefills' `delayed_others`. With no curve, no one in the step is blamed.

    `late_delay` is what the running requests alike cost some that the scheduler saw only later.
    """
    split = _Split(step, timing)
    held, seconds, reason = step.held, split.seconds, step.wait_reason
    # Those that waited for this step's tokens, or for its end, waited that long for its prefills.
    waited_for_prefills = 0.0
    if split.added and reason in FOR_TOKENS:
        work, decoding = step.batch.work, step.batch.decoding
        waited_for_prefills = max(seconds * (1 - decoding.tokens / work.tokens), split.added)
    elif reason in FOR_A_STEP:
        waited_for_prefills = split.added
    costs = split.prefill_costs(start, waited_for_prefills) if split.prefills else []

    holders, tokens = held.holders or 1, held.tokens or 1
    room = for_room(reason, seconds, held)
    waited_for_all = seconds - waited_for_prefills if reason in FOR_TOKENS + FOR_A_STEP else 0.0
    # A request was preempted for the room that the others hold, so they caused its recomputation.
    recomputing = 0.0
    for prefill, cost in zip(step.batch.prefills, costs, strict=False):
        if prefill.recomputes and split.added:
            recomputing += seconds - cost.prefill_loss - cost.decode_loss
    room_delay = Rate(
        each=room.each * step.waiting + (waited_for_all * step.waiting + late_delay) / holders,
        per_token=room.per_token * step.waiting + recomputing / tokens,
    )
    lora_slot = seconds / held.lora_holders if step.waiting_for_lora and held.lora_holders else 0.0
    return Attribution(
        totals=split.totals(),
        prefills=costs,
        device=split.device,
        decode=split.decode,
        decode_delay=split.decode_delay(costs),
        room=room,
        room_delay=room_delay,
        lora_slot=Rate(lora_slot),
        lora_slot_delay=Rate(lora_slot * step.waiting_for_lora),
    )


class _Split:
    """One step's time, by what the requests in it added. Amounts are seconds."""

    added = 0.0  # By all prefills.
    decoders_added = 0.0
    decode = Rate()
    _turn = 0.0  # In a pipeline: the time between two ends, if no batch held a prefill.
    _scale = _base = 0.0  # T(batch) = scale * curve(batch); base = curve(only the decoders).

    def __init__(self, step: FinishedStep, timing: StepTiming) -> None:
        self._step, self._timing, self._curve = step, timing, timing.curve or StepCurve()
        self._batches = batches = (step.batch, *step.peers)
        self.prefills = [(prefill, batch) for batch in batches for prefill in batch.prefills]
        curve, self.seconds = self._curve, timing.seconds
        work = slowest(curve, [batch.work for batch in batches])
        self._expected = expected = curve.seconds(work)
        if expected:
            self._scale = min(self.seconds / expected, _MOST_OVERRUN)
            if timing.problem == LOCK_STEP:
                self.seconds = self._scale * expected  # The rest is the doing of an unseen rank.
            decoding = slowest(curve, [batch.decoding for batch in batches])
            self._base = expected
            if step.lanes > 1:
                # Without prefills, the batches would go round at the pace of the slowest.
                lanes = [one for one in (decoding, *step.rotation) if one.sequences]
                self._turn = max(map(curve.seconds, lanes), default=0.0) / step.lanes
            if self.prefills:
                self._base = curve.seconds(decoding)
                self.added = added_by_prefills(curve, self.seconds, work, decoding)
                if step.lanes > 1:
                    self.added = max(self._scale * expected - self._turn, 0.0)
            self._split_decoding(decoding)
        self._split_device_time()

    def totals(self) -> Totals:
        step, seconds = self._step, self._timing.seconds
        if self._expected:
            return Totals(self.added, self.decoders_added, unpriced=seconds - self.seconds)
        prefills, decoders = len(self.prefills), step.batch.decoding.sequences
        if prefills > 1 or (prefills and decoders):
            return Totals(unpriced=seconds)
        return Totals(unsplit=seconds if decoders > 1 or step.hidden_work == LOCK_STEP else 0.0)

    def _split_decoding(self, decoding: Work) -> None:
        """With n decoders whose lengths add up to K, T = alone + (n - 1) each + K per_token."""
        count, tokens, _, context, _ = decoding
        curve, step, held = self._curve, self._step, self._step.held
        if not count or (held.decoders < 2 and not step.peers and not self.prefills):
            return
        without_context = curve.seconds(Work(count, tokens, 0.0, 0.0, False))
        alone = curve.seconds(Work(1, tokens // count, 0.0, 0.0, False))
        each = max(without_context - alone, 0.0) / (count - 1) if count > 1 else 0.0
        per_token = max(self._base - without_context, 0.0) / context if context else 0.0
        # The mean decoder loses what the step takes without its prefills, less its own turn.
        own = alone + per_token * held.decoder_tokens / (held.decoders or 1)
        lost = max(self._scale * (self._expected - own) - self.added, 0.0)
        if step.lanes > 1:
            lost = max(self._turn - own / step.lanes, 0.0)
        self.decoders_added = lost
        if decoding is step.batch.decoding and held.decoders:  # Else a slower rank's are to blame.
            whole = held.decoders * each + held.decoder_tokens * per_token
            if held.decoders > 1:
                self.decoders_added *= held.decoders / (held.decoders - 1)
            else:
                self.decoders_added = self._scale * whole
            part = self.decoders_added / whole if whole else 0.0
            self.decode = Rate(part * each, part * per_token)
            if not whole:
                self.decode = Rate(self.decoders_added / held.decoders)

    def _split_device_time(self) -> None:
        """To each request its own attention and context, and the rest by tokens."""
        curve, batch, held = self._curve, self._step.batch, self._step.held
        sequences, tokens, attention, context, has_prefill = batch.work
        own = curve.seconds(batch.work) if self._step.peers else self._expected
        # For as long as this rank waited for another's prefill, that prefill took its device.
        self._peer_device = self._scale * (self._expected - max(own, self._base))
        seconds = self._timing.seconds
        if self._expected and not self._step.rotation:
            # The time between two reports also holds the host's delays.
            seconds = self._timing.expected or seconds
            self._peer_device *= seconds / (self._scale * self._expected or 1.0)
        seconds -= self._peer_device
        for_attention = for_context = 0.0
        if own:
            no_context = curve.seconds(Work(sequences, tokens, attention, 0.0, has_prefill))
            for_context = seconds * max(own - no_context, 0.0) / own
            if attention:
                neither = curve.seconds(Work(sequences, tokens, 0.0, 0.0, has_prefill))
                for_attention = seconds * max(no_context - neither, 0.0) / own
        self._device_per_token = (seconds - for_attention - for_context) / max(tokens, 1)
        self._device_per_attention = for_attention / attention if attention else 0.0
        self.device = Rate(
            self._device_per_token * batch.decoding.tokens / held.decoders
            if held.decoders
            else 0.0,
            for_context / held.decoder_tokens if held.decoder_tokens else 0.0,
        )

    def _shares(self) -> list[float]:
        """Of `added`, for each prefill."""
        if len(self.prefills) == 1 or not self.added:
            return [self.added] * len(self.prefills)
        saved = [self._expected - self._without(*one) for one in self.prefills]
        tokens = [prefill.tokens for prefill, _ in self.prefills]
        per_token = (self._expected - self._base - sum(saved)) / sum(tokens)
        shares = [max(own + per_token * n, 0.0) for own, n in zip(saved, tokens, strict=True)]
        return [self.added * share / (sum(shares) or 1.0) for share in shares]

    def _without(self, prefill: Prefill, batch: Batch) -> float:
        rest = prefill.taken_from(batch.work, is_only_one=len(batch.prefills) == 1)
        others = [other.work for other in self._batches if other is not batch]
        return max(map(self._curve.seconds, [rest, *others]))

    def _own_part(self, prefill: Prefill, share: float) -> tuple[float, float]:
        """What others' prefill added to its time alone, and what the decoders added."""
        curve, decoding = self._curve, self._step.batch.decoding
        alone = curve.seconds(prefill.added_to(_NO_WORK))
        with_decoders = max(curve.seconds(prefill.added_to(decoding)), self._base, alone)
        part = (self._expected - with_decoders) / (self._expected - self._base) if self.added else 0
        prefill_loss = self.added * max(part, 0.0) if share < self.added else 0.0
        return prefill_loss, self._scale * (with_decoders - alone)

    def prefill_costs(self, start: int, waited_for_prefills: float) -> list[PrefillCost]:
        step, added, shares = self._step, self.added, self._shares()
        own = step.batch.prefills
        parts = [self._own_part(*pair) for pair in zip(own, shares, strict=False)]
        # A decoder loses all of each share. A request in prefill loses this much of the others'.
        exposures = [
            loss / (added - share) if prefill.state == RUNNING and loss else 0.0
            for prefill, share, (loss, _) in zip(own, shares, parts, strict=False)
        ]
        in_prefill = sum([prefill.state == RUNNING for prefill in own])
        victims = max(step.batch.running - in_prefill, 0) + sum(exposures)
        peer_shares = sum(shares[len(own) :]) or 1.0
        costs = []
        for index, ((prefill, _), share) in enumerate(zip(self.prefills, shares, strict=True)):
            usage, wait_share = prefill.usage, waited_for_prefills * share / added if added else 0.0
            cost = PrefillCost(start, self._timing.end, usage, prefill.tokens, share, wait_share)
            running, waiting = victims, step.waiting
            if index < len(own):
                # No request delays itself.
                running, waiting = victims - exposures[index], waiting - (prefill.state == WAITING)
                cost.prefill_loss, cost.decode_loss = parts[index]
                cost.prefills_added, cost.decoders_added = added, self.decoders_added
                usage.device += self._device_per_token * prefill.tokens
                usage.device += self._device_per_attention * prefill.attention
            else:
                usage.device += self._peer_device * share / peer_shares
            usage.delayed_others += share * max(running, 0) + wait_share * max(waiting, 0)
            usage.prefill += max(share, wait_share)
            costs.append(cost)
        return costs

    def decode_delay(self, costs: Sequence[PrefillCost]) -> Rate:
        """Each decoder's share, for every other decoding request, and what the prefills lost."""
        step, (each, per_token) = self._step, self.decode
        in_prefill = [prefill.state == RUNNING for prefill, _ in self.prefills]
        victims = max(sum([batch.running for batch in self._batches]) - sum(in_prefill) - 1, 0)
        lost = sum(
            [cost.decode_loss for cost, is_in in zip(costs, in_prefill, strict=True) if is_in]
        )
        if not (step.held.decoders and lost):
            return Rate(each * victims, per_token * victims)
        if whole := each * step.held.decoders + per_token * step.held.decoder_tokens:
            victims, lost = victims + lost / whole, 0.0
        return Rate(each * victims + lost / step.held.decoders, per_token * victims)
