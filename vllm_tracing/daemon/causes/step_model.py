"""Learns how long one engine's steps should take, from its own steps, and spots the slow ones.

It keeps the last few steps of each kind of batch and fits the curve to those, so that a million
decode steps do not drown out the one long prompt of an hour ago.
"""

from collections import OrderedDict, deque
from collections.abc import Container
from math import exp, log2
from statistics import median, median_low

from msgspec import Struct

from vllm_tracing.daemon.causes.step_curve import Fit, Observation, StepCurve, Work

_KEPT_OF_A_KIND, _MAX_KINDS = 8, 400
# Every loss is measured against steps that only decode, so those must fit best.
_KEPT_OF_DECODING, _DECODE_WEIGHT = 24, 2
_ENOUGH_STEPS, _SETTLED_STEPS, _ENOUGH_OF_A_KIND = 8, 256, 3
# A step is slow when it exceeds its expected time by this share, or by this many times the
# engine's usual error if that is more, and by this many seconds.
_SLOW_SHARE, _SLOW_ERRORS, _SLOW_SECONDS = 0.3, 6, 0.01
# With a larger median error than this in steps with a prefill, the curve explains too little to
# blame anyone. Steps that only decode are short and so noisier, and may be off by twice as much.
_WORST_ERROR = 0.25
# So it does if the last minute's expected times and real ones differ in sum by this factor.
_WORST_BALANCE, _BALANCE_SECONDS, _ENOUGH_SECONDS = 1.5, 60.0, 15.0
# If this many steps of a kind were slow, and none since was not, then the model is wrong about it.
_ALWAYS_SLOW = 4
# This many slow steps in a row, of whatever kind, say that the engine has slowed down.
SLOWDOWN_STEPS = 3
# They become the new normal after this long. Fast ones need only be this many.
_LASTING_SECONDS, _LASTING_STEPS = 30.0, 24
# The speed has drifted if this many prefills in a row differ from their kinds by about this factor,
# and each of them by the lesser one. A busy host's jitter often passes the first test alone.
_DRIFT_STEPS, _DRIFT, _LEAST_DRIFT = 9, 1.1, 1.03
# No model's attention or context costs more, in tokens, than these say.
_ATTENTION_FOR_A_TOKEN, _CONTEXT_FOR_A_TOKEN = 2048, 64
# A prefill, or a batch that is too large for the CUDA graphs, can take this much longer to launch.
_LAUNCH_JUMP, _SMALLEST_GRAPH = 0.06, 32

TOO_FEW_STEPS, POOR_FIT = "too_few_steps", "poor_fit"
Kind = tuple[int, int, int, int]


class Expectation(Struct, gc=False):
    seconds: float
    is_slow: bool


class _Samples(Struct, gc=False):
    """The latest steps of one kind."""

    recent: deque[Observation]
    slow: list[Observation] = []  # Since the last that was not.
    undisturbed: int = 0


