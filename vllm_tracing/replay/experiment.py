"""Replays a file's traffic under other settings. Both `whatif` and `capacity` ask it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from vllm_tracing.analysis.model import Traces, gap_counts
from vllm_tracing.replay import outcomes, recording, stretches
from vllm_tracing.replay.jobs import CannotReplay, Job, Result
from vllm_tracing.replay.outcomes import Outcome, StretchOutcome
from vllm_tracing.replay.process import OnProgress, RunJobs
from vllm_tracing.replay.recording import RecordedEngine
from vllm_tracing.replay.traffic import ROUND_ROBIN, Sent, Traffic, traffic_in
from vllm_tracing.schema.slo import Slo

LOAD, REPLICAS = "load", "replicas"
FLAGS = (
    "max_num_batched_tokens",
    "max_num_seqs",
    "long_prefill_token_threshold",
    "num_gpu_blocks_override",
    "enable_prefix_caching",
)
VARIED = (*FLAGS, LOAD, REPLICAS)
MOST_CANDIDATES = 64
_MOST_REPEATED = 3  # Times the requests that a replay should take.
# A candidate is marked if this share of its time is in steps this far outside those seen.
_OUTSIDE_SHARE, _OUTSIDE_FACTOR = 0.02, 1.25
_WORK = {
    "tokens": "tokens",
    "sequences": "requests",
    "context": "tokens of context",
    "attention": "query-key pairs",
}

# Other values for some of `VARIED`. Only the requests that `--where` leaves come to such a server.
Changes = dict[str, Any]


class Times(NamedTuple):
    """A value as a multiple of the recorded one."""

    factor: float

    def of(self, recorded: int) -> int:
        """Only 0 gives 0, which means no limit."""
        return recorded and max(round(self.factor * recorded), 1)


class _Trial(NamedTuple):
    """One stretch under one candidate. Candidates that would run the same jobs share it."""

    stretch: Traffic
    flags: frozenset[tuple[str, Any]]
    load: float
    laps: float
    copies: int
    only_chosen: bool


class Experiment:
    def __init__(
        self,
        everything: Traces,
        chosen: Traces,
        period: tuple[int, int] | None,
        run: RunJobs,
        on_progress: OnProgress = lambda share: None,
        *,
        slo: Slo | None = None,
        attainment: float = 0.95,
        routing: str = ROUND_ROBIN,
        whole: bool = False,
    ) -> None:
        """Raises BadSelection, or CannotReplay for all that can be known without a replay."""
        self.everything, self.slo, self.attainment = everything, slo, attainment
        self.routing, self._timelines = routing, chosen.timelines
        self._run, self._on_progress = run, on_progress
        traffic = self.traffic = traffic_in(everything, chosen, period)
        self.engines = {
            e: recording.recorded_engine(e, traffic, everything) for e in traffic.engines
        }
        self.left_out = recording.not_replayed(traffic, everything)
        self.stretches = [traffic] if whole else stretches.choose(traffic, self.engines, slo)
        first = next(iter(self.engines.values())).settings
        self.recorded = {name: first.get(name, 0) for name in FLAGS}
        self.recorded |= {LOAD: 1.0, REPLICAS: traffic.replicas}
        laps = _MOST_REPEATED * stretches.affordable_requests(traffic) / len(traffic.requests)
        self.most_laps = max(laps, 1) if len(self.stretches) == 1 else 1
        self._done: dict[_Trial, StretchOutcome] = {}
        # In replays of all stretches, for the estimate of the time left.
        self.expected_replays = self._replays = 0.0

    def combinations(self, choices: Mapping[str, Sequence[Any]]) -> list[Changes]:
        """Raises CannotReplay."""
        recorded, caching = self.recorded, "enable_prefix_caching"
        if True in choices.get(caching, ()) and not recorded[caching]:
            raise CannotReplay(
                "This server ran without prefix caching, so the file does not say which prompts "
                "share a prefix. Record with caching on; turning it off can then be predicted."
            )
        lists = [
            dict.fromkeys(v.of(recorded[name]) if isinstance(v, Times) else v for v in own)
            for name, own in choices.items()
        ]
        if (total := math.prod(map(len, lists))) > MOST_CANDIDATES:
            raise CannotReplay(f"That makes {total} candidates, and {MOST_CANDIDATES} is the most.")
        changes = [dict(zip(choices, each, strict=True)) for each in itertools.product(*lists)]
        # Leaving requests out is a change in itself.
        return [each for each in changes if each or self.traffic.left_out]

    def measured(self) -> Outcome:
        """Of the same stretches that are replayed."""
        parts = []
        for stretch in self.stretches:
            own = [each.seconds for each in self._timelines if each.server in stretch.servers]
            since, until = stretch.start_ns - 10**9, stretch.end_ns
            gaps = gap_counts(s for each in own for s in each if since < s.start_ns <= until)
            rows = list(map(outcomes.measured_row, stretch.requests))
            near = list(map(outcomes.measured_row, stretch.neighbours))
            parts.append(StretchOutcome(rows, Counter(gaps), stretch.weight, neighbours=near))
        return self._outcome({}, parts, self.traffic.rate)

    def replay(
        self,
        candidates: Sequence[Changes | None],
        *,
        hold: float = 0.0,
        give_up_at: float = math.inf,
        only: Traffic | None = None,
    ) -> list[Outcome]:
        """None stands for the recorded settings and all the traffic. Raises CannotReplay.

        The traffic is repeated until it has lasted `hold` seconds. A candidate is given up once
        the share `give_up_at` has missed the SLO. With `only`, that stretch stands for itself.
        """
        chosen = [only] if only else self.stretches
        plans = [[self._plan(stretch, each, hold) for stretch in chosen] for each in candidates]
        counted = sum(stretch.weight * len(stretch.requests) for stretch in chosen)
        due = {
            plan: self._jobs(plan, give_up_at * counted * plan.laps / plan.stretch.weight)
            for plan in dict.fromkeys(itertools.chain(*plans))
            if plan not in self._done or not self._done[plan].rows
        }
        before, size = self._replays, len(due) / len(self.stretches)
        self._replays += size
        expected = max(self.expected_replays, self._replays)

        def on_progress(share: float | None) -> None:
            self._on_progress(None if share is None else (before + size * share) / expected)

        jobs = [job for own in due.values() for job, _, _ in own]
        results = iter(self._run(jobs, on_progress) if jobs else ())
        for plan, own in due.items():
            self._done[plan] = _part(plan, [(*each[1:], next(results)) for each in own])
        rate = (only or self.traffic).rate
        return [
            self._outcome(changes or {}, [self._done[plan] for plan in own], rate)
            for changes, own in zip(candidates, plans, strict=True)
        ]

    def _outcome(self, changes: Changes, parts: Sequence[StretchOutcome], rate: float) -> Outcome:
        found = Outcome(
            changes,
            self.recorded | changes,
            refusal=_first(part.refusal for part in parts),
            extrapolation=_first(part.extrapolation for part in parts),
            most_sequences=max(part.most_sequences for part in parts),
        )
        if all(part.rows for part in parts):
            outcomes.add_figures(found, parts, rate * found.load, self.slo, self.attainment)
        return found

    def _plan(self, stretch: Traffic, changes: Changes | None, hold: float) -> _Trial:
        settings = self.recorded | (changes or {})
        # Each server's traffic goes to whole copies of it, and its pace makes up for the rest.
        per_server = settings[REPLICAS] / self.recorded[REPLICAS]
        copies = math.ceil(per_server)
        load = settings[LOAD] * copies / per_server
        laps = min(max(hold * load / stretch.seconds, 1), self.most_laps)
        flags = frozenset(item for item in (changes or {}).items() if item[0] in FLAGS)
        if all(flags <= each.settings.items() for each in self.engines.values()):
            flags = frozenset()
        only_chosen = changes is not None and stretch.left_out > 0
        return _Trial(stretch, flags, load, laps, copies, only_chosen)

    def _jobs(
        self, plan: _Trial, most_misses: float
    ) -> list[tuple[Job, RecordedEngine, list[Sent]]]:
        by_copy = plan.stretch.send(
            load=plan.load,
            laps=plan.laps,
            only_chosen=plan.only_chosen,
            copies=plan.copies,
            routing=self.routing,
        )
        found = []
        for (key, _), sent in by_copy.items():
            engine, arrivals = self.engines[key], [each.arrival for each in sent]
            settings = engine.settings | dict(plan.flags)
            if settings.get("num_speculative_tokens") and "max_num_scheduled_tokens" in settings:
                # vLLM had set it, a fixed amount below the budget.
                raised = settings[FLAGS[0]] - engine.settings[FLAGS[0]]
                settings["max_num_scheduled_tokens"] += raised
            # The misses of a call's several prompts would be counted several times.
            allowed = most_misses * max(Counter((e.recorded.request, e.lap) for e in sent).values())
            job = Job(settings, engine.fit, arrivals, engine.pace, self.slo or Slo(), allowed)
            found.append((job, engine, sent))
        return found


def _first(texts: Iterable[str | None]) -> str | None:
    return next(filter(None, texts), None)


def _part(plan: _Trial, ran: Sequence[tuple[RecordedEngine, list[Sent], Result]]) -> StretchOutcome:
    results = [result for _, _, result in ran]
    if any(result.refusal or result.gave_up for result in results):
        return StretchOutcome(
            (), Counter(), 0, refusal=_first(result.refusal for result in results)
        )
    pairs = [pair for _, sent, result in ran for pair in zip(sent, result.served, strict=True)]
    near = plan.stretch.neighbours
    return StretchOutcome(
        rows=outcomes.replayed_rows(pair for pair in pairs if pair[0].arrival.is_counted),
        neighbours=outcomes.replayed_rows(p for p in pairs if p[0].recorded.request in near),
        token_gaps=sum((result.token_gaps for result in results), Counter()),
        weight=plan.stretch.weight,
        extrapolation=_first(_extrapolation(engine, result) for engine, _, result in ran),
        most_sequences=max(work.sequences for result in results for work in result.steps),
    )


def _extrapolation(engine: RecordedEngine, result: Result) -> str | None:
    seconds = {work: engine.fit.curve.seconds(work) * steps for work, steps in result.steps.items()}
    for name, noun in _WORK.items():
        least, most = engine.seen.get(name, (0, math.inf))
        # A lone prompt has no context, and that is no news to the model.
        low, high = least / _OUTSIDE_FACTOR**3 * (name != "context"), most * _OUTSIDE_FACTOR
        outside = [work for work in seconds if not low <= getattr(work, name) <= high]
        if sum(map(seconds.__getitem__, outside)) > _OUTSIDE_SHARE * sum(seconds.values()):
            sizes = [getattr(work, name) for work in outside]
            if max(sizes) > high:
                return f"It has steps of {max(sizes):,.0f} {noun}; the most seen is {most:,.0f}."
            return f"It has steps of {min(sizes):,.0f} {noun}; the least seen is {least:,.0f}."
    return None
