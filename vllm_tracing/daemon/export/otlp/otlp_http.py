"""OTLP over HTTP. Imported only when a destination uses it."""

import gzip
import http.client
import ssl
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import urllib3
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.clients import SendFailure
from vllm_tracing.daemon.export.otlp.destinations import Destination
from vllm_tracing.daemon.export.otlp.http_posters import Pool, ProvidedSession
from vllm_tracing.daemon.export.otlp.otlp_client import NO_TLS, partial_success

_RETRYABLE = (429, 502, 503, 504)  # From the OTLP specification.
_LONGEST_ANSWER = 4 << 20  # The specification's, and gRPC's.
_GRPC_PORT = "If this is a gRPC port, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"


class HttpConnection:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        as_json = destination.protocol == otel.HTTP_JSON
        self._headers = {
            "user-agent": f"vllm-tracing/{__version__}",
            **destination.headers,
            "content-type": "application/json" if as_json else "application/x-protobuf",
            **({"content-encoding": "gzip"} if destination.gzip else {}),
        }
        self._poster = ProvidedSession(destination) if destination.provider else Pool(destination)

    def send(self, payload: bytes) -> SendFailure | None:
        payload = gzip.compress(payload, 1) if self._destination.gzip else payload
        try:
            response = self._poster.post(payload, self._headers)
            body = response.read(_LONGEST_ANSWER + 1, decode_content=True)
            if len(body) > _LONGEST_ANSWER:  # The rest would pass for the next answer.
                response.close()
            response.release_conn()
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError) as error:
            through = "through the proxy: " if self._poster.is_proxied else ""
            return SendFailure(through + self._network_cause(error), retry=True)
        return self._judge(response.status, response.headers, body)

    def close(self) -> None:
        self._poster.close()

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
        return SendFailure(
            destination.explain(cause, _message(body, kind), self._hint(status)),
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

    def _network_cause(self, error: BaseException) -> str:
        """Words from the innermost error, since urllib3's own can hold the URL's query."""
        destination = self._destination
        while error.__context__ and type(error).__module__.startswith(("urllib3", "requests")):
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
            return f"no answer within {destination.timeout:.3g} s"
        if isinstance(error, (http.client.HTTPException, ConnectionResetError, BrokenPipeError)):
            needs = "a client certificate" if destination.tls else "TLS (https://)"
            return f"no HTTP answer came. The server may need {needs}. {_GRPC_PORT}"
        words = str(error.strerror or error) if isinstance(error, OSError) else ""
        return destination.quote(words) or type(error).__name__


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
