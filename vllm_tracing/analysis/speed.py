"""How long steps take at equal work: against an engine's own past, its peers, or an old release.

A step's time is close to a sum of terms in its work. So that sum is fitted to some seconds of the
timeline, and other seconds are priced by it.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from vllm_tracing.analysis.model import Timeline
from vllm_tracing.analysis.table import Column

# For a mean step, each size and the difference in it that no device would notice.
_SIZES = {"prefills": 0.01, "sequences": 0.3, "tokens": 2, "attention": 5000, "context": 500}
_ENOUGH_SECONDS, _FIRST_SECONDS, _MOST_SECONDS = 8, 20, 1500
# Work up to this many standard deviations from the known counts as known. For each one beyond,
# its price is doubted by this share.
_NEAR, _DOUBT = 4, 0.02
_STILL_NORMAL = 1.12


class WorkSeries(NamedTuple):
    """A row for each second. Times and sizes are those of its mean step."""

    start_ns: Column
    steps: Column
    time: Column
    sizes: Column

    def rows(self, chosen: Column | slice) -> "WorkSeries":
        return WorkSeries(*(column[chosen] for column in self))


class Factor(NamedTuple):
    """How many times as long. Chance, or unlike work, could have made up a factor of `margin`."""

    value: float
    margin: float


def work_of(timelines: Iterable[Timeline]) -> WorkSeries:
    """Empty for files of format 2, which lack these series."""
    seconds = [s for each in timelines for s in each.seconds if s.work_steps and s.work_time > 0.02]
    get = attrgetter(*(f"work_{name}" for name in ("steps", "time", *_SIZES)))
    sums = np.array(list(map(get, seconds)), float).reshape(-1, 2 + len(_SIZES))
    means, starts = sums / sums[:, :1], np.array([second.start_ns for second in seconds], np.int64)
    return WorkSeries(starts, sums[:, 0], means[:, 1], means[:, 2:])


def pooled(works: Sequence[WorkSeries]) -> WorkSeries:
    return WorkSeries(*map(np.concatenate, zip(*works, strict=True)))


def median(values: Column) -> float:
    """numpy's own takes several times as long for a few values, and imports more of numpy."""
    ordered = np.sort(values)
    return float(ordered[(ordered.size - 1) // 2] + ordered[ordered.size // 2]) / 2


def _spread(values: Column) -> float:
    """A standard deviation that outliers do not move."""
    return 1.48 * median(abs(values - median(values)))


class _Prices:
    def __init__(self, known: WorkSeries) -> None:
        kept = known = known.rows(slice(None, None, known.time.size // _MOST_SECONDS + 1))
        # The second and third fits leave out the seconds that the one before found odd.
        for _ in range(3):
            self._fit(kept)
            errors = np.log(self.ratios(known))
            kept = known.rows(abs(errors - median(errors)) <= max(2.5 * _spread(errors), 0.03))
        self._level = float(np.exp(median(errors)))

    def _fit(self, known: WorkSeries) -> None:
        both = np.column_stack([known.time, known.sizes])
        self._mean = np.average(both, axis=0, weights=known.steps)
        covariance = np.cov(both.T, aweights=known.steps, ddof=0)
        # A size that hardly varied gets no slope, and work that differs in it counts as far.
        least = np.maximum(0.03 * self._mean[1:], list(_SIZES.values()))
        self._inverse = np.linalg.inv(covariance[1:, 1:] + np.diag(least**2))
        self._slopes = self._inverse @ covariance[1:, 0]
        self._shortest, self._level = known.time.min(), 1.0

    def ratios(self, work: WorkSeries) -> Column:
        prices = self._mean[0] + (work.sizes - self._mean[1:]) @ self._slopes
        ratios: Column = work.time / np.maximum(prices, 0.9 * self._shortest) / self._level
        return ratios

    def doubts(self, work: WorkSeries) -> Column:
        offsets = work.sizes - self._mean[1:]
        distances = np.sqrt(((offsets @ self._inverse) * offsets).sum(axis=1))
        doubts: Column = 1 + _DOUBT * np.maximum(distances - _NEAR, 0)
        return doubts


def factor_of(work: WorkSeries, known: WorkSeries) -> Factor | None:
    """By the seconds whose work is nearest to the known. None if either has too few."""
    if min(work.time.size, known.time.size) < _ENOUGH_SECONDS:
        return None
    prices = _Prices(known)
    doubts = prices.doubts(work)
    doubt = max(np.sort(doubts)[max(doubts.size // 4, _ENOUGH_SECONDS - 1)], 1.01)
    ratios, own = np.log(prices.ratios(work.rows(doubts <= doubt))), np.log(prices.ratios(known))
    # Three standard errors of a median, where neighbouring seconds count as one.
    noise = 3 * 1.25 * np.sqrt(sum(2 * _spread(each) ** 2 / each.size for each in (ratios, own)))
    return Factor(float(np.exp(median(ratios))), float(doubt * np.exp(noise)))


def against_its_past(work: WorkSeries) -> tuple[Column, Column]:
    """Each second's factor, and the doubt in it. Slow seconds never become what is normal."""
    factors, doubts, start = np.ones(work.time.size), np.ones(work.time.size), _FIRST_SECONDS
    while start < work.time.size:
        prices = _Prices(work.rows(np.flatnonzero(factors[:start] < _STILL_NORMAL)))
        part = slice(start, start := start + max(start // 2, 10))
        factors[part], doubts[part] = prices.ratios(work.rows(part)), prices.doubts(work.rows(part))
    return factors, doubts
