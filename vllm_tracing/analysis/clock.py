"""Times as people type them, for `--since` and `--until`. With no zone, they are local."""

import re
import time
from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone, tzinfo
from datetime import time as clock_time
from typing import NamedTuple

from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.model import ALWAYS, Period
from vllm_tracing.analysis.wording import clock, moment

EXAMPLES = "14:05, 14:05:30 UTC, 2:05pm, 2026-12-25 14:05, yesterday 14:05, 10m or a Unix time"

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
_UNITS |= {"hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) ?(" + "|".join(sorted(_UNITS, key=len, reverse=True)) + ")s?"
_AGO = re.compile(rf"(?:now ?)?-? ?((?:{_AMOUNT} ?)+)(?:ago)?")
_CLOCK = re.compile(
    r"""
    (?: (?P<word>today|yesterday)
      | (?:(?P<year>\d{4})[-/.])? (?P<month>\d\d?)[-/.](?P<day>\d\d?) (?![\d:]) )?
    [t ,]*
    (?: (?P<hour>\d\d?) (?: :(?P<minute>\d\d) (?: :(?P<second>\d\d(?:[.,]\d+)?) )? )?
        \ ?(?P<half>[ap]m)? )?
    \ ?(?P<zone> (?:utc|gmt)?[-+]\d\d?(?::?\d\d)? | [a-z]{1,5} )?
    """,
    re.VERBOSE,
)


class TypedTime(NamedTuple):
    """What was typed may lack the day or the year, which the file's own times then settle."""

    text: str
    # Given the file's first and last days, the moments that it may mean, in order.
    candidates: Callable[[date, date], list[int]]
    is_whole_day: bool = False


def _zone(text: str | None) -> tzinfo | None:
    if text in ("z", "utc", "gmt"):
        return timezone.utc
    if text is None or text.upper() in time.tzname:
        return None
    if offset := re.search(r"([-+])(\d\d?):?(\d\d)?$", text):
        minutes = int(offset[2]) * 60 + int(offset[3] or 0)
        return timezone(timedelta(minutes=-minutes if offset[1] == "-" else minutes))
    raise ValueError(f"give the zone '{text}' as an offset, such as +01:00")


def _time_of_day(parts: re.Match[str]) -> clock_time:
    hour, seconds = int(parts["hour"] or 0), float((parts["second"] or "0").replace(",", "."))
    if parts["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be in 1..12")
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    minute, micro = int(parts["minute"] or 0), int(seconds % 1 * 1e6)
    return clock_time(hour, minute, int(seconds), micro, _zone(parts["zone"]))


def parse_time(text: str) -> TypedTime:
    """Raises ValueError, with a message for the user."""
    typed = " ".join(text.lower().split())

    def fixed(time_ns: int) -> TypedTime:
        return TypedTime(text, lambda _first, _last: [min(max(time_ns, 0), 2**64)])

    if typed == "now":
        return fixed(time.time_ns())
    if ago := _AGO.fullmatch(typed):
        seconds = sum(float(n) * _UNITS[unit] for n, unit in re.findall(_AMOUNT, ago[1]))
        return fixed(time.time_ns() - int(seconds * 1e9))
    # Seconds, or a smaller unit as in a Grafana address. Any time since 2001 has ten digits.
    if unix := re.fullmatch(r"@?(\d{10})(?:\.(\d{1,9})|((?:\d{3}){0,3}))", typed):
        return fixed(int(unix[1] + (unix[2] or unix[3] or "").ljust(9, "0")))
    parts = _CLOCK.fullmatch(typed)
    has_time = parts and (parts["minute"] or parts["half"])
    # A month and a day alone are read only as vLLM's log has them: 12-25 14:05:03.
    has_date = parts and (parts["word"] or parts["year"])
    unclear = parts and parts["month"] and not parts["year"] and not re.match(r"\d\d-\d\d ", typed)
    if not parts or unclear or not (has_time or (has_date and not parts["hour"])):
        raise ValueError(f"cannot read {text!r} as a time. Write it as {EXAMPLES}")
    try:
        of_day = _time_of_day(parts)
        day = None
        if parts["word"]:
            today = datetime.fromtimestamp(time.time_ns() // 10**9, of_day.tzinfo).date()
            day = today - timedelta(days=parts["word"] == "yesterday")
        elif parts["month"]:
            day = date(int(parts["year"] or 2000), int(parts["month"]), int(parts["day"]))
            if not 1971 <= day.year <= 2500:
                raise ValueError("the year is out of range")
    except ValueError as problem:
        raise ValueError(f"cannot read {text!r} as a time: {problem}") from None

    def candidates(first: date, last: date) -> list[int]:
        days = [first + timedelta(n) for n in range(-1, (last - first).days + 2)]
        if day and has_date:
            days = [day]
        elif day:
            days = [each for each in days if (each.month, each.day) == (day.month, day.day)]
            days = days or [date(last.year, day.month, 1) + timedelta(day.day - 1)]
        return [round(datetime.combine(each, of_day).timestamp() * 1e6) * 1000 for each in days]

    return TypedTime(text, candidates, is_whole_day=not has_time)


def period_meant(since: TypedTime | None, until: TypedTime | None, extent: Period) -> Period:
    """Raises BadSelection if that is unclear."""
    first_ns, last_ns = extent
    days = [datetime.fromtimestamp(time_ns // 10**9).date() for time_ns in extent]
    starts = since.candidates(*days) if since else [first_ns]
    ends = until.candidates(*days) if until else [last_ns]
    if until and until.is_whole_day:
        ends = [end + 86400 * 10**9 for end in ends]
    # A start goes with the next end, which may be after midnight, and an end with the last start.
    pairs = {
        min(later): start for start in starts if (later := [end for end in ends if end >= start])
    }
    if since and not until:
        periods = [(start, last_ns) for start in starts if first_ns <= start <= last_ns]
        periods = periods or [(min(starts, key=lambda start: abs(start - first_ns)), last_ns)]
    elif until and not since:
        periods = [(first_ns, end) for end in ends if first_ns <= end <= last_ns]
        periods = periods or [(first_ns, min(ends, key=lambda end: abs(end - last_ns)))]
    else:
        periods = [(start, end) for end, start in pairs.items()]
        is_backwards = len(starts) > 1 < len(ends) and 0 < starts[0] - ends[0] < 3600 * 10**9
        if not periods or is_backwards:
            raise BadSelection("--since is later than --until.")
    found = [(start, end) for start, end in periods if start <= last_ns and end >= first_ns]
    found = [(start, end) for start, end in found if start <= end]
    if not found:
        raise BadSelection(
            f"That period is outside the traces, which run from {moment(first_ns)} to "
            f"{moment(last_ns)}."
        )
    if len(found) > 1:
        example = clock(found[-1][0 if since else 1], with_date=True)
        raise BadSelection(
            f"The traces cover that time on {len(found)} days. Add one: '{example}'."
        )
    start, end = found[0]
    return start if since else ALWAYS[0], min(end, ALWAYS[1]) if until else ALWAYS[1]
