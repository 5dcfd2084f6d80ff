"""One engine's step history: who was running and waiting, and what each step cost whom.

A step adds one row of running totals, whatever the size of its batch. A request's figures are
differences of those totals. Steps are attributed only when a figure is needed or a second has
passed, so that the model has seen what came after them too.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

from vllm_tracing.daemon.causes.attribution import FinishedStep, Prefill, Totals, attribute
from vllm_tracing.daemon.causes.baseline import Baseline
from vllm_tracing.daemon.causes.series import Peaks, RunningTotals
from vllm_tracing.daemon.causes.slow_steps import Evidence, Excess
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.causes.step_model import StepModel
from vllm_tracing.daemon.causes.step_timing import LOCK_STEP, ObservedStep, StepTimer, StepTiming
from vllm_tracing.daemon.causes.usage import (
    RUNNING,
    WAITING,
    Allocation,
    PrefillCost,
    RequestUsage,
    RoomTotals,
)

# How many past prefills and stays are remembered, and so can be named as a culprit.
_REMEMBERED = 8192
_MOST_PENDING = 512
_SETTLED_MODEL = 256  # Steps.
_SECOND = 1_000_000_000


class Costs(NamedTuple):
    """Seconds."""

    device: float
    delayed_others: float


class Occupancy(NamedTuple):
    """Request-nanoseconds so far."""

    time: int
    running: int
    waiting: int


class StepHistory:
    def __init__(self, evidence: Evidence, on_timed: Callable[[StepTiming], None]) -> None:
        self.timer, self.baseline = StepTimer(evidence), Baseline()
        self.prefill_costs: list[PrefillCost] = []  # In the order of their steps.
        self.allocations: set[Allocation] = set()
        self.past_allocations: list[Allocation] = []  # In the order of their ends.
        self.largest_prefill = Peaks()  # Of `RequestUsage.prefill`.
        self.most_members = self.longest_request = 1
        self.has_tenants = False
        self.running = self.waiting = 0  # Requests, each counted once.
        self.waiting_for_lora = self.waiting_for_own_reason = 0  # Engine requests.
        self.progress = 0.0  # Tokens that a request decoding from the start would have by now.
        self.last_problem: tuple[int, str] | None = None  # When the model last failed, and why.
        self._on_timed = on_timed
        self._totals = RunningTotals(len(Totals._fields))
        self._pending: list[FinishedStep] = []
        self._late_arrivals: list[tuple[int, int, bool]] = []
        self._late_delay = 0.0
        self._occupancy = Occupancy(0, 0, 0)
        self._decoders = self._lora_holders = 0
        self._held_offsets = self._decoder_offsets = 0.0

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.timer.settings

    @property
    def model(self) -> StepModel:
        return self.timer.model

    def occupancy(self, now: int) -> Occupancy:
        time, running, waiting = self._occupancy
        if now > time:
            queued = max(self.waiting - self.waiting_for_own_reason, 0)
            passed = now - time
            self._occupancy = Occupancy(
                now, running + self.running * passed, waiting + queued * passed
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
        allocation = Allocation(usage, now, tokens - self.progress, has_lora)
        if isinstance(usage.allocations, list):
            usage.allocations.append(allocation)
        else:
            usage.allocations = [allocation]
        self.allocations.add(allocation)
        self._held_offsets += allocation.offset
        self._lora_holders += has_lora
        self.count(usage, now, running=1)
        self.has_tenants = self.has_tenants or usage.tenant is not None
        self.most_members = max(self.most_members, usage.running)
        return allocation

    def start_decoding(self, allocation: Allocation, now: int) -> None:
        if allocation.decodes_from is None and allocation.end is None:
            allocation.decodes_from = now
            self._decoders += 1
            self._decoder_offsets += allocation.offset

    def release(self, allocation: Allocation, now: int) -> None:
        past = self.past_allocations
        allocation.end = max(now, allocation.start, past[-1].end or 0 if past else 0)
        self.allocations.remove(allocation)
        self._held_offsets -= allocation.offset
        self._lora_holders -= allocation.has_lora
        if allocation.decodes_from is not None:
            self._decoders -= 1
            self._decoder_offsets -= allocation.offset
        self.count(allocation.usage, now, running=-1)
        past.append(allocation)
        if len(past) > _REMEMBERED:
            del past[: _REMEMBERED // 4]

    def step_done(
        self,
        since: Occupancy,
        planned: int,
        end: int,
        *,
        sequences: int,
        tokens: int,
        prefills: Sequence[Prefill],
        hidden_work: str | None,
        wait_reason: str,
        overlaps: bool,
    ) -> None:
        """`since` was read at the step's start."""
        now = self.occupancy(end)
        length = max(end - since.time, 1)
        decoding = sequences - sum([prefill.sequences for prefill in prefills])
        decoder_tokens = self._decoder_offsets + self._decoders * self.progress
        # With pipeline parallelism, only some of the decoders are in each batch.
        in_batch = decoding / self._decoders if self._decoders else 0.0
        if self.settings.get("is_moe") and self.settings.get("data_parallel_size", 1) > 1:
            hidden_work = LOCK_STEP  # Each step lasts as long as the slowest rank's.
        attention = sum([prefill.attention for prefill in prefills])
        self._pending.append(
            FinishedStep(
                start=since.time,
                planned=planned,
                end=end,
                work=Work(
                    sequences, tokens, attention, max(decoder_tokens * in_batch, 0), bool(prefills)
                ),
                prefills=prefills,
                hidden_work=hidden_work,
                wait_reason=wait_reason,
                overlaps=overlaps,
                running=(now.running - since.running) / length,
                waiting=(now.waiting - since.waiting) / length,
                waiting_for_lora=self.waiting_for_lora,
                holders=len(self.allocations),
                lora_holders=self._lora_holders,
                held_tokens=self._held_offsets + len(self.allocations) * self.progress,
                decoders=self._decoders,
                decoder_tokens=decoder_tokens,
                progress=self.progress,
            )
        )
        self.progress += min(in_batch, 1)
        if len(self._pending) >= _MOST_PENDING:
            self.flush(final=False)

    def paused(self, start: int, end: int) -> None:
        self.flush()
        self._totals.add(start, end, Totals(paused=(end - start) / 1e9))

    def arrived_during_steps(self, start: int, end: int) -> None:
        """A request waited this long before the scheduler took it in, and is owed that too."""
        if len(self._late_arrivals) < _REMEMBERED:
            self._late_arrivals.append((start, end, False))

    def planned_ahead(self, start: int, end: int, usage: RequestUsage) -> None:
        """It counted as running from `start` on, and its first step began only at `end`."""
        if end > start and usage.members == 1 and len(self._late_arrivals) < _REMEMBERED:
            self._late_arrivals.append((start, end, True))

    def flush_if_due(self, now: int) -> None:
        patience = _SECOND if self.model.steps >= _SETTLED_MODEL else 10 * _SECOND
        if self._pending and now - self._pending[0].end > patience:
            self.flush(final=now - self._pending[-1].end > _SECOND)

    def flush(self, *, final: bool = True) -> None:
        """Attributes every step so far. Unless `final`, the last may wait for what follows it."""
        if not self._pending:
            return
        steps = self._pending
        observed = [
            ObservedStep(step.start, step.end, step.work, step.overlaps, step.hidden_work)
            for step in steps
        ]
        timings = self.timer.judge(observed, final=final)
        self._pending = steps[len(timings) :]
        for step, timing in zip(steps, timings, strict=False):
            self._attribute(step, timing)
        self._attribute_late_arrivals()

    def between(self, start: int, end: int) -> Totals:
        return Totals._make(self._totals.between(start, end))

    def costs_of(self, usage: RequestUsage) -> Costs:
        listed = self._costs(usage.prefill_costs, usage.allocations)
        return Costs(usage.device + listed.device, usage.delayed_others + listed.delayed_others)

    def _costs(
        self, prefill_costs: Iterable[PrefillCost], allocations: Iterable[Allocation]
    ) -> Costs:
        """What a prefill cost others is in its request's total already; an allocation's is not."""
        device, delayed_others = sum([cost.device for cost in prefill_costs]), 0.0
        for allocation in allocations:
            end = allocation.end or allocation.start
            held = self.between(allocation.start, end)
            delayed_others += held.slot_delay + allocation.has_lora * held.lora_slot_delay
            delayed_others += allocation.offset * held.block_token_delay + held.block_progress_delay
            if allocation.decodes_from is not None:
                decoded = self.between(allocation.decodes_from, end)
                device += decoded.decoder + allocation.offset * decoded.decoder_token
                device += decoded.decoder_progress
        return Costs(max(device, 0.0), max(delayed_others, 0.0))

    def _sum_up_old_entries(self, usage: RequestUsage) -> None:
        """A streaming-input session adds entries for as long as it lasts."""
        prefill_costs, allocations = list(usage.prefill_costs), list(usage.allocations)
        until = prefill_costs[len(prefill_costs) // 2].start
        is_old = [
            allocation.end is not None and allocation.end <= until for allocation in allocations
        ]
        costs = self._costs(prefill_costs[: len(prefill_costs) // 2], compress(allocations, is_old))
        usage.device += costs.device
        usage.delayed_others += costs.delayed_others
        usage.prefill_costs = prefill_costs[len(prefill_costs) // 2 :]
        usage.allocations = [one for one, old in zip(allocations, is_old, strict=True) if not old]

    def room_at(self, time: int) -> RoomTotals:
        totals = Totals._make(self._totals.at(time))
        return RoomTotals(totals.slot, totals.block_token, totals.block_progress, totals.lora_slot)

    @property
    def attributed_until(self) -> int:
        return self._totals.end

    def prefills_since(self, time: int) -> int:
        """The index of the first cost whose step ended after `time`."""
        return bisect_right(self.prefill_costs, time, key=lambda cost: cost.end)

    def _attribute(self, step: FinishedStep, timing: StepTiming) -> None:
        if timing.problem is not None and step.prefills:
            self.last_problem = step.end, timing.problem
        start, slow = timing.start, Totals()
        if timing.regained is not None:
            slow = _as_totals(timing.regained, -1.0)
        if (excess := timing.excess) is not None:
            slow = _as_totals(excess, 1.0)
            # What happened before the plan is no part of the time of those that it admitted.
            if (early := min((step.planned - start) / 1e9 / slow.slow, 1)) > 0.01:
                self._totals.add(start, step.planned, _as_totals(excess, early))
                start, slow = step.planned, _as_totals(excess, 1 - early)
        totals, prefill_costs = attribute(
            step, timing.curve, start, timing.seconds, self._late_delay
        )
        self._late_delay = 0.0
        if slow.slow:
            totals = Totals._make(map(float.__add__, map(float, totals), slow))
        self._totals.add(start, timing.end, totals)
        self._keep(prefill_costs)
        self._on_timed(timing)

    def _keep(self, prefill_costs: list[PrefillCost]) -> None:
        for cost in prefill_costs:
            usage = cost.usage
            if isinstance(usage.prefill_costs, list):
                usage.prefill_costs.append(cost)
                if len(usage.prefill_costs) > _REMEMBERED:
                    self._sum_up_old_entries(usage)
            elif not usage.is_closed:
                usage.prefill_costs = [cost]
            self.largest_prefill.add(cost.end, usage.prefill)
        self.prefill_costs += prefill_costs
        if len(self.prefill_costs) > _REMEMBERED:
            del self.prefill_costs[: len(self.prefill_costs) - _REMEMBERED * 3 // 4]

    def _attribute_late_arrivals(self) -> None:
        arrivals, self._late_arrivals = self._late_arrivals, []
        for start, end, was_counted in arrivals:
            totals = self.between(start, end)
            self._late_delay += max((end - start) / 1e9 - totals.slow - totals.prefill, 0)
            if was_counted:
                continue  # The prefills have been charged for it already.
            first = self.prefills_since(start)
            # A step with very many prefills prefill_costs each next to nothing.
            for cost in self.prefill_costs[first : first + 16]:
                cost.usage.delayed_others += cost.share * cost.part_within(start, end)


def _as_totals(excess: Excess, part: float) -> Totals:
    gc, cpu, unexplained = (seconds * part for seconds in excess)
    return Totals(slow_gc=gc, slow_cpu=cpu, slow_unexplained=unexplained)
