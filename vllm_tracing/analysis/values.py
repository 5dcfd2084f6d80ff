"""OTLP's JSON values as plain ones. A value of the wrong type counts as unknown.

A span with no usable id or time raises one of `MALFORMED`.
"""

import base64
import contextlib
import json
import re
from sys import intern
from typing import Any

from vllm_tracing.analysis.scanner import Json

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)
_MAX_TEXT = 256
_MAX_SENTENCE = 4096
_is_hex = re.compile("[0-9a-f]+").fullmatch
_MAX_TIME = 2**64


def attributes_of(owner: Json) -> Json:
    """Each attribute's bare value. OTLP writes 64-bit integers as strings, and they stay so."""
    pairs = owner.get("attributes") or ()
    try:
        return {pair["key"]: value for pair in pairs for value in pair["value"].values()}
    except (KeyError, AttributeError):
        return {pair.get("key"): v for pair in pairs for v in (pair.get("value") or {}).values()}


def text(value: object) -> str | None:
    return value[:_MAX_TEXT] if isinstance(value, str) and value else None


def word(value: object) -> str | None:
    """Text that many spans share, so that it is stored once."""
    return intern(value[:_MAX_TEXT]) if isinstance(value, str) and value else None


def sentence(value: object) -> str | None:
    return intern(value[:_MAX_SENTENCE]) if isinstance(value, str) and value else None


def number(value: Any) -> float | None:
    """Every number that the readers use is finite and not negative."""
    if value is None:
        return None
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if 0 <= result < 2.0**63 else None


def whole(value: Any) -> int | None:
    if value is None or (result := number(value)) is None:
        return None
    return int(result)


def is_true(value: object) -> bool:
    return value is True or value == "true"


def items(value: Any) -> list[Any]:
    """An array's bare values. Jaeger stores an array as JSON in a string."""
    if isinstance(value, str) and value.startswith("["):
        value = json.loads(value)
    if isinstance(value, dict):
        return [item for entry in value.get("values") or () for item in entry.values()]
    return value if isinstance(value, list) else [] if value is None else [value]


def label(value: Any) -> str:
    """Any value as people would type it, for grouping and filtering."""
    if isinstance(value, dict | list) or isinstance(value, str) and value.startswith('["'):
        with contextlib.suppress(*MALFORMED):
            value = ",".join(dict.fromkeys(map(label, items(value))))
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return intern(str(value)[:_MAX_TEXT])


def _id(value: str, digits: int) -> str:
    if len(value) <= digits and _is_hex(lower := value.lower()):
        return lower.zfill(digits)  # Jaeger and Tempo drop leading zeros.
    # Protobuf's generic JSON printer writes ids in base64.
    decoded = base64.b64decode(value, validate=True).hex()
    if len(decoded) != digits:
        raise ValueError("not an id")
    return decoded


def key_of(span: Json, field: str = "spanId") -> str:
    """A trace id followed by a span id, in lower-case hex."""
    key: str = span["traceId"] + span[field]
    if len(key) == 48 and len(span[field]) == 16 and _is_hex(key):
        return key
    return _id(span["traceId"], 32) + _id(span[field], 16)


def has_parent(span: Json) -> bool:
    """Grafana gives a root span a parent of zeros."""
    return bool(str(span.get("parentSpanId") or "").strip("0"))


def first_link(span: Json) -> str | None:
    try:
        return key_of(links[0]) if (links := span.get("links")) else None
    except MALFORMED:
        return None


def interval(span: Json) -> tuple[int, int]:
    start, end = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
    if not (0 < start < _MAX_TIME and 0 < end < _MAX_TIME):
        raise ValueError("not a time")
    return start, end if end > start else start
