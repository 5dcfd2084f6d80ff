"""One engine's books: who was running and waiting, and what each step cost whom.

A step adds one row of running totals, whatever the size of its batch. A request's figures are
differences of those totals. Steps are priced only when a figure is needed or a second has
passed, so that the model has seen what came after them too.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

from vllm_tracing.daemon.causes.accounts import (
    RUNNING,
    WAITING,
    Account,
    Charge,
    Holding,
    RoomTotals,
)
from vllm_tracing.daemon.causes.baseline import Baseline
from vllm_tracing.daemon.causes.history import Peaks, RunningTotals
from vllm_tracing.daemon.causes.pricing import Prefill, Step, Totals, price
from vllm_tracing.daemon.causes.slow_steps import Evidence, Excess
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.causes.step_model import POOR_FIT, StepModel

LOCK_STEP, ENCODER, UNTRACED = "lock_step", "encoder", "untraced"
# How many past prefills and stays are remembered, and so can be named as a culprit.
_REMEMBERED = 8192
_MOST_UNPRICED = 512
_SETTLED_MODEL = 256  # Steps.
_SECOND = 1_000_000_000


class PricedStep(NamedTuple):
    start: int
    end: int
    expected: float | None  # Seconds; None if the model cannot say.
    excess: Excess | None  # Only for a slow step.
    speed_change: float | None  # Steps now take this many times as long as they used to.


class Costs(NamedTuple):
    """Seconds."""

    device: float
    delayed_others: float


class Reading(NamedTuple):
    """Request-nanoseconds so far."""

    time: int
    running: int
    waiting: int


class Books:
    def __init__(self, evidence: Evidence, on_priced: Callable[[PricedStep], None]) -> None:
        self.settings: Mapping[str, Any] = {}
        self.model, self.baseline = StepModel(), Baseline()
        self.charges: list[Charge] = []  # In the order of their steps.
        self.holdings: set[Holding] = set()
        self.past_holdings: list[Holding] = []  # In the order of their ends.
        self.largest_prefill = Peaks()  # Of `Account.prefill`.
        self.most_members = self.longest_request = 1
        self.has_tenants = False
        self.running = self.waiting = 0  # Requests, each counted once.
        self.waiting_for_lora = self.waiting_for_own_reason = 0  # Engine requests.
        self.progress = 0.0  # Tokens that a request decoding from the start would have by now.
        self.last_problem: tuple[int, str] | None = None  # When a step was last unpriced, and why.
        self._evidence, self._on_priced = evidence, on_priced
        self._totals = RunningTotals(len(Totals._fields))
        self._unpriced: list[Step] = []
        self._late_arrivals: list[tuple[int, int, bool]] = []
        self._late_debt = 0.0
        self._was_late = False  # The last step that was learned from.
        self._last_excess: Excess | None = None  # Of the last step that was priced.
        self._slowdown = 0, 0, 1.0  # The latest: its start, its end and its factor.
        self._reading = Reading(0, 0, 0)
        self._decoders = self._lora_holders = 0
        self._held_offsets = self._decoder_offsets = 0.0

    def reading(self, now: int) -> Reading:
        time, running, waiting = self._reading
        if now > time:
            queued = max(self.waiting - self.waiting_for_own_reason, 0)
            passed = now - time
            self._reading = Reading(now, running + self.running * passed, waiting + queued * passed)
        return self._reading

    def count(self, account: Account, now: int, *, running: int = 0, waiting: int = 0) -> None:
        """Changes how many of the account's engine requests are in each state."""
        before = account.state
        account.running += running
        account.waiting += waiting
        if (after := account.state) != before:
            self.reading(now)
            self.running += (after == RUNNING) - (before == RUNNING)
            self.waiting += (after == WAITING) - (before == WAITING)

    def admit(self, account: Account, now: int, tokens: int, *, has_lora: bool) -> Holding:
        holding = Holding(account, now, tokens - self.progress, has_lora)
        if isinstance(account.holdings, list):
            account.holdings.append(holding)
        else:
            account.holdings = [holding]
        self.holdings.add(holding)
        self._held_offsets += holding.offset
        self._lora_holders += has_lora
        self.count(account, now, running=1)
        self.has_tenants = self.has_tenants or account.tenant is not None
        self.most_members = max(self.most_members, account.running)
        return holding

    def start_decoding(self, holding: Holding, now: int) -> None:
        if holding.decodes_from is None and holding.end is None:
            holding.decodes_from = now
            self._decoders += 1
            self._decoder_offsets += holding.offset

    def release(self, holding: Holding, now: int) -> None:
        past = self.past_holdings
        holding.end = max(now, holding.start, past[-1].end or 0 if past else 0)
        self.holdings.remove(holding)
        self._held_offsets -= holding.offset
        self._lora_holders -= holding.has_lora
        if holding.decodes_from is not None:
            self._decoders -= 1
            self._decoder_offsets -= holding.offset
        self.count(holding.account, now, running=-1)
        past.append(holding)
        if len(past) > _REMEMBERED:
            del past[: _REMEMBERED // 4]

    def step_done(
        self,
        since: Reading,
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
        now = self.reading(end)
        length = max(end - since.time, 1)
        decoding = sequences - sum([prefill.sequences for prefill in prefills])
        decoder_tokens = self._decoder_offsets + self._decoders * self.progress
        # With pipeline parallelism, only some of the decoders are in each batch.
        in_batch = decoding / self._decoders if self._decoders else 0.0
        attention = sum([prefill.attention for prefill in prefills])
        self._unpriced.append(
            Step(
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
                holders=len(self.holdings),
                lora_holders=self._lora_holders,
                held_tokens=self._held_offsets + len(self.holdings) * self.progress,
                decoders=self._decoders,
                decoder_tokens=decoder_tokens,
                progress=self.progress,
            )
        )
        self.progress += min(in_batch, 1)
        if len(self._unpriced) >= _MOST_UNPRICED:
            self.settle()

    def paused(self, start: int, end: int) -> None:
        self.settle()
        self._totals.add(start, end, Totals(paused=(end - start) / 1e9))

    def arrived_during_steps(self, start: int, end: int) -> None:
        """A request waited this long before the scheduler took it in, and is owed that too."""
        if len(self._late_arrivals) < _REMEMBERED:
            self._late_arrivals.append((start, end, False))

    def planned_ahead(self, start: int, end: int, account: Account) -> None:
        """It counted as running from `start` on, and its first step began only at `end`."""
        if end > start and account.members == 1 and len(self._late_arrivals) < _REMEMBERED:
            self._late_arrivals.append((start, end, True))

    def settle_if_due(self, now: int) -> None:
        patience = _SECOND if self.model.steps >= _SETTLED_MODEL else 10 * _SECOND
        if self._unpriced and now - self._unpriced[0].end > patience:
            self.settle()

    def settle(self) -> None:
        """Prices every step so far."""
        if not self._unpriced:
            return
        steps, self._unpriced = self._unpriced, []
        priced = 0
        for index, step in enumerate(steps):
            # The steps before a change of speed are priced by the old curve.
            before = self.model.curve
            if (change := self._learn(step)) is not None:
                after, self.model.curve = self.model.curve, before
                for earlier in steps[priced:index]:
                    self._price(earlier, None)
                self.model.curve, priced = after, index + 1
                self._price(step, change)
        self.model.catch_up()
        for step in steps[priced:]:
            self._price(step, None)
        self._charge_for_late_arrivals()

    def between(self, start: int, end: int) -> Totals:
        return Totals._make(self._totals.between(start, end))

    def costs_of(self, account: Account) -> Costs:
        listed = self._costs(account.charges, account.holdings)
        return Costs(account.device + listed.device, account.debt + listed.delayed_others)

    def _costs(self, charges: Iterable[Charge], holdings: Iterable[Holding]) -> Costs:
        """A charge's debt is on its account from the start, and a holding's is only here."""
        device, debt = sum([charge.device for charge in charges]), 0.0
        for holding in holdings:
            end = holding.end or holding.start
            held = self.between(holding.start, end)
            debt += held.slot_debt + holding.has_lora * held.lora_slot_debt
            debt += holding.offset * held.block_token_debt + held.block_progress_debt
            if holding.decodes_from is not None:
                decoded = self.between(holding.decodes_from, end)
                device += decoded.decoder + holding.offset * decoded.decoder_token
                device += decoded.decoder_progress
        return Costs(max(device, 0.0), max(debt, 0.0))

    def _sum_up_old_entries(self, account: Account) -> None:
        """A streaming-input session adds entries for as long as it lasts."""
        charges, holdings = list(account.charges), list(account.holdings)
        until = charges[len(charges) // 2].start
        is_old = [holding.end is not None and holding.end <= until for holding in holdings]
        costs = self._costs(charges[: len(charges) // 2], compress(holdings, is_old))
        account.device += costs.device
        account.debt += costs.delayed_others
        account.charges = charges[len(charges) // 2 :]
        account.holdings = [one for one, old in zip(holdings, is_old, strict=True) if not old]

    def room_at(self, time: int) -> RoomTotals:
        totals = Totals._make(self._totals.at(time))
        return RoomTotals(totals.slot, totals.block_token, totals.block_progress, totals.lora_slot)

    @property
    def priced_until(self) -> int:
        return self._totals.end

    def slowed_by(self, start: int, end: int) -> float | None:
        """If all steps were slow for a while in this time, by what factor."""
        began, until, factor = self._slowdown
        return factor if began < end and until > start else None

    def charges_since(self, time: int) -> int:
        """The index of the first charge whose step ended after `time`."""
        return bisect_right(self.charges, time, key=lambda charge: charge.end)

    def _problem(self, step: Step) -> str | None:
        if self.settings.get("is_moe") and self.settings.get("data_parallel_size", 1) > 1:
            return LOCK_STEP  # Each step lasts as long as the slowest rank's.
        return step.hidden_work

    def _learn(self, step: Step) -> float | None:
        if self._problem(step) is not None:
            return None
        seconds, expected = step.seconds, self.model.curve.seconds(step.work)
        if not step.overlaps:
            # Nothing runs on the device while the core is held up, so all of that is in the step.
            held_up = self._evidence.stoppage(step.start, step.end)
            if held_up > max(seconds / 2, 0.05):
                return None
            return self.model.learn(step.work, max(seconds - held_up, seconds / 4))
        follows_a_late_one, self._was_late = self._was_late, seconds > 1.1 * expected
        if follows_a_late_one and seconds < 0.9 * expected:
            if self.model.knows(step.work):
                return None  # The device began it before the core saw the end of the last.
        if self._was_late:
            lost = self._evidence.stoppage(step.start, step.end)
            # A step that a busy host delayed says little of the device. But a host can be busy for
            # good, and then a new kind of batch must still be learned from something.
            explains_it = lost > (seconds - expected) / 3 and self.model.knows(step.work)
            if explains_it or lost > max(seconds / 2, 0.05):
                return None
        return self.model.learn(step.work, seconds)

    def _price(self, step: Step, speed_change: float | None) -> None:
        problem = self._problem(step) or self.model.problem
        start, seconds = step.start, step.seconds
        expected, excess, slow = None, None, Totals()
        if problem is None:
            expected, is_slow = self.model.expect(step.work, seconds)
            if is_slow:
                excess = self._evidence.explain(start, step.end, seconds - expected)
                seconds = expected
            elif step.overlaps and seconds < expected and self._last_excess is not None:
                # The device worked ahead while the core was late, so that much was not lost.
                part = min((expected - seconds) / sum(self._last_excess), 1.0)
                slow = _as_totals(self._last_excess, -part)
                seconds -= slow.slow
        elif problem == POOR_FIT:
            excess = self._plain_excess(step)
            seconds -= sum(excess or ())
        if problem is not None and step.prefills:
            self.last_problem = step.end, problem
        self._last_excess = excess
        if excess is not None:
            slow = _as_totals(excess, 1.0)
            # What happened before the plan is no part of the time of those that it admitted.
            if (early := min((step.planned - start) / 1e9 / slow.slow, 1)) > 0.01:
                self._totals.add(start, step.planned, _as_totals(excess, early))
                start, slow = step.planned, _as_totals(excess, 1 - early)
        curve = self.model.curve if problem is None else None
        totals, charges = price(step, curve, start, seconds, self._late_debt)
        self._late_debt = 0.0
        if slow.slow:
            totals = Totals._make(map(float.__add__, map(float, totals), slow))
        self._totals.add(start, step.end, totals)
        self._keep(charges)
        if excess is not None and (factor := speed_change or self.model.slow_factor) > 1:
            began, until, _ = self._slowdown
            self._slowdown = began if step.start - until < _SECOND else step.start, step.end, factor
        self._on_priced(PricedStep(step.start, step.end, expected, excess, speed_change))

    def _plain_excess(self, step: Step) -> Excess | None:
        """However poorly the model fits, a step is slow if it froze, or visibly got no CPU."""
        rough = self.model.expect(step.work, step.seconds).seconds
        if step.seconds < 1.5 * rough + 0.01:
            return None
        excess = self._evidence.explain(step.start, step.end, step.seconds - rough)
        return excess if step.seconds > 10 * rough + 0.5 or not excess.unexplained else None

    def _keep(self, charges: list[Charge]) -> None:
        for charge in charges:
            account = charge.account
            if isinstance(account.charges, list):
                account.charges.append(charge)
                if len(account.charges) > _REMEMBERED:
                    self._sum_up_old_entries(account)
            elif not account.is_closed:
                account.charges = [charge]
            self.largest_prefill.add(charge.end, account.prefill)
        self.charges += charges
        if len(self.charges) > _REMEMBERED:
            del self.charges[: len(self.charges) - _REMEMBERED * 3 // 4]

    def _charge_for_late_arrivals(self) -> None:
        arrivals, self._late_arrivals = self._late_arrivals, []
        for start, end, was_counted in arrivals:
            totals = self.between(start, end)
            self._late_debt += max((end - start) / 1e9 - totals.slow - totals.prefill, 0)
            if was_counted:
                continue  # The prefills have been charged for it already.
            first = self.charges_since(start)
            # A step with very many prefills charges each next to nothing.
            for charge in self.charges[first : first + 16]:
                charge.account.debt += charge.share * charge.part_within(start, end)


def _as_totals(excess: Excess, part: float) -> Totals:
    gc, cpu, unexplained = (seconds * part for seconds in excess)
    return Totals(slow_gc=gc, slow_cpu=cpu, slow_unexplained=unexplained)
