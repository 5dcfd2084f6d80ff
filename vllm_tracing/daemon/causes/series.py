"""Two bounded memories that answer questions about any interval of the past in a few operations."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import add, sub

_MOST_KNOWN = 1024


class RunningTotals:
    """Several amounts that accrue over segments of time, in order and without overlap.

    Only the totals so far are stored, so the amount in any window is one subtraction. When it is
    full, its older half is kept at half the resolution: totals stay right however long ago. It
    takes all of its memory at once, so that any later growth of the process is a leak.
    """

    def __init__(self, width: int, capacity: int) -> None:
        self.end = 0  # Totals up to this time will not change.
        self._starts, self._ends = array("q", [0]) * capacity, array("q", [0]) * capacity
        self._count, self._row = 0, struct.Struct(f"{width}d")
        self._rows = bytearray(self._row.size * (capacity + 1))  # Row 0 is before any segment.
        self._latest = self._read(0)
        # The requests of a batch or a queue all ask about the same few moments.
        self._known: dict[int, Sequence[float]] = {}

    def add(self, start: int, end: int, amounts: Iterable[float]) -> None:
        start = self._starts[self._count] = max(start, self.end)
        self.end = self._ends[self._count] = max(end, start)
        self._count += 1
        self._latest = tuple(map(add, self._latest, amounts))
        self._row.pack_into(self._rows, self._count * self._row.size, *self._latest)
        if self._count == len(self._ends):
            self._thin_out()

    def between(self, start: int, end: int) -> list[float]:
        return list(map(sub, self.at(end), self.at(start)))

    def at(self, time: int) -> Sequence[float]:
        if time >= self.end:
            return self._latest
        if (totals := self._known.get(time)) is None:
            index = bisect_right(self._ends, time, hi=self._count)
            totals, start = self._read(index), self._starts[index]
            if time > start:
                share, after = (time - start) / (self._ends[index] - start), self._read(index + 1)
                totals = [a + (b - a) * share for a, b in zip(totals, after, strict=True)]
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[time] = totals
        return totals

    def _read(self, row: int) -> Sequence[float]:
        return self._row.unpack_from(self._rows, row * self._row.size)

    def _thin_out(self) -> None:
        old = self._count // 4 * 2
        firsts = [*range(0, old, 2), *range(old, self._count)]
        for index, first in enumerate(firsts):
            last = first + (first < old)
            self._starts[index], self._ends[index] = self._starts[first], self._ends[last]
            self._row.pack_into(self._rows, (index + 1) * self._row.size, *self._read(last + 1))
        self._count = len(firsts)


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
