"""Exports the instruments at each interval, and once more at the end."""

import contextlib
import queue
import threading
import time

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.attempts import Client, SendFailure, backoff
from vllm_tracing.daemon.export.otlp.console import Console
from vllm_tracing.daemon.export.otlp.destinations import METRICS, Destination, resolve
from vllm_tracing.daemon.export.otlp.instruments import (
    MAX_SERIES,
    OVERFLOW,
    Instruments,
    Series,
    SeriesTable,
)
from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.daemon.export.otlp.otlp_client import OtlpClient

# Seconds between warnings, and between tries of a back end that takes no metrics.
_RARELY = 600.0
# Prometheus keeps one sample for each millisecond, so points must be at least that far apart.
_MILLISECOND = 1_000_000


def start_metrics(
    resource: Attributes, plugin: Client | None
) -> tuple[Instruments, "MetricReporter | None"]:
    """The instruments, and their reporter if the settings give metrics a destination."""
    to = resolve(METRICS)
    otlp = to if isinstance(to, Destination) and not to.problem else None
    console = "console" in otel.METRICS_EXPORTER.get()
    instruments = Instruments(
        enabled=bool(otlp or console), exemplars=otel.EXEMPLAR_FILTER.get() != "always_off"
    )
    if not instruments.enabled:
        return instruments, None
    return instruments, MetricReporter(
        instruments,
        resource,
        (plugin or OtlpClient(otlp)) if otlp else None,
        "the SDK's metric exporter" if plugin else otlp.target if otlp else "stderr",
        as_json=plugin is None and otlp is not None and otlp.protocol == otel.HTTP_JSON,
        console=console,
    )


class MetricReporter:
    """There is no queue: what was not delivered stays in the totals for the next export."""

    def __init__(
        self,
        instruments: Instruments,
        resource: Attributes,
        client: Client | None,
        target: str,
        *,
        as_json: bool,
        console: bool,
    ) -> None:
        self._instruments, self._resource = instruments, resource
        self._client, self._target = client, target
        self._as_json, self._console = as_json, console
        self._interval = otel.METRIC_INTERVAL.get() / 1000
        self._delta = otel.TEMPORALITY.get() != "cumulative"
        self._tables: dict[str, SeriesTable] = {}
        self._known: set[Series] = set()
        self._retired: set[tuple[str, str]] = set()
        self._start_ns = time.time_ns()
        self._delivered_ns = self._start_ns + _MILLISECOND
        self._paused_until = 0.0
        self._printing: threading.Thread | None = None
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
            with contextlib.suppress(queue.Empty):
                done = self._orders.get(timeout=delay)
                last = done is None
            with guard.guarded("metric export"):
                self._collect()
                if time.monotonic() >= self._paused_until:
                    failure = self._export()
            failures = failures + 1 if failure and failure.retry else 0
            delay = self._interval
            if failure:
                self._report(failure)
                if failure.retry:
                    delay = min(delay, max(backoff(failures), failure.pause))
            if done:
                done.set()
        if self._client:
            self._client.close()

    def _collect(self) -> None:
        while self._instruments.retired:
            self._retired.add(self._instruments.retired.popleft())
        for newer in self._instruments.take():
            metric = newer.metric
            table = self._tables.setdefault(metric.name, SeriesTable(metric))
            for labels, series in newer.items():
                if metric.kind == "gauge":
                    table[labels].total = series.total
                else:
                    table[labels].absorb(series)
            if OVERFLOW in table:
                message = f"{metric.name} has {MAX_SERIES} series; further ones share one."
                guard.warn_once(metric.name, message)

    def _export(self) -> SendFailure | None:
        if not self._tables:
            return None
        from vllm_tracing.daemon.export.otlp import encode_metrics

        now = max(time.time_ns(), self._delivered_ns + 2 * _MILLISECOND)
        period = encode_metrics.Period(self._start_ns, self._delivered_ns, now, self._delta)
        request = encode_metrics.build(self._resource, self._tables.values(), period, self._known)
        text = encode_metrics.to_json(request) if self._as_json or self._console else b""
        if self._console:
            self._print(text)
        failure = None
        if self._client:
            failure = self._client.send(text if self._as_json else request.SerializeToString())
        if failure is None or failure.rejected is not None:
            self._mark_delivered(now)
        return failure

    def _print(self, text: bytes) -> None:
        """On a thread of its own, so that a full pipe does not stop the export over OTLP."""
        if self._printing is None or not self._printing.is_alive():
            self._printing = threading.Thread(target=Console().send, args=(text,), daemon=True)
            self._printing.start()
            self._printing.join(0.2)

    def _mark_delivered(self, now: int) -> None:
        self._delivered_ns = now
        retired, self._retired = self._retired, set()
        if self._delta:
            self._start_ns = now
            self._tables = {n: t for n, t in self._tables.items() if t.metric.kind == "gauge"}
            return
        for table in self._tables.values():
            for labels, series in list(table.items()):
                series.exemplars.clear()
                if retired.isdisjoint(zip(table.metric.labels, labels, strict=False)):
                    self._known.add(series)
                else:
                    self._known.discard(table.pop(labels))

    def _report(self, failure: SendFailure) -> None:
        self._paused_until = time.monotonic() + (_RARELY if failure.unsupported else failure.pause)
        if failure.unsupported:
            guard.warn_once(
                f"{self._target} takes no metrics",
                f"{self._target} does not take metrics ({failure.cause.partition('. ')[0]}). "
                f"Traces are not affected. Set {otel.METRICS_EXPORTER.variable}=none, or "
                f"{otel.ENDPOINT.specific['metrics'].variable} to send them elsewhere.",
            )
        else:
            message = f"Cannot send metrics to {self._target}: {failure.cause}."
            guard.warn(f"{self._target} metrics", message, every=_RARELY)
