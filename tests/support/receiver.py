"""A real OTLP receiver on loopback: gRPC and HTTP, decoded with the official protobuf classes.

    with Receiver() as receiver:
        ...  # export to receiver.grpc_endpoint or receiver.http_endpoint
        spans = receiver.wait_for(lambda spans: len(spans) >= 5)

Faults: `fail(503)`, `fail(429, retry_after=1)`, `fail(404, signal="metrics")`, `hang()` and
`reject(spans)`, until `heal()`. `stop()` and `start()` keep the ports and what was received.
"""

import gzip
import json
import socket
import ssl
import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
from google.protobuf import json_format
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_service

REQUESTS = {
    "traces": trace_service.ExportTraceServiceRequest,
    "metrics": metrics_service.ExportMetricsServiceRequest,
}
SERVICES = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}
GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.UNIMPLEMENTED,
    405: grpc.StatusCode.UNIMPLEMENTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
}


@dataclass
class Event:
    name: str
    time_ns: int
    attributes: dict


@dataclass
class Link:
    trace_id: str
    span_id: str


@dataclass
class Span:
    """Ids are hex, and a root's `parent_id` is ''. `kind` is OTLP's: 1 INTERNAL, 2 SERVER."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    kind: int
    start_ns: int
    end_ns: int
    attributes: dict
    events: list[Event]
    links: list[Link]
    failed: bool
    trace_state: str
    resource: dict
    proto: object = field(default=None, repr=False, compare=False)


@dataclass
class Point:
    """One data point. A histogram's `value` is its sum."""

    name: str
    kind: str  # histogram, counter or gauge
    unit: str
    attributes: dict
    value: float
    count: int
    bounds: list[float]
    bucket_counts: list[int]
    exemplars: list[tuple[str, str, float]]  # trace id, span id, value
    delta: bool
    start_ns: int
    time_ns: int
    resource: dict


@dataclass
class Call:
    """One export call, accepted or not."""

    signal: str
    protocol: str
    headers: dict
    path: str
    size: int
    at: float  # time.monotonic()


@dataclass
class Fault:
    status: int = 200
    retry_after: float | None = None
    message: str = ""
    rejected_spans: int = 0
    released: threading.Event | None = None
    signal: str | None = None
    times: float = float("inf")


def _value(any_value):
    which = any_value.WhichOneof("value")
    if which == "array_value":
        return [_value(item) for item in any_value.array_value.values]
    return getattr(any_value, which) if which else None


def _attributes(message):
    return {pair.key: _value(pair.value) for pair in message.attributes}


def parse_json(text, signal="traces"):
    """OTLP JSON to the official message. Only its hex ids differ from protobuf's own JSON."""

    def ids_to_base64(fields):
        for key in {"traceId", "spanId", "parentSpanId"} & fields.keys():
            fields[key] = b64encode(bytes.fromhex(fields[key])).decode()
        return fields

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    fields = json.loads(text, object_hook=ids_to_base64, parse_constant=refuse)
    return json_format.ParseDict(fields, REQUESTS[signal]())


