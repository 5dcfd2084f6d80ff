"""Endpoints and headers as people type them. Both can hold secrets, and print without them."""

import ipaddress
import re
from urllib.parse import quote, unquote, urlsplit

from vllm_tracing import guard
from vllm_tracing.schema import settings

MASK = "***"
_HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f:.]+(%\w+)?\]")
_URL_PUNCTUATION = "/%:@!$&'()*+,;=?"


class Endpoint:
    """A URL whose scheme may be missing. Its other fields mean nothing unless it is `valid`."""

    def __init__(self, text: str) -> None:
        self.scheme = self.host = self.path = self.query = self.userinfo = ""
        self.port: int | None = None
        if text.startswith("unix:/"):
            self.scheme, self.host = "unix", "localhost"
            self.path = "/" + text.removeprefix("unix:").lstrip("/")
            self.valid = self.path != "/" and self.path.isprintable()
            return
        try:
            # gRPC's own spelling of a host name, which Kubernetes recipes often use.
            text = text.removeprefix("dns:///")
            url = urlsplit(text if re.match(r"[\w+.-]+://", text) else f"//{text}")
            self.scheme, self.port = url.scheme, url.port
            host = (url.hostname or "").encode("idna").decode()
            self.host = f"[{host}]" if ":" in host else host
            self.path = quote(url.path, _URL_PUNCTUATION)
            self.query = quote(url.query, _URL_PUNCTUATION)
            if url.username or url.password:
                self.userinfo = unquote(f"{url.username}:{url.password or ''}")
        except ValueError:
            self.valid = False
            return
        self.valid = (
            self.scheme in ("", "http", "https", "grpc", "grpcs")
            and _HOST.fullmatch(self.host) is not None
            and self.host not in ("http", "https")  # A mistyped "://".
            and self.port != 0
            # After a "/", "?" or "#" in a password, its pieces would pass for port and path.
            and "@" not in url.path + url.fragment + url.query.partition("=")[0]
        )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"

    def masked(self, scheme: str, port: int | None, path: str) -> str:
        if not self.valid:
            return "(not a URL)"
        if self.scheme == "unix":
            return f"unix://{self.path}"
        user, query = self.userinfo and f"{MASK}@", self.query and f"?{MASK}"
        authority = f"{self.host}:{port}" if port else self.host
        return f"{scheme and scheme + '://'}{user}{authority}{path}{query}"

    def __repr__(self) -> str:
        return self.masked(self.scheme, self.port, self.path)


def read_pairs(variable: str, names: str, values: str) -> dict[str, str]:
    """A variable's percent-encoded `name=value,...`. Each half must match its pattern."""
    pairs, malformed = {}, []
    for position, entry in enumerate(settings.text_of(variable).split(","), start=1):
        name, equals, value = (unquote(part.strip(" \t\r\n'\"")) for part in entry.partition("="))
        if equals and re.fullmatch(names, name) and re.fullmatch(values, value):
            pairs[name] = value
        elif name or equals:
            malformed.append(str(position))
    if malformed:
        guard.warn_once(
            variable,
            f"{variable}: entry {', '.join(malformed)} is ignored: expected name=value (in ASCII "
            "for a header), with commas between entries. It is not shown here.",
        )
    return pairs
