"""Two bounded memories that answer questions about any interval of the past in a few operations."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from operator import add, sub


class RunningTotals:
    """Several amounts that accrue over segments of time, in order and without overlap.

    Only the totals so far are stored, so the amount in any window is one subtraction. When it is
    full, its older half is kept at half the resolution: totals stay right however long ago.
    """

    def __init__(self, width: int, capacity: int = 16384) -> None:
        self._width, self._capacity = width, capacity
        self._starts, self._ends = array("q"), array("q")
        self._totals = array("d", bytes(8 * width))  # Row 0 is before the first interval.

    def __len__(self) -> int:
        return len(self._ends)

    def add(self, start: int, end: int, amounts: Sequence[float]) -> None:
        start = max(start, self.end)
        self._starts.append(start)
        self._ends.append(max(end, start))
        self._totals.extend(list(map(add, self._totals[-self._width :], amounts)))
        if len(self._ends) >= self._capacity:
            self._thin_out()

    def between(self, start: int, end: int) -> list[float]:
        return list(map(sub, self.at(end), self.at(start)))

    @property
    def end(self) -> int:
        """Totals up to this time will not change."""
        return self._ends[-1] if self._ends else 0

    def at(self, time: int) -> Sequence[float]:
        row, width = bisect_right(self._ends, time), self._width
        before = self._totals[row * width : (row + 1) * width]
        if row == len(self._ends) or time <= self._starts[row]:
            return before
        share = (time - self._starts[row]) / (self._ends[row] - self._starts[row])
        after = self._totals[(row + 1) * width : (row + 2) * width]
        return [a + (b - a) * share for a, b in zip(before, after, strict=True)]

    def _thin_out(self) -> None:
        old, width = len(self._ends) // 4 * 2, self._width
        self._starts[:old] = self._starts[0:old:2]
        self._ends[:old] = self._ends[1:old:2]
        kept = array("d")
        for row in range(0, old, 2):
            kept += self._totals[row * width : (row + 1) * width]
        self._totals[: old * width] = kept


class Peaks:
    """The largest value since any moment. It keeps only values that no later one has reached."""

    _MOST = 4096

    def __init__(self) -> None:
        self._moments: list[int] = []
        self._values: list[float] = []

    def add(self, moment: int, value: float) -> None:
        while self._values and self._values[-1] <= value:
            self._values.pop()
            self._moments.pop()
        self._moments.append(moment)
        self._values.append(value)
        # Only a value that falls thousands of times in a row gets here.
        if len(self._values) > self._MOST:
            del self._moments[1], self._values[2]

    def after(self, moment: int) -> float | None:
        index = bisect_right(self._moments, moment)
        return self._values[index] if index < len(self._values) else None
