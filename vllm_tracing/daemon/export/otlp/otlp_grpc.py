"""OTLP over gRPC. Imported only when a destination uses it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import SendFailure
from vllm_tracing.daemon.export.otlp.destinations import NO_TLS, Destination, UnusableSetting

# gRPC would write a line of its own to the server's log for every failed handshake.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

_METHODS = {
    otel.TRACES: "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    otel.METRICS: "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
# From the OTLP specification. RESOURCE_EXHAUSTED joins them if it comes with a RetryInfo.
_RETRYABLE = "CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"
_HTTP_PORT = "If this is an OTLP/HTTP port, set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"


class GrpcConnection:
    def __init__(self, destination: Destination) -> None:
        self._to, endpoint = destination, destination.endpoint
        options = [
            ("grpc.primary_user_agent", f"vllm-tracing/{__version__}"),
            # A shared subchannel would carry its backoff over to the next connection.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 4000),
            ("grpc.enable_http_proxy", int(not endpoint.is_loopback)),
        ]
        # Without "dns:", a host called "unix" or "xds" would be taken for a scheme.
        target = f"dns:///{destination.authority}"
        if endpoint.scheme == "unix":
            target = f"unix://{endpoint.path}"
            options.append(("grpc.default_authority", "localhost"))
        compression = grpc.Compression.Gzip if destination.gzip else None
        if destination.tls:
            channel = grpc.secure_channel(target, _credentials(destination), options, compression)
        else:
            channel = grpc.insecure_channel(target, options, compression)
        self._export, self.close = channel.unary_unary(_METHODS[destination.signal]), channel.close
        self._metadata = [
            (name, value.encode() if name.endswith("-bin") else value)
            for name, value in destination.headers.items()
        ]

    def send(self, payload: bytes) -> SendFailure | None:
        try:
            answer = self._export(payload, self._to.timeout, self._metadata)
        except grpc.RpcError as error:
            return self._failure(error)
        return self._to.partial_success(answer, as_json=False)

    def _failure(self, error: Any) -> SendFailure:
        code, details = error.code().name, error.details() or ""
        hint = self._hint(code, details.lower())
        cause = self._to.explain(f"gRPC {code}", details, hint)
        delay = _retry_delay(error)
        retry = code in _RETRYABLE or (code == "RESOURCE_EXHAUSTED" and delay is not None)
        return SendFailure(cause, retry, delay or 0, unsupported=code == "UNIMPLEMENTED")

    def _hint(self, code: str, details: str) -> str:
        signal = self._to.signal
        if code == "DEADLINE_EXCEEDED":
            return f"No answer within {self._to.timeout:.3g} s"
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return f"Check {otel.HEADERS.of(signal).variable}"
        if code == "UNIMPLEMENTED":
            return f"This address does not take OTLP {signal} over gRPC. {_HTTP_PORT}"
        if "verif" in details:
            return f"The certificate is not trusted: check {otel.CERTIFICATE.of(signal).variable}"
        if "wrong_version_number" in details:
            return NO_TLS
        if any(sign in details for sign in ("http/1", "http1", "alpn", "parsing http/2")):
            return _HTTP_PORT
        closed = ("socket closed", "reset by peer", "end of tcp", "broken pipe", "settings frame")
        if "failed to connect" in details and any(sign in details for sign in closed):
            needs = "a client certificate" if self._to.tls else "TLS (https://)"
            return f"The server may need {needs}. {_HTTP_PORT}"
        return ""


def _credentials(destination: Destination) -> Any:
    if destination.provider:
        return destination.provided("ChannelCredentials")
    destination.tls_context()
    trusted, key, certificate = (setting.get() for setting in destination.tls_files)
    paths = trusted, key or certificate, certificate
    try:
        return grpc.ssl_channel_credentials(*(path and Path(path).read_bytes() for path in paths))
    except OSError as error:
        raise UnusableSetting(f"cannot read a TLS file: {error.strerror}") from None


def _retry_delay(error: Any) -> float | None:
    trailers = dict(error.trailing_metadata() or ())
    with suppress(DecodeError):
        status = status_pb2.Status.FromString(trailers.get("grpc-status-details-bin", b""))
        given = [item.value for item in status.details if item.type_url.endswith(".RetryInfo")]
        if (info := given[0] if given else trailers.get("google.rpc.retryinfo-bin")) is not None:
            delay = error_details_pb2.RetryInfo.FromString(info).retry_delay
            return max(0.0, float(delay.seconds + delay.nanos / 1e9))
    return None
