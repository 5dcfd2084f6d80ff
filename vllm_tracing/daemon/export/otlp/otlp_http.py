"""OTLP over HTTP. Imported only when a destination uses it."""

import gzip
import http.client
import ssl
import time
import urllib.request
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import urllib3
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from vllm_tracing import __version__, guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.addresses import Endpoint
from vllm_tracing.daemon.export.otlp.clients import SendFailure
from vllm_tracing.daemon.export.otlp.destinations import NO_TLS, Destination, UnusableSetting

_RETRYABLE = (429, 502, 503, 504)  # From the OTLP specification.
_LONGEST_ANSWER = 4 << 20  # The specification's, and gRPC's.
_GRPC_PORT = "If this is a gRPC port, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"


class HttpConnection:
    """It follows no redirect, which would hand the headers to another host, or to plain text.

    Only a credential provider brings in requests, which would let `.netrc` replace the user's
    Authorization header and `REQUESTS_CA_BUNDLE` widen the trust in a private CA.
    """

    def __init__(self, to: Destination) -> None:
        self._to, as_json = to, to.protocol == otel.HTTP_JSON
        self._headers = {
            "user-agent": f"vllm-tracing/{__version__}",
            **to.headers,
            "content-type": "application/json" if as_json else "application/x-protobuf",
            **({"content-encoding": "gzip"} if to.gzip else {}),
        }
        self._proxy = None if to.provider else _proxy_for(to)  # A session finds its own.
        self._pool = to.provided("Session") if to.provider else _pool_for(to, self._proxy)
        # urllib3 2 leaves closing the sockets of a cleared manager to the garbage collector.
        self.close = (self._pool if to.provider else self._pool.connection_from_url(to.url)).close

    def send(self, payload: bytes) -> SendFailure | None:
        try:
            response = self._post(gzip.compress(payload, 1) if self._to.gzip else payload)
            body = response.read(_LONGEST_ANSWER + 1, decode_content=True)
            if len(body) > _LONGEST_ANSWER:  # The rest would pass for the next answer.
                response.close()
            response.release_conn()
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError) as error:
            through = "through the proxy: " if self._proxy else ""
            return SendFailure(through + self._network_cause(error), retry=True)
        return self._judge(response.status, response.headers, body)

    def _post(self, body: bytes) -> Any:
        """Gives urllib3's response, with its body unread."""
        to = self._to
        if not to.provider:
            options = {"retries": False, "redirect": False, "preload_content": False}
            return self._pool.urlopen("POST", to.url, body=body, headers=self._headers, **options)
        trusted, key, certificate = (setting.get() for setting in to.tls_files)
        try:
            return self._pool.post(
                to.url,
                body,
                headers=self._headers,
                timeout=to.timeout,
                verify=trusted or True,
                cert=certificate and (certificate, key),
                allow_redirects=False,
                stream=True,
            ).raw
        except OSError:
            raise
        except Exception as error:  # Such as a token that cannot be renewed just now.
            cause = f"the session of {to.provider} raised {guard.describe(error)}"
            raise UnusableSetting(cause) from None

    def _judge(self, status: int, headers: Any, body: bytes) -> SendFailure | None:
        destination, kind = self._to, headers.get("content-type", "")
        if 200 <= status < 300:
            if "html" in kind and body.lstrip().startswith(b"<"):
                cause = "the answer is a web page, so this is not an OTLP address"
                return SendFailure(cause, unsupported=True)
            if len(body) > _LONGEST_ANSWER:
                return SendFailure(f"its answer of over {_LONGEST_ANSWER >> 20} MB was not read")
            return destination.partial_success(body, as_json="json" in kind)
        cause = f"HTTP {status} {http.client.responses.get(status, '')}".rstrip()
        return SendFailure(
            destination.explain(cause, _message(body, kind), self._hint(status)),
            retry=status in _RETRYABLE,
            pause=_retry_after(headers.get("retry-after", "").strip()),
            unsupported=status in (404, 405, 501),
        )

    def _hint(self, status: int) -> str:
        signal = self._to.signal
        if status in (404, 405):
            return (
                f"The path may be wrong: /v1/{signal} is added to {otel.ENDPOINT.variable}"
                f", but not to {otel.ENDPOINT.specific[signal].variable}"
            )
        if status in (401, 403):
            return f"Check {otel.HEADERS.of(signal).variable}"
        if status == 413:
            return f"Lower {otel.MAX_BATCH_SPANS.variable}"
        if status == 415:
            return f"Check {otel.PROTOCOL.of(signal).variable}"
        return "Redirects are not followed: give the final URL" if 300 <= status < 400 else ""

    def _network_cause(self, error: BaseException) -> str:
        """Words from the innermost error, since urllib3's own can hold the URL's query."""
        destination = self._to
        while error.__context__ and type(error).__module__.startswith(("urllib3", "requests")):
            error = error.__context__
        if isinstance(error, ssl.SSLCertVerificationError):
            variable = otel.CERTIFICATE.of(destination.signal).variable
            return f"the certificate is not trusted ({error.verify_message}): check {variable}"
        if isinstance(error, ssl.SSLError):
            reason = error.reason or type(error).__name__
            plain = reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
            hint = NO_TLS if plain else "It may need a client certificate"
            return f"TLS failed ({reason}). {hint}"
        if isinstance(error, TimeoutError):
            return f"no answer within {destination.timeout:.3g} s"
        if isinstance(error, (http.client.HTTPException, ConnectionResetError, BrokenPipeError)):
            needs = "a client certificate" if destination.tls else "TLS (https://)"
            return f"no HTTP answer came. The server may need {needs}. {_GRPC_PORT}"
        words = str(error.strerror or error) if isinstance(error, OSError) else ""
        return destination.quote(words) or type(error).__name__


def _proxy_for(to: Destination) -> str | None:
    scheme = "https" if to.tls else "http"
    address = urllib.request.getproxies().get(scheme)
    if not address or to.endpoint.is_loopback or urllib.request.proxy_bypass(to.authority):
        return None
    if not (proxy := Endpoint(address)).valid or proxy.scheme not in ("", "http", "https"):
        raise UnusableSetting(f"{scheme.upper()}_PROXY is not an http:// or https:// URL")
    return address if proxy.scheme else f"http://{address}"


def _pool_for(to: Destination, proxy: str | None) -> Any:
    options: dict[str, Any] = {"timeout": urllib3.Timeout(total=to.timeout)}
    if to.tls:
        options["ssl_context"] = to.tls_context()
        if not hasattr(urllib3, "BaseHTTPResponse"):  # That class came with urllib3 2.
            # urllib3 1 hands `ssl` no name for an IP address. Now it checks names itself.
            options["ssl_context"].check_hostname = False
    if proxy and (userinfo := Endpoint(proxy).userinfo):
        options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=userinfo)
    return urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)


def _message(body: bytes, kind: str) -> str:
    if "protobuf" in kind:
        with suppress(DecodeError):
            return str(Status.FromString(body).message)
    return "" if "html" in kind else body.decode(errors="replace")


def _retry_after(text: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(text)
        return max(0.0, mktime_tz(date) - time.time() if date else float(text))
    return 0.0
