"""Figures over any set of requests and engine seconds: a file, a period, a tenant."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import final

import numpy as np
from msgspec import Struct

from vllm_tracing.analysis.model import Timeline, gap_counts
from vllm_tracing.analysis.table import Column, Table
from vllm_tracing.schema.causes import time_lost

# The latency measures, by their key in `--json`.
MEASURES = {
    "duration": "whole request (E2E)",
    "first_token": "first token (TTFT)",
    "first_chunk": "first chunk sent",
    "per_token": "per token (TPOT)",
    "token_gap": "token gaps (ITL)",
    "longest_gap": "longest gap",
    "stream_gap": "longest gap sent",
    "queue": "queue",
}


@final
class Percentiles(Struct):
    samples: int
    p50: float
    p90: float
    p99: float
    max: float

    @property
    def ranks(self) -> tuple[float, ...]:
        return self.p50, self.p90, self.p99, self.max


class CauseTotal(Struct):
    cause: str
    seconds: float
    share: float
    main_cause_of: int


class Miss(Struct):
    reason: str
    requests: int
    tokens: int  # Those that had been computed before.


class EngineState(Struct):
    """Means over the timeline's seconds, which leave out idle ones. Counts are for one engine."""

    seconds: int
    running: float
    waiting: float
    most_waiting: float
    kv_usage: float | None
    prefill_tokens_a_second: float
    decode_tokens_a_second: float
    slow_step_share: float


class Figures(Struct):
    requests: int
    outcomes: dict[str, int]
    latency: dict[str, Percentiles]
    causes: list[CauseTotal]  # The largest first.
    mean_input_tokens: float | None
    mean_output_tokens: float | None
    cache_hit_rate: float | None
    cache_misses: list[Miss]
    preempted: int
    with_culprit: int
    unusual: int | None  # Requests with an unusual loss. None if none has a verdict.
    device_time: float | None
    delayed_others: float | None
    time_lost: float
    engine: EngineState | None

    def shows(self, measure: str) -> bool:
        """A time on the wire is worth a row only where it is clearly above the engine's."""
        own = {"first_chunk": "first_token", "stream_gap": "longest_gap"}.get(measure)
        sent, engine = self.latency.get(measure), self.latency.get(own or "")
        if sent is None or engine is None:
            return sent is not None
        return any(map(is_clearly_above, sent.ranks, engine.ranks))


def is_clearly_above(sent: float, engine: float) -> bool:
    return sent - engine > max(0.02, 0.1 * engine)


def percentiles(values: Column | Sequence[float | None]) -> Percentiles | None:
    """By nearest rank, so that each is a value that some request really had."""
    known = np.sort(_known(np.asarray(values, float)))
    return _ranked(known, np.arange(1, known.size + 1))


def percentiles_of_counts(counts: Mapping[float, int]) -> Percentiles | None:
    values = sorted(counts)
    return _ranked(np.array(values), np.cumsum([counts[value] for value in values]))


def _ranked(values: Column, samples_so_far: Column) -> Percentiles | None:
    if not values.size or not (samples := int(samples_so_far[-1])):
        return None
    ranks = [-(-samples * percent // 100) for percent in (50, 90, 99, 100)]
    return Percentiles(samples, *values[samples_so_far.searchsorted(ranks)].tolist())


def token_gaps(timelines: Iterable[Timeline]) -> Percentiles | None:
    """ITL: every gap between two outputs of every request, from the engines' histograms."""
    return percentiles_of_counts(gap_counts(s for each in timelines for s in each.seconds))


def _known(column: Column) -> Column:
    known: Column = column[~np.isnan(column)]
    return known


def _mean(column: Column) -> float | None:
    return float(known.mean()) if (known := _known(column)).size else None


def total(column: Column) -> float | None:
    return float(known.sum()) if (known := _known(column)).size else None


def models_of(table: Table) -> list[str]:
    """The most used first."""
    return [name for name, _ in Counter(table["model"].tolist()).most_common() if name]


def _cause_totals(table: Table) -> list[CauseTotal]:
    totals = {cause: float(column.sum()) for cause, column in table.ledger.items()}
    main, whole = Counter(table["cause"].tolist()), sum(totals.values())
    return [
        CauseTotal(cause=cause, seconds=seconds, share=seconds / whole, main_cause_of=main[cause])
        for cause, seconds in sorted(totals.items(), key=lambda item: -item[1])
        if seconds
    ]


def _misses(table: Table) -> list[Miss]:
    known = {reason: _known(column) for reason, column in table.family("missed_tokens").items()}
    misses = [Miss(reason, own.size, int(own.sum())) for reason, own in known.items() if own.size]
    return sorted(misses, key=lambda miss: (-miss.tokens, -miss.requests))


def engine_state(timelines: Sequence[Timeline]) -> EngineState | None:
    rows = [
        (s.running, s.waiting, s.kv_usage, s.prefill_tokens, s.decode_tokens, s.slow_time)
        for timeline in timelines
        for s in timeline.seconds
    ]
    if not rows:
        return None
    series = np.array(rows, float)
    running, waiting, *others = series.mean(axis=0).tolist()
    return EngineState(len(rows), running, waiting, float(series[:, 1].max()), *others)


def figures_of(table: Table, timelines: Sequence[Timeline] = ()) -> Figures:
    served, causes = table.served, _cause_totals(table)
    latency = {
        name: token_gaps(timelines) if name == "token_gap" else percentiles(served[name])
        for name in MEASURES
    }
    is_known = (served["input_tokens"] > 0) & ~np.isnan(served["cached_tokens"])
    asked, cached = (
        float(served[f"{name}_tokens"][is_known].sum()) for name in ("input", "cached")
    )
    return Figures(
        requests=table.size,
        outcomes=dict(Counter(table["outcome"].tolist()).most_common()),
        latency={name: figures for name, figures in latency.items() if figures},
        causes=causes,
        mean_input_tokens=_mean(served["input_tokens"]),
        mean_output_tokens=_mean(served["output_tokens"]),
        cache_hit_rate=cached / asked if asked else None,
        cache_misses=_misses(table),
        preempted=int((served["preemptions"] > 0).sum()),
        with_culprit=int(table["has_culprit"].sum()),
        unusual=None if table["derived"].all() else int(table["unusual"].sum()),
        device_time=total(table["device_time"]),
        delayed_others=total(table["delayed_others"]),
        time_lost=time_lost({total.cause: total.seconds for total in causes}),
        engine=engine_state(timelines),
    )
