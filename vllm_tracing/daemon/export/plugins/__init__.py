"""Third-party exporters, samplers and span processors, which run in the export process.

Each runs on a thread of its own. The SDK's tracing modules are imported only if one is named.
"""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import destinations, resource
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.attempts import Client
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.otlp.routes import Route
from vllm_tracing.daemon.export.plugins.loading import Plugin
from vllm_tracing.schema import settings

if TYPE_CHECKING:
    from vllm_tracing.daemon.export.plugins.exporter import ExporterPlugin, SpanExporterPlugin
    from vllm_tracing.daemon.export.plugins.processor import ProcessorPlugin
    from vllm_tracing.daemon.export.plugins.sampler import SamplerPlugin


class Plugins:
    """The plug-ins that the settings name. Give it to `Exporter`, and ask `sampler` per request."""

    def __init__(self) -> None:
        self.resource = resource.detect()
        self.exporters: list[SpanExporterPlugin] = []
        self._metric_exporter: ExporterPlugin | None = None
        self.sampler: SamplerPlugin | None = None
        self.processor: ProcessorPlugin | None = None
        for variable in ("OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"):
            if settings.text_of(variable):
                guard.warn_once(
                    variable,
                    f"{variable} is not read. Name the exporter in "
                    f"{otel.TRACES_EXPORTER.variable}, the sampler in {settings.SAMPLER.variable} "
                    f"and the span processor in {settings.SPAN_PROCESSOR.variable}.",
                )
        exporters, sampler = destinations.plugin_exporters(), settings.SAMPLER.get()
        processors = settings.SPAN_PROCESSOR.get()
        if exporters or processors or sampler not in settings.STANDARD_SAMPLERS:
            self._load(exporters, sampler, processors)
        provider = destinations.credential_provider(destinations.METRICS)
        if provider and not isinstance(destinations.resolve(destinations.METRICS), str):
            from vllm_tracing.daemon.export.plugins.metric_exporter import MetricExporterPlugin

            self._metric_exporter = MetricExporterPlugin(provider.exporter)

    def _load(self, exporters: list[str], sampler: str, processors: tuple[str, ...]) -> None:
        from vllm_tracing.daemon.export.plugins.exporter import SpanExporterPlugin
        from vllm_tracing.daemon.export.plugins.processor import ProcessorPlugin
        from vllm_tracing.daemon.export.plugins.sampler import SamplerPlugin
        from vllm_tracing.daemon.export.plugins.sdk_spans import Converter

        if set(exporters) & set(otel.OFFICIAL_EXPORTERS.values()):
            destinations.restore_users_endpoint()
        converter = Converter(self.resource)
        self.exporters = [SpanExporterPlugin(name, converter) for name in exporters]
        if sampler not in settings.STANDARD_SAMPLERS:
            self.sampler = SamplerPlugin(sampler)
        if processors:
            self.processor = ProcessorPlugin(processors, converter)

    def routes(self) -> Iterable[Route]:
        return [exporter.route for exporter in self.exporters]

    def metric_client(self) -> Client | None:
        """What sends the metrics in place of the built-in client, if anything does."""
        return self._metric_exporter.client if self._metric_exporter else None

    def wait_until_loaded(self) -> None:
        for plugin in self._all():
            plugin.wait_until_loaded()

    def process(self, spans: list[Span]) -> list[Span] | None:
        """The spans as every destination is to see them, or None if the processor failed."""
        if self.sampler:
            spans = self.sampler.annotate(spans)
        return self.processor.process(spans) if self.processor else spans

    def redact(self, texts: Attributes) -> Attributes:
        return self.processor.redact(texts) if self.processor else texts

    def health(self) -> list[dict[str, Any]]:
        return [plugin.health() for plugin in self._all()]

    def shutdown(self, timeout: float) -> None:
        """Let each plug-in send what it has buffered. One that hangs is left behind."""
        deadline = time.monotonic() + timeout
        for finished in [plugin.start_shutdown() for plugin in self._all()]:
            finished.wait(max(deadline - time.monotonic(), 0))

    def _all(self) -> list[Plugin]:
        plugins = (*self.exporters, self._metric_exporter, self.sampler, self.processor)
        return [plugin for plugin in plugins if plugin]
