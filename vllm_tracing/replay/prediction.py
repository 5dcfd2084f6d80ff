"""Replays the recorded settings and each candidate, and decides how far to trust the result."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.selection import split_by_time
from vllm_tracing.analysis.wording import duration
from vllm_tracing.replay import outcomes, recording
from vllm_tracing.replay.goals import NAMES, Goal
from vllm_tracing.replay.jobs import CannotReplay, Job, Result
from vllm_tracing.replay.outcomes import Outcome, Replayed
from vllm_tracing.replay.recording import RecordedEngine
from vllm_tracing.replay.traffic import Engine, Traffic, seems_closed_loop

LOAD = "load"
VARIED = (
    "max_num_batched_tokens",
    "max_num_seqs",
    "long_prefill_token_threshold",
    "num_gpu_blocks_override",
    "enable_prefix_caching",
    LOAD,
)
# The figures in the table. The replay of the recorded settings must match each, and each goal's.
SHOWN = [(m, rank) for m in ("first_token", "token_gap", "duration") for rank in ("p50", "p99")]
MOST_ERROR, _NEGLIGIBLE_SECONDS = 0.2, 0.002
MOST_CANDIDATES = 64
# A candidate is marked if this share of its time is in steps this far outside those seen.
_OUTSIDE_SHARE, _OUTSIDE_FACTOR = 0.02, 1.25
_WORK = {
    "tokens": "tokens",
    "sequences": "requests",
    "context": "tokens of context",
    "attention": "query-key pairs",
}


class Times(NamedTuple):
    """A value as a multiple of the recorded one."""

    factor: float


@dataclass
class Candidate:
    changes: dict[str, Any]
    settings: dict[str, Any]  # All that can be varied.
    outcome: Outcome | None = None
    refusal: str | None = None
    extrapolation: str | None = None
    meets_goals: bool | None = None  # None without a goal, or with a doubt.


@dataclass
class Prediction:
    traffic: Traffic
    measured: Outcome
    replay: Candidate  # Of the recorded settings.
    candidates: list[Candidate]
    goals: Sequence[Goal]
    doubts: list[str] = field(default_factory=list)  # With any, nothing is recommended.
    notes: list[str] = field(default_factory=list)

    def error(self, measure: str, rank: str) -> float | None:
        """Of the replay of the recorded settings, as a share of what was measured."""
        true, replayed = self.values(measure, rank)
        return replayed / true - 1 if true and replayed is not None else None

    def values(self, measure: str, rank: str) -> list[float | None]:
        rows = self.measured, self.replay.outcome
        return [getattr(row and row.latency.get(measure), rank, None) for row in rows]


class Experiment:
    """Each combination of `choices` is a candidate. Run `jobs`, then call `conclude`.

    Both steps raise CannotReplay, and the first also BadSelection.
    """

    def __init__(
        self,
        everything: Traces,
        chosen: Traces,
        *,
        period: tuple[int, int] | None,
        choices: Mapping[str, Sequence[Any]],
    ) -> None:
        self._everything = everything
        self._timelines = (split_by_time(chosen, *period)[0] if period else chosen).timelines
        traffic = self._traffic = Traffic(everything, chosen, period)
        engines = {
            each: recording.engine_of(each, traffic, everything) for each in traffic.by_engine
        }
        first = next(iter(engines.values())).settings | {LOAD: 1.0}
        recorded = {name: first.get(name, 0) for name in VARIED}
        # Leaving requests out is a change in itself.
        changes = _combine(choices, recorded) or ([{}] if traffic.left_out else [])
        rows = [Candidate(each, recorded | each) for each in ({}, *changes)]
        self._engines = engines
        self._plans = [_Plan(traffic, engines, r, is_candidate=r is not rows[0]) for r in rows]
        self._jobs = {key: job for plan in self._plans for key, job in plan.jobs.items()}

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def conclude(self, results: Sequence[Result], goals: Sequence[Goal] = ()) -> Prediction:
        by_key = dict(zip(self._jobs, results, strict=True))
        replay, *candidates = [p.take([by_key[key] for key in p.jobs]) for p in self._plans]
        if replay.refusal:
            raise CannotReplay(f"The recorded settings cannot be replayed. {replay.refusal}")
        measured = outcomes.measured(self._traffic.requests, self._timelines)
        found = Prediction(self._traffic, measured, replay, candidates, goals)
        found.doubts = list(dict.fromkeys(_doubts(found, self._engines, self._everything)))
        found.notes = list(_notes(self._traffic, self._engines))
        for each in (replay, *candidates) if goals and not found.doubts else ():
            outcome = each.outcome
            each.meets_goals = outcome is not None and all(g.is_met(outcome.latency) for g in goals)
        return found


def _combine(
    choices: Mapping[str, Sequence[Any]], recorded: Mapping[str, Any]
) -> list[dict[str, Any]]:
    if True in choices.get("enable_prefix_caching", ()) and not recorded["enable_prefix_caching"]:
        raise CannotReplay(
            "This server ran without prefix caching, so the file does not say which prompts share "
            "a prefix. Record with caching on; turning it off can then be predicted."
        )
    lists = [
        dict.fromkeys(round(v.factor * recorded[name]) if isinstance(v, Times) else v for v in own)
        for name, own in choices.items()
    ]
    if (total := math.prod(map(len, lists))) > MOST_CANDIDATES:
        raise CannotReplay(f"That makes {total} candidates, and {MOST_CANDIDATES} is the most.")
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*lists) if each]


class _Plan:
    """The jobs of one row, one for each engine. Rows that would run the same job share its key."""

    def __init__(
        self,
        traffic: Traffic,
        engines: Mapping[Engine, RecordedEngine],
        row: Candidate,
        *,
        is_candidate: bool,
    ) -> None:
        self._traffic, self._engines, self._row = traffic, engines, row
        self.jobs: dict[object, Job] = {}
        self._members = []
        load, only_chosen = row.settings[LOAD], is_candidate and traffic.left_out > 0
        times = [traffic.time_of(time_ns, load) for time_ns in traffic.period or ()]
        for engine, recorded in engines.items():
            settings = recorded.settings | {k: v for k, v in row.changes.items() if k != LOAD}
            pairs = traffic.arrivals(
                engine, load=load, only_chosen=only_chosen, max_model_len=settings["max_model_len"]
            )
            self._members.append(pairs)
            self.jobs[engine, load, only_chosen, frozenset(settings.items())] = Job(
                settings=settings,
                curve=recorded.curve,
                arrivals=[arrival for _, arrival in pairs],
                cached_prompts=traffic.cached_prompts(engine),
                period=(times[0], times[1]) if times else (0.0, math.inf),
            )

    def take(self, results: Sequence[Result]) -> Candidate:
        row, counted = self._row, set(self._traffic.requests)
        row.refusal = next((result.refusal for result in results if result.refusal), None)
        if row.refusal:
            return row
        replayed = [
            Replayed(recorded, arrival, served)
            for pairs, result in zip(self._members, results, strict=True)
            for (recorded, arrival), served in zip(pairs, result.served, strict=True)
            if recorded.request in counted
        ]
        row.outcome = outcomes.predicted(replayed, sum((r.token_gaps for r in results), Counter()))
        marks = map(_extrapolation, self._engines.values(), results)
        row.extrapolation = next(filter(None, marks), None)
        return row


def _extrapolation(engine: RecordedEngine, result: Result) -> str | None:
    seconds = {work: engine.curve.seconds(work) * steps for work, steps in result.steps.items()}
    for name, noun in _WORK.items():
        least, most = engine.seen.get(name, (0, math.inf))
        low, high = least / _OUTSIDE_FACTOR**3, most * _OUTSIDE_FACTOR
        outside = [work for work in seconds if not low <= getattr(work, name) <= high]
        if sum(map(seconds.__getitem__, outside)) > _OUTSIDE_SHARE * sum(seconds.values()):
            sizes = [getattr(work, name) for work in outside]
            if max(sizes) > high:
                return f"It has steps of {max(sizes):,.0f} {noun}; the most seen is {most:,.0f}."
            return f"It has steps of {min(sizes):,.0f} {noun}; the least seen is {least:,.0f}."
    return None


def _doubts(
    found: Prediction, engines: Mapping[Engine, RecordedEngine], everything: Traces
) -> Iterator[str]:
    yield from recording.missing_traffic(found.traffic, everything)
    if features := recording.not_modelled(found.traffic, everything):
        yield f"The server uses what the replay does not model: {'; '.join(features)}."
    for problem in filter(None, (engine.problem for engine in engines.values())):
        yield f"The recorded step model is unreliable ({problem.replace('_', ' ')})."
    if "duration" not in found.measured.latency:
        yield "No request succeeded, so there is nothing to check the replay against."
    misses = []
    for measure, rank in dict.fromkeys([*SHOWN, *(goal[:2] for goal in found.goals)]):
        true, replayed = found.values(measure, rank)
        if true and replayed and abs(replayed - true) > max(MOST_ERROR * true, _NEGLIGIBLE_SECONDS):
            misses.append(f"{rank} {NAMES[measure]} is {duration(replayed)}, not {duration(true)}")
    if misses:
        yield (
            f"The replay of the recorded settings is off by over {MOST_ERROR:.0%}: "
            f"{'; '.join(misses)}. Freezes and changes of speed are not replayed: if "
            "`explain` finds any, choose a period without them."
        )


def _notes(traffic: Traffic, engines: Mapping[Engine, RecordedEngine]) -> Iterator[str]:
    if len(engines) > 1:
        yield f"Each of the {len(engines)} engines is replayed with the requests that it got."
    if len({tuple(map(each.settings.get, VARIED[:3])) for each in engines.values()}) > 1:
        yield "The servers' settings differ, and the first's are shown. See --where server=NAME."
    if seems_closed_loop(traffic.requests):
        yield (
            "Most requests were sent just as another ended, as by a benchmark with a fixed "
            "concurrency. The replay keeps their times, where that client would speed up or slow "
            "down with the server."
        )
