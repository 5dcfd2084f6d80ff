"""The times in which one of a server's measures was far from its usual level."""

from collections.abc import Iterator, Sequence

import numpy as np

from vllm_tracing.analysis.model import Server, Timed, Timeline
from vllm_tracing.analysis.speed import against_its_past, work_of
from vllm_tracing.analysis.table import Column, Table

SECOND = 10**9
_ENOUGH_REQUESTS, _ENOUGH_SECONDS = 12, 30
# A bad request scores this and a good one -1, so a run goes on while over a fifth are bad.
_BAD = 4
# A run ends once its score has not risen for this long and this many points.
_PATIENCE_NS, _PATIENCE_POINTS = 10 * SECOND, 5
_MOST_TENANTS = 10


class Symptom(Timed):
    kind: str  # `period_words` says each.
    start_ns: int
    end_ns: int
    value: float
    usual: float | None = None
    tenant: str | None = None  # The only one to have it.


def _runs(times: Column, scores: Column, enough: float, so_far: float = np.inf) -> Iterator[slice]:
    """The runs of points whose scores add up to `enough`: a cumulative sum test."""
    so_far = min(so_far, enough)
    before, rising = np.concatenate([[0], np.cumsum(scores)]), np.flatnonzero(scores > 0).tolist()
    first = peak = rising[0] if rising else 0
    for at in rising[1:]:
        waited = times[at] - times[peak]
        is_stale = waited > _PATIENCE_NS * (1 if at - peak > _PATIENCE_POINTS else 6)
        if is_stale or before[at] <= before[first]:
            if before[peak + 1] - before[first] >= enough:
                yield slice(first, peak + 1)
            first = peak = at
        elif before[at + 1] > before[peak + 1]:
            peak = at
    # One that still goes on has had no time to gather as much.
    if rising and before[peak + 1] - before[first] >= (enough if peak + 1 < times.size else so_far):
        yield slice(first, peak + 1)


def _quantile(values: Column | Sequence[float], share: float) -> float:
    return float(np.sort(values)[round(share * (len(values) - 1))])


