"""An installed `SpanExporter` as one more destination, with a queue and a thread of its own."""

import os
import pickle
from typing import Any

from opentelemetry.sdk.trace.export import SpanExportResult

from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import SendFailure
from vllm_tracing.daemon.export.otlp.destinations import configured_endpoint
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.otlp.routes import Route
from vllm_tracing.daemon.export.otlp.sink_log import SinkLog
from vllm_tracing.daemon.export.plugins.loading import Plugin, PluginError, find
from vllm_tracing.daemon.export.plugins.sdk_spans import Converter
from vllm_tracing.schema import settings

# About the 512 spans that the SDK hands to an exporter at a time.
_BATCH_BYTES = 256 << 10


class ExporterPlugin(Plugin):
    """It is its own route's encoder and client."""

    # Spans wait as bytes, so that the limit on a queue holds. Only this process reads them.
    trace = batch = staticmethod(pickle.dumps)

    def __init__(self, name: str, resource: Attributes) -> None:
        if name in otel.OFFICIAL_EXPORTERS and settings.text_of(settings.BUILTIN_ENDPOINT):
            _restore_users_endpoint()
        self._converter = Converter(resource)
        log, timeout = SinkLog(f"the exporter {name}"), otel.TIMEOUT.get(otel.TRACES) / 1000
        self.route = Route(name, log, self, self, _BATCH_BYTES, timeout + 3, is_plugin=True)
        super().__init__("exporter", name, "Its spans are dropped and counted, and go nowhere else")

    def create(self) -> Any:
        return find(self.name, "opentelemetry_traces_exporter")()

    def send(self, payload: bytes) -> SendFailure | None:
        """A failed batch is not tried again: by the SDK's contract, the exporter has done that."""
        spans = [span for trace in pickle.loads(payload) for span in pickle.loads(trace)]
        self.wait_until_loaded(None)
        try:
            self.call(lambda exporter: self._export(exporter, spans), timeout=None)
        except PluginError as error:
            self.failed(str(error), log=False)  # The sink logs it, with what was lost.
            return SendFailure(str(error))
        return None

    def close(self) -> None:
        self.start_shutdown()

    def _export(self, exporter: Any, spans: list[Span]) -> None:
        if exporter.export(list(map(self._converter.ended, spans))) is SpanExportResult.FAILURE:
            raise PluginError("it reported a failure")


def _restore_users_endpoint() -> None:
    """The SDK's exporters read the environment, where vLLM may have put its own flag's value."""
    variable, found = otel.ENDPOINT.specific[otel.TRACES].variable, configured_endpoint(otel.TRACES)
    if found and found[1] != otel.ENDPOINT.generic.variable:
        os.environ[variable] = found[0]
    else:
        os.environ.pop(variable, None)
