"""Learns how long one engine's steps should take, from its own steps, and spots the slow ones.

It keeps the last few steps of each kind of batch and fits the curve to those, so that a million
decode steps do not drown out the one long prompt of an hour ago.
"""

from collections import OrderedDict, deque
from math import log2, sqrt
from statistics import median
from typing import NamedTuple

from vllm_tracing.daemon.causes.step_curve import Observation, StepCurve, Work, fit_curve

_KEPT_OF_A_KIND, _MAX_KINDS = 8, 400
_ENOUGH_STEPS = 8
# A step is slow when it exceeds its expected time by this share, or by this many times the
# engine's usual error if that is more, and by this many seconds.
_SLOW_SHARE, _SLOW_ERRORS, _SLOW_SECONDS = 0.3, 6, 0.01
# With a larger median error than this in steps with a prefill, the curve explains too little to
# blame anyone. Steps that only decode are short and so noisier, and may be off by twice as much.
_WORST_ERROR = 0.25
# Slow steps in a row become the new normal after this long. Fast ones need only be this many.
_LASTING_SECONDS, _LASTING_STEPS = 30.0, 24
# No model's attention or context costs more, in tokens, than these say.
_ATTENTION_FOR_A_TOKEN, _CONTEXT_FOR_A_TOKEN = 2048, 64

TOO_FEW_STEPS, POOR_FIT = "too_few_steps", "poor_fit"
Kind = tuple[int, int, int, int]


class Sample(NamedTuple):
    work: Work
    seconds: float


class Expectation(NamedTuple):
    seconds: float
    is_slow: bool


