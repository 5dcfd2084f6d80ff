"""What `--info` shows of the destinations: their settings, and whether a test span arrives."""

import os
import threading
import time
from collections.abc import Iterable

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp import resource
from vllm_tracing.daemon.export.otlp.clients import Client
from vllm_tracing.daemon.export.otlp.destinations import resolve
from vllm_tracing.daemon.export.otlp.exporter import configured_clients
from vllm_tracing.daemon.export.otlp.model import Span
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


def new_test_span() -> Span:
    now = time.time_ns()
    return Span(os.urandom(16).hex(), os.urandom(8).hex(), "", TEST_SPAN, now, now + 1_000_000, {})


def send_test_span(
    timeout: float, plugins: Iterable[Client] = (), span: Span | None = None
) -> list[tuple[str, str | None]]:
    """Try each destination of traces once, all within `timeout`. Gives (target, error or None)."""
    deadline, sent = time.monotonic() + timeout, span or new_test_span()
    clients, attributes = [*configured_clients({}), *plugins], resource.detect()
    errors: list[str | None] = [f"no answer within {timeout:g} s"] * len(clients)

    def attempt(index: int, client: Client) -> None:
        with guard.guarded("test span"):
            encoder = client.encoder(attributes)
            failure = client.send(encoder.batch([encoder.trace([sent])]))
            errors[index] = failure.cause if failure and failure.rejected != 0 else None
            client.close()

    threads = [
        threading.Thread(target=attempt, args=job, daemon=True) for job in enumerate(clients)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [(client.target, error) for client, error in zip(clients, errors, strict=True)]
