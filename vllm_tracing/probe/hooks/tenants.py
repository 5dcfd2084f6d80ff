"""Who sent a request, from the one source that the operator named."""

import hmac
import zlib
from collections.abc import Mapping, Sequence

from vllm_tracing import guard
from vllm_tracing.probe.hooks.headers import baggage_in
from vllm_tracing.schema import settings

MAX_TENANT_LENGTH = 64
_LONGEST_COMPARED = 1024  # So that the work does not grow with the body.


class TenantSource:
    def __init__(self, api_keys: Sequence[str] | None = None) -> None:
        """`api_keys` is None outside an HTTP server."""
        self._kind, _, self._name = (settings.TENANT.get() or "").partition(":")
        self._keys = [key.encode() for key in api_keys or ()] if self._kind == "api_key" else []
        header = {"header": self._name, "baggage": "baggage", "api_key": "authorization"}
        self.header_names = [header[self._kind]] if self._kind in header else []
        self.is_in_the_body = self._kind == "user"
        if self._kind == "api_key" and api_keys is not None and not api_keys:
            guard.warn_once(
                settings.TENANT.variable,
                f"{settings.TENANT.variable}=api_key names no tenant: the server has no --api-key.",
            )

    def in_headers(self, headers: Mapping[str, str]) -> str | None:
        """Header names must be in lower case."""
        if self._kind == "header":
            return _cleaned(headers.get(self._name))
        if self._kind == "baggage":
            return _cleaned(baggage_in(headers, (self._name,)).get(self._name))
        if self._keys:
            scheme, _, offered = headers.get("authorization", "").partition(" ")
            # Every key is compared in constant time, so that timing reveals nothing about one.
            matches = [hmac.compare_digest(offered.encode(), key) for key in self._keys]
            if scheme.lower() == "bearer" and any(matches):
                return f"key-{matches.index(True) + 1}"
        return None

    def of_user(self, user: str | None) -> str | None:
        """`user` is that field of the body, as vLLM parsed it."""
        return _cleaned(user) if self.is_in_the_body else None


def _cleaned(claim: object) -> str | None:
    """A tenant ends up in labels and on terminals, where control characters do harm."""
    if not isinstance(claim, str):
        return None
    if len(claim) > MAX_TENANT_LENGTH:
        # Long names often differ only at their ends, as do an account's or a path's.
        end = zlib.crc32(claim[-_LONGEST_COMPARED:].encode(errors="replace"))
        claim = f"{claim[: MAX_TENANT_LENGTH - 9]}~{end:08x}"
    claim = claim.strip()
    if not claim.isprintable():
        claim = "".join(letter if letter.isprintable() else "?" for letter in claim)
    return claim or None
