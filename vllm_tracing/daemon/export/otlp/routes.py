"""Every destination of traces. A new one is a `Client`, and a `Route` that is listed here."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import Client, Console
from vllm_tracing.daemon.export.otlp.destinations import Destination, resolve
from vllm_tracing.daemon.export.otlp.encode_json import JsonEncoder, JsonLinesEncoder
from vllm_tracing.daemon.export.otlp.encode_protobuf import ProtobufEncoder
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.otlp.otlp_client import OtlpClient
from vllm_tracing.daemon.export.otlp.sink_log import FileLog, MisconfiguredLog, SinkLog
from vllm_tracing.daemon.export.otlp.trace_file import TraceFile
from vllm_tracing.schema import settings

FILE = "file"
# Well under gRPC's 4 MB, and under the 1 MB that nginx takes by default.
BATCH_BYTES = 900_000


class Encoder(Protocol):
    def trace(self, spans: list[Span]) -> bytes:
        """The bytes that wait in a queue."""

    def batch(self, traces: list[bytes]) -> bytes:
        """What the client sends."""


class Route(NamedTuple):
    """All that a `Sink` needs to know about one destination."""

    name: str
    log: SinkLog
    client: Client
    encoder: Encoder
    batch_bytes: int = BATCH_BYTES
    # Seconds after which an attempt that has not returned is reported as blocked.
    stuck_after: float = 3.0
    # A third party's exporter may be slow by nature, so it never sets the pace for other routes.
    is_plugin: bool = False


def configured_routes(resource: Attributes, headings: Mapping[str, bytes]) -> Iterable[Route]:
    if isinstance(to := resolve(otel.TRACES), Destination):
        encoder = (JsonEncoder if to.protocol == otel.HTTP_JSON else ProtobufEncoder)(resource)
        log = (MisconfiguredLog if to.problem else SinkLog)(to.target)
        yield Route("otlp", log, OtlpClient(to), encoder, stuck_after=to.timeout + 3)
    if path := settings.FILE.get():
        yield file_route(path, resource, headings)
    if "console" in otel.TRACES_EXPORTER.get():
        yield Route("console", SinkLog("stderr"), Console(), JsonLinesEncoder(resource))


def file_route(path: str, resource: Attributes, headings: Mapping[str, bytes]) -> Route:
    max_size = settings.FILE_MAX_SIZE.get()
    # A batch is never split between two files, so it must be small beside one.
    batch_bytes = min(BATCH_BYTES, max_size // 16)
    file = TraceFile(path, max_size, headings)
    return Route(FILE, FileLog(path), file, JsonLinesEncoder(resource), batch_bytes)
