"""Exports the instruments at each interval, and once more at the end."""

import contextlib
import queue
import threading
import time

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import Console, SendFailure, backoff
from vllm_tracing.daemon.export.otlp.destinations import Destination, resolve
from vllm_tracing.daemon.export.otlp.instruments import Instruments, Totals
from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.daemon.export.otlp.otlp_client import OtlpClient

# Seconds between warnings, and between tries of a back end that takes no metrics.
_RARELY = 600.0


class MetricReporter:
    """There is no queue: what was not delivered stays in the totals for the next export.

    If the settings give metrics no destination, it does nothing and its instruments are off.
    """

    def __init__(self, resource: Attributes) -> None:
        to = resolve(otel.METRICS)
        self._client = OtlpClient(to) if isinstance(to, Destination) and not to.problem else None
        self._console = "console" in otel.METRICS_EXPORTER.get()
        self.instruments = Instruments(enabled=bool(self._client or self._console))
        self._resource, self._totals = resource, Totals()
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
            with contextlib.suppress(queue.Empty):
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
        from vllm_tracing.daemon.export.otlp import encode_metrics

        request, failure = encode_metrics.build(self._resource, self._totals), None
        if self._console and not self._printing.is_alive():
            # On a thread of its own, so that a full pipe does not stop the export over OTLP.
            text = encode_metrics.to_json(request)
            self._printing = threading.Thread(target=Console().send, args=(text,), daemon=True)
            self._printing.start()
            self._printing.join(0.2)
        if client := self._client:
            as_json = client.destination.protocol == otel.HTTP_JSON
            payload = encode_metrics.to_json(request) if as_json else request.SerializeToString()
            if failure := client.send(payload):
                self._report(failure, client.destination.target)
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
