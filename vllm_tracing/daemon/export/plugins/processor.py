"""The user's `SpanProcessor`s. They may be there to redact, so no trace gets past a failed one."""

from typing import Any

from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.plugins.loading import Plugin, PluginError, find
from vllm_tracing.daemon.export.plugins.sdk_spans import Converter, parent_context, with_edits

GROUP = "opentelemetry_span_processor"
TIMEOUT = 2.0  # Seconds for one trace.


class ProcessorPlugin(Plugin):
    def __init__(self, names: tuple[str, ...], converter: Converter) -> None:
        self._names, self._converter = names, converter
        fallback = "Traces that it has not processed are dropped and counted"
        super().__init__("span processor", ",".join(names), fallback)
        self.wait_until_loaded()

    def create(self) -> list[Any]:
        processors = []
        for name in self._names:
            found = find(name, GROUP)
            processor = found() if callable(found) else found
            if not hasattr(processor, "on_end"):
                raise PluginError(f"{name} gives {type(processor).__name__}, not a SpanProcessor")
            processors.append(processor)
        return processors

    def close(self, loaded: Any) -> None:
        for processor in loaded or ():
            processor.shutdown()

    def process(self, spans: list[Span]) -> list[Span] | None:
        try:
            return self.call(lambda processors: self._process(processors, spans), TIMEOUT)
        except PluginError as error:
            self.failed(str(error))
            return None

    def _process(self, processors: list[Any], spans: list[Span]) -> list[Span]:
        """As in a live trace, parents start before their children and end after them."""
        pairs = [(span, self._converter.editable(span)) for span in spans]
        for span, editable in pairs:
            for processor in processors:
                processor.on_start(editable, parent_context=parent_context(span))
        for span, editable in reversed(pairs):
            editable.finish(span.end_ns)
            for processor in processors:
                if hasattr(processor, "_on_ending"):  # The SDK's experimental hook for edits.
                    processor._on_ending(editable)
            for processor in processors:
                processor.on_end(editable)
        return [with_edits(span, editable) for span, editable in pairs]
