"""Where each signal goes, from the `OTEL_*` variables."""

import os
import re
from base64 import b64encode
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.addresses import MASK, Endpoint, is_loopback
from vllm_tracing.schema import settings

TRACES, METRICS = "traces", "metrics"
_BUILTIN_FLAG = "--otlp-traces-endpoint"


@dataclass(frozen=True)
class Destination:
    """An OTLP receiver. With a `problem`, nothing can be sent to it."""

    signal: str
    target: str  # For people to read: it holds no secret.
    problem: str = ""
    protocol: str = otel.GRPC
    host: str = ""
    port: int = 0
    tls: bool = False
    timeout: float = 0
    gzip: bool = False
    unix_socket: str = ""
    path: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def quote(self, text: str) -> str:
        """A server's words, fit for a log: short, printable, and without our credentials."""
        for secret in self.secrets:
            text = text.replace(secret, MASK)
        return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())


class CredentialProvider(NamedTuple):
    variable: str
    exporter: str  # The SDK's exporter that understands it.


def credential_provider(signal: str) -> CredentialProvider | None:
    """The provider that is set for a signal. If both transports have one, the protocol decides."""
    transports = ("GRPC", "HTTP") if otel.PROTOCOL.get(signal) == otel.GRPC else ("HTTP", "GRPC")
    for transport in transports:
        for scope in (signal, ""):
            if (setting := otel.CREDENTIAL_PROVIDERS[transport, scope]).get():
                return CredentialProvider(setting.variable, otel.OFFICIAL_EXPORTERS[transport])
    return None


def plugin_exporters() -> list[str]:
    """The names of the installed exporters that are to get traces."""
    chosen = list(otel.TRACES_EXPORTER.get())
    if "otlp" in chosen and (provider := credential_provider(TRACES)):
        chosen.append(provider.exporter)
    return [name for name in dict.fromkeys(chosen) if name not in otel.OWN_EXPORTERS]


def restore_users_endpoint() -> None:
    """The SDK's exporters read the environment, where vLLM may have put its own flag's value."""
    variable = otel.ENDPOINT.specific[TRACES].variable
    builtin = settings.text_of(settings.BUILTIN_ENDPOINT)
    if builtin and settings.text_of(variable) in ("", builtin):
        generic = settings.text_of(otel.ENDPOINT.generic.variable)
        os.environ.pop(variable, None)
        if endpoint := settings.text_of(settings.USER_TRACES_ENDPOINT) or (not generic and builtin):
            os.environ[variable] = endpoint


def resolve(signal: str) -> Destination | str:
    """The signal's OTLP destination, or why it has none."""
    exporters = otel.TRACES_EXPORTER if signal == TRACES else otel.METRICS_EXPORTER
    if "otlp" not in exporters.get():
        return f"{exporters.variable} is {','.join(exporters.get())}"
    if signal == TRACES and (provider := credential_provider(signal)):
        return f"{provider.variable} selects the SDK's exporter {provider.exporter}"
    if configured := _configured_endpoint(signal):
        return _destination(signal, *configured)
    if settings.FILE.get() and not _configured_endpoint(TRACES):
        return f"{settings.FILE.variable} is set, and no endpoint for {signal}"
    if signal == METRICS and _configured_endpoint(TRACES):
        return f"only traces have an endpoint; set {otel.ENDPOINT.specific[METRICS].variable}"
    speaks_otlp = {"otlp", *otel.OFFICIAL_EXPORTERS.values()} & set(otel.TRACES_EXPORTER.get())
    if signal == METRICS and plugin_exporters() and not speaks_otlp:
        return "traces go to another kind of exporter, and metrics have no endpoint"
    return _destination(signal, Endpoint("localhost"), otel.ENDPOINT.generic.variable)