class _Samples:
    """The latest steps of one kind."""

    __slots__ = ("_typical", "recent")

    def __init__(self) -> None:
        self.recent: deque[Sample] = deque(maxlen=_KEPT_OF_A_KIND)
        self._typical: Sample | None = None

    def add(self, sample: Sample) -> None:
        self.recent.append(sample)
        self._typical = None

    def typical(self) -> Sample:
        """Their mean without the longest quarter and shortest eighth, as noise mostly adds time."""
        if self._typical is None:
            ordered = sorted(self.recent, key=lambda sample: sample.seconds)
            kept = ordered[len(ordered) // 8 : len(ordered) - len(ordered) // 4]
            columns = zip(*(sample.work for sample in kept), strict=True)
            work = Work._make([sum(column) / len(kept) for column in columns])
            self._typical = Sample(work, sum(sample.seconds for sample in kept) / len(kept))
        return self._typical

    def rescale(self, factor: float) -> None:
        for work, seconds in list(self.recent):
            self.recent.popleft()
            self.add(Sample(work, seconds * factor))


def _kind_of(work: Work) -> Kind:
    sequences, tokens, attention, context, has_prefill = work
    if not has_prefill:
        return int(3 * log2(tokens + 1)), 0, int(3 * log2(context + 1024)), -1
    return (
        int(2 * log2(tokens + 1)),
        int(log2(sequences + 8)),
        int(1.5 * log2(context + 4096)),
        int(log2(attention + 100_000)),
    )


def _most_seconds(work: Work, known: Sample) -> float:
    """Twice the work never takes more than twice the time, whatever the device."""
    return known.seconds * max(1.0, *map(float.__truediv__, _sizes(work), _sizes(known.work)))


def _sizes(work: Work) -> tuple[float, float, float]:
    tokens = float(max(work.tokens, 1))
    return (
        tokens,
        tokens + work.attention / _ATTENTION_FOR_A_TOKEN,
        tokens + work.context / _CONTEXT_FOR_A_TOKEN,
    )


class StepModel:
    def __init__(self) -> None:
        self.curve = StepCurve()
        self.steps = 0
        self.error = 0.0  # The median relative error of recent steps.
        self.prefill_error = 0.0  # The same, of those that held a prefill.
        # While steps in a row are slow: for how many seconds, and how many times the expected.
        self.slow_for, self.slow_factor = 0.0, 1.0
        self._kinds: OrderedDict[Kind, _Samples] = OrderedDict()  # The latest seen comes last.
        self._recent: deque[Sample] = deque(maxlen=48)
        self._recent_prefills: deque[Sample] = deque(maxlen=48)
        self._run: deque[float] = deque(maxlen=256)  # Ratios of the slow or fast steps in a row.
        self._fitted_at = 0
        self._is_surprised = self._has_slowed = False

    @property
    def problem(self) -> str | None:
        """Why its figures should not be used to blame anyone, if so."""
        if self.steps < _ENOUGH_STEPS:
            return TOO_FEW_STEPS
        return POOR_FIT if max(self.error / 2, self.prefill_error) > _WORST_ERROR else None

    def seen(self) -> list[Work]:
        """The batches that the curve rests on."""
        return [sample.work for samples in self._kinds.values() for sample in samples.recent]

    def knows(self, work: Work) -> bool:
        """Whether it has several steps of this kind."""
        samples = self._kinds.get(_kind_of(work))
        return samples is not None and len(samples.recent) >= 3

    def expect(self, work: Work, seconds: float) -> Expectation:
        """What a step with this work should take, and whether `seconds` is well above that."""
        expected = self.curve.seconds(work)
        if not self.steps or not self._is_well_above(seconds, expected):
            return Expectation(expected, is_slow=False)
        if (samples := self._kinds.get(_kind_of(work))) is not None:
            # The curve can be wrong about a kind of batch. Its own steps then have the last word.
            typical = samples.typical()
            expected *= max(typical.seconds / (self.curve.seconds(typical.work) or 1), 1)
            return Expectation(expected, self._is_well_above(seconds, expected))
        if len(self._run) >= 3 and self._run[-1] > 1:
            return Expectation(expected, is_slow=True)  # The steps before it were all slow too.
        most = min(_most_seconds(work, known.typical()) for known in self._kinds.values())
        return Expectation(min(expected, most), self._is_well_above(seconds, most))

    def _is_well_above(self, seconds: float, expected: float) -> bool:
        share = max(_SLOW_SHARE, _SLOW_ERRORS * min(self.error, _WORST_ERROR))
        return seconds - expected > max(share * expected, _SLOW_SECONDS)

    def learn(self, work: Work, seconds: float) -> float | None:
        """Take a step in, unless it is slow. Returns the factor of a lasting change of speed."""
        expected, is_slow = self.expect(work, seconds)
        sample, kind = Sample(work, seconds), _kind_of(work)
        is_fast = self._is_fast(kind, seconds, expected)
        change = self._follow_speed(seconds, expected, is_slow=is_slow, is_fast=is_fast)
        if is_slow or is_fast or seconds <= 0:
            return change
        if kind not in self._kinds:
            self._forget_what_contradicts(sample)
            self._kinds[kind] = _Samples()
            self._is_surprised |= abs(seconds - expected) > 0.1 * seconds
            if len(self._kinds) > _MAX_KINDS:
                self._kinds.popitem(last=False)
        self._kinds[kind].add(sample)
        self._kinds.move_to_end(kind)
        (self._recent_prefills if work.has_prefill else self._recent).append(sample)
        self.steps += 1
        if self.steps - self._fitted_at >= min(self.steps // 4, 512):
            self._fit()
        return change

    def catch_up(self) -> None:
        """Fit now if a new kind of batch has shown the curve to be wrong."""
        if self._is_surprised:
            self._fit()

    def _forget_what_contradicts(self, sample: Sample) -> None:
        """The first steps had nothing to be compared with, and one of them may have been slow."""
        if self.steps > 1000:
            return
        for kind, samples in list(self._kinds.items()):
            work, seconds = samples.typical()
            # Threefold, since `sample` may be the one that is off, on a noisy device.
            if (
                len(samples.recent) < 3
                and seconds > 3 * _most_seconds(work, sample) + _SLOW_SECONDS
            ):
                del self._kinds[kind]
                for recent in (self._recent, self._recent_prefills):
                    for forgotten in samples.recent:
                        if forgotten in recent:
                            recent.remove(forgotten)
                self._is_surprised = True

    def _is_fast(self, kind: Kind, seconds: float, expected: float) -> bool:
        """As when a throttled card recovers. Learning these one by one would bend the curve."""
        if not self._has_slowed or not self._is_well_above(expected, seconds):
            return False
        samples = self._kinds.get(kind)
        return samples is None or self._is_well_above(samples.typical().seconds, seconds)

    def _follow_speed(
        self, seconds: float, expected: float, *, is_slow: bool, is_fast: bool
    ) -> float | None:
        run = self._run
        if not (expected and (is_slow or is_fast)) or (run and (run[-1] > 1) != is_slow):
            run.clear()
            self.slow_for, self.slow_factor = 0.0, 1.0
            return None
        run.append(seconds / expected)
        # Capped, so that one long freeze among a few slow steps makes no lasting change.
        self.slow_for += min(seconds, _LASTING_SECONDS / 8) * is_slow
        if len(run) < _LASTING_STEPS:
            return None
        factor = median(run)
        if is_slow:
            self.slow_factor = factor
            if self.slow_for < _LASTING_SECONDS:
                return None
        for samples in self._kinds.values():
            samples.rescale(factor)
        self._has_slowed = is_slow
        run.clear()
        self._recent.clear()
        self._recent_prefills.clear()
        self.slow_for, self.slow_factor = 0.0, 1.0
        self._fit()
        return factor

    def _fit(self) -> None:
        self._fitted_at, self._is_surprised = self.steps, False
        observations = []
        for samples in self._kinds.values():
            work, seconds = samples.typical()
            # What a prefill cost is measured against decode-only steps, so those must fit best.
            weight = sqrt(len(samples.recent)) * (1 if work.has_prefill else 2)
            observations.append(Observation(work, seconds, weight))
        self.curve = fit_curve(observations)
        # A second round in which the kinds that fit worst count less: a hiccup can be among them.
        errors = [self._error_of(seen.work, seen.seconds) for seen in observations]
        tolerated = max(3 * median(errors), 0.05)
        if max(errors) > tolerated:
            self.curve = fit_curve(
                [
                    seen._replace(weight=seen.weight * min(sqrt(tolerated / (error or 1e-9)), 1))
                    for seen, error in zip(observations, errors, strict=True)
                ]
            )
        self.error = self._median_error(self._recent or self._recent_prefills)
        self.prefill_error = self._median_error(self._recent_prefills)

    def _error_of(self, work: Work, seconds: float) -> float:
        return abs(self.curve.seconds(work) - seconds) / seconds

    def _median_error(self, samples: deque[Sample]) -> float:
        errors = sorted(self._error_of(work, seconds) for work, seconds in samples)
        return errors[(len(errors) - 1) // 2] if errors else 0.0
