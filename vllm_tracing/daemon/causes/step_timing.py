"""Decides how much of each finished step's time its work explains, and teaches the step model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vllm_tracing.daemon.causes.slow_steps import Evidence, Excess
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work
from vllm_tracing.daemon.causes.step_model import POOR_FIT, StepModel

# Why a step can hold work that its `Work` does not show.
LOCK_STEP, ENCODER, UNTRACED = "lock_step", "encoder", "untraced"
_SECOND = 1_000_000_000


class ObservedStep(NamedTuple):
    start: int  # The end of the step before, if requests were running in between.
    end: int
    work: Work
    overlaps: bool  # It was planned before the step before it had ended.
    hidden_work: str | None = None

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9


class StepTiming(NamedTuple):
    """end - start = seconds + excess - regained."""

    start: int
    end: int
    seconds: float  # What its work took.
    expected: float | None  # None if the model cannot say.
    excess: Excess | None  # Only for a slow step.
    regained: Excess | None  # Of the step before's excess: the device had worked ahead.
    curve: StepCurve | None  # None if there is a `problem`.
    problem: str | None
    speed_change: float | None  # Steps now take this many times as long as they used to.


class StepTimer:
    def __init__(self, evidence: Evidence) -> None:
        self.settings: Mapping[str, Any] = {}
        self.model = StepModel()
        self._evidence = evidence
        self._was_late = False  # The last step that was learned from.
        self._last_excess: Excess | None = None  # Of the last step that was timed.
        self._slowdown = 0, 0, 1.0  # The latest: its start, its end and its factor.

    def judge(self, steps: Sequence[ObservedStep], *, final: bool = True) -> list[StepTiming]:
        """Learns from all of the steps before it times any, and gives their timings in order.

        Unless `final`, it may leave out the last few, which the next call then begins with.
        """
        timings: list[StepTiming] = []
        for index, step in enumerate(steps):
            # The steps before a change of speed are timed by the old curve.
            before = self.model.curve
            if (change := self._learn(step)) is not None:
                after, self.model.curve = self.model.curve, before
                timings += [self._time(one, None) for one in steps[len(timings) : index]]
                self.model.curve = after
                timings.append(self._time(step, change))
        self.model.catch_up()
        return timings + [self._time(step, None) for step in steps[len(timings) :]]

    def slowed_by(self, start: int, end: int) -> float | None:
        """If all steps were slow for a while in this time, by what factor."""
        began, until, factor = self._slowdown
        return factor if began < end and until > start else None

    def _learn(self, step: ObservedStep) -> float | None:
        if step.hidden_work is not None:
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

    def _time(self, step: ObservedStep, speed_change: float | None) -> StepTiming:
        problem, seconds = step.hidden_work or self.model.problem, step.seconds
        expected, excess, regained = None, None, None
        if problem is None:
            expected, is_slow = self.model.expect(step.work, seconds)
            if is_slow:
                excess = self._evidence.explain(step.start, step.end, seconds - expected)
                seconds = expected
            elif step.overlaps and seconds < expected and self._last_excess is not None:
                # The device worked ahead while the core was late, so that much was not lost.
                part = min((expected - seconds) / sum(self._last_excess), 1.0)
                regained = Excess._make([lost * part for lost in self._last_excess])
                seconds += sum(regained)
        elif problem == POOR_FIT:
            excess = self._plain_excess(step)
            seconds -= sum(excess or ())
        self._last_excess = excess
        if excess is not None and (factor := speed_change or self.model.slow_factor) > 1:
            began, until, _ = self._slowdown
            self._slowdown = began if step.start - until < _SECOND else step.start, step.end, factor
        curve = self.model.curve if problem is None else None
        return StepTiming(
            step.start, step.end, seconds, expected, excess, regained, curve, problem, speed_change
        )

    def _plain_excess(self, step: ObservedStep) -> Excess | None:
        """However poorly the model fits, a step is slow if it froze, or visibly got no CPU."""
        rough = self.model.expect(step.work, step.seconds).seconds
        if step.seconds < 1.5 * rough + 0.01:
            return None
        excess = self._evidence.explain(step.start, step.end, step.seconds - rough)
        return excess if step.seconds > 10 * rough + 0.5 or not excess.unexplained else None
