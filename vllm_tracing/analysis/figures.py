"""Figures over any set of requests and engine seconds: a file, a period, a tenant."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.analysis.causes import NO_LOSS, ledger_of, main_cause
from vllm_tracing.analysis.engines import Timeline
from vllm_tracing.analysis.model import Request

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


class Percentiles(NamedTuple):
    samples: int
    p50: float
    p90: float
    p99: float
    max: float


class CauseTotal(NamedTuple):
    cause: str
    seconds: float
    share: float
    main_cause_of: int


class Miss(NamedTuple):
    reason: str
    requests: int
    tokens: int  # Those that had been computed before.


class EngineState(NamedTuple):
    """Means over the timeline's seconds, which leave out idle ones. Counts are for one engine."""

    seconds: int
    running: float
    waiting: float
    most_waiting: float
    kv_usage: float | None
    prefill_tokens_a_second: float
    decode_tokens_a_second: float
    slow_step_share: float


@dataclass(slots=True)
class Figures:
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
    without_verdict: int
    device_time: float | None
    delayed_others: float | None
    engine: EngineState | None

    @property
    def time_lost(self) -> float:
        return sum(total.seconds for total in self.causes if total.cause not in NO_LOSS)

    def shows(self, measure: str) -> bool:
        """A time on the wire is worth a row only where it is clearly above the engine's."""
        own = {"first_chunk": "first_token", "stream_gap": "longest_gap"}.get(measure)
        sent, engine = self.latency.get(measure), self.latency.get(own or "")
        if sent is None or engine is None:
            return sent is not None
        return any(s - e > max(0.02, 0.1 * e) for s, e in zip(sent[1:], engine[1:], strict=True))


def _ranks(samples: int) -> list[int]:
    return [-(-samples * percent // 100) for percent in (50, 90, 99, 100)]


def percentiles(values: Iterable[float | None]) -> Percentiles | None:
    """By nearest rank, so that each is a value that some request really had."""
    known = sorted([value for value in values if value is not None])
    return Percentiles(len(known), *(known[n - 1] for n in _ranks(len(known)))) if known else None


def token_gaps(timelines: Iterable[Timeline]) -> Percentiles | None:
    """ITL: every gap between two outputs of every request, from the engines' histograms."""
    histogram: defaultdict[float, int] = defaultdict(int)
    for timeline in timelines:
        for second in timeline.seconds:
            for length, gaps in zip(second.gap_lengths, second.gap_counts, strict=True):
                histogram[length] += gaps
    lengths = sorted(histogram)
    totals = list(itertools.accumulate(histogram[length] for length in lengths))
    if not totals or not totals[-1]:
        return None
    ranked = (lengths[bisect.bisect_left(totals, rank)] for rank in _ranks(totals[-1]))
    return Percentiles(totals[-1], *ranked)


def _latency(served: list[Request], timelines: Sequence[Timeline]) -> dict[str, Percentiles]:
    measures = {
        "duration": percentiles([request.seconds for request in served]),
        "first_token": percentiles([request.first_token for request in served]),
        "first_chunk": percentiles([request.first_chunk for request in served]),
        "per_token": percentiles([request.per_token for request in served]),
        "token_gap": token_gaps(timelines),
        "longest_gap": percentiles([request.longest_gap for request in served]),
        "stream_gap": percentiles([request.stream_gap for request in served]),
        "queue": percentiles([request.parts.get("queue") for request in served]),
    }
    return {name: figures for name, figures in measures.items() if figures}


def _cause_totals(requests: Sequence[Request]) -> list[CauseTotal]:
    totals: defaultdict[str, float] = defaultdict(float)
    main: defaultdict[str | None, int] = defaultdict(int)
    for request in requests:
        ledger = ledger_of(request)
        main[main_cause(request, ledger)] += 1
        for cause, seconds in ledger.items():
            totals[cause] += seconds
    whole = sum(totals.values())
    return [
        CauseTotal(cause=cause, seconds=seconds, share=seconds / whole, main_cause_of=main[cause])
        for cause, seconds in sorted(totals.items(), key=lambda item: -item[1])
        if seconds
    ]


def _misses(requests: Sequence[Request]) -> list[Miss]:
    counts: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for request in requests:
        if missed := [core for core in request.cores if core.miss_reason]:
            counts.update({core.miss_reason or "" for core in missed})
            for core in missed:
                tokens[core.miss_reason or ""] += core.missed_tokens or 0
    ranked = sorted(counts, key=lambda reason: (-tokens[reason], -counts[reason]))
    return [Miss(reason, requests=counts[reason], tokens=tokens[reason]) for reason in ranked]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def engine_state(timelines: Sequence[Timeline]) -> EngineState | None:
    seconds = [second for timeline in timelines for second in timeline.seconds]
    if not seconds:
        return None
    return EngineState(
        seconds=len(seconds),
        running=sum(second.running for second in seconds) / len(seconds),
        waiting=sum(second.waiting for second in seconds) / len(seconds),
        most_waiting=max(second.waiting for second in seconds),
        kv_usage=_mean(second.kv_usage for second in seconds),
        prefill_tokens_a_second=sum(second.prefill_tokens for second in seconds) / len(seconds),
        decode_tokens_a_second=sum(second.decode_tokens for second in seconds) / len(seconds),
        slow_step_share=sum(sum(second.slow_steps.values()) for second in seconds) / len(seconds),
    )


def figures_of(requests: Sequence[Request], timelines: Sequence[Timeline] = ()) -> Figures:
    # A refusal takes a millisecond, and would flatter the latency.
    served = [request for request in requests if not request.was_turned_away]
    verdicts = [request.verdict for request in requests if request.verdict]
    prompts = [r for r in served if r.input_tokens and r.cached_tokens is not None]
    asked = sum([request.input_tokens or 0 for request in prompts])
    return Figures(
        requests=len(requests),
        outcomes=dict(Counter([request.outcome for request in requests]).most_common()),
        latency=_latency(served, timelines),
        causes=_cause_totals(requests),
        mean_input_tokens=_mean([request.input_tokens for request in served]),
        mean_output_tokens=_mean([request.output_tokens for request in served]),
        cache_hit_rate=sum([r.cached_tokens or 0 for r in prompts]) / asked if asked else None,
        cache_misses=_misses(served),
        preempted=sum([request.preemptions > 0 for request in served]),
        with_culprit=sum([request.blame is not None for request in requests]),
        unusual=sum([verdict.unusual for verdict in verdicts]) if verdicts else None,
        without_verdict=sum([r.verdict is None and not r.core_only for r in served]),
        device_time=_total([verdict.device_time for verdict in verdicts]),
        delayed_others=_total([verdict.delayed_others for verdict in verdicts]),
        engine=engine_state(timelines),
    )
