"""An installed exporter, sampler and span processors, each as the export process calls it.

The SDK's tracing modules are imported only if the settings name one.
"""

import functools
import os
import pickle
import time
from types import SimpleNamespace
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import Client, SendFailure
from vllm_tracing.daemon.export.otlp.destinations import configured_endpoint
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.plugins.loading import Plugin, PluginError, find
from vllm_tracing.daemon.export.spans.values import new_trace
from vllm_tracing.schema import names, settings

FALLBACK_RATIO = 0.01
SAMPLER_TIMEOUT, PROCESSOR_TIMEOUT = 1.0, 2.0  # Seconds for one trace.
# The export process waits for each decision, so a sampler that is always slow is left out a while.
SLOW_SECONDS, SLOW_CALLS, PAUSE_SECONDS = 0.02, 10, 30.0
_REMEMBERED_REDACTIONS = 4096


def load(
    resource: Attributes,
) -> tuple[list["ExporterPlugin"], "SamplerPlugin | None", "ProcessorPlugin | None"]:
    for variable in ("OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"):
        if settings.text_of(variable):
            guard.warn_once(
                variable,
                f"{variable} is not read. Name the exporter in {otel.TRACES_EXPORTER.variable}, "
                f"the sampler in {settings.SAMPLER.variable} and the span processor in "
                f"{settings.SPAN_PROCESSOR.variable}.",
            )
    sampler, processors = settings.SAMPLER.get(), settings.SPAN_PROCESSOR.get()
    return (
        [ExporterPlugin(name, resource) for name in otel.plugin_exporters()],
        None if sampler in settings.STANDARD_SAMPLERS else SamplerPlugin(sampler, resource),
        ProcessorPlugin(processors, resource) if processors else None,
    )


class ExporterPlugin(Plugin, Client):
    """A `SpanExporter` as one more destination, with a queue of its own."""

    kind, fallback = "exporter", "Its spans are dropped and counted, and go nowhere else"
    is_plugin = True
    batch_bytes = 256 << 10  # About the 512 spans that the SDK hands to an exporter at a time.

    def __init__(self, name: str, resource: Attributes) -> None:
        if name in otel.OFFICIAL_EXPORTERS and settings.text_of(settings.BUILTIN_ENDPOINT):
            _restore_users_endpoint()
        self.target = f"the exporter {name}"
        self.stuck_after += otel.TIMEOUT.of(otel.TRACES).get() / 1000
        # Spans wait as bytes, so that the limit on a queue holds. Only this process reads them.
        self.encoder = lambda _: SimpleNamespace(trace=pickle.dumps, batch=pickle.dumps)
        super().__init__(name, resource, lambda: find(name, "opentelemetry_traces_exporter")())

    def send(self, payload: bytes) -> SendFailure | None:
        """A failed batch is not tried again: by the SDK's contract, the exporter has done that."""
        spans = [span for trace in pickle.loads(payload) for span in pickle.loads(trace)]
        self.wait_until_loaded(None)
        try:
            self.call(lambda exporter: self.sdk.export(exporter, spans), timeout=None)
        except PluginError as error:
            self.failed(error, log=False)  # The sink logs it, with what was lost.
            return SendFailure(str(error))
        return None


def _restore_users_endpoint() -> None:
    """The SDK's exporters read the environment, where vLLM may have put its own flag's value."""
    variable, found = otel.ENDPOINT.specific[otel.TRACES].variable, configured_endpoint(otel.TRACES)
    if found and found[1] != otel.ENDPOINT.variable:
        os.environ[variable] = found[0]
    else:
        os.environ.pop(variable, None)


class SamplerPlugin(Plugin):
    """A `Sampler`, asked once for each request after it has ended."""

    kind = "sampler"
    fallback = (
        f"In its place, {FALLBACK_RATIO:.0%} of requests are sampled, and those whose caller is"
    )

    def __init__(self, name: str, resource: Attributes) -> None:
        self._slow_calls, self._paused_until = 0, 0.0
        super().__init__(name, resource, self._create)
        self.wait_until_loaded()

    def sample(self, spans: list[Span]) -> list[Span]:
        """A trace with what the sampler adds to it, or nothing. Its root comes first."""
        try:
            if time.monotonic() < self._paused_until:
                raise PluginError(f"it took over {SLOW_SECONDS:g} s {SLOW_CALLS} times in a row")
            return self.call(lambda sampler: self._ask(sampler, spans), SAMPLER_TIMEOUT)
        except PluginError as error:
            self.failed(error)
            is_drawn = int(spans[0].trace_id[16:], 16) < FALLBACK_RATIO * 2**64
            return spans if is_drawn or spans[0].parent_id else []

    def _create(self) -> Any:
        sampler = find(self.name, "opentelemetry_traces_sampler")
        if isinstance(sampler, type) or not hasattr(sampler, "should_sample"):
            sampler = sampler(settings.text_of(settings.SAMPLER_ARG.variable) or None)
        if not hasattr(sampler, "should_sample"):
            raise PluginError(f"it gives {type(sampler).__name__}, not a Sampler")
        return sampler

    def _ask(self, sampler: Any, spans: list[Span]) -> list[Span]:
        started, sampled = time.monotonic(), self.sdk.sample(sampler, spans)
        self._slow_calls = self._slow_calls + 1 if time.monotonic() - started > SLOW_SECONDS else 0
        if self._slow_calls >= SLOW_CALLS:
            self._paused_until = time.monotonic() + PAUSE_SECONDS
        return sampled


class ProcessorPlugin(Plugin):
    """The `SpanProcessor`s. They may be there to redact, so no trace gets past a failed one."""

    kind, fallback = "span processor", "Traces that it has not processed are dropped and counted"

    def __init__(self, chosen: tuple[str, ...], resource: Attributes) -> None:
        self._redacted = functools.lru_cache(_REMEMBERED_REDACTIONS)(self._redact)
        super().__init__(",".join(chosen), resource, lambda: list(map(_create_processor, chosen)))
        self.wait_until_loaded()

    def stop(self, loaded: Any) -> None:
        for processor in loaded:
            processor.shutdown()

    def process(self, spans: list[Span]) -> list[Span] | None:
        try:
            return self.call(lambda loaded: self.sdk.process(loaded, spans), PROCESSOR_TIMEOUT)
        except PluginError as error:
            self.failed(error)
            return None

    def redact(self, texts: Attributes) -> Attributes:
        """What it leaves of these attributes of a request. Nothing, if it fails."""
        try:
            return self._redacted(tuple(texts.items()))
        except PluginError as error:
            self.failed(error)
            return {}

    def _redact(self, texts: tuple[tuple[str, Any], ...]) -> Attributes:
        """A processor may go by a span's name. One that exports leaves an unsampled span alone."""
        now = time.time_ns()
        spans = [Span(*new_trace(), names.REQUEST_SPAN, now, now, dict(texts))]
        edit = functools.partial(self.sdk.process, spans=spans, sampled=False)
        return self.call(edit, PROCESSOR_TIMEOUT)[0].attributes


def _create_processor(name: str) -> Any:
    found = find(name, "opentelemetry_span_processor")
    processor = found() if callable(found) else found
    if not hasattr(processor, "on_end"):
        raise PluginError(f"{name} gives {type(processor).__name__}, not a SpanProcessor")
    return processor
