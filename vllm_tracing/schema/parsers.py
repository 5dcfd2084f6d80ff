"""Values as people type them. Each raises ValueError, with words that follow "expected"."""

import math
import os
import re
from collections.abc import Callable

from vllm_tracing.schema.slo import Slo, parse_slo

_CREDENTIAL = re.compile(
    r"(token|secret|password|passwd|cookies?|credentials?|authorization|signature|jwt)\b"
    r"|\b((api|access|auth|private)?key|o?auth[nz]?|authentication|bearer|assertion|oidc|saml"
    r"|[cx]srf|pass(phrase)?|pwd|sig|t?otp|session$)\b"
)
# Gateways name the holder of a credential so, as in `x-auth-request-user` or `x-api-key-id`.
_NO_CREDENTIAL = re.compile(
    r"\b((user|username|email|name|alias|identity|org|team|tenant|groups?)( id)?|(key|client) id"
    r"|idempotency key)$"
)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "yes", "y", "on"):
        return True
    if text.lower() in ("false", "0", "no", "n", "off"):
        return False
    raise ValueError("true or false")


def boolean_or_auto(text: str) -> str:
    try:
        return "auto" if text.lower() == "auto" else str(boolean(text)).lower()
    except ValueError:
        raise ValueError("auto, true or false") from None


def _quantity(text: str, units: dict[str, float], expected: str, most: float = math.inf) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?|\d+\.)\s*([a-zµ%]*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(expected)
    value = float(match[1]) * units[match[2]]
    if value > most or math.isinf(value):
        raise ValueError(expected)
    return value


def seconds(text: str) -> float:
    """A number of seconds, a time with its unit, or several of those as in `1h30m`."""
    spellings = {
        1e-6: ("us", "µs"),
        1e-3: ("ms", "msec", "millisecond", "milliseconds"),
        1.0: ("s", "sec", "secs", "second", "seconds"),
        60.0: ("m", "min", "mins", "minute", "minutes"),
        3600.0: ("h", "hr", "hrs", "hour", "hours"),
        86400.0: ("d", "day", "days"),
    }
    units = {unit: length for length, group in spellings.items() for unit in group}
    parts = re.split(r"(?<=[a-df-zµ])\s*(?=\d)", text.lower())
    if len(parts) == 1:
        units[""] = 1.0
    return sum(_quantity(part, units, "seconds, such as 2.5, 800ms or 1h") for part in parts)


def share(text: str) -> float:
    return _quantity(text, {"": 1, "%": 0.01}, "a number from 0 to 1, or a percentage", most=1)


def size(text: str) -> int:
    units: dict[str, float] = {"": 1, "b": 1}
    for power, letter in enumerate("kmgt", start=1):
        units.update({letter + ending: 1024**power for ending in ("", "b", "i", "ib")})
    expected = "a size of at least 256 bytes, such as 16KB, 100MB or 64Mi"
    value = int(_quantity(text, units, expected))
    if value < 256:
        raise ValueError(expected)
    return value


def size_or_off(text: str) -> int:
    return 0 if text.lower() in ("0", "off", "false", "no") else size(text)


def rate(text: str) -> float:
    return _quantity(text.removesuffix("/s"), {"": 1}, "a number, 0 or more")


def plugin_name(text: str) -> str:
    """An entry point's name in lower case, or `module:attribute` as it was typed."""
    if not re.fullmatch(r"[\w./-]+|[\w.]+:[\w.]+", text):
        raise ValueError("the name of an installed plug-in, or module:attribute")
    return text if ":" in text else text.lower()


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def lower_names(text: str) -> tuple[str, ...]:
    return names(text.lower())


def path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return parse


def holds_credential(name: str) -> bool:
    """By the words of a header's or a baggage key's name."""
    words = " ".join(re.findall(r"[a-z]+", name.lower()))
    return bool(_CREDENTIAL.search(words)) and not _NO_CREDENTIAL.search(words)


def tenant_source(text: str) -> str:
    kind, _, name = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if kind in ("user", "api_key") and not name:
        return kind
    if kind not in ("header", "baggage") or not name:
        raise ValueError("header:NAME, baggage:KEY, user or api_key")
    if holds_credential(name):
        raise ValueError("a source that holds no credential (`api_key` gives a key's position)")
    return f"{kind}:{name.lower() if kind == 'header' else name}"


def slo(text: str) -> Slo:
    try:
        return parse_slo(text)
    except ValueError as error:
        raise ValueError(str(error).removeprefix("expected ")) from None


def content_mode(text: str) -> bool:
    modes = {"span_only": True, "span_and_event": True, "no_content": False}
    try:
        return modes[text.lower()] if text.lower() in modes else boolean(text)
    except ValueError:
        raise ValueError("SPAN_ONLY or NO_CONTENT (content goes on spans only)") from None
