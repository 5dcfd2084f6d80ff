"""How much load the recorded servers can take, and how many of them a load needs."""

import math
from collections.abc import Iterator

from vllm_tracing.analysis.wording import count, duration, percent
from vllm_tracing.replay.experiment import FLAGS, REPLICAS, Experiment
from vllm_tracing.replay.jobs import CannotReplay
from vllm_tracing.replay.outcomes import Outcome
from vllm_tracing.replay.prediction import Prediction, early_doubts
from vllm_tracing.replay.search import Limit, Search
from vllm_tracing.replay.stretches import WAIT_WITHOUT_LIMIT

# About how many replays of all stretches each part takes, for the estimate of the time left.
_SEARCH_REPLAYS, _PEAK_REPLAYS, _TUNE_REPLAYS = 8.5, 2.0, 22.0
_FEW_MISSES = 5


class Capacity:
    def __init__(self, experiment: Experiment, load: float = 1.0, *, tune: bool = False) -> None:
        """The replicas are counted for `load`. Raises CannotReplay."""
        self.experiment, self.load = experiment, load
        self.recorded: Limit | None = None  # None with a doubt.
        self.tuned: Limit | None = None
        self.both: list[Outcome] = []  # The recorded and the tuned settings, at one load.
        _refuse_early(experiment)
        notes = _limit_the_wait(experiment)
        more = _PEAK_REPLAYS * (len(experiment.stretches) > 1) + _TUNE_REPLAYS * tune
        experiment.expected_replays = _SEARCH_REPLAYS + more
        check = self.check = Prediction(experiment)
        search = self.search = Search(check)
        if check.doubts:
            return
        limit = search.highest_load({})
        check.notes += [*notes, *_notes(experiment, limit, search.hold)]
        measured = check.measured.slo
        # Near the limit, a little error moves the attainment a lot. Far below, something else did.
        if measured and limit.low > 1 and measured.attainment < experiment.attainment - 0.02:
            check.doubts.append(
                f"The replay finds room for more load, but only {percent(measured.attainment)} of "
                "the recorded requests met the SLO. What they lost is not replayed: `explain` "
                "names it."
            )
            return
        self.recorded = search.with_peak(limit)
        if tune and (better := search.tune(limit)):
            self.tuned = search.with_peak(better)
            self.both = search.at_load([{}, self.tuned_flags], limit.max_load or better.max_load)

    def replicas(self, max_load: float) -> int | None:
        servers = self.experiment.recorded[REPLICAS]
        return math.ceil(servers * self.load / max_load - 1e-9) if max_load else None

    def requests_a_second(self, load: float) -> float:
        """For one replica."""
        return float(self.experiment.traffic.rate * load / self.experiment.recorded[REPLICAS])

    @property
    def tuned_flags(self) -> dict[str, int]:
        changes, recorded = self.tuned.changes if self.tuned else {}, self.experiment.recorded
        return {n: changes[n] for n in FLAGS if changes.get(n, recorded[n]) != recorded[n]}


def _refuse_early(experiment: Experiment) -> None:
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


def _limit_the_wait(experiment: Experiment) -> list[str]:
    """Returns a note if the SLO needed that."""
    slo = experiment.slo
    if not slo or slo.ttft or slo.duration:
        return []
    wait = max(WAIT_WITHOUT_LIMIT, 2 * (experiment.measured().seconds("first_token", "p50") or 0))
    experiment.slo = slo._replace(ttft=wait)
    return [f"TTFT gets a limit of {duration(wait)}, or the queue could grow without end."]


def _notes(experiment: Experiment, limit: Limit, hold: float) -> Iterator[str]:
    traffic, most_laps = experiment.traffic, experiment.most_laps
    laps = hold * limit.max_load / traffic.seconds
    if min(laps, most_laps) > 1:
        yield "The traffic is repeated with new prompts, so that each load lasts."
    if laps > 2 * most_laps:
        held = duration(hold * most_laps / laps)
        yield f"The highest load was held for only {held}. Over longer, it may be too high."
    least, may_miss = limit.points[0], 1 - experiment.attainment
    missed = 1 - least.slo.attainment if least.slo else 0
    if least.load < limit.max_load / 1.5 and missed > may_miss / 2:
        yield (
            f"Even at {least.load:g}x, {percent(missed)} of the requests miss. "
            "So a slightly looser SLO would change the answer a lot."
        )
    if len(traffic.requests) * max(may_miss, 0.001) < _FEW_MISSES:
        yield (
            f"With only {count(len(traffic.requests), 'request')}, a few decide the answer. "
            "A longer recording is surer."
        )
