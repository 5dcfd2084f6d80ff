"""An engine's recent slow steps: where they arose, and what they came and went with.

With no evidence for a run of slow steps, its timing may still point somewhere: it began in the
step that a request joined, and ended in the step that it left, with ordinary steps on both sides.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.daemon.causes.slow_steps import LATE, NO_CPU, Clue, Excess
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.schema.causes import SLOW_STEPS

_MOST_CLUES, _MOST_RUNS, _MOST_VISITS, _MOST_TRAITS = 2048, 16, 256, 1024
_LEAST_STEPS = 8  # Of a run.
_CALM_STEPS = 3  # So many ordinary steps end a run.
# Seconds. Any worker of a busy host is a little late now and then, so that needs more.
_LEAST_FOR_A_RANK, _LEAST_IF_ONLY_LATE = 0.025, 0.05


class Trait(NamedTuple):
    words: str  # They follow "requests with".
    is_a_name: bool = False  # Of an adapter, which may be another tenant's.


class Visit(NamedTuple):
    """A request's time among the running."""

    usage: RequestUsage
    start: int
    first_token: int
    end: int
    traits: set[Trait]


@dataclass(slots=True)
class _Run:
    start: int
    end: int
    follows_calm: bool
    steps: int = 0
    ends_in_calm: bool = False


class SlowStepLog:
    def __init__(self) -> None:
        self._clues: list[tuple[int, float, Clue]] = []  # A step's end, and the clue's seconds.
        self._runs: deque[_Run] = deque(maxlen=_MOST_RUNS)
        self._visits: deque[Visit] = deque(maxlen=_MOST_VISITS)
        self._harmless: set[Trait] = set()  # Those of requests that saw no run.
        self._calm_steps = self._last_end = 0

    def add(self, start: int, end: int, excess: Excess | None) -> None:
        """Every step, in order."""
        runs = self._runs
        is_open = bool(runs) and self._calm_steps < _CALM_STEPS and start <= self._last_end
        if start > self._last_end:
            self._calm_steps = 0  # An idle engine shows nothing.
        self._last_end = end
        if excess is not None and excess.clue is not None:
            self._clues.append((end, excess.by_cause()[excess.clue.cause], excess.clue))
            if len(self._clues) > _MOST_CLUES:
                del self._clues[: _MOST_CLUES // 2]
        if excess is None or not excess.unexplained:
            self._calm_steps += excess is None
            if is_open and self._calm_steps == _CALM_STEPS:
                runs[-1].ends_in_calm = True
            return
        if not is_open:
            if runs and runs[-1].steps < _LEAST_STEPS:
                runs.pop()
            runs.append(_Run(start, end, follows_calm=self._calm_steps >= _CALM_STEPS))
        runs[-1].end, runs[-1].steps, self._calm_steps = end, runs[-1].steps + 1, 0

    def clues_between(self, start: int, end: int, causes: Container[str]) -> dict[Clue, float]:
        """With the seconds of the steps that ended in the window."""
        seconds: dict[Clue, float] = defaultdict(float)
        first, last = (bisect_right(self._clues, t, key=lambda row: row[0]) for t in (start, end))
        for _, lost, clue in self._clues[first:last]:
            if clue.cause in causes:
                seconds[clue] += lost
        return seconds

    @property
    def has_runs(self) -> bool:
        return bool(self._runs) and self._runs[0].steps >= _LEAST_STEPS

    def visited(self, visit: Visit) -> None:
        if self._runs_between(visit.start, visit.end):
            self._visits.append(visit)
        elif len(self._harmless) < _MOST_TRAITS:
            self._harmless |= visit.traits

    def came_and_went_with(self, start: int, end: int) -> Trait | RequestUsage | None:
        """Of the longest run in the window. A trait must have done so in another run too."""
        run = max(self._runs_between(start, end), key=lambda run: run.steps, default=None)
        if run is None or not (found := self._at_both_ends(run)):
            return None
        if traits := {each for each in found if isinstance(each, Trait)} - self._harmless:
            elsewhere = [self._at_both_ends(other) for other in self._runs if other is not run]
            if repeated := [t for t in traits if any(t in other for other in elsewhere)]:
                return min(repeated)
        requests = [each for each in found if isinstance(each, RequestUsage)]
        return requests[0] if len(requests) == 1 else None

    def _runs_between(self, start: int, end: int) -> list[_Run]:
        runs = [run for run in self._runs if run.start < end and run.end > start]
        return [run for run in runs if run.steps >= _LEAST_STEPS]

    def _at_both_ends(self, run: _Run) -> set[Trait | RequestUsage]:
        if not (run.follows_calm and run.ends_in_calm):
            return set()
        slack = 1.5 * (run.end - run.start) / run.steps
        came = [v for v in self._visits if v.start - slack <= run.start <= v.first_token + slack]
        went = [v for v in self._visits if abs(v.end - run.end) <= slack]
        return _present_in(came) & _present_in(went)


def _present_in(visits: list[Visit]) -> set[Trait | RequestUsage]:
    return {visit.usage for visit in visits} | {trait for visit in visits for trait in visit.traits}


def main_clues(clues: Mapping[Clue, float]) -> dict[str, Clue]:
    """By cause, the one with most of that cause's time. The largest comes last."""
    totals: dict[str, float] = defaultdict(float)
    for clue, seconds in clues.items():
        totals[clue.cause] += seconds
    ranked = sorted(clues, key=clues.__getitem__)
    return {clue.cause: clue for clue in ranked if clues[clue] > totals[clue.cause] / 2}


def late_rank(clues: Mapping[Clue, float], times: Mapping[str, float]) -> int | None:
    """The worker behind most of what a request with this ledger lost to slow steps."""
    seconds: dict[int, float] = defaultdict(float)
    for clue, lost in clues.items():
        if clue.rank is not None and clue.engine is None:
            seconds[clue.rank] += min(lost, times[clue.cause])
    half = sum([times.get(cause, 0.0) for cause in SLOW_STEPS]) / 2
    for rank, lost in seconds.items():
        is_only_late = all(clue.cause in (LATE, NO_CPU) for clue in clues if clue.rank == rank)
        if lost > max(half, _LEAST_IF_ONLY_LATE if is_only_late else _LEAST_FOR_A_RANK):
            return rank
    return None
