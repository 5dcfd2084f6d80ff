"""Splits a slow step's excess by the evidence: garbage collection, no CPU, or none."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

# Takes a window in nanoseconds, and gives the seconds in it that the core could not run.
CpuProbe = Callable[[int, int], float]


class Excess(NamedTuple):
    """Seconds."""

    gc: float = 0.0
    cpu: float = 0.0
    unexplained: float = 0.0


class Evidence:
    """What is known of one process's stoppages."""

    def __init__(self, time_without_cpu: CpuProbe | None = None) -> None:
        self._time_without_cpu = time_without_cpu
        self._collections: deque[tuple[int, int]] = deque(maxlen=256)

    def collected_garbage(self, start: int, end: int) -> None:
        self._collections.append((start, end))

    def collecting(self, start: int, end: int) -> float:
        total = 0
        for began, ended in reversed(self._collections):
            if ended <= start:
                break
            total += max(min(end, ended) - max(start, began), 0)
        return total / 1e9

    def without_cpu(self, start: int, end: int) -> float:
        return self._time_without_cpu(start, end) if self._time_without_cpu else 0.0

    def stoppage(self, start: int, end: int) -> float:
        return self.collecting(start, end) + self.without_cpu(start, end)

    def explain(self, start: int, end: int, excess: float) -> Excess:
        """Evidence for most of the excess takes all of it, as neither figure is exact."""
        gc = min(self.collecting(start, end), excess)
        cpu = min(self.without_cpu(start, end), excess - gc) if gc < excess else 0.0
        known = gc + cpu
        if known >= 0.7 * excess > 0:
            return Excess(gc=excess * gc / known, cpu=excess * cpu / known)
        if known < 0.1 * excess:
            return Excess(unexplained=excess)
        return Excess(gc, cpu, excess - known)
