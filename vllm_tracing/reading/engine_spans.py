"""The spans that are about a server or an engine, from OTLP's JSON form to the readers' types."""

from collections.abc import Callable

from vllm_tracing import names
from vllm_tracing.reading.engines import Coverage, Server
from vllm_tracing.reading.model import Traces
from vllm_tracing.reading.scanner import Json
from vllm_tracing.reading.values import attributes_of, interval, is_true, key_of, number, whole


class EngineSpans:
    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._seen: set[str] = set()
        self._readers: dict[object, Callable[[Json, Json, Server], None]] = {
            names.COVERAGE_SPAN: self._coverage,
        }

    def add(self, span: Json, server: Server) -> bool:
        """False if it is no such span. Each rotated file repeats some, and they count once."""
        read = self._readers.get(span.get("name"))
        if read and (key := key_of(span)) not in self._seen:
            read(span, attributes_of(span), server)
            self._seen.add(key)
        return read is not None

    def finish(self) -> None:
        self._traces.coverage.sort(key=lambda each: each.start_ns)

    def _coverage(self, span: Json, attributes: Json, server: Server) -> None:
        def counted(name: str) -> int:
            return whole(attributes.get(f"vllm.coverage.{name}")) or 0

        start_ns, end_ns = interval(span)
        self._traces.coverage.append(
            Coverage(
                server=server,
                start_ns=start_ns,
                end_ns=end_ns,
                ratio=number(attributes.get("vllm.coverage.ratio")),
                paused=is_true(attributes.get("vllm.coverage.paused")),
                unsampled=counted("unsampled_requests"),
                shed=counted("shed_requests"),
                dropped=counted("dropped_records") + counted("dropped_spans"),
            )
        )
