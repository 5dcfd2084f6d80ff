"""The format of the timeline, for the export process that writes it and the tools that read it.

A span holds some consecutive Unix seconds of one engine. A second can come in several spans, as
when a step is found to be slow only later: `Second.add` puts the parts together.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from math import log
from typing import Any

_PREFIX = "vllm.timeline."
# A gap is within 2% of its bucket's value.
_BUCKET_RATIO = 1.04
_LOG_RATIO = log(_BUCKET_RATIO)


@dataclass(slots=True)
class Second:
    """`names.TIMELINE_ATTRIBUTES` says what each field means."""

    running: float = 0
    waiting: float = 0
    kv_usage: float = 0
    steps: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    preemptions: int = 0
    busy: float = 0
    prefill: float = 0
    slow_steps: int = 0
    slow_step_gc: float = 0
    slow_step_cpu: float = 0
    slow_step_unexplained: float = 0
    speed_change: float = 0
    gaps: dict[int, int] = field(default_factory=dict)  # Counts, by `bucket_of`.

    def add(self, other: "Second") -> None:
        for name in _SERIES:
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, max(mine, theirs) if name in _NOT_SUMS else mine + theirs)
        for bucket, count in other.gaps.items():
            self.gaps[bucket] = self.gaps.get(bucket, 0) + count


_SERIES = {each.name: each.type for each in fields(Second) if each.name != "gaps"}
_NOT_SUMS = ("kv_usage", "speed_change")


def bucket_of(nanoseconds: int) -> int:
    return round(log(max(nanoseconds / 1000, 1)) / _LOG_RATIO)


def seconds_of(bucket: int) -> float:
    return _BUCKET_RATIO**bucket / 1e6


def gap_percentile(gaps: Mapping[int, int], share: float) -> float | None:
    """In seconds. `share` is from 0 to 1."""
    left = share * sum(gaps.values())
    for bucket in sorted(gaps):
        left -= gaps[bucket]
        if left <= 0:
            return seconds_of(bucket)
    return None


def encode(seconds: Sequence[Second]) -> dict[str, str | list[str]]:
    """Numbers are joined into texts, as OTLP's JSON spends 20 bytes on each one in an array."""
    attributes: dict[str, str | list[str]] = {}
    for name in _SERIES:
        values = [round(getattr(second, name), 3) for second in seconds]
        if any(values):
            attributes[_PREFIX + name] = " ".join([f"{value:.10g}" for value in values])
    if any(second.gaps for second in seconds):
        attributes[_PREFIX + "gaps"] = [_encode_gaps(second.gaps) for second in seconds]
    return attributes


def decode(
    start_ns: int, end_ns: int, attributes: Mapping[str, Any]
) -> Iterator[tuple[int, Second]]:
    """Each Unix second of a span. Raises ValueError if a text is damaged, or was cut short."""
    first, length = start_ns // 10**9, (end_ns - start_ns) // 10**9
    columns: dict[str, list[Any]] = {}
    for name, kind in _SERIES.items():
        if (text := attributes.get(_PREFIX + name)) is not None:
            columns[name] = list(map(int if kind is int else float, str(text).split()))
    if (texts := attributes.get(_PREFIX + "gaps")) is not None:
        columns["gaps"] = [_decode_gaps(str(text)) for text in texts]
    if any(len(column) != length for column in columns.values()):
        raise ValueError("a series of the timeline does not have one value for each second")
    rows = zip(*columns.values(), strict=True)
    return enumerate([Second(**dict(zip(columns, row, strict=True))) for row in rows], first)


def _encode_gaps(gaps: Mapping[int, int]) -> str:
    pairs, previous = [], 0
    for bucket in sorted(gaps):
        pairs.append(f"{bucket - previous}:{gaps[bucket]}")
        previous = bucket
    return " ".join(pairs)


def _decode_gaps(text: str) -> dict[int, int]:
    gaps, bucket = {}, 0
    for pair in text.split():
        distance, count = pair.split(":")
        bucket += int(distance)
        gaps[bucket] = int(count)
    return gaps
