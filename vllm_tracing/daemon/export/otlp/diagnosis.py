"""What `--info` shows of the destinations: their settings, and whether a test span arrives."""

import time
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp import resource
from vllm_tracing.daemon.export.otlp.destinations import resolve
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.daemon.export.spans.values import new_trace
from vllm_tracing.schema import settings

TEST_SPAN = "vllm_tracing.test"


def describe() -> list[tuple[str, str]]:
    """The destinations in force, as (label, text), without secrets."""
    rows = [("service", resource.given_attributes()["service.name"])]
    for signal, exporters in otel.EXPORTERS.items():
        to = resolve(signal)
        if isinstance(to, str) or to.problem:
            why = to if isinstance(to, str) else to.problem
            text = f"not sent by the built-in OTLP client: {why}"
        else:
            traits = [to.protocol, "TLS" if to.tls else "plain text"] + ["gzip"] * to.gzip
            traits += [f"header {name}=***" for name in to.headers]
            traits += [f"credentials from {to.provider}"] if to.provider else []
            text = f"{to.target} ({', '.join(traits)})"
        printed = "; printed to stderr" if "console" in exporters.get() else ""
        rows.append((signal, text + printed))
    if path := settings.FILE.get():
        rows.append(("file", path))
    return rows


def send_test_span(timeout: float) -> dict[str, Any]:
    """The exporter's health after one attempt."""
    exporter, now = Exporter(with_metrics=False), time.time_ns()
    for plugin in exporter.plugins:
        plugin.wait_until_loaded()
    spans = [Span(*new_trace(), TEST_SPAN, now, now + 1_000_000, {})]
    guard.log.disabled = True  # The caller shows each failure, and none will be retried.
    try:
        exporter.export(
            exporter.sampler and exporter.sampler.sample(spans) or spans, important=False
        )
        exporter.flush(timeout)
        health = exporter.health()
        exporter.close(timeout)
    finally:
        guard.log.disabled = False
    for sink in health["sinks"]:
        if sink["queued"] and not sink["last_error"]:
            sink["last_error"] = f"no answer within {timeout:g} s"
    return health
