"""Who sent a request, from the one source that the operator named."""

import hmac
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm_tracing import guard, settings
from vllm_tracing.hooks.headers import baggage_in, holds_credential

MAX_TENANT_LENGTH = 64


class TenantSource(NamedTuple):
    kind: str
    name: str = ""


def _parse(text: str) -> TenantSource:
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind in ("user", "api_key") and not name:
        return TenantSource(kind)
    if kind not in ("header", "baggage") or not name:
        raise ValueError("header:NAME, baggage:KEY, user or api_key")
    if holds_credential(name):
        raise ValueError("a source that holds no credential (`api_key` gives a key's position)")
    return TenantSource(kind, name.lower() if kind == "header" else name)


TENANT: settings.Setting[TenantSource | None] = settings.Setting(
    "TRACE_VLLM_TENANT",
    _parse,
    None,
    "Where `vllm.tenant` comes from: `header:NAME`, `baggage:KEY`, `user` (the body's field) or "
    "`api_key` (its position in `--api-key`, as `key-1`). All but `api_key` are the client's own "
    "claim, unless a gateway sets them. Credential headers are refused.",
)


class Tenants:
    def __init__(self, api_keys: Sequence[str] | None = None) -> None:
        """`api_keys` is None outside an HTTP server."""
        self._kind, self._name = TENANT.get() or TenantSource("")
        self._keys = [key.encode() for key in api_keys or ()] if self._kind == "api_key" else []
        if self._kind == "api_key" and api_keys is not None and not api_keys:
            guard.warn_once(
                TENANT.variable,
                f"{TENANT.variable}=api_key names no tenant, as the server has no --api-key.",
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
        return _cleaned(user) if self._kind == "user" else None


def _cleaned(claim: object) -> str | None:
    """A tenant ends up in labels and on terminals, where control characters do harm."""
    if not isinstance(claim, str):
        return None
    claim = claim[:MAX_TENANT_LENGTH].strip()
    if not claim.isprintable():
        claim = "".join(letter if letter.isprintable() else "?" for letter in claim)
    return claim or None
