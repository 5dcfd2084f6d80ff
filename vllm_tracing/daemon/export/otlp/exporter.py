"""Hands finished traces to every destination, and holds the metrics."""

import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp import resource
from vllm_tracing.daemon.export.otlp.clients import Client, Console
from vllm_tracing.daemon.export.otlp.destinations import resolve
from vllm_tracing.daemon.export.otlp.encode_json import JsonLinesEncoder
from vllm_tracing.daemon.export.otlp.limits import SpanLimits
from vllm_tracing.daemon.export.otlp.metric_reporter import MetricReporter
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.otlp.sink import Sink
from vllm_tracing.daemon.export.otlp.trace_file import FILE, TraceFile, claim, hold_open
from vllm_tracing.daemon.export.plugins import kinds
from vllm_tracing.schema import names, settings

# Enough to ride out a blip at exit, and few enough that a dead collector barely delays it.
_ATTEMPTS_AT_EXIT = 4


class Exporter:
    """Encodes on the caller's thread. Its own threads do all the waiting for destinations."""

    def __init__(self, *, with_metrics: bool = True) -> None:
        self._resource = found = resource.detect()
        self._reporter = MetricReporter(found, enabled=with_metrics)
        self.metrics, self.flush_metrics = self._reporter.instruments, self._reporter.flush
        for counter in (names.RECORDS_DROPPED, names.GUARD_FAILURES):
            self.metrics.add(counter, (), 0)
        self.metrics.add(names.SPANS_DROPPED, ("overload", "overload"), 0)
        self._shed = 0
        self._limit, self._lines = SpanLimits().apply, JsonLinesEncoder(found)
        self._headings: dict[str, bytes] = {}
        self._first_file = self.file = settings.FILE.get()  # `file` is the one in force.
        self.before_new_file: Callable[[], None] = lambda: None
        exporters, self.sampler, self._processor = kinds.load(found)
        self.plugins = [each for each in (*exporters, self.sampler, self._processor) if each]
        clients = (
            resolve(otel.TRACES),
            self.file and TraceFile(self.file, self._headings),
            "console" in otel.TRACES_EXPORTER.get() and Console(),
            *exporters,
        )
        # Both lists are replaced, never changed in place, as flushes read them from other threads.
        self._sinks = [Sink(c, found, self.metrics) for c in clients if isinstance(c, Client)]
        self._replaced_sinks: list[Sink] = []

    def export(
        self,
        spans: list[Span],
        *,
        important: bool,
        file_only: bool = False,
        repeat_as: str | None = None,
    ) -> None:
        """Queue one whole trace. When a queue is full, `important` ones are the last to go.

        With `repeat_as`, the trace also begins each later trace file, until another one is given
        under that name.
        """
        sinks = [s for s in self._sinks if s.name == FILE] if file_only else self._sinks
        if not sinks and repeat_as is None:
            return
        if (result := self._processor.process(spans) if self._processor else spans) is None:
            for sink in sinks:
                sink.lose(len(spans), "processor")
            return
        if repeat_as is not None:
            with guard.guarded("span encoding"):
                self._headings[repeat_as] = self._line(result)
        for sink in sinks:
            allowed = result if sink.name == FILE else list(map(Span.for_back_ends, result))
            sink.put(self._limit(allowed), important)

    def encode_line(self, spans: list[Span]) -> bytes:
        """One trace as a line of a trace file. Empty if the span processor failed on it."""
        result = self._processor.process(spans) if self._processor else spans
        return self._line(result) if result else b""

    def redact(self, texts: Attributes) -> Attributes:
        """A request's attributes as the span processor leaves them, for a table of them."""
        return self._processor.redact(texts) if self._processor else texts

    def set_file(self, path: str | None) -> None:
        """Write later traces to `path`, or to no file. Those queued still go to the earlier file.

        Raises ValueError, and changes nothing, unless `path` is the file from the start, or is
        new, empty or a trace file.
        """
        if path == self.file:
            return
        if path and path != self._first_file:
            claim(path)
        self.before_new_file()
        if self._first_file:
            hold_open(self._first_file)
        replaced = [sink for sink in self._sinks if sink.name == FILE]
        self._replaced_sinks = [s for s in self._replaced_sinks if not s.closed] + replaced
        sinks = [sink for sink in self._sinks if sink.name != FILE]
        if path:
            sinks.append(Sink(TraceFile(path, self._headings), self._resource, self.metrics))
        self.file, self._sinks = path, sinks
        for sink in replaced:
            threading.Thread(target=_deliver_and_close, args=[sink], daemon=True).start()

    def has_room(self) -> bool:
        """False while a destination that is making progress has a half-full queue.

        One that is dead, stuck or failing is left out, and sheds what does not fit. Plug-in
        exporters count only when none of ours works, and then the fastest sets the pace.
        """
        if not any(map(Sink.is_half_full, self._sinks)):
            return True
        working = [sink for sink in self._sinks if sink.is_working()]
        if own := [sink for sink in working if not sink.client.is_plugin]:
            return not any(map(Sink.is_half_full, own))
        return not working or not all(map(Sink.is_half_full, working))

    def is_worth_waiting_for(self) -> bool:
        """Whether any destination takes traces, or may yet take those of a failure."""
        sinks = self._sinks  # With none, the metrics are what an exit waits for.
        return not sinks or any(sink.is_worth_waiting_for() for sink in sinks)

    def shed(self, span_count: int) -> None:
        """Count spans that were given up before they came here."""
        self._shed += span_count
        self.metrics.add(names.SPANS_DROPPED, ("overload", "overload"), span_count)
        guard.warn(
            "overload",
            f"The export process is overloaded and sheds whole traces: {self._shed} spans dropped "
            f"so far. Sampling ({settings.SAMPLER.variable}) lowers its load.",
        )

    def flush(self, timeout: float, *, retry: bool = False) -> bool:
        """Deliver the traces exported so far. Without `retry`, a failed attempt ends the wait."""
        return _flush(self._all_sinks(), timeout, math.inf if retry else 1)

    def mark(self) -> Callable[[], bool]:
        """The result says whether the traces exported so far have all left the queues."""
        marks = {sink: sink.newest for sink in self._all_sinks()}
        return lambda: not any(sink.holds(number) for sink, number in marks.items())

    def drain(self, timeout: float, longest: float) -> None:
        """Deliver the traces exported so far, for an exit.

        After `timeout` this goes on only for destinations that are worth waiting for, up to
        `longest` seconds in all.
        """
        started, marks = time.monotonic(), {sink: sink.newest for sink in self._all_sinks()}
        _flush(list(marks), timeout, _ATTEMPTS_AT_EXIT)
        while time.monotonic() < started + longest and any(
            sink.holds(number) and sink.is_worth_waiting_for() for sink, number in marks.items()
        ):
            time.sleep(0.02)

    def shutdown(self, timeout: float, *, longest: float = 0) -> None:
        """Drain, and log what could not be delivered. Safe to repeat."""
        started = time.monotonic()
        # The metrics go last, so that they count the last spans. They keep a share of the time.
        reserve = max(timeout / 4, 0)
        self.drain(timeout - (reserve if self.metrics.enabled else 0), longest - reserve)
        self.close(max(started + timeout - time.monotonic(), reserve))

    def close(self, timeout: float) -> None:
        """Drop what is still queued. The metrics and the plug-ins' own buffers get `timeout`."""
        deadline = time.monotonic() + timeout
        for sink in self._all_sinks():
            sink.close()
        if self._shed:
            guard.log.warning(f"{self._shed} spans dropped in all because of overload.")
            self._shed = 0
        stopping = [plugin.stopping for plugin in self.plugins]
        self._reporter.shutdown(timeout)
        futures.wait(stopping, max(deadline - time.monotonic(), 0))

    def health(self) -> dict[str, Any]:
        plugins = [plugin.status() for plugin in self.plugins]
        return {"sinks": [sink.health() for sink in self._sinks], "plugins": plugins}

    def _all_sinks(self) -> list[Sink]:
        return self._sinks + self._replaced_sinks

    def _line(self, spans: list[Span]) -> bytes:
        return self._lines.batch([self._lines.trace(self._limit(spans))])


def _flush(sinks: list[Sink], timeout: float, attempts: float) -> bool:
    deadline = time.monotonic() + timeout
    waits = [sink.start_flush(attempts) for sink in sinks if not sink.closed]
    results = [wait(deadline) for wait in waits]
    return all(results)


def _deliver_and_close(sink: Sink) -> None:
    _flush([sink], math.inf, _ATTEMPTS_AT_EXIT)
    sink.close()
