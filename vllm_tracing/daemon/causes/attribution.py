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

from vllm_tracing.daemon.causes.finished_step import FinishedStep
from vllm_tracing.daemon.causes.holders import Held
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work
from vllm_tracing.daemon.causes.step_model import POOR_FIT
from vllm_tracing.daemon.causes.step_timing import LOCK_STEP, StepTiming
from vllm_tracing.daemon.causes.step_totals import NOTHING, Rate, Rates, Totals
from vllm_tracing.daemon.causes.usage import RUNNING, WAITING, PrefillCost

# The waits that other requests are to blame for, by what those requests take.
FOR_SLOTS, FOR_BLOCKS = ("max_num_seqs",), ("kv_cache",)
FOR_TOKENS = ("token_budget", "microbatch_cap", "draft_slots")
FOR_STEPS = (*FOR_TOKENS, "running_step")
FOR_LORA_SLOTS = "lora_slots"
FOR_ROOM = (*FOR_SLOTS, *FOR_BLOCKS, FOR_LORA_SLOTS)
# A step may take this many times its expected time before the rest stops being anyone's doing.
_MOST_OVERRUN = 1.15
_NO_CURVE = StepCurve()


def added_by_prefills(curve: StepCurve, seconds: float, work: Work, decoding: Work) -> float:
    """How much of a step that took `seconds` would have been saved without its prefills."""
    if not (expected := curve.seconds(work)):
        return 0.0
    return max(expected - curve.seconds(decoding), 0.0) * min(seconds / expected, _MOST_OVERRUN)


def slowest(curve: StepCurve, works: Sequence[Work]) -> Work:
    return max(works, key=lambda work: (curve.seconds(work), work.tokens))


def for_room(reason: str, seconds: float, held: Held) -> Rate:
    """A wait for a slot is every holder's doing alike, and one for KV blocks by their lengths."""
    if reason in FOR_SLOTS:
        return seconds / (held.holders or 1), 0.0
    return (0.0, seconds / (held.tokens or 1)) if reason in FOR_BLOCKS else NOTHING


