"""What the gRPC and HTTP clients share: late connection, credentials and partial success."""

import json
from typing import Any

from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import Client, SendFailure
from vllm_tracing.daemon.export.otlp.destinations import Destination
from vllm_tracing.daemon.export.plugins.loading import describe, find

NO_TLS = "This port does not speak TLS. For plain text, write http:// in the endpoint"


class UnusableSetting(Exception):
    """Its message names the setting. An attempt is retried, as a file may yet be mounted."""


class OtlpClient:
    """Connects on first use, and afresh after a failure.

    That keeps the imports off the start-up path, picks up renewed certificates and new DNS
    answers, and leaves our backoff as the only one: gRPC's own grows to two minutes.
    """

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._connection: Client | None = None

    def send(self, payload: bytes) -> SendFailure | None:
        if self.destination.problem:
            return SendFailure(self.destination.problem)
        try:
            self._connection = self._connection or self._connect()
            failure = self._connection.send(payload)
        except UnusableSetting as error:
            failure = SendFailure(str(error), retry=True)
        except ImportError as error:
            return SendFailure(f"the {self.destination.protocol} client cannot be loaded: {error}")
        if failure and failure.retry and not failure.retry_after:
            self.close()
        return failure

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _connect(self) -> Client:
        if self.destination.protocol == otel.GRPC:
            from vllm_tracing.daemon.export.otlp.otlp_grpc import GrpcConnection

            return GrpcConnection(self.destination)
        from vllm_tracing.daemon.export.otlp.otlp_http import HttpConnection

        return HttpConnection(self.destination)


def provided(name: str, kind: str) -> Any:
    """What a credential provider makes. Its class goes by name, as the provider brings it."""
    try:
        made = find(name, "opentelemetry_otlp_credential_provider")()
    except Exception as error:
        raise UnusableSetting(f"the credential provider {name} failed: {describe(error)}") from None
    if kind not in [base.__name__ for base in type(made).__mro__]:
        raise UnusableSetting(f"the credential provider {name} gives no {kind}")
    return made


def tls_context(signal: str) -> Any:
    """Proves the TLS files usable. A bad one must never mean "trust the default CAs"."""
    import ssl

    certificate, key = otel.CLIENT_CERTIFICATE.get(signal), otel.CLIENT_KEY.get(signal)
    involved: tuple[otel.PerSignal[str | None], ...] = (otel.CERTIFICATE,)
    try:
        context = ssl.create_default_context(cafile=otel.CERTIFICATE.get(signal))
        involved = (otel.CLIENT_CERTIFICATE, otel.CLIENT_KEY)
        if certificate:
            # With no password, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(certificate, key, password="")
        elif key:
            raise OSError(0, "a key needs its certificate")
    except OSError as error:
        # The values stay out: people paste the PEM text itself into these variables.
        variables = " or ".join(setting.variable(signal) for setting in involved)
        reason = "not usable PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise UnusableSetting(f"cannot load the file in {variables}: {reason}") from None
    return context


def partial_success(destination: Destination, body: bytes, *, as_json: bool) -> SendFailure | None:
    """What a successful answer says was refused. An answer that we cannot read refuses nothing."""
    if body in (b"", b"\x0a\x00"):  # The usual answers need no import.
        return None
    try:
        rejected, message = _from_json(body) if as_json else _from_protobuf(body)
    except Exception:
        return None
    if rejected <= 0 and not message:
        return None
    unit = "spans" if destination.signal == otel.TRACES else "points"
    cause = f"the receiver rejected {rejected} {unit}" if rejected > 0 else "the receiver warns"
    return SendFailure(destination.explain(cause, message), rejected=max(rejected, 0))


def _from_json(body: bytes) -> tuple[int, str]:
    fields: dict[str, Any] = json.loads(body)["partialSuccess"]
    rejected = fields.get("rejectedSpans") or fields.get("rejectedDataPoints") or 0
    return int(rejected), str(fields.get("errorMessage", ""))


def _from_protobuf(body: bytes) -> tuple[int, str]:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    # The answer for metrics has the same layout.
    partial = ExportTraceServiceResponse.FromString(body).partial_success
    return partial.rejected_spans, partial.error_message
