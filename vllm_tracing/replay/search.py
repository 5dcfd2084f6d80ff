"""Searches for the highest load that meets the SLO, and for settings that raise it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vllm_tracing.replay.experiment import LOAD, Candidate
from vllm_tracing.replay.prediction import Prediction
from vllm_tracing.replay.process import OnProgress, RunJobs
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
# About how many replays of all stretches each part takes, for the estimate of the time left.
CHECK_REPLAYS, SEARCH_REPLAYS, TUNE_REPLAYS = 1.5, 7.0, 22.0


class Limit(NamedTuple):
    """The result of one search."""

    points: list[Candidate]  # In order of load.
    best: Candidate | None  # None if the least load fails.
    beyond: Candidate | None  # The first that fails. None if the most load does not.
    low: float
    high: float

    @property
    def max_load(self) -> float:
        return self.best.load if self.best else 0.0

    def gives_way(self) -> tuple[str, str] | None:
        """The limit and cause whose misses grow most from the least load to the first failure."""
        calm = _shares_missed(self.points[0]) if self.best else {}
        shares = _shares_missed(self.beyond) if self.beyond else {}
        return max(shares, key=lambda key: shares[key] - calm.get(key, 0.0), default=None)


def _shares_missed(point: Candidate) -> dict[tuple[str, str], float]:
    slo = point.outcome and point.outcome.slo
    misses = slo.misses.items() if slo else ()
    return {
        (limit, cause): n / len(slo.strain)
        for limit, own in misses
        for cause, n in own.items()
        if slo
    }


class Search:
    def __init__(self, check: Prediction, run: RunJobs, on_progress: OnProgress, replays: float):
        """`replays` is how many are expected in all."""
        self._check, self._experiment, self._run = check, check.experiment, run
        self._on_progress, self._expected, self._replays = on_progress, replays, CHECK_REPLAYS
        self._attainment, wait = check.attainment, longest_wait(check.experiment.slo)
        mean = fmean(request.seconds for request in self._experiment.traffic.requests)
        self.hold = max(_HOLD_SECONDS, _HOLD_DURATIONS * mean, _HOLD_LIMITS * wait)
        # The curve goes a little past the target.
        self.lowest_shown = max(min(0.75, 1 - 3 * (1 - self._attainment)), 0.0)

    def highest_load(
        self,
        changes: Mapping[str, Any],
        start: float = 1.0,
        step: float = 2.0,
        only: Traffic | None = None,
    ) -> Limit:
        """Steps up or down from `start` until the answer changes, and then bisects."""
        points: list[Candidate] = []
        best = beyond = None
        load: float | None = start
        while load is not None:
            [point] = self._try([changes], load, give_up_at=1 - self.lowest_shown, only=only)
            points.append(point)
            best, beyond = (point, beyond) if point.meets(self._attainment) else (best, point)
            load = _next_load(best.load if best else None, beyond.load if beyond else None, step)
            step = step**1.5 if len(points) > 1 else step
        if beyond and not beyond.outcome:  # What gives way is only seen in a whole run.
            self._evaluate([beyond], math.inf, only)
        points.sort(key=lambda point: point.load)
        found = Limit(points, best, beyond, 0.0, 0.0)
        return self._with_range(found) if best else found

    def tune(self, recorded: Limit) -> Limit | None:
        """Changes one setting at a time, for as long as that helps. None if nothing does."""
        limit, changes = recorded, dict[str, Any]()
        for _ in range(_MOST_CHANGES):
            at = limit.beyond or limit.points[-1]
            rivals = [changes | each for each in _neighbours(at)]
            load, leader = max(limit.max_load * _WORTH_IT, 0.25 * (not limit.best)), None
            # The load rises until at most one of them is left.
            while rivals and load <= MOST_LOAD:
                tried = self._try(rivals, load, give_up_at=1 - self._attainment)
                passed = [each for each in tried if each.meets(self._attainment)]
                leader = min(passed, key=self._strain, default=leader)
                rivals = [_flags_of(each) for each in passed] if len(passed) > 1 else []
                load *= _NEXT_HEAT
            if leader is None:
                break
            changes = _flags_of(leader)
            limit = self.highest_load(changes, leader.load, _NEXT_HEAT)
        return limit if changes else None

    def side_by_side(self, settings: Sequence[Mapping[str, Any]], load: float) -> list[Candidate]:
        return self._try(settings, load, give_up_at=math.inf)

    def _try(
        self,
        settings: Sequence[Mapping[str, Any]],
        load: float,
        *,
        give_up_at: float,
        only: Traffic | None = None,
    ) -> list[Candidate]:
        rounded = {LOAD: float(f"{load:.3g}")}
        tried = [
            self._experiment.candidate({**each, **rounded}, hold=self.hold) for each in settings
        ]
        self._evaluate(tried, give_up_at, only)
        return tried

    def _evaluate(
        self, candidates: Sequence[Candidate], give_up_at: float, only: Traffic | None
    ) -> None:
        # One stretch keeps only one core busy.
        done, size = self._replays, len(candidates) * (0.4 if only else 1)
        self._replays += size
        self._expected = max(self._expected, self._replays + 0.5)
        self._experiment.evaluate(
            self._run,
            candidates,
            lambda share: self._on_progress((done + size * (share or 0)) / self._expected),
            give_up_at=give_up_at,
            only=only,
        )

    def _strain(self, point: Candidate) -> float:
        slo = point.outcome and point.outcome.slo
        return slo.strain_at(self._attainment) if slo else math.inf

    def _with_range(self, limit: Limit) -> Limit:
        """A device that is f times slower is this one at f times the load, with every time f times
        as long. So its highest load is L / f, where the strain at L is 1 / f.
        """
        doubt = max(_LEAST_DOUBT, abs(self._check.error("duration", "p50") or 0))
        doubt += _EXTRAPOLATION_DOUBT * bool(limit.best and limit.best.extrapolation)
        doubt += _SAMPLING_DOUBT * (len(self._experiment.stretches) > 1)
        curve = [(point.load, self._strain(point)) for point in limit.points]
        low, high = (_load_at(curve, 1 / f) / f for f in (1 + doubt, 1 / (1 + doubt)))
        return limit._replace(low=min(low, limit.max_load), high=max(high, limit.max_load))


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


def _flags_of(candidate: Candidate) -> dict[str, Any]:
    return {name: value for name, value in candidate.changes.items() if name != LOAD}


def _neighbours(at: Candidate) -> Iterator[dict[str, Any]]:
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