def _windows(times: Column, values: Column) -> Iterator[Column]:
    """Of ten seconds and ten values or more, but less where there are few. At most a thousand."""
    whole = int(times[-1] - times[0])
    length = max(min(10 * SECOND, whole // 10), whole // 1000)
    least, start = min(max(values.size // 10, 2), 10), 0
    while start < values.size:
        end = max(int(times.searchsorted(times[start] + length)), start + least)
        yield values[start:end]
        start = end


def _usual_p90(times: Column, values: Column) -> float:
    """That of a fairly good window, so that trouble may fill two thirds of the file."""
    return _quantile([_quantile(window, 0.9) for window in _windows(times, values)], 0.3)


def _late_first_tokens(served: Table) -> Iterator[Symptom]:
    starts, ttft = served["start_ns"], served["first_token"]
    ttft = np.where(np.isnan(ttft), np.nan_to_num(served["queue"]), ttft)
    # Without its own prefill, as a long prompt's wait is no incident.
    waits = np.maximum(ttft - served.ledger.get("own_prefill", 0.0), 0)
    usual, usual_ttft = _usual_p90(starts, waits), _usual_p90(starts, ttft)
    is_bad = waits > max(4 * usual, usual + 0.5)
    for run in _runs(starts, np.where(is_bad, _BAD, -1), enough=3 * _BAD):
        # The last few, since a request that starves for minutes should not stretch the period.
        start_ns, end_ns = starts[run.start], (starts[run] + waits[run] * SECOND)[-5:].max()
        is_many = is_bad[run].sum() >= 10 and is_bad[run].mean() > 0.3
        if (is_many or _quantile(waits[run], 0.5) > 8) and end_ns - start_ns >= 5 * SECOND:
            level = _quantile(ttft[run], 0.9)
            yield Symptom("first_token", int(start_ns), int(end_ns), level, usual_ttft)


def _slow_answers(served: Table) -> Iterator[Symptom]:
    """For a file with no timeline. A request's mean stands at the middle of its decoding."""
    paces, ends = served["per_token"], served["end_ns"]
    middles = ends - paces * served["output_tokens"] * SECOND / 2
    order = np.argsort(middles)[: np.isfinite(middles).sum()]
    if order.size:
        times, paces = middles[order], paces[order]
        usual = _usual_p90(times, paces)
        for run in _runs(times, np.where(paces > 2 * usual, _BAD, -1), enough=20 * _BAD):
            if (edges := (int(times[run][0]), int(times[run][-1])))[1] - edges[0] >= 5 * SECOND:
                yield Symptom("per_token", *edges, _quantile(paces[run], 0.9), usual)


def _falls(served: Table, kind: str, part: str, whole: str, harmed: str) -> Iterator[Symptom]:
    """Of the share that one count of tokens has in another, for each tenant, where it did harm."""
    known = served.rows((served[part] >= 0) & (served[whole] > 1))
    if not known[part].any():
        return
    groups = sorted(known.groups("tenant").items(), key=lambda group: -len(group[1]))
    rest = [row for _, rows in groups[_MOST_TENANTS:] for row in rows]
    for tenant, rows in [*groups[:_MOST_TENANTS], *([(None, np.sort(rest))] if rest else [])]:
        own = known.rows(rows)
        starts, shares, latency = own["start_ns"], own[part] / own[whole], own[harmed]
        limit = 0.65 * _quantile([window.mean() for window in _windows(starts, shares)], 0.9)
        # From neighbours' differences, which a change of level hardly moves.
        variance = (np.diff(shares) ** 2).sum() / (2 * shares.size)
        for run in _runs(starts, limit - shares, enough=max(2 * limit, 0.5)):
            past = slice(max(run.start - 200, 0), run.start)
            if min(sizes := (shares[past].size, shares[run].size)) < 5:
                continue
            usual, level = shares[past].mean(), shares[run].mean()
            noise = np.sqrt(variance * sum(1 / size for size in sizes))
            before, during = (_quantile(np.nan_to_num(latency[each]), 0.5) for each in (past, run))
            if usual - level >= max(0.15, 5 * noise) and during > 1.4 * before:
                edges = int(starts[run.start]), int(own["end_ns"][run.stop - 1])
                yield Symptom(kind, *edges, float(level), float(usual), tenant)


def _held_streams(served: Table) -> Iterator[Symptom]:
    """One block holds every open stream, so it lies in the time that those have in common."""
    held = served.rows(served["held_by_api"] >= 1)
    starts, ends, seconds = held["start_ns"], held["end_ns"], held["held_by_api"]
    first, ends_from = 0, np.minimum.accumulate(ends[::-1])[::-1]
    while first < starts.size:
        end_ns = int(ends_from[first])
        last = max(int(starts.searchsorted(end_ns)), first + 1)
        if last - first >= 10:
            gap = _quantile(seconds[first:last], 0.5)
            yield Symptom("held", min(int(starts[last - 1]), end_ns - int(gap * 1e9)), end_ns, gap)
        first = last


def _endings(table: Table, outcome: str, kind: str) -> Iterator[Symptom]:
    order = np.argsort(table["end_ns"])
    ends, is_bad = table["end_ns"][order], (table["outcome"] == outcome)[order]
    for run in _runs(ends, np.where(is_bad, _BAD, -1), enough=5 * _BAD):
        yield Symptom(kind, int(ends[run][0]), int(ends[run][-1]), int(is_bad[run].sum()))


def _of_an_engine(timeline: Timeline, arrivals_a_second: float) -> Iterator[Symptom]:
    waiting, slow = np.array([(s.waiting, s.slow_time) for s in timeline.seconds], float).T
    times = np.array([second.start_ns for second in timeline.seconds])

    def edges(times: Column) -> tuple[int, int]:
        return int(times[0]), int(times[-1]) + SECOND

    for run in _runs(times, slow - 0.15, enough=2, so_far=1.2):
        yield Symptom("slow_steps", *edges(times[run]), float(slow[run].sum()))
    if times.size < _ENOUGH_SECONDS:
        return
    # This sees those that are still waiting. Its limit is that for a first token, by Little's law.
    usual = _usual_p90(times, waiting)
    is_long = waiting > max(4 * usual, usual + 0.5 * arrivals_a_second, 0.9)
    for run in _runs(times, np.where(is_long, 1, -1), enough=8, so_far=4):
        yield Symptom("queue", *edges(times[run]), float(waiting[run].max()), usual)
    gaps = timeline.mean_gaps()
    times, gaps = times[gaps > 0], gaps[gaps > 0]
    if gaps.size >= _ENOUGH_SECONDS:
        # Tokens come more slowly at the day's peak, which widens the spread and so the limit.
        usual = _quantile(gaps, 0.5)
        limit = max(2 * usual, usual + 5 * _quantile(abs(gaps - usual), 0.5), usual + 0.005)
        for run in _runs(times, np.where(gaps > limit, 1, -1), enough=8, so_far=4):
            yield Symptom("per_token", *edges(times[run]), _quantile(gaps[run], 0.5), usual)
    work = work_of([timeline])
    factors, doubts = against_its_past(work)
    for run in _runs(work.start_ns, np.where(factors / doubts > 1.3, 1, -1), enough=10):
        yield Symptom("speed", *edges(work.start_ns[run]), _quantile(factors[run], 0.9), 1.0)


def can_be_judged(table: Table, timelines: Sequence[Timeline]) -> bool:
    """Whether the lack of a symptom means anything."""
    starts = table["start_ns"]
    is_enough = starts.size >= _ENOUGH_REQUESTS and np.ptp(starts) >= _ENOUGH_SECONDS * SECOND
    return is_enough or any(len(each.seconds) >= 2 * _ENOUGH_SECONDS for each in timelines)


def symptoms_of(table: Table, timelines: Sequence[Timeline]) -> Iterator[Symptom]:
    """Of one server."""
    yield from _endings(table, "engine_error", "failures")
    yield from _endings(table, "overloaded", "shed")
    yield from _held_streams(table)
    served = table.served
    if served.size >= _ENOUGH_REQUESTS / 2:
        yield from _late_first_tokens(served)
        yield from _falls(served, "cache", "cached_tokens", "input_tokens", "first_token")
        yield from _falls(served, "drafts", "accepted_tokens", "output_tokens", "per_token")
        yield from () if timelines else _slow_answers(served)
    arrivals = np.nansum(table["weight"])
    for timeline in (each for each in timelines if each.seconds):
        yield from _of_an_engine(timeline, arrivals / sum(len(each.seconds) for each in timelines))


def is_of_node(server: Server, symptom: Symptom, table: Table) -> bool:
    """Whether a symptom of the requests that passed through a node arose there."""
    during = table.in_flight(symptom.start_ns, symptom.end_ns)
    if symptom.kind in ("failures", "shed"):
        during &= table["outcome"] != "success"
    nodes = table["prefill_server"][during]
    if 2 * np.count_nonzero(nodes) <= len(nodes):
        return True
    on_prefill_node = symptom.kind == "cache"
    if symptom.kind == "first_token":
        before = np.nan_to_num(table["prefill_time"])
        parts = before, np.nan_to_num(table["first_token"] - before)
        grown = [part[during].mean() - np.median(part[~during].tolist() or 0) for part in parts]
        on_prefill_node = grown[0] > grown[1]
    return on_prefill_node == (server in nodes.tolist())
