"""How much load the recorded servers can take, and how many of them a load needs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.analysis.wording import count, duration, percent
from vllm_tracing.replay import search
from vllm_tracing.replay.experiment import FLAGS, REPLICAS, Candidate, Experiment
from vllm_tracing.replay.jobs import CannotReplay
from vllm_tracing.replay.prediction import Prediction, early_doubts, predict
from vllm_tracing.replay.process import OnProgress, RunJobs
from vllm_tracing.replay.search import Limit, Search
from vllm_tracing.replay.stretches import WAIT_WITHOUT_LIMIT

_PEAK_REPLAYS = 2.0
_FEW_MISSES = 5


class Sizing(NamedTuple):
    """Under one set of settings."""

    limit: Limit
    peak: Limit  # Of the busiest stretch. In a short file, the same.


@dataclass
class Capacity:
    check: Prediction
    load: float  # What the replicas are counted for.
    recorded: Sizing | None = None  # None with a doubt.
    lowest_shown: float = 0.0  # A point of the curve without an outcome attained less.
    tuned: Sizing | None = None
    both: tuple[Candidate, ...] = ()  # The recorded and the tuned settings, at one load.

    def replicas(self, max_load: float) -> int | None:
        servers = self.check.experiment.recorded[REPLICAS]
        return math.ceil(servers * self.load / max_load - 1e-9) if max_load else None

    def requests_a_second(self, load: float) -> float:
        """For one replica."""
        experiment = self.check.experiment
        return float(experiment.traffic.rate * load / experiment.recorded[REPLICAS])

    @property
    def tuned_flags(self) -> dict[str, int]:
        settings = self.tuned.limit.points[0].settings if self.tuned else {}
        recorded = self.check.experiment.recorded
        return {name: v for name, v in settings.items() if name in FLAGS and v != recorded[name]}


def refuse_early(experiment: Experiment) -> None:
    """Raises CannotReplay if no search could end in an answer."""
    if experiment.slo is None:
        raise CannotReplay(
            "Capacity needs limits, and the file has no one TRACE_VLLM_SLO. Give them, such as "
            "--slo ttft=1s,tpot=50ms."
        )
    if doubts := early_doubts(experiment):
        raise CannotReplay(" ".join([*doubts, "So nothing is recommended."]))
    kinds = {
        (s.settings.get("model"), s.settings.get("kv_role")) for s in experiment.traffic.servers
    }
    roles = {request.split_role for request in experiment.traffic.requests} - {None}
    if len(kinds) > 1 or len(roles) > 1:
        raise CannotReplay(
            "These servers have different models or roles, so they are no replicas of each other. "
            "Choose those of one kind with --where server=NAME."
        )


def find_capacity(
    experiment: Experiment,
    run: RunJobs,
    on_progress: OnProgress,
    *,
    attainment: float,
    load: float,
    tune: bool,
) -> Capacity:
    """Raises CannotReplay."""
    slo, notes = experiment.slo, []
    if slo and slo.ttft is None and slo.duration is None:
        waits = experiment.measured().latency.get("first_token")
        wait = max(WAIT_WITHOUT_LIMIT, 2 * waits.p50 if waits else 0)
        experiment.slo = slo._replace(ttft=wait)
        notes.append(f"TTFT gets a limit of {duration(wait)}, or the queue could grow without end.")
    is_long = len(experiment.stretches) > 1
    replays = search.CHECK_REPLAYS + search.SEARCH_REPLAYS + _PEAK_REPLAYS * is_long
    replays += search.TUNE_REPLAYS * tune
    check = predict(
        experiment,
        run,
        lambda share: on_progress(share and share * search.CHECK_REPLAYS / replays),
        attainment=attainment,
    )
    if check.doubts:
        return Capacity(check, load)
    searcher = Search(check, run, on_progress, replays)

    def sizing(limit: Limit) -> Sizing:
        if not is_long or not limit.best:
            return Sizing(limit, limit)
        changes, busiest = limit.best.changes, experiment.stretches[0]
        return Sizing(limit, searcher.highest_load(changes, limit.max_load, 1.15, only=busiest))

    limit = searcher.highest_load({})
    check.notes += [*notes, *_notes(check, limit, searcher.hold)]
    measured = check.measured.slo
    # Near the limit, a little error moves the attainment a lot. Far below it, something else did.
    if measured and limit.low > 1 and measured.attainment < attainment - 0.02:
        check.doubts.append(
            f"The replay finds room for more load, but only {percent(measured.attainment)} of the "
            "recorded requests met the SLO. What they lost is not replayed: `explain` names it."
        )
        return Capacity(check, load)
    found = Capacity(check, load, sizing(limit), searcher.lowest_shown)
    if tune and (better := searcher.tune(limit)):
        found.tuned = sizing(better)
        at = limit.max_load or better.max_load
        found.both = tuple(searcher.side_by_side([{}, found.tuned_flags], at))
    return found


def _notes(check: Prediction, limit: Limit, hold: float) -> list[str]:
    traffic, most_laps, notes = check.experiment.traffic, check.experiment.most_laps, []
    laps = hold * limit.max_load / traffic.seconds
    if min(laps, most_laps) > 1:
        notes.append("The traffic is repeated with new prompts, so that each load lasts.")
    if laps > 2 * most_laps:
        held = duration(hold * most_laps / laps)
        notes.append(f"The highest load was held for only {held}. Over longer, it may be too high.")
    least = limit.points[0]
    missed = 1 - least.outcome.slo.attainment if least.outcome and least.outcome.slo else 0
    if least.load < limit.max_load / 1.5 and missed > (1 - check.attainment) / 2:
        notes.append(
            f"Even at {least.load:g}x, {percent(missed)} of the requests miss. "
            "So a slightly looser SLO would change the answer a lot."
        )
    if len(traffic.requests) * max(1 - check.attainment, 0.001) < _FEW_MISSES:
        notes.append(
            f"With only {count(len(traffic.requests), 'request')}, a few decide the answer. "
            "A longer recording is surer."
        )
    return notes
