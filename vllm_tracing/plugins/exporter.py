"""An installed `SpanExporter` as one more destination, with a queue and a thread of its own."""

import io
import pickle
import threading
from typing import Any

from opentelemetry.sdk import environment_variables
from opentelemetry.sdk.trace.export import SpanExportResult

from vllm_tracing.otlp import destinations
from vllm_tracing.otlp import otel_settings as otel
from vllm_tracing.otlp.attempts import Failure
from vllm_tracing.otlp.model import Span
from vllm_tracing.otlp.routes import Route
from vllm_tracing.otlp.sink_log import SinkLog
from vllm_tracing.plugins.loading import Plugin, PluginError, find
from vllm_tracing.plugins.sdk_spans import Converter

GROUP = "opentelemetry_traces_exporter"
# About the 512 spans that the SDK hands to an exporter at a time.
_BATCH_BYTES = 256 << 10


class _Pickler:
    """Spans wait as bytes, so that the queue's limit on memory holds. They never leave it so."""

    separator = b""

    def span(self, span: Span) -> bytes:
        return pickle.dumps(span)


_PICKLER = _Pickler()


class _Client:
    def __init__(self, plugin: "ExporterPlugin") -> None:
        self._plugin = plugin

    def send(self, payload: bytes, timeout: float | None = None) -> Failure | None:
        return self._plugin.export(payload)

    def close(self) -> None:
        self._plugin.start_shutdown()


class ExporterPlugin(Plugin):
    def __init__(self, name: str, converter: Converter) -> None:
        self._converter = converter
        self._shutdown_lock = threading.Lock()
        super().__init__("exporter", name, "Its spans are dropped and counted, and go nowhere else")
        self.route = Route(
            SinkLog(name, f"the exporter {name}"),
            _Client(self),
            _PICKLER,
            b"".join,
            batch_bytes=_BATCH_BYTES,
            stuck_after=otel.TIMEOUT.get(destinations.TRACES) / 1000 + 3,
            is_plugin=True,
        )

    def create(self) -> Any:
        if self.name in otel.OFFICIAL_EXPORTERS.values():
            destinations.restore_users_endpoint()
            provider = destinations.credential_provider(destinations.TRACES)
            if provider and provider.variable not in vars(environment_variables).values():
                raise PluginError(f"{provider.variable} needs a newer opentelemetry-exporter-otlp")
        return find(self.name, GROUP)()

    def export(self, payload: bytes) -> Failure | None:
        """A failed batch is not tried again: by the SDK's contract, the exporter has done that."""
        self.wait_until_loaded(threading.TIMEOUT_MAX)
        try:
            self.call(lambda exporter: self._export(exporter, payload), timeout=None)
        except PluginError as error:
            self.failed(str(error), log=False)  # The sink logs it, with the number of spans.
            return Failure(str(error))
        return None

    def start_shutdown(self) -> threading.Event:
        with self._shutdown_lock:  # Both the sink's thread and the export process ask for it.
            return super().start_shutdown()

    def _export(self, exporter: Any, payload: bytes) -> None:
        stream, spans = io.BytesIO(payload), []
        while stream.tell() < len(payload):
            spans.append(self._converter.readable(pickle.load(stream)))
        if exporter.export(spans) is SpanExportResult.FAILURE:
            raise PluginError("it reported a failure")
