"""How times and client text are written, the same in the terminal and on the page."""

import math
import unicodedata
from collections.abc import Sequence
from datetime import datetime, timezone

from vllm_tracing.schema.formatting import count, duration, percent, share_of

__all__ = ["count", "duration", "percent", "share_of"]  # Passed on, beside those defined here.

# Controls, format marks (bidi, zero width), surrogates, private and unassigned, line breaks.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp"})


def escape(text: str) -> str:
    """Spells out each character that could move the cursor, hide text or reorder it."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE_CATEGORIES else char
        for char in text
    )


def label(value: object) -> str:
    """Any attribute's value as people would type it."""
    if isinstance(value, list):
        return ",".join(dict.fromkeys(map(label, value)))
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)[:256]


def listed(names: Sequence[str], most: int = 4, total: int | None = None) -> str:
    """Such as "a, b and 3 more". `total` counts those too that are not among the names."""
    more = (total or len(names)) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def share_met(share: float) -> str:
    """Rounded down, so that a miss never looks like the target."""
    return f"{math.floor(share * 1000 + 1e-6) / 10:g}%"


def _local(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns // 10**9, timezone.utc).astimezone()


def moment(time_ns: int) -> str:
    """In the local zone, as `--since` reads a time."""
    when = _local(time_ns)
    return f"{when:%Y-%m-%d %H:%M:%S}.{time_ns // 10**6 % 1000:03} {when:%Z}"


def clock(time_ns: int, *, with_date: bool = False) -> str:
    return f"{_local(time_ns):%Y-%m-%d %H:%M:%S}" if with_date else f"{_local(time_ns):%H:%M:%S}"
