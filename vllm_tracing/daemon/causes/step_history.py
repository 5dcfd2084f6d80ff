"""One engine's step history: who was running and waiting, and what each step cost whom.

A step adds one row of running totals, whatever the size of its batch. A request's figures are
differences of those totals. Steps are attributed only when a figure is needed or a second has
passed, so that the model has seen what came after them too.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from typing import Any

from msgspec import Struct

from vllm_tracing.daemon.causes import lock_step
from vllm_tracing.daemon.causes.attribution import StepSplit, for_room
from vllm_tracing.daemon.causes.baseline import Baseline
from vllm_tracing.daemon.causes.finished_step import FinishedStep, Prefill, RankBatch
from vllm_tracing.daemon.causes.holders import Holders
from vllm_tracing.daemon.causes.pipeline import Pipeline, between_ends
from vllm_tracing.daemon.causes.series import Peaks, RunningTotals
from vllm_tracing.daemon.causes.slow_steps import Evidence, Excess
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.causes.step_timing import LOCK_STEP, ObservedStep, StepTimer, StepTiming
from vllm_tracing.daemon.causes.step_totals import (
    DECODE_DELAY,
    DEVICE,
    FOREVER,
    LORA_DELAY,
    ROOM_DELAY,
    Rates,
    StepTotals,
    Totals,
)
from vllm_tracing.daemon.causes.usage import (
    REMEMBERED,
    RUNNING,
    WAITING,
    Allocation,
    PrefillCost,
    RequestUsage,
    prefills_within,
)
from vllm_tracing.schema.causes import SLOW_STEPS
from vllm_tracing.schema.records import Plan
from vllm_tracing.schema.steps import ranks_in_lock_step

_MOST_PENDING = 512
_SLOW_STEPS_IN_DETAIL, _PAUSES_IN_DETAIL = 8192, 1024


class RequestCosts(Struct, gc=False):
    """Seconds."""

    device: float
    delayed_others: float


class Occupancy(Struct, frozen=True, gc=False):
    """Request-nanoseconds so far."""

    time: int
    running: int
    waiting: int


class StepHistory:
    def __init__(self, evidence: Evidence, on_timed: Callable[[StepTiming], None]) -> None:
        self.settings: Mapping[str, Any] = {}
        self.timer, self.baseline = StepTimer(evidence), Baseline()
        self.model, self.holders, self.totals = self.timer.model, Holders(), StepTotals()
        self.pauses = RunningTotals(1, _PAUSES_IN_DETAIL)
        self.ranks = [self]  # Those on this host with which it runs in lock step, itself included.
        self.prefill_costs: list[PrefillCost] = []  # In the order of their steps.
        self.largest_prefill = Peaks()  # Of `RequestUsage.prefill`.
        self.most_members = 1
        self.most_urgent = FOREVER  # The lowest `priority` value so far.
        self.has_tenants = False
        self.running = self.waiting = 0  # Requests, each counted once.
        self.waiting_for_lora = self.waiting_for_own_reason = 0  # Engine requests.
        self.last_problem: tuple[int, str] | None = None  # When the model last failed, and why.
        self.deferral = ""  # Why a step last left out the prefills under way.
        self._excess = RunningTotals(len(SLOW_STEPS), _SLOW_STEPS_IN_DETAIL)
        self._on_timed = on_timed
        self._pipeline: Pipeline | None = None
        self._pending: list[FinishedStep] = []
        self._late_arrivals: list[tuple[int, int, bool]] = []  # A heap, by their ends.
        self._late_delay = 0.0
        self._occupancy = Occupancy(0, 0, 0)

    def configure(self, settings: Mapping[str, Any]) -> None:
        self.settings = self.timer.settings = settings
        self.holders.configure(settings)
        stages = settings.get("pipeline_parallel_size", 1)
        self._pipeline = Pipeline(stages) if stages > 1 else None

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
        usage.running += running
        usage.waiting += waiting
        after = WAITING if usage.waiting else RUNNING if usage.running else None
        if after != (before := usage.state):
            self.occupancy(now)
            usage.state = after
            self.running += (after == RUNNING) - (before == RUNNING)
            self.waiting += (after == WAITING) - (before == WAITING)

    def admit(self, usage: RequestUsage, now: int, tokens: int, *, has_lora: bool) -> Allocation:
        self.count(usage, now, running=1)
        return self._list(self.holders.admit(usage, now, tokens, has_lora=has_lora), usage.running)

    def park(self, usage: RequestUsage, now: int, tokens: int, why: str) -> Allocation:
        return self._list(self.holders.park(usage, now, tokens, why), usage.members)

    def _list(self, allocation: Allocation, members: int) -> Allocation:
        usage = allocation.usage
        usage.allocations.append(allocation)
        if members > self.most_members:
            self.most_members = members
        if usage.priority < self.most_urgent:
            self.most_urgent = usage.priority
        self.has_tenants = self.has_tenants or usage.tenant is not None
        return allocation

    def release(self, allocation: Allocation, now: int) -> None:
        self.holders.release(allocation, now)
        self.count(allocation.usage, now, running=-1)

    def step_done(
        self,
        plan: Plan,
        since: Occupancy,
        *,
        planned: int,
        end: int,
        tokens: int,
        prefills: Sequence[Prefill],
        hidden_work: str | None,
        wait_reason: str,
        lanes: int,
        next_prefill_batch: int,
    ) -> None:
        """`since` was read at the step's start."""
        now, held = self.occupancy(end), self.holders.held()
        length = max(end - since.time, 1)
        decoders, decode_tokens, attention = plan.batch, tokens, 0.0
        for prefill in prefills:
            decoders, decode_tokens = decoders - prefill.sequences, decode_tokens - prefill.tokens
            attention += prefill.attention
        # With pipeline parallelism, only some of the decoders are in each batch.
        in_batch = decoders / held.decoders if held.decoders else 0.0
        work = decoding = Work(decoders, decode_tokens, 0.0, held.decoder_tokens * in_batch, False)
        if prefills:
            work = Work(plan.batch, tokens, attention, decoding.context, True)
        if len(self.ranks) < ranks_in_lock_step(self.settings):
            hidden_work = hidden_work or LOCK_STEP
        step = FinishedStep(
            start=since.time,
            submitted=plan.time,
            planned=planned,
            end=end,
            batch=RankBatch(
                work, decoding, prefills, running=(now.running - since.running) / length
            ),
            held=held,
            waiting=(now.waiting - since.waiting) / length,
            waiting_for_lora=self.waiting_for_lora,
            wait_reason=wait_reason,
            deferral=plan.deferral,
            hidden_work=hidden_work,
            lanes=lanes,
            next_prefill_batch=next_prefill_batch,
        )
        self._pending.append(step)
        self.holders.advance(end, min(in_batch, 1))
        if len(self._pending) % _MOST_PENDING == 0:
            self.flush(end - lock_step.UNKNOWN_YET)

    def waited_without_steps(self, start: int, end: int, reason: str) -> None:
        """Requests that do not run held the room that the queue needed."""
        self.flush()
        held, waiting = self.holders.held(), max(self.waiting - self.waiting_for_own_reason, 0)
        each, per_token = room = for_room(reason, (end - start) / 1e9, held)
        rates = Rates(room=room, room_delay=(each * waiting, per_token * waiting))
        self.totals.add(start, end, Totals(), rates, held.progress)

    def arrived_during_steps(self, start: int, end: int) -> None:
        """A request waited this long before the scheduler took it in, which those steps caused."""
        if len(self._late_arrivals) < REMEMBERED:
            heappush(self._late_arrivals, (end, start, False))

    def planned_ahead(self, start: int, end: int, usage: RequestUsage) -> None:
        """It counted as running from `start` on, and its first step began only at `end`."""
        if end > start and usage.members == 1 and len(self._late_arrivals) < REMEMBERED:
            heappush(self._late_arrivals, (end, start, True))

    def flush_if_due(self, now: int) -> None:
        if self._pending and now - self._pending[0].end > self.timer.patience:
            self.flush(now - lock_step.UNKNOWN_YET)

    def flush(self, until: int = FOREVER) -> None:
        """Attributes every step so far. In lock step, only those that ended by `until`."""
        if len(self.ranks) > 1:
            counts = lock_step.join([rank._pending for rank in self.ranks], until)
            for rank, count in zip(self.ranks, counts, strict=True):
                if count:
                    rank._attribute_pending(count)
        elif self._pending:
            self._attribute_pending(len(self._pending))

    def excess_between(self, start: int, end: int) -> dict[str, float]:
        """Of slow steps, by cause."""
        excess = self._excess
        return Excess(excess.between(start, end)).by_cause() if start < excess.end else {}

    def costs_of(
        self, usage: RequestUsage, only: Iterable[Allocation] | None = None
    ) -> RequestCosts:
        """So far, if it still runs."""
        device, delay, accrued = usage.device, usage.delayed_others, self.totals.accrued
        for one in usage.allocations if only is None else only:
            device += accrued(DEVICE, one)
            delay += accrued(DECODE_DELAY, one) + accrued(ROOM_DELAY, one)
            if one.has_lora:
                delay += accrued(LORA_DELAY, one)
        return RequestCosts(device if device > 0 else 0.0, delay if delay > 0 else 0.0)

    def _sum_up_old_entries(self, usage: RequestUsage) -> None:
        """A streaming-input session adds entries for as long as it lasts."""
        del usage.prefill_costs[: len(usage.prefill_costs) // 2]
        until = usage.prefill_costs[0].start
        old = {one for one in usage.allocations if one.end is not None and one.end <= until}
        costs = self.costs_of(usage, old)
        usage.device, usage.delayed_others = costs.device, costs.delayed_others
        usage.allocations = [one for one in usage.allocations if one not in old]

    def _attribute_pending(self, count: int) -> None:
        steps, self._pending = self._pending[:count], self._pending[count:]
        timings = self.timer.judge([self._observed(step) for step in steps])
        for step, timing in zip(steps, timings, strict=True):
            if self._late_arrivals:
                self._attribute_late_arrivals(step.planned)
            self._attribute(step, between_ends(timing, step) if self._pipeline else timing)
        self._attribute_late_arrivals(steps[-1].end)

    def _observed(self, step: FinishedStep) -> ObservedStep:
        work = lock_step.shared_work(step, self.model.curve) if step.peers else step.batch.work
        start = step.end - self._pipeline.latency(step) if self._pipeline else step.start
        return ObservedStep(
            start, step.end, work, step.overlaps, step.hidden_work, step.next_prefill_batch
        )

    def _attribute(self, step: FinishedStep, timing: StepTiming) -> None:
        start = self._add_excess(step, timing)
        split = StepSplit(step, timing, start, self.model.curve)
        totals, rates, self._late_delay = split.totals(), split.rates(self._late_delay), 0.0
        self.totals.add(start, timing.end, totals, rates, step.held.progress)
        self.deferral = step.deferral or self.deferral
        if timing.problem is not None and (totals.unpriced or totals.unsplit):
            self.last_problem = step.end, timing.problem
        if split.prefill_costs:
            self._keep(split.prefill_costs, own=len(step.batch.prefills))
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
            if not (usage := cost.usage).is_closed:
                usage.prefill_costs.append(cost)
                if len(usage.prefill_costs) > REMEMBERED:
                    self._sum_up_old_entries(usage)
        self.largest_prefill.add(costs[0].end, max([cost.usage.prefill for cost in costs]))
        self.prefill_costs += costs
        if len(self.prefill_costs) > REMEMBERED:
            del self.prefill_costs[: len(self.prefill_costs) - REMEMBERED * 15 // 16]

    def _attribute_late_arrivals(self, until: int) -> None:
        """What the prefills did not cause is left to the decoders of the next step."""
        while self._late_arrivals and self._late_arrivals[0][0] <= until:
            end, start, was_counted = heappop(self._late_arrivals)
            totals, slow = self.totals.between(start, end), self.excess_between(start, end)
            # While it counted as running, the prefills and the decoders were blamed already.
            blamed = totals.prefill + was_counted * totals.decode
            no_ones = sum(slow.values()) + totals.unpriced
            self._late_delay += max((end - start) / 1e9 - no_ones - blamed, 0)
            if totals.prefill and not was_counted:
                # In a step with very many prefills, each has next to no share.
                for cost in prefills_within(self.prefill_costs, start, end)[:16]:
                    cost.usage.delayed_others += cost.share * cost.part_within(start, end)
