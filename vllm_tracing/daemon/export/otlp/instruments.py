"""Counters, gauges and histograms that cost a dictionary look-up and an addition."""

import threading
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Mapping
from math import inf, isfinite

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.schema.names import Metric

Labels = tuple[str | None, ...]
Exemplar = tuple[str, str, int]  # Trace id, span id, Unix nanoseconds.

# The specification's default. Further label sets share one series, whose key is OVERFLOW.
MAX_SERIES = 2000
OVERFLOW: Labels = ("otel.metric.overflow",) * 16
# Prometheus keeps one sample for each millisecond, so points must be at least that far apart.
_MILLISECOND = 1_000_000


class Series(Struct):
    """A counter or gauge uses `total` only."""

    buckets: list[int]
    total: float = 0
    lowest: float = inf
    highest: float = -inf
    exemplars: dict[int, tuple[Exemplar, float]] = {}  # The newest in each bucket.
    is_new: bool = True  # To the back end.

    def absorb(self, newer: "Series") -> None:
        self.total += newer.total
        self.buckets = [old + new for old, new in zip(self.buckets, newer.buckets, strict=True)]
        self.lowest, self.highest = min(self.lowest, newer.lowest), max(self.highest, newer.highest)
        self.exemplars |= newer.exemplars


Tables = defaultdict[Metric, dict[Labels, Series]]


def _begin(table: dict[Labels, Series], metric: Metric, labels: Labels) -> Series:
    empty = Series([0] * (len(metric.bounds) + 1))
    return table.setdefault(labels if len(table) < MAX_SERIES else OVERFLOW, empty)


class Instruments:
    """Holds what was measured since the last `take`. Safe to use from any thread."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled, self._exemplars = enabled, otel.EXEMPLAR_FILTER.get() != "always_off"
        self._lock = threading.Lock()
        self._tables = Tables(dict)
        self.retired: deque[tuple[str, str]] = deque(maxlen=MAX_SERIES)

    def add(self, metric: Metric, labels: Labels, value: float | None) -> None:
        # None is unknown. One NaN or negative value would spoil the series for good.
        if self.enabled and value is not None and 0 <= value < inf:
            with self._lock:
                table = self._tables[metric]
                (table.get(labels) or _begin(table, metric, labels)).total += value

    def add_each(
        self, metric: Metric, labels: Labels, values: Mapping[str, float], scale: float = 1
    ) -> None:
        """Each key is the last label of a series."""
        with self._lock:
            table = self._tables[metric]
            for last, value in values.items() if self.enabled else ():
                if 0 <= value < inf:
                    each = labels + (last,)
                    (table.get(each) or _begin(table, metric, each)).total += value / scale

    def set(self, metric: Metric, labels: Labels, value: float) -> None:
        if self.enabled and isfinite(value):
            with self._lock:
                table = self._tables[metric]
                (table.get(labels) or _begin(table, metric, labels)).total = value

    def record(
        self, metric: Metric, labels: Labels, value: float | None, exemplar: Exemplar | None = None
    ) -> None:
        if value is None or not (self.enabled and 0 <= value < inf):
            return
        bucket = bisect_left(metric.bounds, value)
        with self._lock:
            table = self._tables[metric]
            series = table.get(labels) or _begin(table, metric, labels)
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

    def take(self) -> Tables:
        with self._lock:
            tables, self._tables = self._tables, Tables(dict)
        return tables


class Totals:
    """What the next export is to hold: all since the start, or for deltas since the last one."""

    def __init__(self) -> None:
        self.tables = Tables(dict)
        self.is_delta = otel.TEMPORALITY.get() != "cumulative"
        self.start_ns = self.end_ns = time.time_ns()
        # When a series that is new was last known to be zero.
        self.delivered_ns = self.start_ns + _MILLISECOND
        self._retired: set[tuple[str, str]] = set()

    def collect(self, instruments: Instruments) -> None:
        while instruments.retired:
            self._retired.add(instruments.retired.popleft())
        for metric, taken in instruments.take().items():
            for labels, newer in taken.items():
                table = self.tables[metric]
                series = table.get(labels) or _begin(table, metric, labels)
                series.absorb(newer)
                if metric.kind == "gauge":
                    series.total = newer.total
            if OVERFLOW in self.tables.get(metric, ()):
                message = f"{metric.name} has {MAX_SERIES} series; further ones share one."
                guard.warn_once(metric.name, message)
        self.end_ns = max(time.time_ns(), self.delivered_ns + 2 * _MILLISECOND)

    def mark_delivered(self) -> None:
        self.delivered_ns = self.end_ns
        if self.is_delta:
            self.start_ns = self.end_ns
        for metric, table in list(self.tables.items()):
            if self.is_delta and metric.kind != "gauge":
                del self.tables[metric]
            for labels, series in list(table.items()):
                series.is_new, series.exemplars = False, {}
                if not self._retired.isdisjoint(zip(metric.labels, labels, strict=False)):
                    del table[labels]
        self._retired.clear()
