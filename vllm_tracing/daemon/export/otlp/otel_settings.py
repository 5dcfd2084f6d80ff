"""The settings of the exporter, each declared once. Cheap to import."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from vllm_tracing.daemon.export.otlp.addresses import MASK, Endpoint
from vllm_tracing.schema import parsers
from vllm_tracing.schema.settings import Names, Setting

T = TypeVar("T")

TRACES, METRICS = "traces", "metrics"
GRPC, HTTP_PROTOBUF, HTTP_JSON = "grpc", "http/protobuf", "http/json"
OWN_EXPORTERS = ("otlp", "console", "none")
# The entry points of the SDK's OTLP exporters.
OFFICIAL_EXPORTERS = {"otlp_proto_grpc", "otlp_proto_http"}


class PerSignal(Setting[T]):
    """`OTEL_EXPORTER_OTLP_X`, and the `_TRACES_X` and `_METRICS_X` that override it."""

    def __init__(
        self, suffix: str, parse: Callable[[str], T], default: T, prefix: str = "OTEL_EXPORTER_OTLP"
    ) -> None:
        super().__init__(f"{prefix}_{suffix}", parse, default)
        self.specific: dict[str, Setting[Any]] = {
            signal: Setting(f"{prefix}_{signal.upper()}_{suffix}", parse, None)
            for signal in (TRACES, METRICS)
        }

    def of(self, signal: str) -> Setting[T]:
        """The one that is in force."""
        return self if self.specific[signal].get() is None else self.specific[signal]


def _protocol(text: str) -> str:
    spelled = text.lower().replace("_", "/").replace("-", "/")
    protocol = HTTP_PROTOBUF if spelled in ("http", "http/proto") else spelled
    if protocol not in (GRPC, HTTP_PROTOBUF, HTTP_JSON):
        raise ValueError(f"{GRPC}, {HTTP_PROTOBUF} or {HTTP_JSON}")
    return protocol


def _milliseconds(text: str, least: float = 1) -> float:
    try:
        value = parsers.seconds(text if text[-1].isalpha() else f"{text}ms") * 1000
    except ValueError:
        value = -1
    if not least <= value < 2**31:
        raise ValueError(f"at least {least} milliseconds, or a time with its unit, such as 10s")
    return value


def _timeout(text: str) -> float:
    # Python's SDK reads this variable as seconds, against the specification. A value such as "10"
    # that was meant for the SDK would make every attempt time out, so it is refused. 0 is no limit.
    return 3_600_000 if text == "0" else _milliseconds(text, least=100)


def _count(text: str, least: int = 0) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= least):
        raise ValueError(f"a whole number, {least} or more")
    return int(text)


def _trace_exporters(text: str) -> Names:
    chosen = tuple(dict.fromkeys(map(parsers.plugin_name, parsers.names(text))))
    if not chosen:
        raise ValueError("otlp, console, none or the name of an installed exporter")
    return chosen


def _metric_exporters(text: str) -> Names:
    # opentelemetry-distro and opentelemetry-instrument use the names of the SDK's entry points.
    aliases = dict.fromkeys(OFFICIAL_EXPORTERS, "otlp")
    chosen = tuple(aliases.get(name, name) for name in parsers.lower_names(text))
    if not chosen or set(chosen) - set(OWN_EXPORTERS):
        raise ValueError("otlp, console or none")
    return chosen


def plugin_exporters() -> list[str]:
    """The names of the installed exporters that are to get traces."""
    return [name for name in TRACES_EXPORTER.get() if name not in OWN_EXPORTERS]


_positive = partial(_count, least=1)
_PYTHON = "OTEL_PYTHON_EXPORTER_OTLP"

# These two give only what may be shown. They never raise, as the warning would show the value.
ENDPOINT = PerSignal("ENDPOINT", Endpoint, None)
"""Where to send. Over HTTP, `/v1/traces` or `/v1/metrics` is added. Unset: `localhost:4317`, or
`localhost:4318` over HTTP."""
HEADERS = PerSignal("HEADERS", lambda _: MASK, None)
"""`name=value,name=value`, sent with every export. Never printed."""
PROTOCOL = PerSignal("PROTOCOL", _protocol, GRPC)
"""`grpc`, `http/protobuf` or `http/json`."""
TIMEOUT = PerSignal("TIMEOUT", _timeout, 10_000.0)
"""Milliseconds for one attempt; at least 100."""
COMPRESSION = PerSignal("COMPRESSION", parsers.one_of("gzip", "none"), "none")
"""`gzip` or `none`."""
CERTIFICATE = PerSignal("CERTIFICATE", parsers.path, None)
"""A PEM file of the CAs to trust, in place of the default."""
CLIENT_CERTIFICATE = PerSignal("CLIENT_CERTIFICATE", parsers.path, None)
"""The client's PEM certificate, for mutual TLS."""
CLIENT_KEY = PerSignal("CLIENT_KEY", parsers.path, None)
"""The client's PEM private key, for mutual TLS."""
TLS_FILES = CERTIFICATE, CLIENT_KEY, CLIENT_CERTIFICATE
INSECURE = PerSignal("INSECURE", parsers.boolean, None)
"""For an endpoint with no scheme, `false` means TLS and `true` plain text. Unset: TLS if
credentials would cross a network."""
GRPC_PROVIDER = PerSignal("CREDENTIAL_PROVIDER", str, None, f"{_PYTHON}_GRPC")
"""An installed credential provider. It selects gRPC."""
HTTP_PROVIDER = PerSignal("CREDENTIAL_PROVIDER", str, None, f"{_PYTHON}_HTTP")
"""An installed credential provider. It selects HTTP."""