def _configured_endpoint(signal: str) -> tuple[Endpoint, str] | None:
    """The endpoint in force, and the variable or flag that it came from."""
    variable = otel.ENDPOINT.specific[signal].variable
    specific = settings.text_of(variable)
    builtin = settings.text_of(settings.BUILTIN_ENDPOINT) if signal == TRACES else ""
    if builtin and specific == builtin:  # vLLM has overwritten the user's value with its flag.
        specific = settings.text_of(settings.USER_TRACES_ENDPOINT)
    if specific:
        return Endpoint(specific), variable
    if generic := otel.ENDPOINT.generic.get():
        return generic, otel.ENDPOINT.generic.variable
    return (Endpoint(builtin), _BUILTIN_FLAG) if builtin else None


def _destination(signal: str, endpoint: Endpoint, source: str) -> Destination:
    if not endpoint.valid:
        # No fallback to localhost: the headers were meant for somewhere else.
        problem = f"{source} is not a URL such as http://collector:4317"
        guard.warn_once(source, f"{problem}, so nothing is sent there. It is not shown here.")
        return Destination(signal, repr(endpoint), problem)
    grpc_only = endpoint.scheme in ("grpc", "grpcs", "unix")
    protocol = otel.GRPC if grpc_only else otel.PROTOCOL.get(signal)
    headers = _headers(signal)
    tls = _uses_tls(signal, endpoint, bool(headers or endpoint.userinfo or endpoint.query))
    if endpoint.port:
        port = endpoint.port
    elif endpoint.scheme == "https":
        port = 443
    elif protocol == otel.GRPC:
        port = 4317
    else:
        port = 80 if endpoint.scheme else 4318
    path = "" if protocol == otel.GRPC else _http_path(signal, endpoint.path, source)
    if endpoint.userinfo:
        basic = b64encode(endpoint.userinfo.encode(errors="replace")).decode()
        headers.setdefault("authorization", f"Basic {basic}")
    return Destination(
        signal,
        endpoint.masked("https" if tls else "http", port, path),
        protocol=protocol,
        host=endpoint.host,
        port=port,
        tls=tls,
        timeout=otel.TIMEOUT.get(signal) / 1000,
        gzip=otel.COMPRESSION.get(signal) == "gzip",
        path=f"{path}?{endpoint.query}" if endpoint.query else path,
        unix_socket=endpoint.path if endpoint.scheme == "unix" else "",
        headers=headers,
        secrets=_secrets(*headers.values(), endpoint.userinfo, endpoint.query),
    )


def _uses_tls(signal: str, endpoint: Endpoint, has_credentials: bool) -> bool:
    files = (otel.CERTIFICATE, otel.CLIENT_CERTIFICATE, otel.CLIENT_KEY)
    given = [setting.variable(signal) for setting in files if setting.get(signal)]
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
    exposed = has_credentials and not is_loopback(endpoint.host)
    return bool(given) or endpoint.port == 443 or exposed


def _http_path(signal: str, path: str, source: str) -> str:
    bare, standard = path.rstrip("/"), f"/v1/{signal}"
    if source == otel.ENDPOINT.generic.variable:
        return bare.removesuffix("/v1/traces") + standard
    return bare if bare.endswith(standard) else path or "/"


def _headers(signal: str) -> dict[str, str]:
    headers, variable = otel.HEADERS.get(signal), otel.HEADERS.variable(signal)
    if headers is None:
        return {}
    if headers.malformed:
        guard.warn_once(
            variable,
            f"{variable}: entry {', '.join(map(str, headers.malformed))} is ignored: expected "
            "name=value in ASCII, with commas between entries. It is not shown here.",
        )
    return headers.values


def _secrets(*values: str) -> tuple[str, ...]:
    """Each value and its words, longest first: a server may echo just the token of "Bearer x"."""
    whole = {form for value in values for form in (value, unquote(value))}
    words = {word for value in whole for word in re.split(r"[\s:&=]+", value)}
    return tuple(sorted((text for text in whole | words if len(text) > 3), key=len, reverse=True))
