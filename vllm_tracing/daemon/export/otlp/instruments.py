"""Counters, gauges and histograms that cost a dictionary look-up and an addition."""

import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.schema.names import Metric

Labels = tuple[str | None, ...]
Measurements = Iterable[tuple[Metric, Labels, float | None]]
Exemplar = tuple[str, str, int]  # Trace id, span id, Unix nanoseconds.

# The specification's default. Further label sets share one series, whose key is OVERFLOW.
MAX_SERIES = 2000
OVERFLOW: Labels = ("otel.metric.overflow",) * 16
# Prometheus keeps one sample for each millisecond, so points must be at least that far apart.
_MILLISECOND = 1_000_000


@dataclass(slots=True)
class Series:
    """A counter or gauge uses `total` only."""

    buckets: list[int]
    total: float = 0.0
    lowest: float = inf
    highest: float = -inf
    # The newest in each bucket.
    exemplars: dict[int, tuple[Exemplar, float]] = field(default_factory=dict)
    is_new: bool = True  # To the back end.


Tables = dict[Metric, dict[Labels, Series]]


def _series(tables: Tables, metric: Metric, labels: Labels) -> Series:
    table, empty = tables.setdefault(metric, {}), Series([0] * (len(metric.bounds) + 1))
    return table.setdefault(
        labels if labels in table or len(table) < MAX_SERIES else OVERFLOW, empty
    )


class Instruments:
    """Holds what was measured since the last `take`. Safe to use from any thread."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled, self._exemplars = enabled, otel.EXEMPLAR_FILTER.get() != "always_off"
        self._lock, self._tables = threading.Lock(), Tables()
        # Series with one of these labels and values end after their next export.
        self.retired: deque[tuple[str, str]] = deque(maxlen=MAX_SERIES)

    def add(self, metric: Metric, labels: Labels, value: float | None) -> None:
        self.add_all([(metric, labels, value)])

    def add_all(self, measurements: Measurements, exemplar: Exemplar | None = None) -> None:
        """To counters and histograms."""
        with self._lock:
            tables = self._tables
            for metric, labels, value in measurements if self.enabled else ():
                # None is unknown. One NaN or negative value would spoil the series for good.
                if value is None or not 0.0 <= value < inf:
                    continue
                try:
                    series = tables[metric][labels]
                except KeyError:
                    series = _series(tables, metric, labels)
                series.total += value
                if metric.bounds:
                    series.buckets[bucket := bisect_left(metric.bounds, value)] += 1
                    if value < series.lowest:
                        series.lowest = value
                    if value > series.highest:
                        series.highest = value
                    if exemplar and self._exemplars:
                        series.exemplars[bucket] = exemplar, value

    def set(self, metric: Metric, labels: Labels, value: float) -> None:
        with self._lock:
            if self.enabled and 0 <= value < inf:
                _series(self._tables, metric, labels).total = value

    def take(self) -> Tables:
        with self._lock:
            tables, self._tables = self._tables, Tables()
        return tables


class MetricTotals:
    """What the next export is to hold: all since the start, or for deltas since the last one."""

    def __init__(self) -> None:
        self.tables = Tables()
        self.is_delta = otel.TEMPORALITY.get() != "cumulative"
        self.start_ns = self.end_ns = time.time_ns()
        # When a series that is new was last known to be zero.
        self.delivered_ns = self.start_ns + _MILLISECOND
        self._retired: set[tuple[str, str]] = set()

    def collect(self, instruments: Instruments) -> None:
        while instruments.retired:
            self._retired.add(instruments.retired.popleft())
        for metric, taken in instruments.take().items():
            for labels, new in taken.items():
                old = _series(self.tables, metric, labels)
                old.total = new.total if metric.is_gauge else old.total + new.total
                old.buckets = list(map(sum, zip(old.buckets, new.buckets, strict=True)))
                old.lowest, old.highest = min(old.lowest, new.lowest), max(old.highest, new.highest)
                old.exemplars |= new.exemplars
            if OVERFLOW in self.tables[metric]:
                message = f"{metric.name} has {MAX_SERIES} series; further ones share one."
                guard.warn_once(metric.name, message)
        self.end_ns = max(time.time_ns(), self.delivered_ns + 2 * _MILLISECOND)

    def mark_delivered(self) -> None:
        self.delivered_ns = self.end_ns
        if self.is_delta:
            self.start_ns = self.end_ns
        for metric, table in list(self.tables.items()):
            if self.is_delta and not metric.is_gauge:
                del self.tables[metric]
            for labels, series in list(table.items()):
                series.is_new, series.exemplars = False, {}
                if not self._retired.isdisjoint(zip(metric.labels, labels, strict=False)):
                    del table[labels]
        self._retired.clear()
