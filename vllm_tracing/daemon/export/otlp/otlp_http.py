"""OTLP over HTTP. Imported only when a destination uses it.

This uses urllib3 and not requests, which would let `.netrc` replace the user's Authorization
header and `REQUESTS_CA_BUNDLE` widen the trust in a private CA.
"""

import gzip
import http.client
import ssl
import time
import urllib.request
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import urllib3

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.addresses import Endpoint
from vllm_tracing.daemon.export.otlp.attempts import SendFailure
from vllm_tracing.daemon.export.otlp.destinations import Destination
from vllm_tracing.daemon.export.otlp.otlp_client import (
    NO_TLS,
    UnusableSetting,
    partial_success,
    tls_context,
    with_words,
)

_RETRYABLE = (429, 502, 503, 504)  # From the OTLP specification.
_LONGEST_ANSWER = 4 << 20  # The specification's, and gRPC's.
_GRPC_PORT = "If this is a gRPC port, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"


class HttpConnection:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        scheme = "https" if destination.tls else "http"
        self._url = f"{scheme}://{destination.authority}{destination.path}"
        as_json = destination.protocol == otel.HTTP_JSON
        self._headers = {
            "user-agent": f"vllm-tracing/{__version__}",
            **destination.headers,
            "content-type": "application/json" if as_json else "application/x-protobuf",
            **({"content-encoding": "gzip"} if destination.gzip else {}),
        }
        self._pool = _pool(destination, scheme)

    def send(self, payload: bytes, timeout: float | None = None) -> SendFailure | None:
        timeout = timeout or self._destination.timeout
        try:
            response = self._pool.urlopen(
                "POST",
                self._url,
                body=gzip.compress(payload, 1) if self._destination.gzip else payload,
                headers=self._headers,
                timeout=urllib3.Timeout(total=timeout),
                retries=False,
                redirect=False,  # It would hand the headers to another host, or to plain text.
                preload_content=False,
            )
            body = response.read(_LONGEST_ANSWER + 1)
            if len(body) > _LONGEST_ANSWER:  # The rest would pass for the next answer.
                response.close()
            response.release_conn()
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError) as error:
            return SendFailure(self._network_cause(error, timeout), retry=True)
        return self._judge(response.status, response.headers, body)

    def close(self) -> None:
        # urllib3 2 leaves closing the sockets of cleared pools to the garbage collector.
        for key in self._pool.pools.keys():
            self._pool.pools[key].close()
        self._pool.clear()

    def _judge(self, status: int, headers: Any, body: bytes) -> SendFailure | None:
        destination, kind = self._destination, headers.get("content-type", "")
        if 200 <= status < 300:
            if "html" in kind and body.lstrip().startswith(b"<"):
                cause = "the answer is a web page, so this is not an OTLP address"
                return SendFailure(cause, unsupported=True)
            if len(body) > _LONGEST_ANSWER:
                return SendFailure(
                    f"its answer is over {_LONGEST_ANSWER >> 20} MB, and was not read"
                )
            return partial_success(destination, body, as_json="json" in kind)
        cause = f"HTTP {status} {http.client.responses.get(status, '')}".rstrip()
        cause = with_words(cause, destination, _message(body, kind))
        if hint := self._hint(status):
            cause = f"{cause}. {hint}"
        return SendFailure(
            cause,
            retry=status in _RETRYABLE,
            retry_after=_retry_after(headers.get("retry-after", "").strip()),
            unsupported=status in (404, 405, 501),
        )

    def _hint(self, status: int) -> str:
        signal = self._destination.signal
        if status in (404, 405):
            return (
                f"The path may be wrong: /v1/{signal} is added to {otel.ENDPOINT.generic.variable}"
                f", but not to {otel.ENDPOINT.specific[signal].variable}"
            )
        if status in (401, 403):
            return f"Check {otel.HEADERS.variable(signal)}"
        if status == 413:
            return f"Lower {otel.MAX_BATCH_SPANS.variable}"
        if status == 415:
            return f"Check {otel.PROTOCOL.variable(signal)}"
        return "Redirects are not followed: give the final URL" if 300 <= status < 400 else ""

    def _network_cause(self, error: BaseException, timeout: float) -> str:
        """Words from the innermost error, since urllib3's own can hold the URL's query."""
        destination = self._destination
        through = "through the proxy: " if isinstance(self._pool, urllib3.ProxyManager) else ""
        while not isinstance(error, (OSError, http.client.HTTPException)) and error.__context__:
            error = error.__context__
        if isinstance(error, ssl.SSLCertVerificationError):
            variable = otel.CERTIFICATE.variable(destination.signal)
            return f"the certificate is not trusted ({error.verify_message}): check {variable}"
        if isinstance(error, ssl.SSLError):
            reason = error.reason or type(error).__name__
            plain = reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
            hint = NO_TLS if plain else "It may need a client certificate"
            return f"TLS failed ({reason}). {hint}"
        if isinstance(error, TimeoutError):
            return f"{through}no answer within {timeout:.3g} s"
        if isinstance(error, (http.client.HTTPException, ConnectionResetError, BrokenPipeError)):
            needs = "a client certificate" if destination.tls else "TLS (https://)"
            return f"{through}no HTTP answer came. The server may need {needs}. {_GRPC_PORT}"
        words = str(error.strerror or error) if isinstance(error, OSError) else ""
        return through + (destination.quote(words) or type(error).__name__)


def _pool(destination: Destination, scheme: str) -> urllib3.PoolManager:
    options: dict[str, Any] = {}
    if destination.tls:
        options["ssl_context"] = tls_context(destination.signal)
        if not hasattr(urllib3, "BaseHTTPResponse"):  # That class came with urllib3 2.
            # urllib3 1 hands `ssl` no name for an IP address. With this, it checks names itself.
            options["ssl_context"].check_hostname = False
    address = urllib.request.getproxies().get(scheme)
    if not address or destination.is_loopback or urllib.request.proxy_bypass(destination.authority):
        return urllib3.PoolManager(**options)
    proxy = Endpoint(address)
    if not proxy.valid or proxy.scheme.startswith("grpc"):
        raise UnusableSetting(f"{scheme.upper()}_PROXY is not an http:// or https:// URL")
    if proxy.userinfo:
        options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=proxy.userinfo)
    return urllib3.ProxyManager(address if proxy.scheme else f"http://{address}", **options)


def _message(body: bytes, kind: str) -> str:
    if "protobuf" in kind:
        from google.protobuf.message import DecodeError
        from google.rpc.status_pb2 import Status

        with suppress(DecodeError):
            return str(Status.FromString(body).message)
    return "" if "html" in kind else body.decode(errors="replace")


def _retry_after(text: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(text)
        return max(0.0, mktime_tz(date) - time.time() if date else float(text))
    return 0.0
