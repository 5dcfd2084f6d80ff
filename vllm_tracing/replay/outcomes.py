"""What became of the traffic, in the file or in a replay, by the same definitions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vllm_tracing.analysis.attainment import MEASURE_OF, Tally, judge, tally
from vllm_tracing.analysis.figures import Percentiles, percentiles, percentiles_of_counts
from vllm_tracing.analysis.model import Core, Request
from vllm_tracing.analysis.table import Table, TableBuilder, among
from vllm_tracing.replay.jobs import Served
from vllm_tracing.replay.traffic import SUCCESSES, Sent, time_before_the_scheduler
from vllm_tracing.schema.request_log import Row, columns_of, row_of
from vllm_tracing.schema.slo import Slo

_MEASURES = ("duration", "first_token", "per_token", "longest_gap", "queue")


class StretchOutcome(NamedTuple):
    """What became of one stretch. It has no rows if its replay was refused, or given up."""

    rows: Sequence[Row]
    token_gaps: Counter[float]
    weight: int
    refusal: str | None = None
    extrapolation: str | None = None
    most_sequences: int = 0  # In one step.
    neighbours: Sequence[Row] = ()  # The same traffic, before and after the stretch.


@dataclass(eq=False)
class Outcome:
    """What became of all stretches. It has figures only if each of them has rows."""

    changes: dict[str, Any]
    settings: dict[str, Any]  # All that can be varied.
    refusal: str | None
    extrapolation: str | None
    most_sequences: int
    latency: dict[str, Percentiles] | None = None  # Of the requests that succeeded in the file.
    output_tokens_a_second: float | None = None
    preemptions: int | None = None
    cache_hit_rate: float | None = None
    slo: Tally | None = None
    # A request's strain is its worst time over that time's limit. This is the strain that the
    # wanted share of the requests stays within, so it is up to 1 if they met the SLO.
    strain: float = math.inf

    @property
    def load(self) -> float:
        return float(self.settings["load"])

    def seconds(self, measure: str, rank: str) -> float | None:
        return getattr((self.latency or {}).get(measure), rank, None)

    def meets(self, attainment: float) -> bool:
        return bool(self.slo and self.slo.attainment >= attainment - 1e-9)

    @property
    def shares_missed(self) -> dict[tuple[str, str], float]:
        """By the limit and the cause."""
        if self.slo is None:
            return {}
        return {
            (limit, cause): requests / self.slo.requests
            for limit, causes in self.slo.misses.items()
            for cause, requests in causes.items()
        }


def add_figures(
    found: Outcome, parts: Sequence[StretchOutcome], rate: float, slo: Slo | None, attainment: float
) -> None:
    """`rate` is the arrivals a second."""
    rows, builder = [row for part in parts for row in part.rows], TableBuilder()
    builder.add(len(rows), columns_of(rows))
    # Whole weights let every figure be that of a longer list.
    weights = [part.weight for part in parts for _ in part.rows]
    table = Table(builder.finish(), np.arange(len(rows)).repeat(weights))
    gaps: Counter[float] = Counter()
    for part in parts:
        gaps.update({gap: times * part.weight for gap, times in part.token_gaps.items()})
    succeeded = table.rows(among(table["outcome"], SUCCESSES))
    latency = {name: percentiles(succeeded[name]) for name in _MEASURES}
    latency["token_gap"] = percentiles_of_counts(gaps)
    found.latency = {name: figures for name, figures in latency.items() if figures}
    found.output_tokens_a_second = float(table["output_tokens"].mean()) * _served(parts, rate)
    found.preemptions = int(table["preemptions"].sum())
    found.cache_hit_rate = float(table["cached_tokens"].sum() / table["input_tokens"].sum())
    if slo:
        found.slo, found.strain = tally(judge(table, slo), rate), _strain(table, slo, attainment)


def measured_row(request: Request) -> Row:
    """Its tokens are those of its engine requests, as in a replay."""
    cores = request.cores
    row = row_of(request, cores, request.main_core)
    row.per_token = request.per_token
    row.input_tokens = sum(core.prompt_tokens or 0 for core in cores)
    row.output_tokens = sum(core.output_tokens or 0 for core in cores)
    row.cached_tokens = sum(
        (core.local_cached_tokens or 0) + (core.external_cached_tokens or 0) for core in cores
    )
    return row


def replayed_rows(replayed: Iterable[tuple[Sent, Served]]) -> list[Row]:
    families = defaultdict(list)
    for sent, served in replayed:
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
    gaps, ttft_ledger = slowest.output_tokens - 1, slowest.before | {"preprocess": before}
    return Row(
        start_ns=round(start * 1e9),
        # Whatever ended it early is replayed as a hang-up.
        outcome="success" if request.outcome in SUCCESSES else "client_disconnect",
        duration=end - start + respond,
        first_token=min(firsts) - start + delivery if firsts else None,
        per_token=(end - (slowest.first_token or 0)) / gaps if gaps > 0 else None,
        longest_gap=max(each.longest_gap for each in everyone) or None,
        queue=(slowest.scheduled or end) - arrival.time,
        input_tokens=sum(core.prompt_tokens or 0 for core in cores),
        cached_tokens=sum(each.cached_tokens for each in everyone),
        output_tokens=sum(each.output_tokens for each in everyone),
        preemptions=sum(each.preemptions for each in everyone),
        ledger=ttft_ledger | {c: ttft_ledger.get(c, 0) + s for c, s in slowest.after.items()},
        ttft_ledger=ttft_ledger,
    )


def _first_token_ns(core: Core) -> int:
    return next((phase.start_ns for phase in core.phases if phase.name == "decode"), core.end_ns)


def _served(parts: Sequence[StretchOutcome], rate: float) -> float:
    """The requests a second that were served, where `rate` arrived."""
    arriving = serving = 0.0
    for part in parts:
        starts, count = [row.start_ns / 1e9 for row in part.rows], len(part.rows)
        arriving += part.weight * (max(starts) - min(starts)) * count / max(count - 1, 1)
        serving += part.weight * _seconds_served(part)
    return rate * arriving / serving if arriving else len(parts[0].rows) / (serving or 1)


def _seconds_served(part: StretchOutcome) -> float:
    """From its first arrival to its last end, less the share of the neighbours' tokens in that."""
    since = min(row.start_ns / 1e9 for row in part.rows)
    until = max(row.start_ns / 1e9 + row.duration for row in part.rows)
    own, others = sum(row.output_tokens or 0 for row in part.rows), 0.0
    for row in part.neighbours:
        end = row.start_ns / 1e9 + row.duration
        decoding = max(row.duration - (row.first_token or 0), 1e-3)
        overlap = min(end, until) - max(end - decoding, since)
        others += (row.output_tokens or 0) * max(overlap, 0) / decoding
    return (until - since) * (own / (own + others) if own else 1)


def _strain(table: Table, slo: Slo, attainment: float) -> float:
    times = {limit: table[measure] for limit, measure in MEASURE_OF.items()}
    times["ttft"] = np.where(np.isnan(times["ttft"]), times["duration"], times["ttft"])
    strains = np.nan_to_num([times[limit] / most for limit, most in slo.limits.items()]).max(axis=0)
    return float(np.quantile(strains, attainment, method="inverted_cdf"))
