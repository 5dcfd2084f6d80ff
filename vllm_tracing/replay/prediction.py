"""Checks the replay against the recording, and says how far to trust what follows from it."""

import bisect
import math
from collections.abc import Iterator, Sequence
from itertools import product

from vllm_tracing.analysis.attainment import MEASURE_OF
from vllm_tracing.analysis.model import Request
from vllm_tracing.analysis.notes import SIMULATED_NOTE
from vllm_tracing.analysis.wording import clock, count, duration
from vllm_tracing.replay import process, recording
from vllm_tracing.replay.experiment import FLAGS, REPLICAS, Changes, Experiment
from vllm_tracing.replay.goals import NAMES, RANKS, Goal
from vllm_tracing.replay.jobs import CannotReplay
from vllm_tracing.replay.outcomes import Outcome
from vllm_tracing.replay.traffic import BY_PREFIX, SUCCESSES, cores_of

Figure = tuple[str, str]  # A measure and a rank.
MOST_ERROR = 0.2
# An error is negligible below this many seconds, or this share of the measure's limit.
_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE = 0.002, 0.05
_FIGURES = list(product(("first_token", "token_gap", "duration"), ("p50", "p99")))
# An SLO is decided before the last percent, which one hiccup of the host can move.
_SLO_FIGURES = list(product(("first_token", "per_token", "duration"), ("p50", "p90")))


class Prediction:
    def __init__(
        self, experiment: Experiment, candidates: Sequence[Changes] = (), goals: Sequence[Goal] = ()
    ) -> None:
        """Replays the recorded settings and the candidates. Raises CannotReplay."""
        self.experiment, self.goals = experiment, goals
        self.replay, *self.candidates = experiment.replay([None, *candidates])
        if refusal := self.replay.refusal:
            raise CannotReplay(f"The recorded settings cannot be replayed. {refusal}")
        self.measured = experiment.measured()
        shown = {*(_SLO_FIGURES if experiment.slo else _FIGURES), *(goal[:2] for goal in goals)}
        # Those in the table. The replay must match each.
        self.figures: list[Figure] = [each for each in product(NAMES, RANKS) if each in shown]
        # With any doubt, nothing is recommended.
        self.doubts = [*early_doubts(experiment), *_mismatches(self)]
        self.notes = list(_notes(experiment, candidates))

    def error(self, measure: str, rank: str) -> float | None:
        """Of the replay of the recorded settings, as a share of what was measured."""
        true, replayed = self.measured.seconds(measure, rank), self.replay.seconds(measure, rank)
        return replayed / true - 1 if true and replayed is not None else None

    def meets_goal(self, outcome: Outcome) -> bool | None:
        """None without a goal or an SLO, or with a doubt."""
        experiment, goals = self.experiment, self.goals
        if self.doubts or not (goals or experiment.slo):
            return None
        times = ((outcome.seconds(measure, rank), most) for measure, rank, most in goals)
        meets_slo = not experiment.slo or outcome.meets(experiment.attainment)
        return meets_slo and all(time is not None and time <= most for time, most in times)


def early_doubts(experiment: Experiment) -> list[str]:
    """Those that need no replay."""
    doubts = list(recording.missing_traffic(experiment.traffic, experiment.everything))
    for problem in filter(None, (engine.problem for engine in experiment.engines.values())):
        doubts.append(f"The recorded step model is unreliable ({problem.replace('_', ' ')}).")
    if not any(request.outcome in SUCCESSES for request in experiment.traffic.requests):
        doubts.append("No request succeeded, so there is nothing to check the replay against.")
    return list(dict.fromkeys(doubts))


