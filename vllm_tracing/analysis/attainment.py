"""Which requests met an SLO, and what took those that missed it."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from vllm_tracing.analysis.model import Period, Traces
from vllm_tracing.analysis.selection import labels_of
from vllm_tracing.analysis.table import Column, Groups, Table, among, groups_in
from vllm_tracing.schema.causes import NO_LOSS
from vllm_tracing.schema.slo import FAILED, FAILED_OUTCOMES, UNCOUNTED_OUTCOMES, Slo

MEASURE_OF = {"ttft": "first_token", "tpot": "per_token", "duration": "duration"}
_BEFORE_THE_FIRST_TOKEN = ("preprocess", "own_prefill", "cache_miss")
_OUTSIDE_TPOT = ("respond", "idle")
_SLICE_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)
_MOST_SLICES = 60

Ledger = Mapping[str, Column]


class Judged(NamedTuple):
    """A row for each request that the SLO counts."""

    table: Table
    weights: Column
    is_missed: Column
    causes: dict[str, Column]  # For each limit and for `failed`; None where it was met.


class Tally(Struct):
    requests: int
    missed: int
    attainment: float
    goodput: float | None
    misses: dict[str, dict[str, int]]  # For each limit, by cause. A request can miss several.


class Attainment(NamedTuple):
    slo: Slo
    whole: Tally
    groups: dict[str, Groups[Tally]]  # By the key. Those with most misses come first.
    slice_ns: int
    over_time: dict[int, Tally]  # By the start of a slice in which requests arrived.
    halves: int  # The rows that are only one node's half of a split request.


def _ledger_to_first_token(table: Table) -> Ledger:
    """Formats 1 and 2 lack it, so there it is worked out from the whole ledger."""
    ledger, ttft = dict(table.ledger), table["first_token"]
    known = dict(table.ttft_ledger)
    is_known = sum(known.values(), np.zeros(len(ttft))) > 0
    if is_known.all():
        return known

    def scaled(causes: list[str], seconds: Column) -> dict[str, Column]:
        share = seconds / np.maximum(sum(ledger[cause] for cause in causes), 1e-9)
        return {cause: ledger[cause] * np.nan_to_num(share, nan=1).clip(0, 1) for cause in causes}

    early = {cause: ledger[cause] for cause in _BEFORE_THE_FIRST_TOKEN if cause in ledger}
    early |= scaled([c for c in ledger if c.startswith("queue_")], table["queue"])
    in_steps = [cause for cause in ledger if cause not in early and cause not in NO_LOSS]
    early |= scaled(in_steps, ttft - sum(early.values()))
    # All the time of a request that got no token was a wait for one.
    early = {c: np.where(np.isnan(ttft), ledger[c], early.get(c, 0)) for c in ledger}
    return {c: np.where(is_known, known.get(c, 0), early.get(c, 0)) for c in early | known}


def _main_causes(table: Table, limit: str, most: float) -> Column:
    """Each request's largest loss, unless it would have missed without any."""
    ledger = _ledger_to_first_token(table) if limit == "ttft" else table.ledger
    if limit == "tpot":
        early = _ledger_to_first_token(table)
        ledger = {c: s - early.get(c, 0) for c, s in ledger.items() if c not in _OUTSIDE_TPOT}
    names = np.array(["unknown", *ledger], object)
    seconds = np.array([np.zeros(table.size), *ledger.values()])
    is_loss = ~among(names, NO_LOSS)
    times = table[MEASURE_OF[limit]]
    excess = 1 - most / np.where(np.isnan(times), table["duration"], times)
    is_by_losses = seconds[is_loss].sum(axis=0) >= excess * seconds.sum(axis=0)
    seconds[np.ix_(~is_loss, is_by_losses)] = 0
    causes: Column = names[seconds.argmax(axis=0)]
    return causes


def judge(table: Table, slo: Slo) -> Judged:
    """As the server does: a failed or shed request misses, and a caller's mistake is left out."""
    table = table.rows(~among(table["outcome"], UNCOUNTED_OUTCOMES))
    outcomes = table["outcome"]
    has_failed = among(outcomes, FAILED_OUTCOMES)
    is_missed, causes = has_failed.copy(), {}
    times = {limit: table[measure] for limit, measure in MEASURE_OF.items()}
    for limit, is_over in slo.exceeded(**times).items():
        rows = np.flatnonzero(is_over & ~has_failed)
        is_missed[rows], causes[limit] = True, np.full(table.size, None)
        # In parts, as the ledgers of a million rows would take a gigabyte.
        for part in np.array_split(rows, len(rows) // 50_000 + 1):
            causes[limit][part] = _main_causes(table.rows(part), limit, slo.limits[limit])
    if has_failed.any():
        causes[FAILED] = np.where(has_failed, outcomes, np.array(None))
    return Judged(table, np.nan_to_num(table["weight"], nan=1), is_missed, causes)


def tally(judged: Judged, rate: float | None, rows: Column | slice = slice(None)) -> Tally:
    """`rate` is the arrivals a second of all that were judged."""
    weights, is_missed = judged.weights[rows], judged.is_missed[rows]
    met = float(weights[~is_missed].sum())
    misses = {
        limit: dict(Counter(filter(None, causes[rows][is_missed].tolist())).most_common())
        for limit, causes in judged.causes.items()
    }
    goodput = rate and rate * met / float(judged.weights.sum())
    return Tally(len(weights), int(is_missed.sum()), met / float(weights.sum()), goodput, misses)


def rate_of(judged: Judged, traces: Traces, period: Period | None = None) -> float | None:
    if period is None:
        rate = traces.arrivals_a_second
        return rate and rate * float(judged.weights.sum() / traces.table["weight"].sum())
    starts = judged.table["start_ns"]
    since, until = max(period[0], int(starts[0])), min(period[1], int(starts[-1]))
    return traces.arrival_rate(judged.table.rows(starts >= since), [(since, until)])


def attainment_of(
    traces: Traces,
    slo: Slo,
    *,
    period: Period | None = None,
    by: str | None = None,
    top: int = 100,
) -> Attainment | None:
    """None if no request counts."""
    judged = judge(traces.table, slo)
    if not judged.table.size:
        return None
    rate = rate_of(judged, traces, period)
    groups = {
        key: Groups(
            labels_of(traces, judged.table, key),
            top,
            rank=lambda rows: judged.is_missed[rows].sum(),
            summarize=partial(tally, judged, rate),
        )
        for key in dict.fromkeys(("tenant", "server", by or "tenant"))
    }
    starts = judged.table["start_ns"]
    # A slice holds twenty requests on average, so that its share means something.
    least = np.ptp(starts) / 1e9 / min(_MOST_SLICES, max(len(starts) / 20, 1))
    slice_ns = 10**9 * next((s for s in _SLICE_SECONDS if s >= least), int(least) + 1)
    # Its goodput is of its own length, and not of the whole.
    own_rate = rate and float(judged.weights.sum()) / (slice_ns / 1e9)
    slices = groups_in(starts // slice_ns * slice_ns)
    over_time = {start_ns: tally(judged, own_rate, rows) for start_ns, rows in slices.items()}
    halves = int(np.count_nonzero(judged.table["split_role"]))
    return Attainment(slo, tally(judged, rate), groups, slice_ns, over_time, halves)
