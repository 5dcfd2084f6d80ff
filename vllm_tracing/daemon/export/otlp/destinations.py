"""Where each signal goes, from the `OTEL_*` variables, and what gRPC and HTTP have in common."""

import json
import re
from base64 import b64encode
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.addresses import MASK, Endpoint, read_pairs
from vllm_tracing.daemon.export.otlp.clients import LONGEST_PAUSE, Client, SendFailure
from vllm_tracing.daemon.export.otlp.encode_json import JsonEncoder
from vllm_tracing.daemon.export.otlp.encode_protobuf import ProtobufEncoder
from vllm_tracing.daemon.export.otlp.otel_settings import METRICS, TRACES
from vllm_tracing.daemon.export.plugins.loading import describe, find
from vllm_tracing.schema import settings

NO_TLS = "This port does not speak TLS. For plain text, write http:// in the endpoint"


class UnusableSetting(Exception):
    """Its message names the setting. An attempt is retried, as a file may yet be mounted."""


class Destination(Client):
    """An OTLP receiver. `source` is the variable or flag that the endpoint came from.

    It connects on first use, and afresh after a failure. That keeps the imports off the start-up
    path, picks up renewed certificates and new DNS answers, and leaves our backoff as the only
    one: gRPC's own grows to two minutes.
    """

    name = "otlp"

    def __init__(self, signal: str, address: str, source: str) -> None:
        endpoint = self.endpoint = Endpoint(address)
        self.signal = signal
        self.timeout = otel.TIMEOUT.of(signal).get() / 1000
        self.stuck_after += self.timeout
        self.gzip = otel.COMPRESSION.of(signal).get() == "gzip"
        self.protocol, self.provider = _protocol_and_provider(signal, endpoint)
        self.encoder = JsonEncoder if self.protocol == otel.HTTP_JSON else ProtobufEncoder
        self.headers = _headers(signal, endpoint)
        self.tls_files = [each.of(signal) for each in otel.TLS_FILES]
        self.tls = self._uses_tls()
        scheme, port = "https" if self.tls else "http", endpoint.port or self._usual_port()
        path = "" if self.protocol == otel.GRPC else _http_path(signal, endpoint.path, source)
        self.authority = f"{endpoint.host}:{port}"
        self.url = f"{scheme}://{self.authority}{path}{endpoint.query and '?'}{endpoint.query}"
        self.target = endpoint.masked(scheme, port, path)
        self._connection: Any = None
        if not endpoint.valid:
            # No fallback to localhost: the headers were meant for somewhere else.
            self.problem = f"{source} is not a URL such as http://collector:4317"
            message = f"{self.problem}, so nothing is sent there. It is not shown here."
            guard.warn_once(source, message)

    def send(self, payload: bytes) -> SendFailure | None:
        if self.problem:
            return SendFailure(self.problem)
        try:
            self._connection = self._connection or self._connect()
            failure: SendFailure | None = self._connection.send(payload)
        except UnusableSetting as error:
            failure = SendFailure(str(error), retry=True)
        except ImportError as error:
            return SendFailure(f"the {self.protocol} client cannot be loaded: {error}")
        if failure and failure.retry and not failure.pause:
            self.close()
        return failure and failure._replace(pause=min(failure.pause, LONGEST_PAUSE))

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def provided(self, kind: str) -> Any:
        """What the credential provider makes. Its class goes by name, as the provider brings it."""
        provider = f"the credential provider {self.provider}"
        try:
            made = find(str(self.provider), "opentelemetry_otlp_credential_provider")()
        except Exception as error:
            raise UnusableSetting(f"{provider} failed: {describe(error)}") from None
        if kind not in [base.__name__ for base in type(made).__mro__]:
            raise UnusableSetting(f"{provider} gives no {kind}")
        return made

    def tls_context(self) -> Any:
        """Proves the TLS files usable. A bad one must never mean "trust the default CAs"."""
        import ssl

        trusted, key, certificate = (setting.get() for setting in self.tls_files)
        involved = self.tls_files[:1]
        try:
            context = ssl.create_default_context(cafile=trusted)
            involved = self.tls_files[1:]
            if certificate:
                # With no password, OpenSSL would prompt on the terminal for an encrypted key.
                context.load_cert_chain(certificate, key, password="")
            elif key:
                raise OSError(0, "a key needs its certificate")
        except OSError as error:
            # The values stay out: people paste the PEM text itself into these variables.
            variables = " or ".join(setting.variable for setting in involved)
            reason = "not usable PEM" if isinstance(error, ssl.SSLError) else error.strerror
            raise UnusableSetting(f"cannot load the file in {variables}: {reason}") from None
        return context

    def partial_success(self, body: bytes, *, as_json: bool) -> SendFailure | None:
        """What a successful answer says was refused. One that we cannot read refuses nothing."""
        rejected, message = 0, ""
        with suppress(Exception):
            rejected, message = _rejected_in_json(body) if as_json else _rejected_in_protobuf(body)
        if rejected <= 0 and not message:
            return None
        unit = "spans" if self.signal == TRACES else "points"
        cause = f"the receiver rejected {rejected} {unit}" if rejected > 0 else "the receiver warns"
        return SendFailure(self.explain(cause, message), rejected=max(rejected, 0))

    def quote(self, text: str) -> str:
        """A server's words, fit for a log: short, printable, and without our credentials."""
        values = *self.headers.values(), self.endpoint.userinfo, self.endpoint.query
        whole = {form for value in values for form in (value, unquote(value))}
        # A server may echo just the token of "Bearer x".
        words = {word for value in whole for word in re.split(r"[\s:&=]+", value)}
        for secret in sorted((s for s in whole | words if len(s) > 3), key=len, reverse=True):
            text = text.replace(secret, MASK)
        return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())

    def explain(self, cause: str, servers_words: str, hint: str = "") -> str:
        if quoted := self.quote(servers_words):
            cause = f"{cause} ({quoted})"
        return f"{cause}. {hint}" if hint else cause

    def _connect(self) -> Any:
        if self.protocol == otel.GRPC:
            from vllm_tracing.daemon.export.otlp.otlp_grpc import GrpcConnection

            return GrpcConnection(self)
        from vllm_tracing.daemon.export.otlp.otlp_http import HttpConnection

        return HttpConnection(self)

    def _uses_tls(self) -> bool:
        endpoint, provider = self.endpoint, otel.GRPC_PROVIDER.of(self.signal)
        only_for_tls = [*self.tls_files, provider] if self.protocol == otel.GRPC else self.tls_files
        given = next((setting.variable for setting in only_for_tls if setting.get()), None)
        if endpoint.scheme == "http" and given:
            plain = "http:// means plain text. Write https://"
            guard.warn_once(given, f"{given} is not used for {endpoint}: {plain}.")
        if endpoint.scheme not in ("", "grpc", "unix"):
            return endpoint.scheme != "http"
        if (insecure := otel.INSECURE.of(self.signal).get()) is not None:
            return bool(given) or not insecure
        # Any header may be a credential, and it crosses a network in the clear only on request.
        exposed = (self.headers or endpoint.query or self.provider) and not endpoint.is_loopback
        return bool(given or exposed or endpoint.port == 443)

    def _usual_port(self) -> int:
        if self.endpoint.scheme == "https":
            return 443
        if self.protocol == otel.GRPC:
            return 4317
        return 80 if self.endpoint.scheme else 4318