def _mismatches(found: Prediction) -> Iterator[str]:
    slo, misses = found.experiment.slo, []
    limits = {MEASURE_OF[name]: limit for name, limit in slo.limits.items()} if slo else {}
    for measure, rank in found.figures:
        true, replayed = found.measured.seconds(measure, rank), found.replay.seconds(measure, rank)
        # An SLO that says nothing of TTFT is not decided by its milliseconds.
        limit = limits.get(
            measure, limits.get("duration", math.inf) if measure == "first_token" else 0
        )
        negligible = max(_NEGLIGIBLE_SHARE * limit if slo else 0, _NEGLIGIBLE_SECONDS)
        if true and replayed and abs(replayed - true) > max(MOST_ERROR * true, negligible):
            misses.append(f"{rank} {NAMES[measure]} is {duration(replayed)}, not {duration(true)}")
    if misses:
        yield (
            f"The replay of the recorded settings is off by over {MOST_ERROR:.0%}: "
            f"{'; '.join(misses)}. Freezes and changes of speed are not replayed: if "
            "`explain` finds any, choose a period without them."
        )


def _notes(experiment: Experiment, candidates: Sequence[Changes]) -> Iterator[str]:
    traffic, engines = experiment.traffic, experiment.engines
    if experiment.everything.simulated:
        yield SIMULATED_NOTE
    release = process.installed_release()
    if others := {server.version for server in traffic.servers} - {release, None}:
        made_by = " and ".join(sorted(map(str, others)))
        yield f"The file is from vLLM {made_by}, and the replay ran on {release}."
    if len(experiment.stretches) > 1:
        yield _stretches_note(experiment)
    if len(engines) > 1:
        yield f"Each of the {len(engines)} engines is replayed with the requests that it got."
    if any(request.split_role for request in traffic.requests):
        yield "Each node's half of a split request counts by itself. Clients wait for both."
    if len({tuple(map(each.settings.get, FLAGS[:3])) for each in engines.values()}) > 1:
        yield "The servers' settings differ, and the first's are shown. See --where server=NAME."
    if any(REPLICAS in each for each in candidates):
        yield (
            "A request goes to the replica that has its longest prefix, unless that one is ahead "
            "of the others."
            if experiment.routing == BY_PREFIX
            else "Requests go to the replicas in turn, so each has to compute a shared prefix for "
            "itself, and a chat's next turn may land elsewhere. See --routing prefix."
        )
    if any(core.external_cached_tokens for core in cores_of(traffic.requests)):
        yield "The KV connector loads what it loaded, as fast as it did, whatever the load."
    if traffic.left_out:
        yield f"The predictions leave out {count(traffic.left_out, 'request')} beside these."
    if cut_short := sum(request.outcome not in SUCCESSES for request in traffic.requests):
        yield f"The percentiles leave out {count(cut_short, 'request')} that ended early."
    yield from experiment.left_out
    if _seems_closed_loop(traffic.requests):
        yield (
            "Most requests were sent just as another ended, as by a benchmark with a fixed "
            "concurrency. The replay keeps their times, where that client would speed up or slow "
            "down with the server."
        )


def _stretches_note(experiment: Experiment) -> str:
    traffic, words = experiment.traffic, list[str]()
    for each in experiment.stretches:
        since = clock(each.start_ns, with_date=traffic.seconds > 12 * 3600)
        where = f" on {each.servers[0].name}" if len(traffic.servers) > 1 else ""
        weight = f" for {each.weight} like it" if words else ", the busiest"
        words.append(f"{since} to {clock(each.requests[-1].start_ns)}{where}{weight}")
    return f"These stretches stand for the file: {'; '.join(words)}. --whole replays all of it."


def _seems_closed_loop(requests: Sequence[Request]) -> bool:
    """Whether most requests were sent as another ended, as by a client with fixed concurrency."""
    ends = sorted(request.end_ns for request in requests)
    later = [request.start_ns for request in requests if request.start_ns > ends[0]]

    def share_after_an_end(shift_ns: int) -> float:
        times = [start + shift_ns for start in later]
        near = [time - ends[bisect.bisect(ends, time) - 1] < 20_000_000 for time in times]
        return sum(near) / len(near)

    # On a busy server some request has always just ended, so compare with other moments.
    return len(later) >= 20 and share_after_an_end(0) > share_after_an_end(137_000_000) + 0.4
