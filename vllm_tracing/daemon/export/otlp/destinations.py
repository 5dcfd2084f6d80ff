"""Where each signal goes, from the `OTEL_*` variables."""

import re
from base64 import b64encode
from urllib.parse import unquote

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.addresses import MASK, Endpoint, Headers
from vllm_tracing.daemon.export.otlp.otel_settings import METRICS, TRACES
from vllm_tracing.schema import settings


class Destination:
    """An OTLP receiver. With a `problem`, nothing can be sent to it.

    `source` is the variable or flag that the endpoint came from.
    """

    def __init__(self, signal: str, endpoint: Endpoint, source: str) -> None:
        self.signal, self.endpoint, self.problem = signal, endpoint, ""
        self.timeout = otel.TIMEOUT.get(signal) / 1000
        self.gzip = otel.COMPRESSION.get(signal) == "gzip"
        self.protocol, self.provider = _protocol_and_provider(signal, endpoint)
        self.headers = _headers(signal, endpoint)
        self.tls = self._uses_tls()
        self.port = endpoint.port or self._usual_port()
        path = "" if self.protocol == otel.GRPC else _http_path(signal, endpoint.path, source)
        scheme = "https" if self.tls else "http"
        self.authority = f"{endpoint.host}:{self.port}"
        self.url = f"{scheme}://{self.authority}{path}{endpoint.query and '?'}{endpoint.query}"
        # For people to read: it holds no secret.
        self.target = endpoint.masked(scheme, self.port, path)
        if not endpoint.valid:
            # No fallback to localhost: the headers were meant for somewhere else.
            self.problem = f"{source} is not a URL such as http://collector:4317"
            message = f"{self.problem}, so nothing is sent there. It is not shown here."
            guard.warn_once(source, message)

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

    def _uses_tls(self) -> bool:
        signal, endpoint = self.signal, self.endpoint
        only_for_tls = [otel.CERTIFICATE, otel.CLIENT_CERTIFICATE, otel.CLIENT_KEY]
        if self.protocol == otel.GRPC:
            only_for_tls.append(otel.GRPC_PROVIDER)
        given = [setting.variable(signal) for setting in only_for_tls if setting.get(signal)]
        if endpoint.scheme == "http" and given:
            guard.warn_once(
                given[0],
                f"{given[0]} is not used for {endpoint}: http:// means plain text. Write https://.",
            )
        if endpoint.scheme not in ("", "grpc", "unix"):
            return endpoint.scheme != "http"
        insecure = otel.INSECURE.get(signal)
        if insecure is not None:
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


def plugin_exporters() -> list[str]:
    """The names of the installed exporters that are to get traces."""
    return [name for name in otel.TRACES_EXPORTER.get() if name not in otel.OWN_EXPORTERS]


def resolve(signal: str) -> Destination | str:
    """The signal's OTLP destination, or why it has none."""
    exporters = otel.EXPORTERS[signal]
    if "otlp" not in exporters.get():
        return f"{exporters.variable} is {','.join(exporters.get())}"
    if configured := configured_endpoint(signal):
        return Destination(signal, Endpoint(configured[0]), configured[1])
    if configured_endpoint(TRACES):
        return f"only traces have an endpoint; set {otel.ENDPOINT.specific[METRICS].variable}"
    if settings.FILE.get():
        return f"{settings.FILE.variable} is set, and no endpoint for {signal}"
    speaks_otlp = {"otlp", *otel.OFFICIAL_EXPORTERS} & set(otel.TRACES_EXPORTER.get())
    if plugin_exporters() and not speaks_otlp:
        return "traces go to another kind of exporter, and metrics have no endpoint"
    return Destination(signal, Endpoint("localhost"), otel.ENDPOINT.generic.variable)


def configured_endpoint(signal: str) -> tuple[str, str] | None:
    """The endpoint in force, and the variable or flag that it came from."""
    variable, generic = otel.ENDPOINT.specific[signal].variable, otel.ENDPOINT.generic.variable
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
    protocol = otel.PROTOCOL.get(signal)
    for_grpc, for_http = otel.GRPC_PROVIDER.get(signal), otel.HTTP_PROVIDER.get(signal)
    if endpoint.scheme in ("grpc", "grpcs", "unix") or (for_grpc and not for_http):
        protocol = otel.GRPC
    elif for_http and not for_grpc and protocol == otel.GRPC:
        protocol = otel.HTTP_PROTOBUF
    return protocol, for_grpc if protocol == otel.GRPC else for_http


def _http_path(signal: str, path: str, source: str) -> str:
    bare, standard = path.rstrip("/"), f"/v1/{signal}"
    if source == otel.ENDPOINT.generic.variable:
        return bare.removesuffix("/v1/traces") + standard
    return bare if bare.endswith(standard) else path or "/"


def _headers(signal: str, endpoint: Endpoint) -> dict[str, str]:
    headers, variable = otel.HEADERS.get(signal) or Headers(""), otel.HEADERS.variable(signal)
    if headers.malformed:
        guard.warn_once(
            variable,
            f"{variable}: entry {', '.join(map(str, headers.malformed))} is ignored: expected "
            "name=value in ASCII, with commas between entries. It is not shown here.",
        )
    if endpoint.userinfo:
        basic = b64encode(endpoint.userinfo.encode(errors="replace")).decode()
        headers.values.setdefault("authorization", f"Basic {basic}")
    return headers.values