def resolve(signal: str) -> Destination | str:
    """The signal's OTLP destination, or why it has none."""
    exporters = otel.EXPORTERS[signal]
    if "otlp" not in exporters.get():
        return f"{exporters.variable} is {','.join(exporters.get())}"
    if configured := configured_endpoint(signal):
        return Destination(signal, *configured)
    if configured_endpoint(TRACES):
        return f"only traces have an endpoint; set {otel.ENDPOINT.specific[METRICS].variable}"
    if settings.FILE.get():
        return f"{settings.FILE.variable} is set, and no endpoint for {signal}"
    speaks_otlp = {"otlp", *otel.OFFICIAL_EXPORTERS} & set(otel.TRACES_EXPORTER.get())
    if otel.plugin_exporters() and not speaks_otlp:
        return "traces go to another kind of exporter, and metrics have no endpoint"
    return Destination(signal, "localhost", otel.ENDPOINT.variable)


def configured_endpoint(signal: str) -> tuple[str, str] | None:
    """The endpoint in force, and the variable or flag that it came from."""
    variable, generic = otel.ENDPOINT.specific[signal].variable, otel.ENDPOINT.variable
    specific = settings.text_of(variable)
    builtin = settings.text_of(settings.BUILTIN_ENDPOINT) if signal == TRACES else ""
    if builtin and specific == builtin:  # vLLM has overwritten the user's value with its flag.
        specific = settings.text_of(settings.USER_TRACES_ENDPOINT)
    if specific:
        return specific, variable
    if text := settings.text_of(generic):
        return text, generic
    return (builtin, "--otlp-traces-endpoint") if builtin else None


def _protocol_and_provider(signal: str, endpoint: Endpoint) -> tuple[str, str | None]:
    """A credential provider selects its transport. If both have one, the protocol decides."""
    protocol = otel.PROTOCOL.of(signal).get()
    for_grpc, for_http = otel.GRPC_PROVIDER.of(signal).get(), otel.HTTP_PROVIDER.of(signal).get()
    if endpoint.scheme in ("grpc", "grpcs", "unix") or (for_grpc and not for_http):
        protocol = otel.GRPC
    elif for_http and not for_grpc and protocol == otel.GRPC:
        protocol = otel.HTTP_PROTOBUF
    return protocol, for_grpc if protocol == otel.GRPC else for_http


def _http_path(signal: str, path: str, source: str) -> str:
    bare, standard = path.rstrip("/"), f"/v1/{signal}"
    if source == otel.ENDPOINT.variable:
        return bare.removesuffix("/v1/traces") + standard
    return bare if bare.endswith(standard) else path or "/"


def _headers(signal: str, endpoint: Endpoint) -> dict[str, str]:
    # An empty value, or one of "=" only, is a bare base64 token cut at its padding.
    given = read_pairs(otel.HEADERS.of(signal).variable, r"(?a)[\w.-]+", r"\s*=*[!-<>-~][ -~]*\s*")
    headers = {name.lower(): value.strip() for name, value in given.items()}
    if endpoint.userinfo:
        basic = b64encode(endpoint.userinfo.encode(errors="replace")).decode()
        headers.setdefault("authorization", f"Basic {basic}")
    return headers


def _rejected_in_json(body: bytes) -> tuple[int, str]:
    fields: dict[str, Any] = json.loads(body)["partialSuccess"]
    rejected = fields.get("rejectedSpans") or fields.get("rejectedDataPoints") or 0
    return int(rejected), str(fields.get("errorMessage", ""))


def _rejected_in_protobuf(body: bytes) -> tuple[int, str]:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

    # The answer for metrics has the same layout.
    partial = ExportTraceServiceResponse.FromString(body).partial_success
    return partial.rejected_spans, partial.error_message
