"""One scheduler as its records describe it: its steps, and what kept its queue waiting."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from msgspec import Struct, field

from vllm_tracing.daemon.causes.attribution import FOR_BLOCKS, FOR_SLOTS
from vllm_tracing.daemon.causes.finished_step import Prefill
from vllm_tracing.daemon.causes.series import Peaks, RunningTotals
from vllm_tracing.daemon.causes.slow_steps import Evidence
from vllm_tracing.daemon.causes.step_history import Occupancy, StepHistory
from vllm_tracing.daemon.causes.step_timing import ENCODER, UNTRACED, StepTiming
from vllm_tracing.daemon.causes.usage import Allocation, RequestUsage
from vllm_tracing.schema.records import EngineInfo, Plan

_MAX_PENDING_STEPS = 64
_STEPS_BEFORE_A_CRASH = 16
# Steps closer than this count as one busy period.
_BRIEF_GAP = 50_000_000
_IDENTITIES = count()


class StepSummary(Struct, gc=False):
    rank: int | None
    plan: Plan
    start: int
    end: int
    prefill_tokens: int
    preempted: int
    finished: int = 0
    # The time since the last token of the requests that simply decoded on, and their number.
    token_gap: int = 0
    decoders: int = 0


class Lane(Struct, eq=False, gc=False):
    """A series of batches with much the same decoders. Their tokens come as its steps end."""

    steps: int = 0
    uneven_steps: int = 0  # Those in which not every decoder had all its drafts.
    last_end: int = 0
    members: int = 0
    gaps: Peaks = field(default_factory=Peaks)


class PendingStep(Struct):
    """A step that is planned and not yet done."""

    plan: Plan
    leaving: list[Any]  # The requests that were preempted for it.
    since: Occupancy | None  # None if it begins where the step before it ends.
    hidden_work: str | None = None
    chunks: list[Any] = []  # For the caller to fill.

    @property
    def prefill_batch(self) -> int:
        """Its tokens, if it holds a prefill."""
        has_prefill = any(chunk.tokens > 1 for chunk in self.plan.chunks)
        return self.plan.tokens or 0 if has_prefill else 0


class EngineLog:
    def __init__(self, core_requests: dict[int, Any], evidence: Evidence) -> None:
        self.identity = next(_IDENTITIES)  # For what outlives it, as `id` may come again.
        self.core_requests = core_requests  # Its process's open requests, by serial.
        self.about: EngineInfo | None = None
        self.introduced_at, self.has_crashed = 0, False
        self.rank: int | None = None
        self.drafts = 0  # In each step, with speculation.
        self.history = StepHistory(evidence, lambda step: self.on_timed(self, step))
        self.on_timed: Callable[[EngineLog, StepTiming], None] = lambda engine, step: None
        self.peers: Sequence[EngineLog] = ()  # All of the server's engines on this host.
        self.last_plan: Plan | None = None
        self.last_step: StepSummary | None = None
        self.recent_steps: deque[StepSummary] = deque(maxlen=_STEPS_BEFORE_A_CRASH)
        self.kv_usage: float | None = None
        self.pending_steps: dict[int, PendingStep] = {}
        self.preempted: list[Any] = []  # Since the last batch was planned.
        self.kept: dict[int, Any] = {}  # By serial: ended requests whose blocks are not yet free.
        self.lanes: dict[int, Lane] = {}
        self.running = self.waiting = 0  # Engine requests.
        self.losses = 0  # How often its process has reported lost records.
        self.cache_resets = 0
        # At the last step's end, while it stays busy.
        self._last_occupancy: Occupancy | None = None
        self._paused_since: int | None = None
        self._last_end = self._busy_since = self._clock_at = 0
        self._waited: dict[str, int] = {}
        self._full = RunningTotals(1, capacity=4096)
        self._full_since: int | None = None

    def introduce(self, about: EngineInfo) -> None:
        self.history.configure(about.settings or {})
        self.about, self.rank = about, about.rank
        self.drafts = self.history.settings.get("num_speculative_tokens", 0)

    @property
    def in_step_since(self) -> int | None:
        planned = min((pending.plan.time for pending in self.pending_steps.values()), default=None)
        return planned and max(planned, self._last_end)

    @property
    def wait_reason(self) -> str:
        """If the last plan left no one waiting, whoever waits now has arrived since."""
        reason = self.last_plan.wait_reason if self.last_plan else None
        return reason or ("running_step" if self.pending_steps else "unknown")

    def wait_clock(self, now: int) -> dict[str, int]:
        """Nanoseconds for each reason so far. A wait is the difference of two readings."""
        self._advance(now)
        return self._waited.copy()

    def _advance(self, now: int) -> None:
        if now > self._clock_at:
            if self._clock_at:
                reason = self.wait_reason
                self._waited[reason] = self._waited.get(reason, 0) + now - self._clock_at
                is_idle = not self.pending_steps and self.last_plan and not self.last_plan.batch
                if is_idle and reason in FOR_SLOTS + FOR_BLOCKS:
                    self.history.waited_without_steps(self._clock_at, now, reason)
            self._clock_at = now

    def park(self, usage: RequestUsage, now: int, tokens: int, why: str) -> Allocation:
        self._advance(now)
        return self.history.park(usage, now, tokens, why)

    def unpark(self, allocation: Allocation, now: int) -> None:
        self._advance(now)
        self.history.holders.release(allocation, now)

    def busy_period(self, now: int) -> tuple[int, int]:
        """When its latest series of steps began and ended."""
        return self._busy_since, now if self.pending_steps else self._last_end

    def seconds_with_room(self, start: int, end: int) -> float:
        """For how long it had no queue and a free slot."""
        full = self._full.between(start, end)[0]
        if self._full_since is not None:
            full += max(end - max(start, self._full_since), 0) / 1e9
        return max((end - start) / 1e9 - full, 0.0)

    def plan(self, plan: Plan) -> PendingStep | None:
        self._advance(plan.time)
        previous, self.last_plan = self.last_plan, plan
        if plan.kv_usage is not None:
            self.kv_usage = plan.kv_usage
        self._follow_room(plan)
        self.count_pause(plan.time)
        self._paused_since = plan.time if plan.wait_reason == "paused" and not plan.batch else None
        if not plan.batch or plan.step in self.pending_steps:
            if not self.pending_steps:
                self._last_occupancy = None
            return None
        since = None
        if not self.pending_steps:
            gap = plan.time - self._last_end
            if gap > _BRIEF_GAP:
                self._busy_since = plan.time
            # The time between two steps counts to the second if anyone was held up by it.
            held_up = self.running or (gap <= _BRIEF_GAP and previous and previous.wait_reason)
            follows_on = previous is not None and plan.step == previous.step + 1
            if self._last_occupancy is None or not held_up or not follows_on:
                since = self.history.occupancy(plan.time)
        elif len(self.pending_steps) >= _MAX_PENDING_STEPS:
            del self.pending_steps[next(iter(self.pending_steps))]
        pending = PendingStep(plan, self.preempted, since, ENCODER if plan.encodes else None)
        self.pending_steps[plan.step], self.preempted = pending, []
        return pending

    def _follow_room(self, plan: Plan) -> None:
        settings = self.history.settings
        slots = settings.get("max_num_active_seqs") or settings.get("max_num_seqs")
        is_full = bool(plan.wait_reason or (slots and (plan.running or 0) >= slots))
        if is_full and self._full_since is None:
            self._full_since = plan.time
        elif not is_full and self._full_since is not None:
            self._full.add(self._full_since, plan.time, [(plan.time - self._full_since) / 1e9])
            self._full_since = None

    def count_pause(self, now: int) -> None:
        """Adds a pause that is under way to the history, as far as it has come."""
        if self._paused_since is not None and not self.pending_steps:
            pauses = self.history.pauses
            if now > (start := max(self._paused_since, self._last_end, pauses.end)):
                pauses.add(start, now, [(now - start) / 1e9])
            self._last_occupancy = None

    def take_step(self, step: int, now: int) -> PendingStep | None:
        """The step that is done. Earlier ones whose end record was lost are dropped."""
        self._advance(now)
        if step not in self.pending_steps:
            return None
        while (earlier := next(iter(self.pending_steps))) < step:
            del self.pending_steps[earlier]
            self.pending_steps[step].hidden_work = UNTRACED
        return self.pending_steps[step]

    def step_done(self, pending: PendingStep, now: int, prefills: Sequence[Prefill]) -> Lane:
        plan, reason = pending.plan, self.wait_reason
        del self.pending_steps[plan.step]
        # With async scheduling a step is planned while the one before it still runs.
        start = max(plan.time, self._last_end)
        since = pending.since or self._last_occupancy or self.history.occupancy(start)
        end = self._last_end = max(now, start, since.time + 1)
        prefill_tokens = sum([chunk.tokens for chunk in plan.chunks])
        decoders = plan.batch - len(plan.chunks)
        tokens = prefill_tokens + decoders if plan.tokens is None else plan.tokens
        following = next(iter(self.pending_steps.values()), None)
        self.history.step_done(
            plan,
            since,
            planned=start,
            end=end,
            tokens=tokens,
            prefills=prefills,
            hidden_work=pending.hidden_work,
            wait_reason=reason,
            lanes=sum([lane.members > 0 for lane in self.lanes.values()]) or 1,
            next_prefill_batch=following.prefill_batch if following else 0,
        )
        self._last_occupancy = self.history.occupancy(end)

        lane = self.lanes.get(plan.lane) or self.lanes.setdefault(plan.lane, Lane())
        gap = end - lane.last_end if lane.members else 0
        lane.steps, lane.last_end = lane.steps + 1, end
        lane.gaps.add(lane.steps, gap)
        lane.uneven_steps += tokens - prefill_tokens != decoders * (1 + self.drafts)
        self.last_step = StepSummary(
            self.rank, plan, start, end, prefill_tokens, len(pending.leaving), 0, gap, lane.members
        )
        self.recent_steps.append(self.last_step)
        return lane
