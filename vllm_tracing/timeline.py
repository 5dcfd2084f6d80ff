"""The format of the timeline, for the export process that writes it and the tools that read it.

A span holds some consecutive Unix seconds of one engine. A second can come in several spans, as
when a step is found to be slow only later: `EngineSecond.add` puts the parts together.
"""

import functools
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, repeat
from math import log
from typing import Annotated, Any

import msgspec
from msgspec.structs import astuple

from vllm_tracing.schema.attributes import Amount, Count, layout_of, name_of, to_attributes
from vllm_tracing.schema.steps import EngineSecond

_GAPS = name_of(EngineSecond, "gaps")
_SLOW_TIMES = name_of(EngineSecond, "slow_step_times")
_TEXTS = [name_of(EngineSecond, field) for field in ("wait_reason", "holder")]
_SERIES = [name for name in layout_of(EngineSecond).plain if name not in (_GAPS, *_TEXTS)]
_SLOW_STEPS = "vllm.timeline.slow_step_"  # A later release may know more causes.
# A gap is within 2% of its bucket's value.
_BUCKET_RATIO = 1.04
_LOG_RATIO = log(_BUCKET_RATIO)
_LAST_BUCKET = 699  # A gap of days.
_decode_series = msgspec.json.Decoder(list[Count | Amount]).decode
_decode_counts = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]).decode


def bucket_of(nanoseconds: int) -> int:
    return round(log(max(nanoseconds / 1000, 1)) / _LOG_RATIO)


@functools.cache
def seconds_of(bucket: int) -> float:
    return _BUCKET_RATIO**bucket / 1e6


class Second(EngineSecond):
    """As it is read. It covers all traffic, whatever the sampling."""

    # Buckets and counts in turn, as 32-bit numbers, which take a fifth of a dictionary's room.
    gaps: bytes = b""  # type: ignore[assignment]
    start_ns: int = 0

    @property
    def end_ns(self) -> int:
        return self.start_ns + 10**9


def encode(seconds: Sequence[EngineSecond]) -> dict[str, str | list[str]]:
    """Numbers are joined into texts, as OTLP's JSON spends 20 bytes on each one in an array."""
    rows = [to_attributes(second) for second in seconds]
    attributes: dict[str, str | list[str]] = {}
    for name in _series_among([name for row in rows for name in row]):
        values = [round(row.get(name, 0), 3) for row in rows]
        if any(values):
            attributes[name] = " ".join([f"{value:.10g}" for value in values])
    for name in _TEXTS:
        if any(texts := [row.get(name, "") for row in rows]):
            attributes[name] = texts
    if any(second.gaps for second in seconds):
        attributes[_GAPS] = [_encode_gaps(second.gaps) for second in seconds]
    return attributes


def decode(start_ns: int, end_ns: int, attributes: Mapping[str, Any]) -> dict[int, Second]:
    """By the Unix second. Raises ValueError or DecodeError if a text is damaged or cut short."""
    first, length = start_ns // 10**9, (end_ns - start_ns) // 10**9
    columns: dict[str, list[Any]] = {}
    for name in _series_among(attributes):
        if (text := attributes.get(name)) is not None:
            columns[name] = _decode_series(f"[{str(text).replace(' ', ',')}]")
    for name in (*_TEXTS, _GAPS):
        if (texts := attributes.get(name)) is not None:
            texts = json.loads(texts) if isinstance(texts, str) else texts  # As Jaeger stores it.
            texts = [str(text or "") for text in texts]
            columns[name] = list(map(_decode_gaps, texts)) if name == _GAPS else texts
    if any(len(column) != length for column in columns.values()):
        raise ValueError("a series of the timeline does not have one value for each second")
    slow = {n.rpartition(".")[2]: each for n, each in columns.items() if n.startswith(_SLOW_STEPS)}
    numbers = range(length if columns else 0)
    columns[_SLOW_TIMES] = [{cause: each[n] for cause, each in slow.items()} for n in numbers]
    fields = zip(EngineSecond.__struct_encode_fields__, astuple(Second()), strict=False)
    seconds = map(Second, *[columns.get(name, repeat(default)) for name, default in fields])
    return dict(enumerate(seconds, first))


def _series_among(names: Iterable[str]) -> list[str]:
    return [*_SERIES, *sorted({name for name in names if name.startswith(_SLOW_STEPS)})]


def _encode_gaps(gaps: Mapping[int, int]) -> str:
    pairs, previous = [], 0
    for bucket in sorted(gaps):
        pairs.append(f"{bucket - previous}:{gaps[bucket]}")
        previous = bucket
    return " ".join(pairs)


def _decode_gaps(text: str) -> bytes:
    numbers = _decode_counts(f"[{text.replace(':', ',').replace(' ', ',')}]")
    if len(numbers) % 2 or sum(numbers[::2]) > _LAST_BUCKET or 0 in numbers[1::2]:
        raise ValueError("not a histogram")
    numbers[::2] = accumulate(numbers[::2])
    return array("I", numbers).tobytes()
