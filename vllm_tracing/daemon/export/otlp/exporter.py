"""Hands finished traces to every destination, and holds the metrics. See `routes` for the list."""

import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import drops, resource, trace_file
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.attempts import Client
from vllm_tracing.daemon.export.otlp.encode_json import JsonEncoder
from vllm_tracing.daemon.export.otlp.metric_reporter import start_metrics
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.otlp.routes import (
    FILE,
    Encoder,
    Route,
    configured_routes,
    file_route,
)
from vllm_tracing.daemon.export.otlp.sink import Sink
from vllm_tracing.schema import names, settings

# A trace above this goes in parts, to stay under gRPC's 4 MB with the resource added.
_LARGEST_ENTRY = 3_500_000


class Extensions(Protocol):
    """What third parties add to the export. `plugins.Plugins` implements it."""

    resource: Attributes

    def routes(self) -> Iterable[Route]: ...

    def metric_client(self) -> Client | None: ...

    def process(self, spans: list[Span]) -> list[Span] | None: ...

    def redact(self, texts: Attributes) -> Attributes: ...

    def health(self) -> list[dict[str, Any]]: ...

    def shutdown(self, timeout: float) -> None: ...


class Exporter:
    """Encodes on the caller's thread. Its own threads do all the waiting for destinations."""

    def __init__(self, plugins: Extensions | None = None) -> None:
        attributes = plugins.resource if plugins else resource.detect()
        self.metrics, self._reporter = start_metrics(
            attributes, plugins.metric_client() if plugins else None
        )
        for counter in (names.RECORDS_DROPPED, names.GUARD_FAILURES):
            self.metrics.add(counter, (), 0)
        self.metrics.add(names.SPANS_DROPPED, ("overload", "overload"), 0)
        self._plugins = plugins
        self._shed = 0
        self._json = JsonEncoder(attributes, otel.limits())
        self._repeated_lines: dict[str, bytes] = {}
        routes = [
            *configured_routes(attributes, self._json),
            *(plugins.routes() if plugins else ()),
        ]
        # Both lists are replaced, never changed in place, as flushes read them from other threads.
        self._sinks = [Sink(route, self.metrics) for route in routes]
        self._replaced_sinks: list[Sink] = []
        self._first_file, self._has_left_first_file = self.file, False
        self.before_new_file: Callable[[], None] = lambda: None
        self._pass_on_headings()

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
        result = self.process(spans)
        if result is None:
            for sink in sinks:
                sink.lose(len(spans), drops.PROCESSOR)
            return
        if repeat_as is not None:
            with guard.guarded("span encoding"):
                self._repeated_lines[repeat_as] = self.encode_line(result, processed=True)
                self._pass_on_headings()
        failed = important and any(span.failed for span in result)
        for sink in sinks:
            allowed = result if sink.name == FILE else [span.for_back_ends() for span in result]
            entries = _encode(sink.route.encoder, allowed)
            if entries is None:
                sink.lose(len(result), drops.ENCODING)
            for data, span_count in entries or ():
                sink.put(data, span_count, important=important, failed=failed)

    def process(self, spans: list[Span]) -> list[Span] | None:
        """The spans as the user's span processor leaves them, or None if they must be dropped."""
        return self._plugins.process(spans) if self._plugins else spans

    def redact(self, texts: Attributes) -> Attributes:
        """A request's attributes as the span processor leaves them, for a table of them."""
        return self._plugins.redact(texts) if self._plugins else texts

    def encode_line(self, spans: list[Span], *, processed: bool = False) -> bytes:
        """One trace as a line of a trace file. Empty if the span processor failed on it."""
        result = spans if processed else self.process(spans)
        return self._json.lines([b",".join(map(self._json.span, result))]) if result else b""

    @property
    def file(self) -> str | None:
        """The path of the trace file in force."""
        return next((sink.route.log.target for sink in self._sinks if sink.name == FILE), None)

    def set_file(self, path: str | None) -> None:
        """Write later traces to `path`, or to no file. Those queued still go to the earlier file.

        Raises ValueError, and changes nothing, unless `path` is the file from the start, or is
        new, empty or a trace file.
        """
        if path == self.file:
            return
        if path and path != self._first_file:
            trace_file.claim(path)
        self.before_new_file()
        if self._first_file and not self._has_left_first_file:
            trace_file.hold_open(self._first_file)
        self._has_left_first_file = True
        added = [Sink(file_route(path, self._json), self.metrics)] if path else []
        replaced = [sink for sink in self._sinks if sink.name == FILE]
        self._replaced_sinks = [s for s in self._replaced_sinks if not s.closed] + replaced
        self._sinks = [sink for sink in self._sinks if sink.name != FILE] + added
        self._pass_on_headings()
        for sink in replaced:
            sink.close_when_empty()

    def has_room(self) -> bool:
        """False while a destination that is making progress has a half-full queue.

        One that is dead, stuck or failing is left out, and sheds what does not fit. Plug-in
        exporters count only when none of ours works, and then the fastest sets the pace.
        """
        if not any(sink.half_full for sink in self._sinks):
            return True
        working = [sink for sink in self._sinks if sink.is_working()]
        if own := [sink for sink in working if not sink.route.is_plugin]:
            return not any(sink.half_full for sink in own)
        return not working or not all(sink.half_full for sink in working)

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
        return self._flush(time.monotonic() + timeout, closing=False, retry=retry)

    def flush_metrics(self, timeout: float) -> None:
        """Export the metrics now, ahead of their interval."""
        if self._reporter:
            self._reporter.flush(timeout)

    def mark(self) -> Callable[[], bool]:
        """The result says whether the traces exported so far have all left the queues."""
        marks = [sink.mark() for sink in self._all_sinks()]
        return lambda: all(passed() for passed in marks)

    def drain(self, timeout: float, longest: float) -> None:
        """Deliver the traces exported so far, for an exit.

        After `timeout` this goes on only for destinations that are worth waiting for, up to
        `longest` seconds in all.
        """
        started, marks = time.monotonic(), [(sink, sink.mark()) for sink in self._all_sinks()]
        self._flush(started + timeout, closing=True)
        while time.monotonic() < started + longest and any(
            not passed() and sink.is_worth_waiting_for() for sink, passed in marks
        ):
            time.sleep(0.02)

    def shutdown(self, timeout: float, *, longest: float = 0) -> None:
        """Drain, and log what could not be delivered. Safe to repeat."""
        started, sinks = time.monotonic(), self._all_sinks()
        # The metrics go last, so that they count the last spans. They keep a share of the time.
        reserve = max(timeout / 4, 0)
        self.drain(timeout - (reserve if self._reporter else 0), longest - reserve)
        for sink in sinks:
            sink.close()
        if self._shed:
            guard.log.warning(f"{self._shed} spans dropped in all because of overload.")
            self._shed = 0
        deadline = max(started + timeout, time.monotonic() + reserve)
        if self._reporter:
            self._reporter.shutdown(deadline - time.monotonic())
        if self._plugins:
            self._plugins.shutdown(deadline - time.monotonic())

    def health(self) -> dict[str, Any]:
        return {
            "sinks": [sink.health() for sink in self._sinks],
            "plugins": self._plugins.health() if self._plugins else [],
        }

    def _all_sinks(self) -> list[Sink]:
        return self._sinks + self._replaced_sinks

    def _pass_on_headings(self) -> None:
        for sink in self._all_sinks():
            if isinstance(file := sink.route.client, trace_file.TraceFile):
                file.repeated_lines = tuple(self._repeated_lines.values())

    def _flush(self, deadline: float, *, closing: bool, retry: bool = False) -> bool:
        waits = [
            sink.start_flush(closing=closing, retry=retry)
            for sink in self._all_sinks()
            if not sink.closed
        ]
        results = [wait(deadline) for wait in waits]
        return all(results)


def _encode(encoder: Encoder, spans: list[Span]) -> list[tuple[bytes, int]] | None:
    """The queue entries of one trace, each with its number of spans."""
    try:
        fragments = [encoder.span(span) for span in spans]
    except Exception as error:
        guard.failed("span encoding", error)
        return None
    return [(encoder.separator.join(part), len(part)) for part in _parts(fragments)]


def _parts(fragments: list[bytes]) -> list[list[bytes]]:
    if len(fragments) < 2 or sum(map(len, fragments)) <= _LARGEST_ENTRY:
        return [fragments] if fragments else []
    middle = len(fragments) // 2
    return _parts(fragments[:middle]) + _parts(fragments[middle:])
