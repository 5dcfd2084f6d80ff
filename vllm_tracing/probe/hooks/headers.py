"""The request headers that we read, and those that the operator asked to see on a span."""

from collections.abc import Collection, Container, Mapping
from typing import Any
from urllib.parse import unquote

from vllm_tracing import guard
from vllm_tracing.probe.context import MAX_HEADER
from vllm_tracing.schema import parsers, settings
from vllm_tracing.schema.records import MAX_ID_LENGTH

# A client must not be able to overwrite what we measured.
_OURS = (
    *("gen_ai.usage.", "gen_ai.latency.", "gen_ai.request.", "gen_ai.response."),
    *("vllm.", "http.", "error."),
)
# Text is UTF-8. Other bytes are shown as escapes, so that two names never become one.
_KEEPS_APART = "backslashreplace"


class HeaderReader:
    def __init__(
        self, of_context: Collection[str] | None = (), others: Collection[str] = ()
    ) -> None:
        """These are the names that others need. None stands for all."""
        self._headers = _allowed(settings.REQUEST_HEADERS)
        self._baggage = _allowed(settings.BAGGAGE_KEYS)
        names = ["x-request-id", *self._headers, *(of_context or ()), *others]
        names += ["baggage"] if self._baggage else []
        self._wanted = frozenset(name.encode("latin-1", "replace") for name in names)
        self._wants_all = of_context is None

    def wanted(self, pairs: Any) -> dict[str, str]:
        """Of ASGI's pairs. Repeats are joined, so a repeated traceparent is invalid, as it must."""
        headers: dict[str, str] = {}
        for raw_name, raw_value in pairs:
            if raw_name in self._wanted or self._wants_all:
                name, value = raw_name.decode("latin-1"), raw_value.decode(errors=_KEEPS_APART)
                headers[name] = f"{headers[name]},{value}" if name in headers else value
        return headers

    def attributes(self, headers: Mapping[str, str]) -> dict[str, Any]:
        if not (self._headers or self._baggage):
            return {}
        copied = {
            name: [headers[name][:MAX_ID_LENGTH]] for name in self._headers if name in headers
        }
        return {
            "headers": copied,
            "others": baggage_in(headers, self._baggage) if self._baggage else {},
        }


def baggage_in(headers: Mapping[str, str], keys: Container[str]) -> dict[str, str]:
    found = {}
    for member in headers.get("baggage", "")[:MAX_HEADER].split(","):
        key, equals, value = member.partition(";")[0].partition("=")
        if equals and key.strip() in keys:
            found[key.strip()] = unquote(value.strip(), errors=_KEEPS_APART)[:MAX_ID_LENGTH]
    return found


def _allowed(setting: settings.Setting[tuple[str, ...]]) -> list[str]:
    allowed = []
    for name in setting.get():
        if parsers.holds_credential(name) or name.startswith(_OURS):
            why = "is one of ours" if name.startswith(_OURS) else "says that it holds a credential"
            message = f"{setting.variable}: {name!r} is not copied, as that name {why}."
            guard.warn_once(f"{setting.variable} {name}", message)
        else:
            allowed.append(name)
    return allowed
