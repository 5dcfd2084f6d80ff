"""Decides how much of each finished step's time its work explains, and teaches the step model."""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import Struct

from vllm_tracing.daemon.causes.slow_step_log import SlowStepLog
from vllm_tracing.daemon.causes.slow_steps import Evidence, Excess
from vllm_tracing.daemon.causes.step_curve import Observation, StepCurve, Work, sum_past
from vllm_tracing.daemon.causes.step_model import (
    POOR_FIT,
    SLOWDOWN_STEPS,
    Expectation,
    StepModel,
)
from vllm_tracing.schema.causes import SLOW_STEPS

# Why a step can hold work that its `Work` does not show.
LOCK_STEP, ENCODER, UNTRACED = "lock_step", "encoder", "untraced"
_SECOND = 1_000_000_000
# A step is disturbed if the engine was held up for more than this share of it.
_DISTURBED_SHARE = 0.1
# No launch is taken to last longer than this, until several have.
_LONGEST_LAUNCH = 0.1


class _Margin(NamedTuple):
    factor: float
    seconds: float

    def is_exceeded(self, seconds: float, expected: float) -> bool:
        return seconds > max(self.factor * expected, expected + self.seconds)


# However little the model knows of a step, it is slow by these margins: with evidence of a
# stoppage, beside a rank that cannot be seen, and in any case.
_STOPPAGE, _STALL, _FREEZE = _Margin(1.2, 0.005), _Margin(2.5, 0.08), _Margin(10, 0.5)


class ObservedStep(Struct, gc=False):
    start: int  # The end of the step before, if requests were running in between.
    end: int
    work: Work
    overlaps: bool  # It was planned before the step before it had ended.
    hidden_work: str | None = None
    # The tokens of the next batch, if that holds a prefill and was planned before this step ended.
    next_prefill_batch: int = 0

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9


class StepTiming(Struct, gc=False):
    """end - start = seconds + excess - regained. A batch's launch counts to its own step."""

    start: int
    end: int
    seconds: float  # What its work took.
    expected: float | None  # None if the model cannot say.
    excess: Excess | None  # Only for a slow step.
    regained: Excess | None  # Of the step before's excess: the device had worked ahead.
    curve: StepCurve | None  # None if there is a `problem`, other than `LOCK_STEP`.
    problem: str | None
    speed_change: float | None  # Steps now take this many times as long as they used to.
    # With all its time that nothing outside the device explains. None if some work is hidden.
    on_device: Observation | None = None


class _Previous(Struct, gc=False):
    """What the steps so far mean for the next. Learning and timing each go through them once."""

    reported: int = 0  # The last step's end as observed,
    ended: int = 0  # and without the launch of the next batch.
    launched: int = 0  # That batch's tokens.
    has_prefill: bool = False
    lost: float = 0.0  # By how much it was slow.
    slow_in_a_row: int = 0
    slow_factor: float = 1.0

    @property
    def in_slowdown(self) -> bool:
        """The next step is likely to be slow too. One long stall says nothing of it."""
        enough = 1 if self.slow_factor < _STALL.factor else SLOWDOWN_STEPS
        return self.slow_in_a_row >= enough


class _Assessment(Struct, gc=False):
    start: int
    end: int
    seconds: float  # With what was regained.
    regained: float
    continued: float  # See `Fit`. It is not in `expectation`.
    expectation: Expectation
    seen: Observation | None  # None if its time says nothing of its work.