class StepSplit:
    """One step's time, by what the requests in it added. With no curve, no one in it is blamed.

    Making one adds to the `device` time and the `delayed_others` of the requests in prefill.
    Amounts are seconds.
    """

    def __init__(self, step: FinishedStep, timing: StepTiming, start: int, fit: StepCurve) -> None:
        """Its work began at `start`. `fit` is the model's curve, however poorly that fits."""
        self._step, self._timing, self._batches = step, timing, (step.batch, *step.peers)
        self._curve = curve = timing.curve or _NO_CURVE
        work, decoding, self._prefills = step.batch.work, step.batch.decoding, step.batch.prefills
        if step.peers:
            self._prefills = [prefill for batch in self._batches for prefill in batch.prefills]
            work = slowest(curve, [batch.work for batch in self._batches])
            decoding = slowest(curve, [batch.decoding for batch in self._batches])
        # T(batch) = scale * curve(batch), and `base` is curve(only the decoders).
        self._seconds, self._expected = timing.seconds, curve.seconds(work)
        self._base = curve.seconds(decoding) if self._prefills else self._expected
        self._scale = self._added = self._decoders_added = self._waited_for_prefills = 0.0
        self._decode = NOTHING
        if self._expected:
            self._scale = min(timing.seconds / self._expected, _MOST_OVERRUN)
            if timing.problem == LOCK_STEP:
                self._seconds = self._scale * self._expected  # The rest is an unseen rank's doing.
            turn = self._turn(decoding)
            if self._prefills and turn is not None:
                self._added = max(self._scale * self._expected - turn, 0.0)
            elif self._prefills:
                self._added = added_by_prefills(curve, self._seconds, work, decoding)
            if decoding.sequences and (step.held.decoders > 1 or step.peers or self._prefills):
                self._split_decoding(decoding, turn)
        # Those that waited for this step's tokens, or for its end, waited so long for its prefills.
        if self._added and step.wait_reason in FOR_STEPS:
            batch, is_full = step.batch, step.wait_reason in FOR_TOKENS
            by_tokens = 1 - batch.decoding.tokens / batch.work.tokens if is_full else 0.0
            self._waited_for_prefills = max(by_tokens * self._seconds, self._added)
        self._split_device_time(fit if timing.problem == POOR_FIT else curve)
        self.prefill_costs = self._prefill_costs(start) if self._prefills else []  # Its own first.

    def totals(self) -> Totals:
        step, seconds, unpriced, unsplit = self._step, self._timing.seconds, 0.0, 0.0
        prefills, decoders = len(self._prefills), step.batch.decoding.sequences
        if self._expected:
            unpriced = seconds - self._seconds
        elif prefills > 1 or (prefills and decoders):
            unpriced = seconds
        elif decoders > 1 or step.hidden_work == LOCK_STEP:
            unsplit = seconds
        deferred = (seconds - unpriced - self._added, self._decoders_added) if step.deferral else ()
        return Totals(self._added, self._decoders_added, unpriced, unsplit, *deferred)

    def rates(self, late_delay: float) -> Rates:
        """`late_delay` is what its decoders had cost some that the scheduler saw only later."""
        step, held, seconds = self._step, self._step.held, self._seconds
        each, per_token = room = for_room(step.wait_reason, seconds, held)
        for_all = seconds - self._waited_for_prefills if step.wait_reason in FOR_STEPS else 0.0
        # A request was preempted for the room that others hold, so they caused its recomputation.
        recomputing = 0.0
        for prefill, cost in zip(step.batch.prefills, self.prefill_costs, strict=False):
            if prefill.recomputes and self._added:
                recomputing += seconds - cost.prefill_loss - cost.decode_loss
        room_delay = (
            (each + for_all / (held.holders or 1)) * step.waiting,
            per_token * step.waiting + recomputing / (held.tokens or 1),
        )
        lora = seconds / held.lora_holders if step.waiting_for_lora and held.lora_holders else 0.0
        lora_rates = (lora, 0.0), (lora * step.waiting_for_lora, 0.0)
        decode_delay = self._decode_delay(late_delay)
        return Rates(self._device, self._decode, decode_delay, room, room_delay, *lora_rates)

    def _turn(self, decoding: Work) -> float | None:
        """In a pipeline: the time between two ends, if no batch held a prefill."""
        if self._step.lanes == 1:
            return None
        # The batches would go round at the pace of the slowest.
        lanes = [one for one in (decoding, *self._step.rotation) if one.sequences]
        return max(map(self._curve.seconds, lanes), default=0.0) / self._step.lanes

    def _split_decoding(self, decoding: Work, turn: float | None) -> None:
        """With n decoders whose lengths add up to K, T = alone + (n - 1) each + K per_token."""
        count, tokens, _, context, _ = decoding
        curve, step, held = self._curve, self._step, self._step.held
        without_context = curve.time(count, tokens, 0.0, 0.0, False)
        alone = curve.time(1, tokens // count, 0.0, 0.0, False)
        each = max(without_context - alone, 0.0) / (count - 1) if count > 1 else 0.0
        per_token = max(self._base - without_context, 0.0) / context if context else 0.0
        # The mean decoder loses what the step takes without its prefills, less its own turn.
        own = alone + per_token * held.decoder_tokens / (held.decoders or 1)
        if turn is None:
            lost = max(self._scale * (self._expected - own) - self._added, 0.0)
        else:
            lost = max(turn - own / step.lanes, 0.0)
        if decoding is step.batch.decoding and held.decoders:  # Else a slower rank's are to blame.
            whole = held.decoders * each + held.decoder_tokens * per_token
            others = held.decoders - 1
            lost = lost * (held.decoders / others) if others else self._scale * whole
            if whole:
                self._decode = lost / whole * each, lost / whole * per_token
            else:
                self._decode = lost / held.decoders, 0.0
        self._decoders_added = lost

    def _decode_delay(self, late_delay: float) -> Rate:
        """Each decoder's share, for every other decoding request, and what the prefills lost."""
        held, (each, per_token) = self._step.held, self._decode
        victims, lost = sum([batch.running for batch in self._batches]) - 1, 0.0
        for prefill, cost in zip(self._prefills, self.prefill_costs, strict=True):
            if prefill.state == RUNNING:
                victims, lost = victims - 1, lost + cost.decode_loss
        if whole := each * held.decoders + per_token * held.decoder_tokens:
            victims = max(victims, 0) + lost / whole
            return each * victims + late_delay / held.decoders, per_token * victims
        return (lost + late_delay) / held.decoders if held.decoders else 0.0, 0.0

    def _split_device_time(self, curve: StepCurve) -> None:
        """To each request its own attention and context, and the rest by tokens."""
        step, seconds, self._peer_device = self._step, self._timing.seconds, 0.0
        batch, held = step.batch, step.held
        own = self._expected if self._expected and not step.peers else curve.seconds(batch.work)
        sequences, tokens, attention, _, has_prefill = batch.work
        # The time between two reports also holds the host's delays.
        if self._expected and not step.rotation:
            seconds = self._timing.expected or seconds
        elif own and not step.peers:
            seconds = min(seconds, _MOST_OVERRUN * own)
        if self._expected and step.peers:
            # For as long as this rank waited for another's prefill, that prefill took its device.
            self._peer_device = seconds * (1 - max(own, self._base) / self._expected)
            seconds -= self._peer_device
        for_attention = for_context = 0.0
        if own:
            no_context = curve.time(sequences, tokens, attention, 0.0, has_prefill)
            for_context = seconds * max(own - no_context, 0.0) / own
            if attention:
                neither = curve.time(sequences, tokens, 0.0, 0.0, has_prefill)
                for_attention = seconds * max(no_context - neither, 0.0) / own
        self._device_per_token = (seconds - for_attention - for_context) / max(tokens, 1)
        self._device_per_attention = for_attention / attention if attention else 0.0
        for_tokens = self._device_per_token * batch.decoding.tokens
        self._device = (
            for_tokens / held.decoders if held.decoders else 0.0,
            for_context / held.decoder_tokens if held.decoder_tokens else 0.0,
        )

    def _shares(self) -> list[float]:
        """Of what the prefills added, for each."""
        if len(self._prefills) == 1 or not self._added:
            return [self._added] * len(self._prefills)
        curve, saved = self._curve, []
        for batch in self._batches:
            sequences, tokens, attention, context, _ = batch.work
            peers = [curve.seconds(other.work) for other in self._batches if other is not batch]
            for one in batch.prefills:
                rest = sequences - one.sequences, tokens - one.tokens, attention - one.attention
                without = curve.time(*rest, context, len(batch.prefills) > 1)
                saved.append(self._expected - (max(without, *peers) if peers else without))
        sizes = [prefill.tokens for prefill in self._prefills]
        per_token = (self._expected - self._base - sum(saved)) / sum(sizes)
        shares = [max(own + per_token * size, 0.0) for own, size in zip(saved, sizes, strict=True)]
        factor = self._added / (sum(shares) or 1.0)
        return [factor * share for share in shares]

    def _prefill_costs(self, start: int) -> list[PrefillCost]:
        step, added, own = self._step, self._added, self._step.batch.prefills
        end, base, expected = self._timing.end, self._base, self._expected
        for_waiting = self._waited_for_prefills / added if added else 0.0
        costs = [
            PrefillCost(start, end, one.usage, one.tokens, share, for_waiting * share)
            for one, share in zip(self._prefills, self._shares(), strict=True)
        ]
        # A decoder loses all of each share. A request in prefill loses a part of the others'.
        victims = max(step.batch.running - sum([one.state == RUNNING for one in own]), 0)
        time, (count, tokens, _, context, _) = self._curve.time, step.batch.decoding
        for one, cost in zip(own, costs, strict=False):
            usage, alone = one.usage, time(one.sequences, one.tokens, one.attention, 0.0, True)
            both = time(count + one.sequences, tokens + one.tokens, one.attention, context, True)
            both = max(both, base, alone)  # Its own part and the decoders.
            cost.prefills_added, cost.decoders_added = added, self._decoders_added
            cost.decode_loss = self._scale * (both - alone)
            if cost.share < added and both < expected:
                cost.prefill_loss = added * (expected - both) / (expected - base)
            # No request delays itself.
            if one.state == WAITING:
                usage.delayed_others -= cost.wait_share * min(step.waiting, 1)
            elif one.state == RUNNING and cost.prefill_loss:
                exposure = cost.prefill_loss / (added - cost.share)
                victims += exposure
                usage.delayed_others -= cost.share * exposure
            usage.device += self._device_per_token * one.tokens
            usage.device += self._device_per_attention * one.attention
        for cost in costs:
            cost.usage.delayed_others += cost.share * victims + cost.wait_share * step.waiting
            cost.usage.prefill += cost.wait_share or cost.share  # The larger of the two.
        if step.peers and (of_peers := sum([cost.share for cost in costs[len(own) :]])):
            for cost in costs[len(own) :]:
                cost.usage.device += self._peer_device * cost.share / of_peers
        return costs
