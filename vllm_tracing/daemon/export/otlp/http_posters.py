"""The two ways to post a batch. Each gives urllib3's response, with its body unread.

Neither follows a redirect, which would hand the headers to another host, or to plain text.
"""

import urllib.request
from typing import Any

import urllib3

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp import otel_settings as otel
from vllm_tracing.daemon.export.otlp.addresses import Endpoint
from vllm_tracing.daemon.export.otlp.destinations import Destination
from vllm_tracing.daemon.export.otlp.otlp_client import UnusableSetting, provided, tls_context


class Pool:
    """Not on requests, which would let `.netrc` replace the user's Authorization header and
    `REQUESTS_CA_BUNDLE` widen the trust in a private CA."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        options: dict[str, Any] = {"timeout": urllib3.Timeout(total=destination.timeout)}
        if destination.tls:
            options["ssl_context"] = tls_context(destination.signal)
            if not hasattr(urllib3, "BaseHTTPResponse"):  # That class came with urllib3 2.
                # urllib3 1 hands `ssl` no name for an IP address. Now it checks names itself.
                options["ssl_context"].check_hostname = False
        scheme = "https" if destination.tls else "http"
        address = urllib.request.getproxies().get(scheme, "")
        self.is_proxied = bool(address) and not (
            destination.endpoint.is_loopback or urllib.request.proxy_bypass(destination.authority)
        )
        if not self.is_proxied:
            self._manager = urllib3.PoolManager(**options)
            return
        proxy = Endpoint(address)
        if not proxy.valid or proxy.scheme.startswith("grpc"):
            raise UnusableSetting(f"{scheme.upper()}_PROXY is not an http:// or https:// URL")
        if proxy.userinfo:
            options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=proxy.userinfo)
        url = address if proxy.scheme else f"http://{address}"
        self._manager = urllib3.ProxyManager(url, **options)

    def post(self, body: bytes, headers: dict[str, str]) -> Any:
        return self._manager.urlopen(
            "POST",
            self._destination.url,
            body=body,
            headers=headers,
            retries=False,
            redirect=False,
            preload_content=False,
        )

    def close(self) -> None:
        # urllib3 2 leaves closing the sockets of cleared pools to the garbage collector.
        for key in self._manager.pools.keys():
            self._manager.pools[key].close()
        self._manager.clear()


class ProvidedSession:
    """A credential provider's `requests.Session`, used as the SDK's exporter uses it."""

    is_proxied = False  # Only the session knows.

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._session = provided(destination.provider or "", "Session")
        self.close = self._session.close

    def post(self, body: bytes, headers: dict[str, str]) -> Any:
        destination, signal = self._destination, self._destination.signal
        certificate = otel.CLIENT_CERTIFICATE.get(signal)
        try:
            return self._session.post(
                destination.url,
                body,
                headers=headers,
                timeout=destination.timeout,
                verify=otel.CERTIFICATE.get(signal) or True,
                cert=certificate and (certificate, otel.CLIENT_KEY.get(signal)),
                allow_redirects=False,
                stream=True,
            ).raw
        except OSError:
            raise
        except Exception as error:  # Such as a token that cannot be renewed just now.
            cause = f"the session of {destination.provider} raised {guard.describe(error)}"
            raise UnusableSetting(cause) from None