TRACES_EXPORTER = Setting[Names]("OTEL_TRACES_EXPORTER", _trace_exporters, ("otlp",))
"""A list of `otlp`, `console` (OTLP JSON on stderr), `none` and installed exporters such as
`zipkin_json`. The trace file does not depend on it."""
METRICS_EXPORTER = Setting[Names]("OTEL_METRICS_EXPORTER", _metric_exporters, ("otlp",))
"""`otlp`, `console` or `none`."""
EXPORTERS = {TRACES: TRACES_EXPORTER, METRICS: METRICS_EXPORTER}

SERVICE_NAME = Setting("OTEL_SERVICE_NAME", str, "vllm")
"""The resource's `service.name`."""
RESOURCE_ATTRIBUTES = Setting("OTEL_RESOURCE_ATTRIBUTES", str, None)
"""`key=value,key=value`, added to the resource."""

QUEUE_SIZE = Setting("TRACE_VLLM_QUEUE_SIZE", parsers.size, 32 << 20)
"""How much encoded trace data may wait in memory for each destination."""
SCHEDULE_DELAY = Setting("OTEL_BSP_SCHEDULE_DELAY", _milliseconds, 500.0)
"""Milliseconds that a trace waits for a batch."""
MAX_QUEUE_SPANS = Setting("OTEL_BSP_MAX_QUEUE_SIZE", _positive, None)
"""Spans that may wait. Unset: limited by size only."""
MAX_BATCH_SPANS = Setting("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", _positive, None)
"""Spans in a batch; a trace with more goes alone. Unset: limited by size only."""

METRIC_INTERVAL = Setting("OTEL_METRIC_EXPORT_INTERVAL", _milliseconds, 60_000.0)
"""Milliseconds between metric exports."""
TEMPORALITY = Setting(
    "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
    parsers.one_of("cumulative", "delta", "lowmemory"),
    "cumulative",
)
"""`cumulative` or `delta`, which Datadog needs. `lowmemory` acts as `delta`."""
EXEMPLAR_FILTER = Setting(
    "OTEL_METRICS_EXEMPLAR_FILTER",
    parsers.one_of("trace_based", "always_on", "always_off"),
    "trace_based",
)
"""`always_off` leaves exemplars out. Otherwise they lead to traces that were kept."""

ATTRIBUTE_COUNT = Setting("OTEL_ATTRIBUTE_COUNT_LIMIT", _count, 128)
"""The most attributes on a span or an event."""
SPAN_ATTRIBUTE_COUNT = Setting("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", _count, None)
"""The most attributes on a span."""
EVENT_ATTRIBUTE_COUNT = Setting("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", _count, None)
"""The most attributes on an event."""
VALUE_LENGTH = Setting("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", _count, None)
"""The most characters in a string value."""
SPAN_VALUE_LENGTH = Setting("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", _count, None)
"""The longest string on a span."""
EVENT_COUNT = Setting("OTEL_SPAN_EVENT_COUNT_LIMIT", _count, 128)
"""The most events on a span; both ends are kept."""
LINK_COUNT = Setting("OTEL_SPAN_LINK_COUNT_LIMIT", _count, 128)
"""The most links on a span."""
