"""Counters, gauges and histograms that cost a dictionary look-up and an addition."""

import math
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping

from vllm_tracing.schema.names import Metric

Labels = tuple[str | None, ...]
Exemplar = tuple[str, str, int]  # Trace id, span id, Unix nanoseconds.

# The specification's default. Further label sets share one series, whose key is OVERFLOW.
MAX_SERIES = 2000
OVERFLOW: Labels = ("otel.metric.overflow",) * 16


class Series:
    """A counter or gauge uses `total` only."""

    __slots__ = ("buckets", "exemplars", "highest", "lowest", "total")

    def __init__(self, metric: Metric) -> None:
        self.total: float = 0
        self.buckets = [0] * (len(metric.bounds) + 1)
        self.lowest, self.highest = math.inf, -math.inf
        self.exemplars: dict[int, tuple[Exemplar, float]] = {}  # The newest in each bucket.

    def absorb(self, newer: "Series") -> None:
        self.total += newer.total
        self.buckets = [old + new for old, new in zip(self.buckets, newer.buckets, strict=True)]
        self.lowest, self.highest = min(self.lowest, newer.lowest), max(self.highest, newer.highest)
        self.exemplars |= newer.exemplars


class SeriesTable(dict[Labels, Series]):
    """The series of one metric, made on first use."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric

    def __missing__(self, labels: Labels) -> Series:
        if len(self) >= MAX_SERIES:
            labels = OVERFLOW
        return self.setdefault(labels, Series(self.metric))


class _Tables(dict[Metric, SeriesTable]):
    def __missing__(self, metric: Metric) -> SeriesTable:
        return self.setdefault(metric, SeriesTable(metric))


class Instruments:
    """Holds what was measured since the last `take`. Safe to use from any thread."""

    def __init__(self, *, enabled: bool, exemplars: bool = True) -> None:
        self.enabled, self._exemplars = enabled, exemplars
        self._lock = threading.Lock()
        self._tables = _Tables()
        self.retired: deque[tuple[str, str]] = deque(maxlen=MAX_SERIES)

    def add(self, metric: Metric, labels: Labels, value: float) -> None:
        # One NaN or negative value would spoil the series for good.
        if self.enabled and 0 <= value < math.inf:
            with self._lock:
                self._tables[metric][labels].total += value

    def add_each(
        self, metric: Metric, labels: Labels, values: Mapping[str, float], scale: float = 1
    ) -> None:
        """Each key is the last label of a series."""
        with self._lock:
            for last, value in values.items() if self.enabled else ():
                if 0 <= value < math.inf:
                    self._tables[metric][labels + (last,)].total += value / scale

    def set(self, metric: Metric, labels: Labels, value: float) -> None:
        if self.enabled and math.isfinite(value):
            with self._lock:
                self._tables[metric][labels].total = value

    def record(
        self, metric: Metric, labels: Labels, value: float, exemplar: Exemplar | None = None
    ) -> None:
        if not (self.enabled and 0 <= value < math.inf):
            return
        bucket = bisect_left(metric.bounds, value)
        with self._lock:
            series = self._tables[metric][labels]
            series.total += value
            series.buckets[bucket] += 1
            if value < series.lowest:
                series.lowest = value
            if value > series.highest:
                series.highest = value
            if exemplar and self._exemplars:
                series.exemplars[bucket] = exemplar, value

    def retire(self, label: str, value: str) -> None:
        """End the series with this label after their next export, which frees their places."""
        self.retired.append((label, value))

    def take(self) -> list[SeriesTable]:
        with self._lock:
            tables, self._tables = self._tables, _Tables()
        return list(tables.values())
