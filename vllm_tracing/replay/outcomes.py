"""The figures of one row of the table, from the file or from a replay, by the same definitions."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_tracing.analysis.attainment import MEASURE_OF, judge
from vllm_tracing.analysis.figures import Percentiles, percentiles, percentiles_of_counts
from vllm_tracing.analysis.model import Core, Request
from vllm_tracing.analysis.table import Table, TableBuilder
from vllm_tracing.replay.jobs import Served
from vllm_tracing.replay.traffic import Sent, has_succeeded, time_before_the_scheduler
from vllm_tracing.schema.slo import FAILED_OUTCOMES, Slo

_MEASURES = ("duration", "first_token", "per_token", "longest_gap", "queue")


class Row(NamedTuple):
    """One request, in seconds and tokens. None is a time that it does not have."""

    has_succeeded: bool
    failure: str | None  # Its outcome, if the server failed or shed it.
    start: float
    duration: float
    first_token: float | None
    per_token: float | None
    longest_gap: float | None
    queue: float | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    ledger: Mapping[str, float]
    ttft_ledger: Mapping[str, float]


class Part(NamedTuple):
    """What became of one stretch."""

    rows: Sequence[Row]
    token_gaps: Counter[float]
    weight: int


class Judgement(NamedTuple):
    attainment: float
    goodput: float
    misses: dict[str, dict[str, int]]  # For each limit, by cause.
    strain: np.ndarray  # Each request's worst time over its limit, in rising order.

    def strain_at(self, attainment: float) -> float:
        """Up to 1 if that share of the requests met the SLO."""
        return float(np.quantile(self.strain, attainment, method="inverted_cdf"))


class Outcome(NamedTuple):
    latency: dict[str, Percentiles]  # Of the requests that succeeded in the file.
    tokens_a_second: float  # Output tokens.
    preemptions: int
    cache_hit_rate: float
    slo: Judgement | None


def measured_row(request: Request) -> Row:
    cores = request.cores
    return Row(
        has_succeeded=has_succeeded(request),
        failure=request.outcome if request.outcome in FAILED_OUTCOMES else None,
        start=request.start_ns / 1e9,
        duration=request.seconds,
        first_token=request.first_token,
        per_token=request.per_token,
        longest_gap=request.longest_gap,
        queue=request.times.get("queue"),
        prompt_tokens=sum(core.prompt_tokens or 0 for core in cores),
        cached_tokens=sum(
            (core.local_cached_tokens or 0) + (core.external_cached_tokens or 0) for core in cores
        ),
        output_tokens=sum(core.output_tokens or 0 for core in cores),
        preemptions=request.preemptions,
        ledger=request.verdict.ledger,
        ttft_ledger=request.verdict.ttft_ledger,
    )


def replayed_rows(replayed: Sequence[tuple[Sent, Served]]) -> list[Row]:
    families = defaultdict(list)
    for sent, served in replayed:
        if sent.arrival.is_counted:
            families[sent.recorded.request, sent.lap].append((sent, served))
    return [_replayed_row(request, members) for (request, _), members in families.items()]


def _replayed_row(request: Request, members: list[tuple[Sent, Served]]) -> Row:
    """The API server is not replayed, so each request keeps the time that it spent there."""
    cores, everyone = [sent.recorded.core for sent, _ in members], [s for _, s in members]
    (recorded, arrival, _), slowest = max(members, key=lambda pair: pair[1].end or 0)
    before = time_before_the_scheduler(recorded)
    start, end = arrival.time - before, slowest.end or arrival.time + (arrival.hang_up_after or 0)
    respond = max((request.end_ns - max(core.end_ns for core in cores)) / 1e9, 0)
    in_the_core = (min(map(_first_token_ns, cores)) - request.start_ns) / 1e9
    delivery = max(request.first_token - in_the_core, 0) if request.first_token else 0
    firsts = [each.first_token for each in everyone if each.first_token is not None]
    gaps = slowest.output_tokens - 1
    ttft_ledger = slowest.before | {"preprocess": before}
    return Row(
        has_succeeded=has_succeeded(request),
        failure=None,
        start=start,
        duration=end - start + respond,
        first_token=min(firsts) - start + delivery if firsts else None,
        per_token=(end - (slowest.first_token or 0)) / gaps if gaps > 0 else None,
        longest_gap=max(each.longest_gap for each in everyone) or None,
        queue=(slowest.scheduled or end) - arrival.time,
        prompt_tokens=sum(core.prompt_tokens or 0 for core in cores),
        cached_tokens=sum(each.cached_tokens for each in everyone),
        output_tokens=sum(each.output_tokens for each in everyone),
        preemptions=sum(each.preemptions for each in everyone),
        ledger={c: ttft_ledger.get(c, 0) + s for c, s in slowest.after.items()}
        | {c: s for c, s in ttft_ledger.items() if c not in slowest.after},
        ttft_ledger=ttft_ledger,
    )


def _first_token_ns(core: Core) -> int:
    return next((phase.start_ns for phase in core.phases if phase.name == "decode"), core.end_ns)


def outcome_of(parts: Sequence[Part], slo: Slo | None, arrivals_a_second: float) -> Outcome:
    rows = [row for part in parts for row in part.rows]
    weights = np.array([part.weight for part in parts for _ in part.rows])
    names = (*_MEASURES, "has_succeeded", "prompt_tokens", "cached_tokens", "output_tokens")
    columns = {name: np.array([getattr(row, name) for row in rows], float) for name in names}
    # Whole weights let every figure be that of a longer list.
    of_successes = weights * (columns["has_succeeded"] > 0)
    latency = {name: percentiles(columns[name].repeat(of_successes)) for name in _MEASURES}
    gaps: Counter[float] = Counter()
    for part in parts:
        gaps.update({gap: times * part.weight for gap, times in part.token_gaps.items()})
    latency["token_gap"] = percentiles_of_counts(gaps)
    # The work takes from the first arrival to the last end, which stretches do not show.
    lasts = sum(part.weight * _lasts(part.rows, is_whole=len(parts) == 1) for part in parts)
    arrives = sum(part.weight * _arrives(part.rows) for part in parts)
    served_a_second = arrivals_a_second * arrives / lasts if arrives else len(rows) / (lasts or 1)
    return Outcome(
        latency={name: figures for name, figures in latency.items() if figures},
        tokens_a_second=float(weights @ columns["output_tokens"] / weights.sum()) * served_a_second,
        preemptions=int(weights @ [row.preemptions for row in rows]),
        cache_hit_rate=float(
            weights @ columns["cached_tokens"] / (weights @ columns["prompt_tokens"])
        ),
        slo=slo and _judge(rows, weights, columns, slo, arrivals_a_second),
    )


def _arrives(rows: Sequence[Row]) -> float:
    starts = [row.start for row in rows]
    return (max(starts) - min(starts)) * len(rows) / max(len(rows) - 1, 1)


def _lasts(rows: Sequence[Row], *, is_whole: bool) -> float:
    starts, ends = [row.start for row in rows], [row.start + row.duration for row in rows]
    if is_whole:
        return max(ends) - min(starts)
    # A stretch is longer than its arrivals by as much as its requests fell behind.
    (early, late), (sooner, later) = np.quantile([starts, ends], [0.1, 0.9], axis=1).T
    return _arrives(rows) + max(float(later - sooner - late + early), 0.0) / 0.8


def _judge(
    rows: Sequence[Row],
    weights: np.ndarray,
    columns: Mapping[str, np.ndarray],
    slo: Slo,
    arrivals_a_second: float,
) -> Judgement:
    times = {limit: columns[measure] for limit, measure in MEASURE_OF.items()}
    judged = judge(_table(rows, columns), slo)
    has_failed, is_missed = np.array([row.failure is not None for row in rows]), judged.is_missed
    misses = {
        limit: dict(Counter(filter(None, causes.repeat(weights).tolist())).most_common())
        for limit, causes in judged.causes.items()
    }
    times["ttft"] = np.where(np.isnan(times["ttft"]), times["duration"], times["ttft"])
    strain = np.nan_to_num([times[limit] / most for limit, most in slo.limits.items()]).max(axis=0)
    attainment = 1 - float(weights @ is_missed / weights.sum())
    strain = np.sort(np.where(has_failed, np.inf, strain).repeat(weights))
    return Judgement(attainment, attainment * arrivals_a_second, misses, strain)


def _table(rows: Sequence[Row], columns: Mapping[str, np.ndarray]) -> Table:
    """With as much as the SLO is judged by."""
    builder, ledgers = TableBuilder(), {}
    for name in ("ledger", "ttft_ledger"):
        own = [getattr(row, name) for row in rows]
        for cause in set().union(*own):
            ledgers[f"{name}.{cause}"] = [each.get(cause, 0.0) for each in own]
    outcomes = [row.failure for row in rows]
    times = {name: columns[name].tolist() for name in _MEASURES}
    builder.add(len(rows), times | ledgers | {"outcome": outcomes})
    return Table(builder.finish())
