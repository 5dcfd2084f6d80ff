"""One scheduler, as its records tell it: its steps, and what kept its queue waiting."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_tracing.journeys.stalls import RequestRef, StepHistory
from vllm_tracing.records import EngineInfo, Plan

_MAX_IN_FLIGHT = 64
# Steps closer than this count as one busy stretch.
_BREATH = 50_000_000


@dataclass(slots=True)
class StepSummary:
    rank: int | None
    plan: Plan
    start: int
    end: int
    prefill_tokens: int
    preempted: int
    finished: int = 0


class PendingStep(NamedTuple):
    """A step that is planned and not yet done. `riders` is for the caller."""

    number: int
    plan: Plan
    prefills: list[tuple[RequestRef | None, int]]
    preempted: int
    prefilling: list[Any]


class EngineLog:
    def __init__(self, core_requests: dict[int, Any]) -> None:
        self.core_requests = core_requests  # Its process's open requests, by serial.
        self.about: EngineInfo | None = None
        self.history = StepHistory()
        self.planned = 0  # The history's number for the next batch.
        self.preempted = 0  # Since the last batch was planned.
        self.last_plan: Plan | None = None
        self.kv_usage: float | None = None
        self.last_step: StepSummary | None = None
        self.pending_steps: dict[int, PendingStep] = {}
        self._busy_since = self._clock_at = 0
        self._waited: dict[str, int] = {}

    @property
    def rank(self) -> int | None:
        return self.about.rank if self.about else None

    @property
    def in_step_since(self) -> int | None:
        planned = min((pending.plan.time for pending in self.pending_steps.values()), default=None)
        return planned and max(planned, self.last_step.end if self.last_step else 0)

    @property
    def wait_reason(self) -> str:
        """With no verdict from the last plan, whoever waits now has arrived since."""
        verdict = self.last_plan.wait_reason if self.last_plan else None
        return verdict or ("running_step" if self.pending_steps else "unknown")

    def wait_clock(self, now: int) -> dict[str, int]:
        """Nanoseconds for each reason so far. A wait is the difference of two readings."""
        self._advance(now)
        return self._waited.copy()

    def _advance(self, now: int) -> None:
        if now > self._clock_at:
            if self._clock_at:
                reason = self.wait_reason
                self._waited[reason] = self._waited.get(reason, 0) + now - self._clock_at
            self._clock_at = now

    def busy_stretch(self, now: int) -> tuple[int, int]:
        until = now if self.pending_steps else self.last_step.end if self.last_step else 0
        return self._busy_since, until

    def plan(self, plan: Plan) -> PendingStep | None:
        self._advance(plan.time)
        self.last_plan = plan
        if plan.kv_usage is not None:
            self.kv_usage = plan.kv_usage
        if not plan.batch or plan.step in self.pending_steps:
            return None
        if not self.pending_steps and (
            not self.last_step or plan.time - self.last_step.end > _BREATH
        ):
            self._busy_since = plan.time
        if len(self.pending_steps) >= _MAX_IN_FLIGHT:
            del self.pending_steps[next(iter(self.pending_steps))]
        pending = self.pending_steps[plan.step] = PendingStep(
            self.planned, plan, [], self.preempted, []
        )
        self.planned += 1
        self.preempted = 0
        return pending

    def done(self, step: int, now: int) -> PendingStep | None:
        self._advance(now)
        pending = self.pending_steps.pop(step, None)
        if pending is None or pending.number < self.history.done:
            return None
        plan = pending.plan
        # With async scheduling a step is planned while the one before still runs.
        start = max(plan.time, self.last_step.end if self.last_step else 0)
        end = max(now, start)
        if self.history.done < pending.number:  # We never heard the end of some.
            self.pending_steps = {
                n: f for n, f in self.pending_steps.items() if f.number > pending.number
            }
            self.history.skip_to(pending.number)
        self.history.add(end, end - start, plan.batch - len(plan.chunks), pending.prefills or ())
        prefill_tokens = sum([tokens for _, tokens in pending.prefills])
        self.last_step = StepSummary(self.rank, plan, start, end, prefill_tokens, pending.preempted)
        return pending
