"""The rows that the page computes its figures from: the table that `explain` uses, in columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_tracing.analysis.attainment import judge
from vllm_tracing.analysis.culprits import beyond_routine, culprit_ids
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.skimming import interest
from vllm_tracing.analysis.table import Column, Table, among, stacked, table_of
from vllm_tracing.report.rows import Rows
from vllm_tracing.schema.slo import UNCOUNTED_OUTCOMES, Slo

# With these, a page stays under 20 MB.
MOST_TRACES, MOST_ROWS = 20_000, 50_000
_TIMES = "duration first_token per_token device_time delayed_others culprit_time".split()
_NUMBERS = "input_tokens output_tokens preemptions turned_away".split()
_TEXTS = "outcome tenant model cause culprit_tenant culprit_cause culprit_span_id".split()


def _whole(column: Column) -> list[int | None]:
    return [None if value != value else round(value) for value in column.astype(float).tolist()]


def _of_most_interest(requests: list[Request]) -> list[Request]:
    ranks = [interest(r.span_id, r.seconds, r.verdict.delayed_others, r.outcome) for r in requests]
    return [requests[at] for at in sorted(np.argsort(ranks)[-MOST_TRACES:])]


def _draw(table: Table, periods: Sequence[BadPeriod], most: int) -> Column:
    """How many rows each stands for, which is 0 if it was not drawn.

    Trouble is rare and is what people look at, so half of the room is for that.
    """
    counts = (is_counted := ~table["uncounted"]).astype(int)
    if counts.sum() <= most:
        return counts
    is_trouble = table["outcome"] != "success"
    for server, rows in table.groups("server").items():
        for period in (each for each in periods if each.server is server):
            is_trouble[rows] |= table.rows(rows).in_flight(period.start_ns, period.end_ns)
    random, room = np.random.default_rng(0), most
    strata = [np.flatnonzero(is_counted & each) for each in (is_trouble, ~is_trouble)]
    for rows, parts in zip(sorted(strata, key=len), (2, 1), strict=True):
        every = max(-(-rows.size * parts // room), 1)
        # One of each run of that many, so that every stretch of time has its share.
        firsts = np.arange(0, rows.size, every)
        sizes = np.minimum(every, rows.size - firsts)
        counts[rows] = 0
        counts[rows[firsts + random.integers(sizes)]] = sizes
        room -= firsts.size
    return counts


class PageRows:
    """The rows that were drawn or that a trace needs, and then those of `by_node`."""

    def __init__(self, traces: Traces, by_node: Traces | None, periods: list[BadPeriod]) -> None:
        size, halves = traces.table.size, by_node.table if by_node else table_of(())
        room = MOST_ROWS * size // max(size + halves.size, 1)
        counts = _draw(traces.rows, periods, room)
        of_halves = _draw(halves, periods, MOST_ROWS - room)
        self.drawn = int(np.count_nonzero(counts))
        self.is_thinned = self.drawn < size or not of_halves.all()
        self.requests = _of_most_interest(traces.requests)
        has_lane = among(traces.rows["trace"], self.requests)
        is_needed = has_lane | (counts > 0)
        self.rows_of_requests = np.flatnonzero(has_lane[is_needed]).tolist()
        self.table = Table(stacked(traces.rows.rows(is_needed), halves.rows(of_halves > 0)))
        self._counts = np.concatenate([counts[is_needed], of_halves[of_halves > 0]])
        self._is_beyond_the_ratio = traces.is_beyond_the_ratio[is_needed]

    def columns(self, rows: Rows, slo: Slo | None) -> dict[str, Any]:
        table, is_judged = self.table, ~among(self.table["outcome"], UNCOUNTED_OUTCOMES)
        numbers = {name: table[name] * 1e6 for name in _TIMES} | {n: table[n] for n in _NUMBERS}
        numbers |= {"count": self._counts, "start": (table["start_ns"] - rows.origin_ns) // 1000}
        numbers |= {"is_judged": is_judged, "beyond_routine": beyond_routine(table) * 1e6}
        texts = {name: table[name].tolist() for name in _TEXTS}
        for name in ("server", "prefill_server"):
            texts[name] = [server and server.name for server in table[name]]
        # For each limit, the cause of each row's miss. `explain` judges by the same call.
        misses = {}
        for limit, causes in judge(table, slo).causes.items() if slo else ():
            misses[limit] = np.full(table.size, None)
            misses[limit][is_judged] = causes
        return {
            "numbers": {name: _whole(column) for name, column in numbers.items()},
            "weights": table["weight"].tolist(),
            "texts": {name: list(map(rows.word, values)) for name, values in texts.items()},
            "misses": {limit: list(map(rows.word, causes)) for limit, causes in misses.items()},
            "ledger": {cause: _whole(s * 1e6) for cause, s in table.ledger.items()},
            "firstTokenLedger": {cause: _whole(s * 1e6) for cause, s in table.ttft_ledger.items()},
            "culprits": culprit_ids(table),
            "uncounted": np.flatnonzero(self._is_beyond_the_ratio).tolist(),
            "firstByNode": len(self._is_beyond_the_ratio),
            "isThinned": self.is_thinned,
        }
