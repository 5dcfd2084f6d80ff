"""One row for each request, in columns. Every figure about requests is computed from these."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_tracing.analysis.model import Request

_NUMBERS: dict[str, Callable[[Request], float | None]] = {
    "duration": attrgetter("seconds"),
    "first_token": attrgetter("first_token"),
    "first_chunk": attrgetter("first_chunk"),
    "per_token": attrgetter("per_token"),
    "longest_gap": attrgetter("longest_gap"),
    "stream_gap": attrgetter("stream_gap"),
    "queue": lambda request: request.times.get("queue"),
    "input_tokens": attrgetter("input_tokens"),
    "output_tokens": attrgetter("output_tokens"),
    "cached_tokens": attrgetter("cached_tokens"),
    "preemptions": attrgetter("preemptions"),
    "device_time": attrgetter("verdict.device_time"),
    "delayed_others": attrgetter("verdict.delayed_others"),
}
_FLAGS: dict[str, Callable[[Request], bool]] = {
    "turned_away": attrgetter("was_turned_away"),
    "derived": attrgetter("is_derived"),
    "unusual": attrgetter("verdict.unusual"),
    "has_culprit": lambda request: request.blame is not None,
}
_LABELS = {"outcome": attrgetter("outcome"), "cause": attrgetter("verdict.cause")}

Column = NDArray[Any]


class Table(NamedTuple):
    """NaN is unknown."""

    columns: dict[str, Column]
    ledger: dict[str, Column]  # Seconds, by cause.
    missed_tokens: dict[str, Column]  # By the reason for a cache miss; NaN without such a miss.

    @property
    def size(self) -> int:
        return len(self.columns["outcome"])

    def rows(self, chosen: Column | list[int]) -> "Table":
        """By their numbers, or by a mask."""
        return Table(*({name: each[chosen] for name, each in part.items()} for part in self))


def table_of(requests: Sequence[Request]) -> Table:
    table = Table({}, {}, {})
    for kind, getters in ((float, _NUMBERS), (bool, _FLAGS), (object, _LABELS)):
        for name, get in getters.items():
            table.columns[name] = np.array(list(map(get, requests)), kind)
    ledgers = [request.verdict.ledger for request in requests]
    for cause in sorted(set().union(*ledgers)):
        table.ledger[cause] = np.array([ledger.get(cause, 0.0) for ledger in ledgers])
    for row, request in enumerate(requests):
        for core in request.cores:
            if reason := core.miss_reason:
                if reason not in table.missed_tokens:
                    table.missed_tokens[reason] = np.full(len(requests), np.nan)
                column = table.missed_tokens[reason]
                column[row] = (column[row] if column[row] > 0 else 0) + (core.missed_tokens or 0)
    return table
