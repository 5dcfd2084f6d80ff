"""The way out for finished traces and for metrics, set up from the environment."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vllm_tracing import guard, names, settings
from vllm_tracing.otlp import otel_settings as otel
from vllm_tracing.otlp import resource
from vllm_tracing.otlp.attempts import Client
from vllm_tracing.otlp.destinations import METRICS, TRACES, Destination, resolve
from vllm_tracing.otlp.encode_json import JsonEncoder
from vllm_tracing.otlp.encode_protobuf import ProtobufEncoder
from vllm_tracing.otlp.encoding import SpanEncoder
from vllm_tracing.otlp.instruments import Instruments
from vllm_tracing.otlp.metric_reporter import MetricReporter
from vllm_tracing.otlp.model import Attributes, Span
from vllm_tracing.otlp.otlp_client import OtlpClient
from vllm_tracing.otlp.sink import BATCH_BYTES, Sink
from vllm_tracing.otlp.sink_log import FileLog, MisconfiguredLog, SinkLog
from vllm_tracing.otlp.trace_file import Console, TraceFile

TEST_SPAN = "vllm_tracing.test"
# A trace above this goes in parts, to stay under gRPC's 4 MB with the resource added.
_LARGEST_ENTRY = 3_500_000


class _Route(NamedTuple):
    log: SinkLog
    client: Client
    encoder: SpanEncoder
    payload_of: Callable[[list[bytes]], bytes]
    batch_bytes: int = BATCH_BYTES
    stuck_after: float = 3.0


def _routes(attributes: Attributes) -> Iterator[_Route]:
    limits = otel.limits()
    json = JsonEncoder(attributes, limits)

    def lines(traces: list[bytes]) -> bytes:
        return b"".join([json.request([trace]) + b"\n" for trace in traces])

    if isinstance(to := resolve(TRACES), Destination):
        encoder = json if to.protocol == otel.HTTP_JSON else ProtobufEncoder(attributes, limits)
        log = (MisconfiguredLog if to.problem else SinkLog)("otlp", to.target)
        yield _Route(log, OtlpClient(to), encoder, encoder.request, stuck_after=to.timeout + 3)
    if path := settings.FILE.get():
        max_size = settings.FILE_MAX_SIZE.get()
        # A batch is never split between two files, so it must be small beside one.
        batch_bytes = min(BATCH_BYTES, max_size // 16)
        yield _Route(FileLog("file", path), TraceFile(path, max_size), json, lines, batch_bytes)
    if "console" in otel.TRACES_EXPORTER.get():
        yield _Route(SinkLog("console", "stderr"), Console(), json, lines)


class Exporter:
    """Encodes on the caller's thread. Its own threads do all the waiting."""

    def __init__(self) -> None:
        attributes = resource.detect()
        to = resolve(METRICS)
        otlp = to if isinstance(to, Destination) and not to.problem else None
        console = "console" in otel.METRICS_EXPORTER.get()
        self.metrics = Instruments(
            enabled=bool(otlp or console), exemplars=otel.EXEMPLAR_FILTER.get() != "always_off"
        )
        for counter in (names.RECORDS_DROPPED, names.GUARD_FAILURES):
            self.metrics.add(counter, (), 0)
        self.metrics.add(names.SPANS_DROPPED, ("overload",), 0)
        self._reporter = None
        if self.metrics.enabled:
            self._reporter = MetricReporter(
                self.metrics,
                attributes,
                OtlpClient(otlp) if otlp else None,
                otlp.target if otlp else "stderr",
                as_json=otlp is not None and otlp.protocol == otel.HTTP_JSON,
                console=console,
            )
        self._shed = 0
        self._sinks: list[Sink] = []
        self._sinks_of: dict[SpanEncoder, list[Sink]] = {}
        for route in _routes(attributes):
            sink = Sink(
                route.log,
                route.client,
                route.payload_of,
                self.metrics,
                batch_bytes=route.batch_bytes,
                stuck_after=route.stuck_after,
            )
            self._sinks.append(sink)
            self._sinks_of.setdefault(route.encoder, []).append(sink)

    def export(self, spans: list[Span], *, important: bool) -> None:
        """Queue one whole trace. When a queue is full, `important` ones are the last to go."""
        for encoder, sinks in self._sinks_of.items():
            try:
                fragments = [encoder.span(span) for span in spans]
            except Exception as error:
                guard.failed("span encoding", error)
                for sink in sinks:
                    sink.lose(len(spans))
                continue
            for part in _parts(fragments):
                data = encoder.separator.join(part)
                for sink in sinks:
                    sink.put(data, len(part), important)

    def shed(self, span_count: int) -> None:
        """Count spans that were given up before they came here."""
        self._shed += span_count
        self.metrics.add(names.SPANS_DROPPED, ("overload",), span_count)
        guard.warn(
            "overload",
            f"The export process is overloaded and sheds whole traces: {self._shed} spans dropped "
            f"so far. Sampling ({settings.SAMPLER.variable}) lowers its load.",
        )

    def flush(self, timeout: float) -> bool:
        """Deliver the traces exported so far. Returns False as soon as an attempt has failed."""
        return self._flush(time.monotonic() + timeout, closing=False)

    def flush_metrics(self, timeout: float) -> None:
        """Export the metrics now, ahead of their interval."""
        if self._reporter:
            self._reporter.flush(timeout)

    def mark(self) -> Callable[[], bool]:
        """The result tells whether the traces exported so far have all left the queues."""
        marks = [sink.mark() for sink in self._sinks]
        return lambda: all(passed() for passed in marks)

    def shutdown(self, timeout: float) -> None:
        """Deliver what can be within `timeout`, and log what could not. Safe to repeat."""
        deadline = time.monotonic() + timeout
        # The metrics go last, so that they count the last spans; they keep a share of the time.
        self._flush(deadline - (timeout / 4 if self._reporter else 0), closing=True)
        for sink in self._sinks:
            sink.close()
        if self._shed:
            guard.log.warning(f"{self._shed} spans dropped in all because of overload.")
            self._shed = 0
        if self._reporter:
            self._reporter.shutdown(deadline - time.monotonic())

    def health(self) -> dict[str, Any]:
        return {"sinks": [sink.health() for sink in self._sinks]}

    def describe(self) -> list[tuple[str, str]]:
        return describe()

    def send_test_span(self, timeout: float) -> list[tuple[str, str | None]]:
        return send_test_span(timeout)

    def _flush(self, deadline: float, *, closing: bool) -> bool:
        waits = [sink.start_flush(closing=closing) for sink in self._sinks]
        results = [wait(deadline) for wait in waits]
        return all(results)