def spans_of(request):
    return [
        Span(
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            span.name,
            span.kind,
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            _attributes(span),
            [Event(event.name, event.time_unix_nano, _attributes(event)) for event in span.events],
            [Link(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
            span.status.code == 2,
            span.trace_state,
            resource,
            span,
        )
        for group in request.resource_spans
        for resource in [_attributes(group.resource)]
        for scope in group.scope_spans
        for span in scope.spans
    ]


def spans_in_file(path):
    """The spans of an OTLP JSON Lines file."""
    lines = Path(path).read_bytes().splitlines()
    return [span for line in lines for span in spans_of(parse_json(line))]


def points_of(request):
    for group in request.resource_metrics:
        for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
            kind = metric.WhichOneof("data")
            data, histogram = getattr(metric, kind), kind == "histogram"
            for point in data.data_points:
                yield Point(
                    metric.name,
                    "counter" if kind == "sum" else kind,
                    metric.unit,
                    _attributes(point),
                    point.sum if histogram else getattr(point, point.WhichOneof("value")),
                    point.count if histogram else 0,
                    list(point.explicit_bounds) if histogram else [],
                    list(point.bucket_counts) if histogram else [],
                    [(e.trace_id.hex(), e.span_id.hex(), e.as_double) for e in point.exemplars],
                    kind != "gauge" and data.aggregation_temporality == 1,
                    point.start_time_unix_nano,
                    point.time_unix_nano,
                    _attributes(group.resource),
                )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        signal = self.path.partition("?")[0].removeprefix("/v1/")
        if signal not in REQUESTS:
            return self._answer(404, b"404 page not found", "text/plain")
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        kind = self.headers["Content-Type"]
        protocol = "http/json" if kind == "application/json" else "http/protobuf"
        fault, reply = self.server.receiver._take(signal, protocol, self.headers, self.path, body)
        as_json = protocol == "http/json"
        body = json_format.MessageToJson(reply).encode() if as_json else reply.SerializeToString()
        self._answer(fault.status, body, kind, fault.retry_after)

    def _answer(self, status, body, kind, retry_after=None):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if retry_after is not None:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Receiver:
    """`certificate` and `key` are PEM files that turn TLS on; `client_ca` demands mutual TLS."""

    def __init__(
        self,
        *,
        certificate=None,
        key=None,
        client_ca=None,
        grpc_port=0,
        http_port=0,
        unix_socket=None,
    ):
        self._unix_socket = unix_socket
        self._tls = certificate, key, client_ca
        self.grpc_port, self.http_port = grpc_port, http_port
        self._changed = threading.Condition()
        self._fault = Fault()
        self._grpc = None
        self.clear()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def grpc_endpoint(self):
        return f"{'https' if self._tls[0] else 'http'}://127.0.0.1:{self.grpc_port}"

    @property
    def http_endpoint(self):
        """Without `/v1/traces`, as `OTEL_EXPORTER_OTLP_ENDPOINT` takes it."""
        return f"{'https' if self._tls[0] else 'http'}://127.0.0.1:{self.http_port}"

    @property
    def raw(self):
        """Every request body, accepted or not, after decompression."""
        return b"".join(self._bodies)

    def clear(self):
        with self._changed:
            self.spans: list[Span] = []
            self.metrics: list[Point] = []  # Every point of every export, oldest first.
            self.calls: list[Call] = []
            self._bodies = []

    def latest(self, name):
        """The newest point of each series of one metric."""
        points = [point for point in self.metrics if point.name == name]
        return list({repr((p.resource, p.attributes)): p for p in points}.values())

    def wait_for(self, predicate, timeout=30.0):
        """Wait until `predicate(spans)`, or `predicate()`, is true. Returns the spans."""
        code = getattr(predicate, "__code__", None)
        bare = code and code.co_argcount == len(predicate.__defaults__ or ())
        with self._changed:
            deadline = time.monotonic() + timeout
            while not (predicate() if bare else predicate(self.spans)):
                if time.monotonic() > deadline:
                    names = [span.name for span in self.spans[-20:]]
                    raise AssertionError(f"timed out with {len(self.spans)} spans, last {names}")
                self._changed.wait(0.2)
            return list(self.spans)

    def fail(self, status, *, retry_after=None, message="", signal=None, times=float("inf")):
        """Answer with this HTTP status, or gRPC's counterpart. Calls for `signal` only, if set."""
        self._set(Fault(status, retry_after, message, signal=signal, times=times))

    def hang(self):
        """Take calls and do not answer. They end with 503 at `heal()` or `stop()`."""
        self._set(Fault(503, released=threading.Event()))

    def reject(self, spans, message=""):
        """Answer with a partial success that refuses the first `spans` of each call."""
        self._set(Fault(rejected_spans=spans, message=message, signal="traces"))

    def heal(self):
        self._set(Fault())

    def _set(self, fault):
        before, self._fault = self._fault, fault
        if before.released:
            before.released.set()

    def start(self):
        self._pool = ThreadPoolExecutor(16)
        self._grpc = grpc.server(self._pool, [self._service(signal) for signal in SERVICES])
        self._http = ThreadingHTTPServer(("127.0.0.1", self.http_port), _Handler)
        self._http.receiver, self._http.connections = self, set()
        self.http_port = self._http.server_address[1]
        address = f"127.0.0.1:{self.grpc_port}"
        if self._tls[0]:
            certificate, key, ca = (path and Path(path).read_bytes() for path in self._tls)
            credentials = grpc.ssl_server_credentials([(key, certificate)], ca, bool(ca))
            self.grpc_port = self._grpc.add_secure_port(address, credentials)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._tls[:2])
            if ca:
                context.load_verify_locations(self._tls[2])
                context.verify_mode = ssl.CERT_REQUIRED
            self._http.socket = context.wrap_socket(
                self._http.socket, server_side=True, do_handshake_on_connect=False
            )
        else:
            self.grpc_port = self._grpc.add_insecure_port(address)
        if self._unix_socket:
            self._grpc.add_insecure_port(f"unix://{self._unix_socket}")
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def stop(self):
        if self._grpc is None:
            return
        self.heal()
        self._grpc.stop(0).wait()
        self._grpc = None
        self._pool.shutdown()
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._http.connections):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _service(self, signal):
        def export(body, context):
            fault, reply = self._take(signal, "grpc", dict(context.invocation_metadata()), "", body)
            if fault.status == 200:
                return reply.SerializeToString()
            if fault.retry_after is not None:
                info = error_details_pb2.RetryInfo()
                info.retry_delay.FromMilliseconds(int(fault.retry_after * 1000))
                reply.details.add().Pack(info)
                trailer = ("grpc-status-details-bin", reply.SerializeToString())
                context.set_trailing_metadata([trailer])
            context.abort(GRPC_CODES.get(fault.status, grpc.StatusCode.UNAVAILABLE), fault.message)

        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        return grpc.method_handlers_generic_handler(SERVICES[signal], methods)

    def _take(self, signal, protocol, headers, path, body):
        headers = {name.lower(): value for name, value in headers.items()}
        with self._changed:
            fault = self._fault
            if fault.signal not in (None, signal) or fault.times <= 0:
                fault = Fault()
            fault.times -= 1
            self.calls.append(Call(signal, protocol, headers, path, len(body), time.monotonic()))
            self._bodies.append(body)
            self._changed.notify_all()
        if fault.released:
            fault.released.wait()
        if fault.status != 200:
            return fault, status_pb2.Status(message=fault.message)
        as_json = protocol == "http/json"
        request = parse_json(body, signal) if as_json else REQUESTS[signal].FromString(body)
        with self._changed:
            if signal == "metrics":
                reply = metrics_service.ExportMetricsServiceResponse()
                self.metrics.extend(list(points_of(request)))
            else:
                reply = trace_service.ExportTraceServiceResponse()
                self.spans.extend(spans_of(request)[fault.rejected_spans :])
                if fault.rejected_spans:
                    reply.partial_success.rejected_spans = fault.rejected_spans
                    reply.partial_success.error_message = fault.message
            self._changed.notify_all()
        return fault, reply