class StepModel:
    def __init__(self) -> None:
        self.fit = Fit()
        self.graph_tokens: int | None = None  # The size of the largest CUDA graph, if known.
        self.steps = 0
        self.error = 0.0  # The median relative error of recent steps.
        self.prefill_error = 0.0  # The same, of those that held a prefill.
        self._kinds: OrderedDict[Kind, _Samples] = OrderedDict()  # The latest seen comes last.
        self._recent: deque[Observation] = deque(maxlen=48)
        self._recent_prefills: deque[Observation] = deque(maxlen=48)
        self._run: deque[float] = deque(maxlen=256)  # Ratios of the slow or fast steps in a row.
        self._slow_for = 0.0  # Their seconds.
        self._drift: deque[float] = deque(maxlen=_DRIFT_STEPS)  # Prefills over their kinds' times.
        self._expected_sum = self._real_sum = 0.0
        self._fitted_at = 0
        self._is_surprised = self._has_slowed = False

    @property
    def curve(self) -> StepCurve:
        return self.fit.curve

    @property
    def problem(self) -> str | None:
        """Why its figures should not be used to blame anyone, if so."""
        if self.steps < _ENOUGH_STEPS:
            return TOO_FEW_STEPS
        if self.error > 2 * _WORST_ERROR or self.prefill_error > _WORST_ERROR:
            return POOR_FIT
        return None if 1 / _WORST_BALANCE < self.balance < _WORST_BALANCE else POOR_FIT

    @property
    def balance(self) -> float:
        """Recent steps' expected time over their real time: a check that needs no truth."""
        return self._expected_sum / self._real_sum if self._real_sum > _ENOUGH_SECONDS else 1.0

    @property
    def slow_factor(self) -> float:
        """While all steps are slow, how many times the expected they take."""
        run = self._run
        return median(run) if len(run) >= _LASTING_STEPS and run[-1] > 1 else 1.0

    @property
    def is_settled(self) -> bool:
        return self.steps >= _SETTLED_STEPS

    def seen(self) -> list[Work]:
        """The batches that the curve rests on."""
        return [seen.work for samples in self._kinds.values() for seen in samples.recent]

    def audit(self, expected: float, seconds: float) -> None:
        """Counts a step towards the balance."""
        fading = exp(-seconds / _BALANCE_SECONDS)
        self._expected_sum = self._expected_sum * fading + expected
        self._real_sum = self._real_sum * fading + seconds

    def expect(self, work: Work, seconds: float, *, in_slowdown: bool = False) -> Expectation:
        """What a step with this work should take, and whether `seconds` is well above that."""
        expected = self.curve.seconds(work)
        is_above = expected > 0 and self._is_well_above(seconds, expected)
        if not expected or (not is_above and seconds < _LAUNCH_JUMP):
            return Expectation(expected, is_slow=False)
        samples = self._kinds.get(self._kind_of(work))
        if samples is None or len(samples.recent) < _ENOUGH_OF_A_KIND:
            if is_above and in_slowdown:
                return Expectation(expected, is_slow=True)
            # The curve may be far off here, or have been bent by this very step.
            most = self._most_seconds(work)
            is_slow = self._is_well_above(seconds, most if is_above else most + _LAUNCH_JUMP / 2)
            return Expectation(min(expected, most) if is_slow else expected, is_slow)
        if is_above:
            # The curve can be wrong about a kind of batch. Its own steps then have the last word.
            expected *= max(median_low(map(self._ratio, samples.recent)), 1)
        return Expectation(expected, self._is_well_above(seconds, expected))

    def learn(self, seen: Observation, expectation: Expectation) -> float | None:
        """Takes a step in. Returns the factor of a lasting change of speed."""
        expected, is_slow = expectation.seconds, expectation.is_slow
        kind, seconds = self._kind_of(seen.work), self.fit.own_seconds(seen)
        samples = self._kinds.get(kind)
        if seen.is_disturbed:
            # Such a time is a rough guess. It serves for want of a better one, and since the host
            # and not the device has changed, it never makes a new normal.
            if samples is not None and samples.undisturbed >= _ENOUGH_OF_A_KIND:
                return None
        else:
            # As when a throttled card recovers. Learning these one by one would bend the curve.
            is_fast = self._has_slowed and self._is_well_above(expected, seconds)
            change = self._follow_speed(seconds, expected, is_slow=is_slow, is_fast=is_fast)
            if change or (len(self._run) > SLOWDOWN_STEPS and (is_slow or is_fast)):
                return change
            if seen.work.has_prefill and samples is not None and samples.recent:
                self._follow_drift(seen, samples)
        if samples is None:
            most = _KEPT_OF_A_KIND if seen.work.has_prefill else _KEPT_OF_DECODING
            samples = self._kinds[kind] = _Samples(deque(maxlen=most))
            if len(self._kinds) > _MAX_KINDS:
                self._kinds.popitem(last=False)
        self._kinds.move_to_end(kind)
        is_new = len(samples.recent) < _ENOUGH_OF_A_KIND
        # Of a new kind, a step that seems slow is as likely to show that the curve is wrong.
        is_doubted = is_slow and (not is_new or self._is_impossible(seen.work, seconds))
        if not is_doubted:
            samples.slow.clear()
        samples.slow.append(seen)
        if is_doubted and len(samples.slow) < _ALWAYS_SLOW:
            return None
        if is_slow or is_new:
            self._is_surprised |= not self.is_settled or abs(seconds - expected) > 0.1 * seconds
        self._keep(samples)
        if self.steps - self._fitted_at >= min(self.steps // 2, 1024):
            self._refit()
        return None

    def catch_up(self) -> None:
        """Fits now if a new kind of batch has shown the curve to be wrong."""
        if self._is_surprised and self.steps - self._fitted_at > min(self.steps // 2048, 64):
            self._refit()

    def _keep(self, samples: _Samples) -> None:
        for seen in samples.slow:
            samples.recent.append(seen)
            samples.undisturbed += not seen.is_disturbed
            (self._recent_prefills if seen.work.has_prefill else self._recent).append(seen)
            self.steps += 1
        samples.slow.clear()

    def _kind_of(self, work: Work) -> Kind:
        """No kind reaches across a power of two, as the graphs usually end at one."""
        tokens, context = max(work.tokens - 0.5, 1), work.context
        side = -1 if self.graph_tokens and tokens > self.graph_tokens else 1
        if not work.has_prefill:
            return side * int(3 * log2(tokens)), 0, int(3 * log2(context + 1024)), -1
        return (
            side * int(2 * log2(tokens)),
            int(log2(work.sequences + 8)),
            int(1.5 * log2(context + 4096)),
            int(log2(work.attention + 100_000)),
        )

    def _is_well_above(self, seconds: float, expected: float) -> bool:
        share = max(_SLOW_SHARE, _SLOW_ERRORS * min(self.error, _WORST_ERROR))
        return seconds - expected > max(share * expected, _SLOW_SECONDS)

    def _ratio(self, seen: Observation) -> float:
        return self.fit.own_seconds(seen) / max(self.curve.seconds(seen.work), 1e-9)

    def _most_seconds(self, work: Work) -> float:
        """Twice the work takes at most twice the time on any device, apart from its launch."""
        kind, sizes, most = self._kind_of(work), _sizes(work), float("inf")
        for other, samples in self._kinds.items():
            if other == kind:
                own = [self.fit.own_seconds(seen) for seen in samples.recent]
                most = min([most, *(2 * seconds + _LAUNCH_JUMP for seconds in own)])
            elif samples.recent:
                known = samples.recent[-1].work
                # The curve may not have seen that step yet, or the step was reported early.
                seconds = max(self.curve.seconds(known), self.fit.own_seconds(samples.recent[-1]))
                scaled = seconds * max(1.0, *map(float.__truediv__, sizes, _sizes(known)))
                may_jump = work.has_prefill or work.tokens > max(known.tokens, _SMALLEST_GRAPH)
                most = min(most, max(scaled, seconds + _LAUNCH_JUMP * may_jump))
        return most

    def _is_impossible(self, work: Work, seconds: float) -> bool:
        """Twofold, since what it is compared with is uncertain too."""
        return seconds > 2 * _LAUNCH_JUMP and seconds > 2 * self._most_seconds(work)

    def _follow_speed(
        self, seconds: float, expected: float, *, is_slow: bool, is_fast: bool
    ) -> float | None:
        run = self._run
        if not (is_slow or is_fast) or (run and (run[-1] > 1) != is_slow):
            run.clear()
            self._slow_for = 0.0
            return None
        run.append(seconds / expected)
        # Capped, so that one long freeze among a few slow steps makes no lasting change.
        self._slow_for += min(seconds, _LASTING_SECONDS / 8)
        if len(run) < _LASTING_STEPS or (is_slow and self._slow_for < _LASTING_SECONDS):
            return None
        factor = median(run)
        self._has_slowed, self._slow_for = is_slow, 0.0
        run.clear()
        self._rescale(factor)
        return factor

    def _follow_drift(self, seen: Observation, samples: _Samples) -> None:
        """No step of a gradual change is slow, and it would leave the rarer kinds behind."""
        drift = self._drift
        usual = median(map(self._ratio, samples.recent))
        drift.append(max(self._ratio(seen), 1e-9) / max(usual, 1e-9))
        if len(drift) < _DRIFT_STEPS or not self.is_settled:
            return
        least, low, *_, high, most = sorted(drift)
        factor = median(drift)
        size = max(factor, 1 / factor)
        if self.problem == POOR_FIT:
            is_due = not low <= 1 <= high
        else:
            # A larger change makes slow steps and may soon be over, so it waits for a poor fit.
            is_due = size < 1 + _SLOW_SHARE and max(least, 1 / most) > _LEAST_DRIFT
        if size > _DRIFT and is_due:
            current = {*self._recent, *list(self._recent_prefills)[1 - _DRIFT_STEPS :]}
            self._rescale(factor, current)

    def _rescale(self, factor: float, current: Container[Observation] = ()) -> None:
        """Brings the earlier steps to the present speed, which the `current` ones have already."""
        for samples in self._kinds.values():
            for seen in samples.recent:
                if seen not in current:
                    seen.seconds *= factor
        for outdated in (self._drift, self._recent, self._recent_prefills):
            outdated.clear()
        self._refit()

    def _refit(self) -> None:
        # Late, so that an export process with no engine never loads numpy.
        from vllm_tracing.daemon.causes.step_fit import fit_steps

        self._fitted_at, self._is_surprised = self.steps, False
        observations: list[Observation] = []
        weights: list[float] = []
        for samples in self._kinds.values():
            # A kind's weight grows more slowly than its steps.
            weight = (len(samples.recent) or 1) ** -0.25
            observations += samples.recent
            for seen in samples.recent:
                weights.append(weight if seen.work.has_prefill else _DECODE_WEIGHT * weight)
        self.fit = fit_steps(observations, weights, self.graph_tokens)
        if self._forget_the_impossible():
            self._refit()
        self.error = self._median_error(self._recent or self._recent_prefills)
        self.prefill_error = self._median_error(self._recent_prefills)

    def _forget_the_impossible(self) -> bool:
        """The first steps had nothing to be compared with, and one of them may have been slow."""
        if self.is_settled:
            return False
        for samples in self._kinds.values():
            for seen in samples.recent if len(samples.recent) < _ENOUGH_OF_A_KIND else ():
                if self._is_impossible(seen.work, seen.seconds):
                    samples.recent.remove(seen)
                    for recent in (self._recent, self._recent_prefills):
                        if seen in recent:
                            recent.remove(seen)
                    return True
        return False

    def _median_error(self, recent: deque[Observation]) -> float:
        return median_low([abs(self._ratio(seen) - 1) for seen in recent]) if recent else 0.0


def _sizes(work: Work) -> tuple[float, float, float]:
    tokens = float(max(work.tokens, 1))
    return (
        tokens,
        tokens + work.attention / _ATTENTION_FOR_A_TOKEN,
        tokens + work.context / _CONTEXT_FOR_A_TOKEN,
    )
