"""One engine's step history: who was running and waiting, and what each step cost whom.

A step adds one row of running totals, whatever the size of its batch. A request's figures are
differences of those totals. Steps are attributed only when a figure is needed or a second has
passed, so that the model has seen what came after them too.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from vllm_tracing.daemon.causes import lock_step
from vllm_tracing.daemon.causes.attribution import Totals, attribute, for_room
from vllm_tracing.daemon.causes.baseline import Baseline
from vllm_tracing.daemon.causes.finished_step import Batch, FinishedStep, Prefill
from vllm_tracing.daemon.causes.holders import REMEMBERED, Accrual, Holders, Rate
from vllm_tracing.daemon.causes.pipeline import Pipeline, between_ends
from vllm_tracing.daemon.causes.series import Peaks, RunningTotals
from vllm_tracing.daemon.causes.slow_steps import Evidence, Excess
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.causes.step_model import StepModel
from vllm_tracing.daemon.causes.step_timing import LOCK_STEP, ObservedStep, StepTimer, StepTiming
from vllm_tracing.daemon.causes.usage import (
    KEPT,
    RUNNING,
    WAITING,
    Allocation,
    PrefillCost,
    RequestUsage,
)
from vllm_tracing.schema.causes import SLOW_STEPS

_NO_EXCESS = Excess.of({})
_MOST_PENDING = 512
_FOREVER = 1 << 62


class Costs(Struct, frozen=True):
    """Seconds."""

    device: float
    delayed_others: float


class Occupancy(Struct, frozen=True):
    """Request-nanoseconds so far."""

    time: int
    running: int
    waiting: int


class StepHistory:
    def __init__(self, evidence: Evidence, on_timed: Callable[[StepTiming], None]) -> None:
        self.timer, self.baseline = StepTimer(evidence), Baseline()
        self.holders = Holders()
        self.ranks = [self]  # Those on this host with which it runs in lock step, itself included.
        self.prefill_costs: list[PrefillCost] = []  # In the order of their steps.
        self.largest_prefill = Peaks()  # Of `RequestUsage.prefill`.
        self.most_members = self.longest_request = 1
        self.has_tenants = False
        self.running = self.waiting = 0  # Requests, each counted once.
        self.waiting_for_lora = self.waiting_for_own_reason = 0  # Engine requests.
        self.last_problem: tuple[int, str] | None = None  # When the model last failed, and why.
        # The sums of an `Attribution`'s rates.
        self.decode, self.room, self.lora_slot = Accrual(), Accrual(), Accrual()
        self._device, self._decode_delay = Accrual(), Accrual()
        self._room_delay, self._lora_slot_delay = Accrual(), Accrual()
        self._totals = RunningTotals(len(Totals._fields))
        self._excess, self._pauses = RunningTotals(len(SLOW_STEPS)), RunningTotals(1)
        # Of steps that deferred prefills: their time, and what their decoders added.
        self._deferred, self._deferral = RunningTotals(2), ""
        self._on_timed = on_timed
        self._pipeline: Pipeline | None = None
        self._pending: list[FinishedStep] = []
        self._late_arrivals: list[tuple[int, int, bool]] = []
        self._late_delay = 0.0
        self._occupancy = Occupancy(0, 0, 0)

    def configure(self, settings: Mapping[str, Any]) -> None:
        self.timer.settings = settings
        self.holders.configure(settings)
        stages = settings.get("pipeline_parallel_size", 1)
        self._pipeline = Pipeline(stages) if stages > 1 else None

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.timer.settings

    @property
    def model(self) -> StepModel:
        return self.timer.model

    def occupancy(self, now: int) -> Occupancy:
        then = self._occupancy
        if now > then.time:
            queued = max(self.waiting - self.waiting_for_own_reason, 0)
            passed = now - then.time
            self._occupancy = Occupancy(
                now, then.running + self.running * passed, then.waiting + queued * passed
            )
        return self._occupancy

    def count(self, usage: RequestUsage, now: int, *, running: int = 0, waiting: int = 0) -> None:
        """Changes how many of the request's engine requests are in each state."""
        before = usage.state
        usage.running += running
        usage.waiting += waiting
        if (after := usage.state) != before:
            self.occupancy(now)
            self.running += (after == RUNNING) - (before == RUNNING)
            self.waiting += (after == WAITING) - (before == WAITING)

    def admit(self, usage: RequestUsage, now: int, tokens: int, *, has_lora: bool) -> Allocation:
        allocation = self.holders.admit(usage, now, tokens, has_lora=has_lora)
        self.count(usage, now, running=1)
        self.most_members = max(self.most_members, usage.running)
        return self._list(allocation)

    def park(self, usage: RequestUsage, now: int, tokens: int, why: str) -> Allocation:
        allocation = self.holders.park(usage, now, tokens, why)
        self.longest_request = max(self.longest_request, tokens)
        self.most_members = max(self.most_members, usage.members)
        # What kept blocks cost others comes too late for the span of their request.
        return allocation if why == KEPT else self._list(allocation)

    def _list(self, allocation: Allocation) -> Allocation:
        usage = allocation.usage
        if isinstance(usage.allocations, list):
            usage.allocations.append(allocation)
        else:
            usage.allocations = [allocation]
        self.has_tenants = self.has_tenants or usage.tenant is not None
        return allocation

    def release(self, allocation: Allocation, now: int) -> None:
        self.holders.release(allocation, now)
        self.count(allocation.usage, now, running=-1)

    def step_done(
        self,
        since: Occupancy,
        *,
        submitted: int,
        planned: int,
        end: int,
        sequences: int,
        tokens: int,
        prefills: Sequence[Prefill],
        hidden_work: str | None,
        wait_reason: str,
        deferral: str | None,
        lanes: int,
        next_prefill_batch: int,
    ) -> None:
        """`since` was read at the step's start."""
        now, held = self.occupancy(end), self.holders.held()
        length = max(end - since.time, 1)
        decoders, decode_tokens, attention = sequences, tokens, 0.0
        for prefill in prefills:
            decoders, decode_tokens = decoders - prefill.sequences, decode_tokens - prefill.tokens
            attention += prefill.attention
        # With pipeline parallelism, only some of the decoders are in each batch.
        in_batch = decoders / held.decoders if held.decoders else 0.0
        work = decoding = Work(decoders, decode_tokens, 0.0, held.decoder_tokens * in_batch, False)
        if prefills:
            work = Work(sequences, tokens, attention, decoding.context, True)
        if len(self.ranks) < lock_step.ranks_in_lock_step(self.settings):
            hidden_work = hidden_work or LOCK_STEP
        step = FinishedStep(
            start=since.time,
            submitted=submitted,
            planned=planned,
            end=end,
            batch=Batch(work, decoding, prefills, running=(now.running - since.running) / length),
            held=held,
            waiting=(now.waiting - since.waiting) / length,
            waiting_for_lora=self.waiting_for_lora,
            wait_reason=wait_reason,
            deferral=deferral,
            hidden_work=hidden_work,
            lanes=lanes,
            next_prefill_batch=next_prefill_batch,
        )
        self._pending.append(step)
        self.holders.advance(end, min(in_batch, 1))
        if len(self._pending) % _MOST_PENDING == 0:
            self.flush(end - lock_step.UNKNOWN_YET)

    def paused(self, start: int, end: int) -> None:
        self._pauses.add(start, end, [(end - start) / 1e9])

    def waited_without_steps(self, start: int, end: int, reason: str) -> None:
        """Requests that do not run held the room that the queue needed."""
        self.flush()
        held, waiting = self.holders.held(), max(self.waiting - self.waiting_for_own_reason, 0)
        each, per_token = room = for_room(reason, (end - start) / 1e9, held)
        self.room.add(start, end, room, held.progress)
        self._room_delay.add(start, end, Rate(each * waiting, per_token * waiting), held.progress)

    def arrived_during_steps(self, start: int, end: int) -> None:
        """A request waited this long before the scheduler took it in, which those steps caused."""
        if len(self._late_arrivals) < REMEMBERED:
            self._late_arrivals.append((start, end, False))

    def planned_ahead(self, start: int, end: int, usage: RequestUsage) -> None:
        """It counted as running from `start` on, and its first step began only at `end`."""
        if end > start and usage.members == 1 and len(self._late_arrivals) < REMEMBERED:
            self._late_arrivals.append((start, end, True))

    def flush_if_due(self, now: int) -> None:
        if self._pending and now - self._pending[0].end > self.timer.patience:
            self.flush(now - lock_step.UNKNOWN_YET)

    def flush(self, until: int = _FOREVER) -> None:
        """Attributes every step so far. In lock step, only those that ended by `until`."""
        if len(self.ranks) == 1:
            self._attribute_pending(len(self._pending))
            return
        counts = lock_step.join([rank._pending for rank in self.ranks], until)
        for rank, count in zip(self.ranks, counts, strict=True):
            rank._attribute_pending(count)

    def between(self, start: int, end: int) -> Totals:
        return Totals._make(self._totals.between(start, end))

    def excess_between(self, start: int, end: int) -> Excess:
        """Of slow steps."""
        if start >= self._excess.end:
            return _NO_EXCESS
        return Excess(self._excess.between(start, end))

    def paused_between(self, start: int, end: int) -> float:
        return self._pauses.between(start, end)[0] if start < self._pauses.end else 0.0

    def deferred_between(self, start: int, end: int) -> tuple[str, float, float]:
        """Why steps left out running prefills, their time, and their part of `Totals.decode`."""
        is_over = start >= self._deferred.end
        seconds, decode = (0.0, 0.0) if is_over else self._deferred.between(start, end)
        return self._deferral, seconds, decode

    def costs_of(self, usage: RequestUsage) -> Costs:
        """So far, if it still runs."""
        listed = self._costs(usage.allocations)
        return Costs(usage.device + listed.device, usage.delayed_others + listed.delayed_others)

    def _costs(self, allocations: Iterable[Allocation]) -> Costs:
        device = delay = 0.0
        for one in allocations:
            end = one.end or _FOREVER
            device += self._device.of(one, one.decodes_from, end)
            delay += self._decode_delay.of(one, one.decodes_from, end)
            delay += self._room_delay.of(one, one.start, end)
            if one.has_lora:
                delay += self._lora_slot_delay.of(one, one.start, end)
        return Costs(max(device, 0.0), max(delay, 0.0))

    def _sum_up_old_entries(self, usage: RequestUsage) -> None:
        """A streaming-input session adds entries for as long as it lasts."""
        usage.prefill_costs = list(usage.prefill_costs[len(usage.prefill_costs) // 2 :])
        until = usage.prefill_costs[0].start
        old = {one for one in usage.allocations if one.end is not None and one.end <= until}
        costs = self._costs(old)
        usage.device += costs.device
        usage.delayed_others += costs.delayed_others
        usage.allocations = [one for one in usage.allocations if one not in old]

    def prefills_since(self, time: int) -> int:
        """The index of the first cost whose step ended after `time`."""
        return bisect_right(self.prefill_costs, time, key=lambda cost: cost.end)

    def _attribute_pending(self, count: int) -> None:
        if not count:
            return
        steps, self._pending = self._pending[:count], self._pending[count:]
        timings = self.timer.judge([self._observed(step) for step in steps])
        for step, timing in zip(steps, timings, strict=True):
            self._attribute(step, between_ends(timing, step) if self._pipeline else timing)
        self._attribute_late_arrivals()

    def _observed(self, step: FinishedStep) -> ObservedStep:
        work = lock_step.shared_work(step, self.model.curve) if step.peers else step.batch.work
        start = step.end - self._pipeline.latency(step) if self._pipeline else step.start
        return ObservedStep(
            start, step.end, work, step.overlaps, step.hidden_work, step.next_prefill_batch
        )

    def _attribute(self, step: FinishedStep, timing: StepTiming) -> None:
        start, end = self._add_excess(step, timing), timing.end
        found = attribute(step, timing, start, self._late_delay)
        self._late_delay = 0.0
        if timing.problem is not None and (found.totals.unpriced or found.totals.unsplit):
            self.last_problem = step.end, timing.problem
        self._totals.add(start, end, found.totals)
        if step.deferral is not None:
            self._deferral = step.deferral
            seconds = timing.seconds - found.totals.unpriced - found.totals.prefill
            self._deferred.add(start, end, (seconds, found.totals.decode))
        for accrual, rate in (
            (self._device, found.device),
            (self.decode, found.decode),
            (self._decode_delay, found.decode_delay),
            (self.room, found.room),
            (self._room_delay, found.room_delay),
            (self.lora_slot, found.lora_slot),
            (self._lora_slot_delay, found.lora_slot_delay),
        ):
            accrual.add(start, end, rate, step.held.progress)
        if found.prefills:
            self._keep(found.prefills, own=len(step.batch.prefills))
        self._on_timed(timing)

    def _add_excess(self, step: FinishedStep, timing: StepTiming) -> int:
        """Returns when the step's work began."""
        start, excess = timing.start, timing.excess
        if timing.regained is not None:
            self._excess.add(start, timing.end, timing.regained.scaled(-1))
        if excess is not None:
            # What happened before the plan is no part of the time of those that it admitted.
            early = min((step.planned - step.start) / 1e9 / sum(excess), 1.0)
            if early > 0.01:
                self._excess.add(start, step.planned, excess.scaled(early))
                start, excess = step.planned, excess.scaled(1 - early)
            self._excess.add(start, timing.end, excess)
        return start

    def _keep(self, costs: list[PrefillCost], own: int) -> None:
        for cost in costs[:own]:
            usage = cost.usage
            if isinstance(usage.prefill_costs, list):
                usage.prefill_costs.append(cost)
                if len(usage.prefill_costs) > REMEMBERED:
                    self._sum_up_old_entries(usage)
            elif not usage.is_closed:
                usage.prefill_costs = [cost]
        self.largest_prefill.add(costs[0].end, max([cost.usage.prefill for cost in costs]))
        self.prefill_costs += costs
        if len(self.prefill_costs) > REMEMBERED:
            del self.prefill_costs[: len(self.prefill_costs) - REMEMBERED * 3 // 4]

    def _attribute_late_arrivals(self) -> None:
        arrivals, self._late_arrivals = self._late_arrivals, []
        for start, end, was_counted in arrivals:
            if self._pending and end > self._pending[0].start:
                self._late_arrivals.append((start, end, was_counted))
                continue
            totals, slow = self.between(start, end), sum(self.excess_between(start, end))
            # While it counted as running, the prefills and the decoders were blamed already.
            blamed = totals.prefill + was_counted * totals.decode
            self._late_delay += max((end - start) / 1e9 - slow - blamed, 0)
            if not was_counted:
                first = self.prefills_since(start)
                # In a step with very many prefills, each has next to no share.
                for cost in self.prefill_costs[first : first + 16]:
                    cost.usage.delayed_others += cost.share * cost.part_within(start, end)
