"""Exports the instruments at each interval, and once more at the end."""

import json
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from vllm_tracing import __version__, guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import Console, SendFailure, backoff
from vllm_tracing.daemon.export.otlp.destinations import Destination, resolve
from vllm_tracing.daemon.export.otlp.encode_json import key_values
from vllm_tracing.daemon.export.otlp.instruments import OVERFLOW, Instruments, MetricTotals, Series
from vllm_tracing.daemon.export.otlp.model import SCOPE_NAME, Attributes
from vllm_tracing.schema.names import Metric

_DELTA, _CUMULATIVE = 1, 2
# What OTLP's JSON holds as text: ids, 64-bit integers and NaN.
_FROM_TEXT: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("traceId", "spanId"), bytes.fromhex),
    **dict.fromkeys(("timeUnixNano", "startTimeUnixNano", "count", "asInt", "intValue"), int),
    "bucketCounts": lambda counts: list(map(int, counts)),
    "doubleValue": float,
}
# Seconds between warnings, and between tries of a back end that takes no metrics.
_RARELY = 600.0


class MetricReporter:
    """There is no queue: what was not delivered stays in the totals for the next export.

    If the settings give metrics no destination, it does nothing and its instruments are off.
    """

    def __init__(self, resource: Attributes, *, enabled: bool) -> None:
        to = resolve(otel.METRICS)
        self._client = to if isinstance(to, Destination) and not to.problem else None
        self._console = "console" in otel.METRICS_EXPORTER.get()
        self.instruments = Instruments(enabled=enabled and bool(self._client or self._console))
        self._resource, self._totals = resource, MetricTotals()
        self._interval = otel.METRIC_INTERVAL.get() / 1000
        self._paused_until = 0.0
        self._printing = threading.Thread()
        # An Event in this queue asks for an export now, and is set when that is done. None asks
        # for the final export.
        self._orders: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="vllm-tracing-metrics", daemon=True)
        self._thread.start()

    def flush(self, timeout: float) -> None:
        self._orders.put(done := threading.Event())
        done.wait(max(timeout, 0))

    def shutdown(self, timeout: float) -> None:
        self._orders.put(None)
        self._thread.join(max(timeout, 0))

    def _run(self) -> None:
        failures, delay, last = 0, self._interval, False
        while not last:
            done = failure = None
            with suppress(queue.Empty):
                done = self._orders.get(timeout=delay)
                last = done is None
            with guard.guarded("metric export"):
                self._totals.collect(self.instruments)
                if self._totals.tables and time.monotonic() >= self._paused_until:
                    failure = self._export()
            failures = failures + 1 if failure and failure.retry else 0
            delay = self._interval
            if failure and failure.retry:
                delay = min(delay, max(backoff(failures), failure.pause))
            if done:
                done.set()
        if self._client:
            self._client.close()

    def _export(self) -> SendFailure | None:
        request, failure = _request(self._resource, self._totals), None
        if self._console and not self._printing.is_alive():
            # On a thread of its own, so that a full pipe does not stop the export over OTLP.
            self._printing = threading.Thread(target=Console().send, args=[request], daemon=True)
            self._printing.start()
            self._printing.join(0.2)
        if to := self._client:
            if failure := to.send(request if to.protocol == otel.HTTP_JSON else _protobuf(request)):
                self._report(failure, to.target)
        if failure is None or failure.rejected is not None:
            self._totals.mark_delivered()
        return failure

    def _report(self, failure: SendFailure, target: str) -> None:
        self._paused_until = time.monotonic() + (_RARELY if failure.unsupported else failure.pause)
        if failure.unsupported:
            guard.warn_once(
                f"{target} takes no metrics",
                f"{target} does not take metrics ({failure.cause.partition('. ')[0]}). "
                f"Traces are not affected. Set {otel.METRICS_EXPORTER.variable}=none, or "
                f"{otel.ENDPOINT.specific[otel.METRICS].variable} to send them elsewhere.",
            )
        else:
            message = f"Cannot send metrics to {target}: {failure.cause}."
            guard.warn(f"{target} metrics", message, every=_RARELY)


def _request(resource: Attributes, totals: MetricTotals) -> bytes:
    """An `ExportMetricsServiceRequest`, as a line of OTLP JSON."""
    metrics = []
    for metric in totals.tables:
        data: dict[str, Any] = {"dataPoints": list(_points(metric, totals))}
        if metric.kind != "gauge":
            data["aggregationTemporality"] = _DELTA if totals.is_delta else _CUMULATIVE
        kind = (
            {"sum": data | {"isMonotonic": True}}
            if metric.kind == "counter"
            else {metric.kind: data}
        )
        metrics.append(
            {"name": metric.name, "description": metric.meaning, "unit": metric.unit, **kind}
        )
    scope = {"scope": {"name": SCOPE_NAME, "version": __version__}, "metrics": metrics}
    group = {"resource": {"attributes": key_values(resource)}, "scopeMetrics": [scope]}
    return msgspec.json.encode({"resourceMetrics": [group]}) + b"\n"


def _points(metric: Metric, totals: MetricTotals) -> Iterator[dict[str, Any]]:
    for labels, series in totals.tables[metric].items():
        named: Attributes = dict(zip(metric.labels, labels, strict=False))
        pairs = key_values({"otel.metric.overflow": True} if labels == OVERFLOW else named)
        point = {"attributes": pairs, "startTimeUnixNano": str(totals.start_ns)}
        # Prometheus' rate() cannot see the value that a series is born with, which would hide the
        # first error of each kind. So a new series begins with a zero.
        if series.is_new and not (metric.is_gauge or totals.is_delta):
            zero = Series([0] * len(series.buckets))
            yield {**point, "timeUnixNano": str(totals.delivered_ns), **_value(metric, zero)}
        yield {**point, "timeUnixNano": str(totals.end_ns), **_value(metric, series)}


def _value(metric: Metric, series: Series) -> dict[str, Any]:
    if not metric.bounds:
        # By unit and not by value, so that a series never changes its type.
        if metric.unit.startswith("{"):
            return {"asInt": str(min(round(series.total), 2**63 - 1))}
        return {"asDouble": float(series.total)}
    return {
        "count": str(sum(series.buckets)),
        "sum": series.total,
        "explicitBounds": metric.bounds,
        "bucketCounts": list(map(str, series.buckets)),
        **({"min": series.lowest, "max": series.highest} if any(series.buckets) else {}),
        "exemplars": [
            {"traceId": trace_id, "spanId": span_id, "timeUnixNano": str(at_ns), "asDouble": value}
            for (trace_id, span_id, at_ns), value in series.exemplars.values()
        ],
    }


def _protobuf(request: bytes) -> bytes:
    """`json_format.Parse` would take too long for an exit, and read the ids as base64."""
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as service

    snake_case = cache(lambda key: re.sub("([A-Z])", r"_\1", key).lower())

    def to_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {snake_case(k): _FROM_TEXT[k](v) if k in _FROM_TEXT else v for k, v in pairs}

    fields = json.loads(request, object_pairs_hook=to_fields)
    return bytes(service.ExportMetricsServiceRequest(**fields).SerializeToString())