def _parts(fragments: list[bytes]) -> list[list[bytes]]:
    if len(fragments) < 2 or sum(map(len, fragments)) <= _LARGEST_ENTRY:
        return [fragments] if fragments else []
    middle = len(fragments) // 2
    return _parts(fragments[:middle]) + _parts(fragments[middle:])


def describe() -> list[tuple[str, str]]:
    """The destinations in force, as (label, text), without secrets."""
    rows = [("service", resource.service_name())]
    for signal, exporters in ((TRACES, otel.TRACES_EXPORTER), (METRICS, otel.METRICS_EXPORTER)):
        to = resolve(signal)
        if isinstance(to, str) or to.problem:
            text = f"not sent over OTLP: {to if isinstance(to, str) else to.problem}"
        else:
            traits = [to.protocol, "TLS" if to.tls else "plain text"] + ["gzip"] * to.gzip
            traits += [f"header {name}=***" for name in to.headers]
            text = f"{to.target} ({', '.join(traits)})"
        rows.append(
            (signal, text + ("; printed to stderr" if "console" in exporters.get() else ""))
        )
    if path := settings.FILE.get():
        rows.append(("file", path))
    return rows


def send_test_span(timeout: float) -> list[tuple[str, str | None]]:
    """Try each destination of traces once, all within `timeout`. Gives (target, error or None)."""
    deadline, now = time.monotonic() + timeout, time.time_ns()
    span = Span(os.urandom(16).hex(), os.urandom(8).hex(), "", TEST_SPAN, now, now + 1_000_000, {})
    routes = list(_routes(resource.detect()))
    errors: list[str | None] = [f"no answer within {timeout:g} s"] * len(routes)

    def attempt(index: int, route: _Route) -> None:
        with guard.guarded("test span"):
            failure = route.client.send(route.payload_of([route.encoder.span(span)]), timeout)
            errors[index] = failure.cause if failure and failure.rejected != 0 else None
            route.client.close()

    threads = [threading.Thread(target=attempt, args=job, daemon=True) for job in enumerate(routes)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [(route.log.target, error) for route, error in zip(routes, errors, strict=True)]