class StepTimer:
    def __init__(self, evidence: Evidence) -> None:
        self.settings: Mapping[str, Any] = {}
        self.model = StepModel()
        self.evidence, self.slow_steps = evidence, SlowStepLog()
        self._learned, self._timed = _Previous(), _Previous()
        self._launches: deque[float] = deque(maxlen=16)  # The latest that were measured.
        self._launches_in_core = self._was_held_up = self._works_ahead = False
        self._last: StepTiming | None = None
        self._slowdown = 0, 0, 1.0  # The latest: its start, its end and its factor.

    @property
    def patience(self) -> int:
        """For how long steps should wait to be judged, so that the model sees what follows them."""
        return _SECOND if self.model.is_settled else 10 * _SECOND

    def judge(self, steps: Sequence[ObservedStep]) -> list[StepTiming]:
        """Learns from all of the steps before it times any, and gives their timings in order."""
        setting, model = self.settings.get, self.model
        model.graph_tokens = setting("max_cudagraph_capture_size") or None
        cards = setting("tensor_parallel_size", 1) * setting("pipeline_parallel_size", 1)
        self._launches_in_core = cards == 1
        self._works_ahead = self._works_ahead or any(step.overlaps for step in steps)
        self._was_held_up = self.evidence.stoppage(steps[0].start, steps[-1].end) > 0
        timings: list[StepTiming] = []
        for index, step in enumerate(steps):
            # The steps before a change of speed are timed by the old curve.
            before = model.fit
            if (change := self._learn(step)) is not None:
                after, model.fit = model.fit, before
                timings += [self._time(one, None) for one in steps[len(timings) : index]]
                timings.append(self._time(step, change))
                model.fit = after
        model.catch_up()
        timings += [self._time(step, None) for step in steps[len(timings) :]]
        if all(step.overlaps for step in steps) and not any(one.excess for one in timings):
            self.evidence.was_on_time(steps[0].start, steps[-1].end)
        return timings

    def slowed_by(self, start: int, end: int) -> float | None:
        """If all steps were slow for a while in this time, by what factor."""
        began, until, factor = self._slowdown
        return factor if began < end and until > start else None

    def _assess(self, step: ObservedStep, previous: _Previous) -> _Assessment:
        """Moves the launches, and compares what is left with the model."""
        work, model, fit = step.work, self.model, self.model.fit
        follows = step.start == previous.reported
        start = previous.ended if follows else step.start
        continues = follows and work.has_prefill and previous.has_prefill
        lacks = previous.launched if continues else 0
        seconds = (step.end - start) / 1e9
        measured = step.seconds if lacks else seconds
        # Beside a rank that cannot be seen, a late step is more likely that rank's doing.
        can_tell = self._launches_in_core and step.hidden_work != LOCK_STEP
        holds = step.next_prefill_batch if can_tell else 0
        delay = self._launch_within(step, seconds, previous) if holds else 0.0
        seconds -= delay
        regained = 0.0
        if previous.lost and step.overlaps:
            # The device worked ahead while the core was late, so that much was not lost.
            regained = min(max(fit.curve.seconds(work) - seconds, 0), previous.lost)
        # Between two prefills a launch cannot be measured, so the step gets the benefit of doubt.
        is_guessed = work.has_prefill and (lacks or holds)
        doubt = self._long_launch() if is_guessed else 0.0
        continued = fit.continued * continues
        in_slowdown = previous.in_slowdown
        expectation = model.expect(work, seconds - continued - doubt, in_slowdown=in_slowdown)

        previous.reported, previous.ended = step.end, step.end - round(delay * _SECOND)
        previous.has_prefill, previous.launched = work.has_prefill, holds
        previous.lost = seconds - expectation.seconds if expectation.is_slow else 0.0
        if expectation.is_slow:
            previous.slow_in_a_row += 1
            previous.slow_factor = seconds / expectation.seconds if expectation.seconds else 1.0
        elif not (lacks or holds):
            previous.slow_in_a_row = 0
        seen = None
        if measured > 0 and (work.has_prefill or not holds):
            seen = Observation(work, measured + regained, lacks, holds, continues)
        seconds += regained
        return _Assessment(start, previous.ended, seconds, regained, continued, expectation, seen)

    def _launch_within(self, step: ObservedStep, seconds: float, previous: _Previous) -> float:
        """How many of this step's `seconds` went into launching the next batch."""
        if step.work.has_prefill:
            return min(sum_past(self.model.fit.launch, step.next_prefill_batch), step.seconds)
        # What decoding takes is well known, so here the launch can be measured.
        expected = self.model.curve.seconds(step.work) or seconds
        if previous.in_slowdown:
            expected *= previous.slow_factor
        late = max(seconds - expected, 0.0)
        if previous is self._learned:
            self._launches.append(late)
        # Anything longer is a stall, of which the next step regains its launch.
        return late if late < max(_LONGEST_LAUNCH, 1.5 * self._long_launch()) else 0.0

    def _long_launch(self) -> float:
        """The upper quartile of the latest."""
        launches = sorted(self._launches)
        return launches[len(launches) * 3 // 4 - 1] if len(launches) >= 4 else _LONGEST_LAUNCH / 2

    def _learn(self, step: ObservedStep) -> float | None:
        it = self._assess(step, self._learned)
        if (seen := it.seen) is None or step.hidden_work not in (None, LOCK_STEP):
            return None
        held_up = self.evidence.stoppage(it.start, it.end) if self._was_held_up else 0.0
        # Unless steps overlap, nothing runs on the device while the engine is held up.
        if held_up and not self._works_ahead:
            held_up = min(held_up, 0.95 * seen.seconds)
            seen.seconds -= held_up
            if it.expectation.is_slow:
                it.expectation = self.model.expect(step.work, it.seconds - held_up)
        seen.is_disturbed = held_up > _DISTURBED_SHARE * it.seconds
        return self.model.learn(seen, it.expectation)

    def _time(self, step: ObservedStep, speed_change: float | None) -> StepTiming:
        model, it = self.model, self._assess(step, self._timed)
        curve, expected = model.curve, it.expectation.seconds + it.continued
        if it.continued:
            curve = replace(curve, with_prefill=curve.with_prefill + it.continued)
        problem = step.hidden_work
        if problem in (None, LOCK_STEP):
            problem = model.problem or problem
        seconds, excess, regained = it.seconds, None, None
        if problem in (None, LOCK_STEP, POOR_FIT):
            excess = self._excess(step, it, expected, problem)
            self._audit(step, seconds, expected, excess)
        if excess is not None:
            seconds = expected
            if (factor := speed_change or model.slow_factor) > 1:
                began, until, _ = self._slowdown
                self._slowdown = began if it.start - until < _SECOND else it.start, it.end, factor
        elif it.regained and self._last and (lost := self._last.excess):
            regained = lost.scaled(it.regained / sum(lost))
        self.slow_steps.add(it.start, it.end, excess)
        self._timed.lost = sum(excess or ())
        timing = self._last = StepTiming(
            it.start, it.end, seconds, expected, excess, regained, curve, problem, speed_change
        )
        if step.hidden_work is None:
            unexplained = excess.unexplained if excess else 0.0
            timing.on_device = Observation(step.work, seconds + unexplained)
        if problem not in (None, LOCK_STEP):
            timing.expected, timing.curve, timing.problem = None, None, step.hidden_work or problem
        return timing

    def _excess(
        self, step: ObservedStep, it: _Assessment, expected: float, problem: str | None
    ) -> Excess | None:
        seconds, is_slow = it.seconds, it.expectation.is_slow
        if not _STOPPAGE.is_exceeded(seconds, expected):
            return None
        doubted = self._doubted(overrun=seconds / (expected or seconds) - 1)
        excess = self.evidence.explain(it.start, it.end, seconds - expected, doubted)
        # A stoppage that overlaps the device's work may have cost nothing.
        if not excess.unexplained and (is_slow or not self._works_ahead):
            return excess
        if problem is not None:
            margin = _STALL if step.hidden_work == LOCK_STEP else _FREEZE
            is_slow = is_slow and margin.is_exceeded(seconds, expected)
        return excess if is_slow else None

    def _doubted(self, overrun: float) -> Container[str]:
        """A call that waits for the device, as a KV save may, is as slow as the device.

        So it is no evidence if the device was about as slow in the step before, or if it took
        that step's ordinary time too.
        """
        if (last := self._last) is None or last.on_device is None:
            return ()
        if last.expected and last.on_device.seconds / last.expected - 1 > overrun / 2:
            return SLOW_STEPS
        return () if last.excess else self.evidence.waited_for_device(last.start, last.end)

    def _audit(
        self, step: ObservedStep, seconds: float, expected: float, excess: Excess | None
    ) -> None:
        """What a stoppage, a stall, a slowdown or another rank added is no fault of the model."""
        if excess is not None:
            seconds = expected + excess.unexplained
            if _STALL.is_exceeded(seconds, expected) or self._timed.slow_in_a_row >= SLOWDOWN_STEPS:
                return
        if step.hidden_work is None:
            self.model.audit(expected, seconds)
