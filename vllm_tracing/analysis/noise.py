"""How far a figure can move by chance.

Requests that are in flight together fare alike, so they are no independent samples. Long blocks of
time nearly are, and the noise is taken from how a figure varies from block to block.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from vllm_tracing.analysis.table import Column, Table

FEWEST_BLOCKS, _MOST_BLOCKS = 3, 20
# Student's t that is exceeded once in a thousand, by the degrees of freedom.
_T = {2: 22.3, 3: 10.2, 4: 7.2, 5: 5.9, 6: 5.2, 8: 4.5, 12: 3.9, 20: 3.6, 40: 3.3}


def _t(freedom: int) -> float:
    return float(np.interp(freedom, list(_T), list(_T.values())))


class Sides:
    """Two sets of requests, whose figures may differ by chance."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = [table.served for table in tables]
        # A block outlasts most requests of the faster side.
        lengths = [np.quantile(c["duration"], 0.9) for c in self._tables if c["duration"].size]
        self._shortest_ns = max(1e9 * min(lengths, default=0), 1e8)

    def margin(self, name: str, figure: Callable[[Column], float], least: int = 5) -> float | None:
        """The factor by which a figure of a column could differ. It takes `least` values."""
        blocks = (self._by_block(c["start_ns"], c[name], figure, least) for c in self._tables)
        logs = [np.log(figures[figures > 0]) for figures in blocks]
        return None if min(map(len, logs)) < FEWEST_BLOCKS else float(np.exp(_chance(logs)))

    def chance_of_a_share(self, sides: Sequence[tuple[Column, Column]]) -> float | None:
        """By how much a share could differ. Each side has its arrivals, and a flag for each."""
        blocks = [self._by_block(starts, flags, np.mean, 5) for starts, flags in sides]
        if min(each.size for each in blocks) < FEWEST_BLOCKS:
            return None
        # Blocks can agree by luck, so it is never less than that of independent requests.
        joint = float(np.concatenate([flags for _, flags in sides]).var())
        return max(_chance(blocks), 3.3 * math.sqrt(joint * sum(1 / len(f) for _, f in sides)))

    def _by_block(
        self, starts: Column, values: Column, figure: Callable[[Column], float], least: int
    ) -> Column:
        starts, values = starts[~np.isnan(values)], values[~np.isnan(values)]
        if not starts.size:
            return values
        count = int(min(np.ptp(starts) / self._shortest_ns, starts.size / least, _MOST_BLOCKS))
        edges = starts.searchsorted(np.linspace(starts[0], starts[-1], count + 1)[1:-1])
        return np.array([figure(block) for block in np.split(values, edges) if block.size])


def _chance(sides: list[Column]) -> float:
    """The difference between two means of blocks that is still noise."""
    freedom = sum(each.size - 1 for each in sides)
    variance = sum(each.var() * each.size for each in sides) / freedom
    return float(_t(freedom) * np.sqrt(variance * sum(1 / each.size for each in sides)))


def of_a_ratio(own: Column, others: Column) -> float:
    """The margin of the ratio of two sums, from their parts in the same blocks."""
    misfit = own - others * own.sum() / others.sum()
    return float(np.exp(_t(own.size - 1) * misfit.std(ddof=1) / own.mean() / np.sqrt(own.size)))
