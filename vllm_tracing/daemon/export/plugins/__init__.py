"""Third-party exporters, samplers and span processors, which run in the export process.

Each runs on a thread of its own. The SDK's tracing modules are imported only if one is named.
"""

from concurrent import futures
from typing import TYPE_CHECKING, Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp import resource
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.schema import settings

if TYPE_CHECKING:
    from vllm_tracing.daemon.export.plugins.kinds import (
        ExporterPlugin,
        ProcessorPlugin,
        SamplerPlugin,
    )


class Plugins:
    """The plug-ins that the settings name. Give it to `Exporter`, and ask `sampler` per request."""

    def __init__(self) -> None:
        self.resource = resource.detect()
        for variable in ("OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"):
            if settings.text_of(variable):
                guard.warn_once(
                    variable,
                    f"{variable} is not read. Name the exporter in "
                    f"{otel.TRACES_EXPORTER.variable}, the sampler in {settings.SAMPLER.variable} "
                    f"and the span processor in {settings.SPAN_PROCESSOR.variable}.",
                )
        self.exporters: list[ExporterPlugin] = []
        self.sampler: SamplerPlugin | None = None
        self.processor: ProcessorPlugin | None = None
        sampler, processors = settings.SAMPLER.get(), settings.SPAN_PROCESSOR.get()
        has_sampler = sampler not in settings.STANDARD_SAMPLERS
        if (exporters := otel.plugin_exporters()) or has_sampler or processors:
            from vllm_tracing.daemon.export.plugins import kinds

            self.exporters = [kinds.ExporterPlugin(name, self.resource) for name in exporters]
            self.sampler = kinds.SamplerPlugin(sampler) if has_sampler else None
            self.processor = (
                kinds.ProcessorPlugin(processors, self.resource) if processors else None
            )
        self._all = [each for each in (*self.exporters, self.sampler, self.processor) if each]

    def wait_until_loaded(self) -> None:
        for plugin in self._all:
            plugin.wait_until_loaded()

    def process(self, spans: list[Span]) -> list[Span] | None:
        """The spans as every destination is to see them, or None if the processor failed."""
        return self.processor.process(spans) if self.processor else spans

    def redact(self, texts: Attributes) -> Attributes:
        """A request's attributes as the span processor leaves them, for a table of them."""
        return self.processor.redact(texts) if self.processor else texts

    def health(self) -> list[dict[str, Any]]:
        return [plugin.status() for plugin in self._all]

    def shutdown(self, timeout: float) -> None:
        """Let each plug-in send what it has buffered. One that hangs is left behind."""
        futures.wait([plugin.stopping for plugin in self._all], max(timeout, 0))
