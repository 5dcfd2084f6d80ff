"""The user's `SpanProcessor`s. They may be there to redact, so no trace gets past a failed one."""

import functools
import time
from typing import Any

from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.plugins.loading import Plugin, PluginError, find
from vllm_tracing.daemon.export.plugins.sdk_spans import Converter, parent_context, with_edits
from vllm_tracing.daemon.export.spans.values import new_trace
from vllm_tracing.schema import names

GROUP = "opentelemetry_span_processor"
TIMEOUT = 2.0  # Seconds for one trace.
_REMEMBERED_REDACTIONS = 4096


class ProcessorPlugin(Plugin):
    def __init__(self, names: tuple[str, ...], resource: Attributes) -> None:
        self._names, self._converter = names, Converter(resource)
        self._redacted = functools.lru_cache(_REMEMBERED_REDACTIONS)(self._ask)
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

    def stop(self, loaded: Any) -> None:
        for processor in loaded:
            processor.shutdown()

    def process(self, spans: list[Span]) -> list[Span] | None:
        try:
            return self.call(lambda processors: self._process(processors, spans), TIMEOUT)
        except PluginError as error:
            self.failed(str(error))
            return None

    def redact(self, texts: Attributes) -> Attributes:
        """What it leaves of these attributes of a request. Nothing, if it fails."""
        try:
            return self._redacted(tuple(texts.items()))
        except PluginError as error:
            self.failed(str(error))
            return {}

    def _ask(self, texts: tuple[tuple[str, Any], ...]) -> Attributes:
        """A processor may go by a span's name. One that exports leaves an unsampled span alone."""
        now = time.time_ns()
        spans = [Span(*new_trace(), names.REQUEST_SPAN, now, now, dict(texts))]
        [edited] = self.call(lambda loaded: self._process(loaded, spans, sampled=False), TIMEOUT)
        return edited.attributes

    def _process(
        self, processors: list[Any], spans: list[Span], *, sampled: bool = True
    ) -> list[Span]:
        """As in a live trace, parents start before their children and end after them."""
        pairs = [(span, self._converter.editable(span, sampled=sampled)) for span in spans]
        for span, editable in pairs:
            for processor in processors:
                processor.on_start(editable, parent_context=parent_context(span))
        for span, editable in reversed(pairs):
            editable._end_time = span.end_ns
            for processor in processors:
                if hasattr(processor, "_on_ending"):  # The SDK's experimental hook for edits.
                    processor._on_ending(editable)
            for processor in processors:
                processor.on_end(editable)
        return [with_edits(span, editable) for span, editable in pairs]
