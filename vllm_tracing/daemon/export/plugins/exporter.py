"""An installed `SpanExporter` as one more destination, with a queue and a thread of its own."""

import io
import pickle
import threading
from typing import Any

from opentelemetry.sdk import environment_variables
from opentelemetry.sdk.trace.export import SpanExportResult

from vllm_tracing.daemon.export.otlp import destinations
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.attempts import SendFailure
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.otlp.routes import Route
from vllm_tracing.daemon.export.otlp.sink_log import SinkLog
from vllm_tracing.daemon.export.plugins.loading import Plugin, PluginError, find
from vllm_tracing.daemon.export.plugins.sdk_spans import Converter

GROUP = "opentelemetry_traces_exporter"
# About the 512 spans that the SDK hands to an exporter at a time.
_BATCH_BYTES = 256 << 10


class _Pickler:
    """Spans wait as bytes, so that the limit on a queue holds. Only this process reads them."""

    separator = b""

    def span(self, span: Span) -> bytes:
        return pickle.dumps(span)


_PICKLER = _Pickler()


class _Client:
    def __init__(self, plugin: "ExporterPlugin") -> None:
        self._plugin = plugin

    def send(self, payload: bytes, timeout: float | None = None) -> SendFailure | None:
        return self._plugin.send(payload)

    def close(self) -> None:
        self._plugin.start_shutdown()


class ExporterPlugin(Plugin):
    """What the exporters of spans and of metrics share. `client` takes encoded batches."""

    def __init__(self, kind: str, name: str, fallback: str) -> None:
        self.client = _Client(self)
        self._shutdown_lock = threading.Lock()
        super().__init__(kind, name, fallback)

    def export(self, exporter: Any, payload: bytes) -> None:
        """Decode one batch and hand it to the exporter. Runs on the plug-in's thread."""
        raise NotImplementedError

    def send(self, payload: bytes) -> SendFailure | None:
        """A failed batch is not tried again: by the SDK's contract, the exporter has done that."""
        self.wait_until_loaded(threading.TIMEOUT_MAX)
        try:
            self.call(lambda exporter: self.export(exporter, payload), timeout=None)
        except PluginError as error:
            self.failed(str(error), log=False)  # The caller logs it, with what was lost.
            return SendFailure(str(error))
        return None

    def start_shutdown(self) -> threading.Event:
        with self._shutdown_lock:  # Both the client's thread and the export process ask for it.
            return super().start_shutdown()


class SpanExporterPlugin(ExporterPlugin):
    def __init__(self, name: str, converter: Converter) -> None:
        self._converter = converter
        super().__init__("exporter", name, "Its spans are dropped and counted, and go nowhere else")
        self.route = Route(
            SinkLog(name, f"the exporter {name}"),
            self.client,
            _PICKLER,
            b"".join,
            batch_bytes=_BATCH_BYTES,
            stuck_after=otel.TIMEOUT.get(destinations.TRACES) / 1000 + 3,
            is_plugin=True,
        )

    def create(self) -> Any:
        if self.name in otel.OFFICIAL_EXPORTERS.values():
            check_credential_provider(destinations.TRACES)
        return find(self.name, GROUP)()

    def export(self, exporter: Any, payload: bytes) -> None:
        stream, spans = io.BytesIO(payload), []
        while stream.tell() < len(payload):
            spans.append(self._converter.readable(pickle.load(stream)))
        if exporter.export(spans) is SpanExportResult.FAILURE:
            raise PluginError("it reported a failure")


def check_credential_provider(signal: str) -> None:
    """An older SDK would ignore the provider, and send without its credentials."""
    provider = destinations.credential_provider(signal)
    if provider and provider.variable not in vars(environment_variables).values():
        raise PluginError(f"{provider.variable} needs a newer opentelemetry-exporter-otlp")
