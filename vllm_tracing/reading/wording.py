"""How numbers and client text are written, the same in the terminal and on the page."""

import unicodedata
from datetime import datetime, timezone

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


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds == 0:
        return "0 ms"
    if seconds < 0.000995:
        return f"{seconds * 1e3:.2f} ms"
    if seconds < 0.00995:
        return f"{seconds * 1e3:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.0f} ms"
    if seconds < 9.995:
        return f"{seconds:.2f} s"
    if seconds < 119.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def share_of(seconds: float, whole: float) -> str:
    return duration(seconds) + (f" ({percent(min(seconds / whole, 1.0))})" if whole else "")


def _local(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns // 10**9, timezone.utc).astimezone()


def moment(time_ns: int) -> str:
    """In the local zone, as `--since` reads a time."""
    when = _local(time_ns)
    return f"{when:%Y-%m-%d %H:%M:%S}.{time_ns // 10**6 % 1000:03} {when:%Z}"


def clock(time_ns: int, *, with_date: bool = False) -> str:
    return f"{_local(time_ns):%Y-%m-%d %H:%M:%S}" if with_date else f"{_local(time_ns):%H:%M:%S}"
