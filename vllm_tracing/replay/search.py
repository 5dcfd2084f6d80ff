"""Searches for the highest load that meets the SLO, and for settings that raise it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from vllm_tracing.replay.experiment import LOAD, Changes
from vllm_tracing.replay.outcomes import Outcome
from vllm_tracing.replay.prediction import Prediction
from vllm_tracing.replay.stretches import longest_wait
from vllm_tracing.replay.traffic import Traffic

LEAST_LOAD, MOST_LOAD = 0.01, 1000.0
_PRECISION = 1.035
# A load is held for long enough that a queue which keeps growing passes the limits.
_HOLD_SECONDS, _HOLD_DURATIONS, _HOLD_LIMITS = 60.0, 8, 15
# Other settings must carry this much more load to be worth a restart.
_WORTH_IT, _NEXT_HEAT, _MOST_CHANGES = 1.05, 1.15, 3
# The device may be this much faster or slower than its model: at the least, and more if the steps
# are outside those seen, or if stretches stand for the file.
_LEAST_DOUBT, _EXTRAPOLATION_DOUBT, _SAMPLING_DOUBT = 0.04, 0.04, 0.04


class Limit(NamedTuple):
    """The result of one search."""

    changes: Changes
    points: list[Outcome]  # In order of load.
    best: Outcome | None  # None if the least load fails.
    beyond: Outcome | None  # The first that fails. None if the most load does not.
    low: float
    high: float
    busiest: "Limit | None" = None  # The same for the busiest stretch of a long file.

    @property
    def peak(self) -> "Limit":
        return self.busiest or self

    @property
    def max_load(self) -> float:
        return self.best.load if self.best else 0.0

    def gives_way(self) -> tuple[str, str] | None:
        """The limit and cause whose misses grow most from the least load to the first failure."""
        calm = self.points[0].shares_missed if self.best else {}
        shares = self.beyond.shares_missed if self.beyond else {}
        return max(shares, key=lambda key: shares[key] - calm.get(key, 0.0), default=None)


class Search:
    def __init__(self, check: Prediction) -> None:
        experiment = self._experiment = check.experiment
        self._attainment, wait = experiment.attainment, longest_wait(experiment.slo)
        mean = fmean(request.seconds for request in experiment.traffic.requests)
        self.hold = max(_HOLD_SECONDS, _HOLD_DURATIONS * mean, _HOLD_LIMITS * wait)
        # The curve goes a little past the target. A point of it without figures attained less.
        self.lowest_shown = max(min(0.75, 1 - 3 * (1 - self._attainment)), 0.0)
        self._doubt = max(_LEAST_DOUBT, abs(check.error("duration", "p50") or 0))
        self._doubt += _SAMPLING_DOUBT * (len(experiment.stretches) > 1)

    def at_load(
        self,
        settings: Sequence[Changes],
        load: float,
        least: float = 0.0,
        only: Traffic | None = None,
    ) -> list[Outcome]:
        """Each is given up once it cannot attain `least`."""
        candidates = [each | {LOAD: float(f"{load:.3g}")} for each in settings]
        give_up_at = 1 - least if least else math.inf
        return self._experiment.replay(candidates, hold=self.hold, give_up_at=give_up_at, only=only)

    def highest_load(
        self, changes: Changes, start: float = 1.0, step: float = 2.0, only: Traffic | None = None
    ) -> Limit:
        """Steps up or down from `start` until the answer changes, and then bisects."""
        points: dict[float, Outcome] = {}
        best = beyond = None
        load: float | None = start
        while load is not None:
            [point] = self.at_load([changes], load, self.lowest_shown, only)
            points[point.load] = point
            best, beyond = (point, beyond) if point.meets(self._attainment) else (best, point)
            load = _next_load(best.load if best else None, beyond.load if beyond else None, step)
            step = step**1.5 if len(points) > 1 else step
        if beyond and not beyond.slo:  # What gives way is only seen in a whole run.
            [beyond] = self.at_load([changes], beyond.load, only=only)
            points[beyond.load] = beyond
        curve = [points[each] for each in sorted(points)]
        low, high = self._range(curve, best) if best else (0.0, 0.0)
        return Limit(changes, curve, best, beyond, low, high)

    def with_peak(self, limit: Limit) -> Limit:
        busiest, *others = self._experiment.stretches
        if not others or not limit.best:
            return limit
        peak = self.highest_load(limit.changes, limit.max_load, _NEXT_HEAT, busiest)
        return limit._replace(busiest=peak)

    def tune(self, recorded: Limit) -> Limit | None:
        """Changes one setting at a time, for as long as that helps. None if nothing does."""
        limit = recorded
        for _ in range(_MOST_CHANGES):
            rivals = [
                limit.changes | each for each in _neighbours(limit.beyond or limit.points[-1])
            ]
            load, leader = max(limit.max_load * _WORTH_IT, 0.25 * (not limit.best)), None
            # The load rises until at most one of them is left.
            while rivals and load <= MOST_LOAD:
                tried = self.at_load(rivals, load, self._attainment)
                passed = [each for each in tried if each.meets(self._attainment)]
                leader = min(passed, key=lambda each: each.strain, default=leader)
                rivals = [_flags_of(each) for each in passed] if len(passed) > 1 else []
                load *= _NEXT_HEAT
            if leader is None:
                break
            limit = self.highest_load(_flags_of(leader), leader.load, _NEXT_HEAT)
        return limit if limit.changes else None

    def _range(self, points: Sequence[Outcome], best: Outcome) -> tuple[float, float]:
        """A device that is f times slower is this one at f times the load, with every time f times
        as long. So its highest load is L / f, where the strain at L is 1 / f.
        """
        slower = 1 + self._doubt + _EXTRAPOLATION_DOUBT * bool(best.extrapolation)
        curve = [(point.load, point.strain) for point in points]
        low, high = (_load_at(curve, 1 / f) / f for f in (slower, 1 / slower))
        return min(low, best.load), max(high, best.load)


def _next_load(passes: float | None, fails: float | None, step: float) -> float | None:
    if passes and fails:
        return math.sqrt(passes * fails) if fails > passes * _PRECISION else None
    if passes:
        return min(passes * step, MOST_LOAD) if passes < MOST_LOAD else None
    return max(fails / step, LEAST_LOAD) if fails and fails > LEAST_LOAD else None


def _load_at(curve: Sequence[tuple[float, float]], strain: float) -> float:
    """Where the curve first reaches that strain, between its points. No load is no strain."""
    for (left, below), (right, above) in itertools.pairwise([(0.0, 0.0), *curve]):
        if above >= strain:
            share = (strain - below) / (above - below) if above < math.inf else 0.5
            return left + share * (right - left)
    return curve[-1][0]


def _flags_of(candidate: Outcome) -> Changes:
    return {name: value for name, value in candidate.changes.items() if name != LOAD}


def _neighbours(at: Outcome) -> Iterator[Changes]:
    """Only what a flag gives for free: no larger cache."""
    budget, seqs = at.settings["max_num_batched_tokens"], at.settings["max_num_seqs"]
    threshold, running = at.settings["long_prefill_token_threshold"], at.most_sequences
    values = {
        "max_num_batched_tokens": [
            each
            for each in (budget // 4, budget // 2, budget * 2, budget * 4)
            if max(seqs, 64) <= each <= max(budget, 16384)
        ],
        "max_num_seqs": [
            each
            for each in (running * 3 // 4, *((seqs * 2, seqs * 4) if running >= seqs else ()))
            if 1 <= each <= budget
        ],
        "long_prefill_token_threshold": {0, budget // 4, budget // 2} - {threshold},
    }
    return ({name: value} for name, own in values.items() for value in own)
