"""The rows that the page computes its figures from: the table that `explain` uses, in columns."""

import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vllm_tracing.analysis.attainment import judge
from vllm_tracing.analysis.joining import culprit_ids
from vllm_tracing.analysis.model import Request, Traces
from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.skimming import interest
from vllm_tracing.analysis.table import Column, Table, among, stacked, table_of
from vllm_tracing.analysis.wording import escape
from vllm_tracing.report.rows import Rows
from vllm_tracing.schema.slo import UNCOUNTED_OUTCOMES, Slo

# With these, a page stays under 20 MB.
MOST_TRACES, MOST_ROWS = 20_000, 50_000
# The page's name for each column, and the table's.
_TIMES = {
    "length": "duration",
    "ttft": "first_token",
    "tpot": "per_token",
    "deviceTime": "device_time",
    "cost": "delayed_others",
    "culpritTime": "culprit_time",
}
_NUMBERS = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "preemptions": "preemptions",
    "turnedAway": "turned_away",
    "isUnusual": "unusual",
}
_TEXTS = {name: name for name in ("outcome", "tenant", "model", "cause")}
_TEXTS |= {f"culprit{part.title()}": f"culprit_{part}" for part in ("tenant", "cause")}
_TEXTS["culpritSpan"] = "culprit_span_id"


def _whole(column: Column) -> list[int | None]:
    return [None if value != value else round(value) for value in column.astype(float).tolist()]


def _times(ledger: Mapping[str, Column]) -> dict[str, list[int | None]]:
    return {escape(cause): _whole(seconds * 1e6) for cause, seconds in ledger.items()}


def _of_most_interest(requests: list[Request]) -> list[Request]:
    def rank(each: Request) -> float:
        return interest(each.span_id, each.seconds, each.verdict.delayed_others, each.outcome)

    chosen = set(heapq.nlargest(MOST_TRACES, requests, key=rank))
    return [request for request in requests if request in chosen]


def _draw(table: Table, periods: Sequence[BadPeriod], most: int) -> Column:
    """How many rows each stands for, which is 0 if it was not drawn.

    Trouble is rare and is what people look at, so half of the room is for that.
    """
    counts, columns = np.ones(table.size, int), table
    if table.size <= most:
        return counts
    is_trouble, starts = ~among(columns["outcome"], ["success"]), columns["start_ns"]
    for server, rows in table.groups("server").items():
        own = starts[rows], columns["end_ns"][rows]
        for period in (each for each in periods if each.server is server):
            is_trouble[rows[(own[0] <= period.end_ns) & (own[1] >= period.start_ns)]] = True
    random, room = np.random.default_rng(0), most
    strata = sorted([np.flatnonzero(is_trouble), np.flatnonzero(~is_trouble)], key=len)
    for rows, parts in zip(strata, (2, 1), strict=True):
        every = max(-(-rows.size * parts // room), 1)
        # One of each run of that many, so that every stretch of time has its share.
        firsts = np.arange(0, rows.size, every)
        sizes = np.minimum(every, rows.size - firsts)
        counts[rows] = 0
        counts[rows[firsts + random.integers(sizes)]] = sizes
        room -= firsts.size
    return counts


class Traffic:
    """The rows that were drawn, then those that only a trace needs, then those of `by_node`."""

    def __init__(self, traces: Traces, by_node: Traces | None, periods: list[BadPeriod]) -> None:
        self._traces, self.requests = traces, _of_most_interest(traces.requests)
        table, halves = traces.table, by_node.table if by_node else table_of(())
        room = MOST_ROWS * table.size // max(table.size + halves.size, 1)
        counts, of_halves = _draw(table, periods, room), _draw(halves, periods, MOST_ROWS - room)
        self.drawn = int(np.count_nonzero(counts))
        self.is_thinned = self.drawn < table.size or not of_halves.all()
        is_needed = (counts > 0) | among(table["trace"], self.requests)
        table, halves = table.rows(is_needed), halves.rows(of_halves > 0)
        rest = traces.rows.rows(
            traces.rows["uncounted"] & among(traces.rows["trace"], self.requests)
        )
        self.table = Table(stacked(table, rest, halves))
        self._counts = [*counts[is_needed].tolist(), *[0] * rest.size]
        owners = self.table["trace"].tolist()
        row_of = {owner: row for row, owner in enumerate(owners[: len(self._counts)])}
        self.rows_of_requests = [row_of[request] for request in self.requests]
        self._first_by_node = len(self._counts)
        self._counts += of_halves[of_halves > 0].tolist()

    def _misses(self, slo: Slo, rows: Rows) -> dict[str, list[int]]:
        """For each limit, the cause of each row's miss. `explain` judges by the same call."""
        is_judged = ~among(self.table["outcome"], UNCOUNTED_OUTCOMES)
        misses = {}
        for limit, causes in judge(self.table, slo).causes.items():
            every = np.full(self.table.size, None)
            every[is_judged] = causes
            misses[limit] = list(map(rows.word, every.tolist()))
        return misses

    def columns(self, rows: Rows, slo: Slo | None) -> dict[str, Any]:
        columns = self.table
        numbers = {name: _whole(columns[own] * 1e6) for name, own in _TIMES.items()}
        numbers |= {name: _whole(columns[own]) for name, own in _NUMBERS.items()}
        numbers["start"] = ((columns["start_ns"] - rows.origin_ns) // 1000).tolist()
        numbers["isJudged"] = _whole(~among(columns["outcome"], UNCOUNTED_OUTCOMES))
        numbers["isUncounted"] = _whole(
            among(columns["trace"], self._traces.rows["trace"][self._traces.is_beyond_the_ratio])
        )
        texts = {name: columns[own].tolist() for name, own in _TEXTS.items()}
        for name, own in (("server", "server"), ("prefillServer", "prefill_server")):
            texts[name] = [server and server.name for server in columns[own].tolist()]
        return {
            "numbers": numbers | {"count": self._counts, "weight": columns["weight"].tolist()},
            "texts": {name: list(map(rows.word, values)) for name, values in texts.items()},
            "ledger": _times(self.table.ledger),
            "firstTokenLedger": _times(self.table.ttft_ledger),
            "misses": self._misses(slo, rows) if slo else {},
            "culprits": {escape(key): escape(name) for key, name in culprit_ids(columns).items()},
            "firstByNode": self._first_by_node,
            "isThinned": self.is_thinned,
        }
