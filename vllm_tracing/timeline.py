"""The format of the timeline, for the export process that writes it and the tools that read it.

A span holds some consecutive Unix seconds of one engine. A second can come in several spans, as
when a step is found to be slow only later: `EngineSecond.add` puts the parts together.
"""

import functools
import json
from array import array
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from itertools import accumulate, chain
from math import log
from typing import Annotated, Any

import msgspec

from vllm_tracing.schema.attributes import from_attributes, layout_of, name_of, to_attributes
from vllm_tracing.schema.steps import EngineSecond

_GAPS = name_of(EngineSecond, "gaps")
_TEXTS = [name_of(EngineSecond, field) for field in ("wait_reason", "holder")]
_SERIES = [name for name in layout_of(EngineSecond).plain if name not in (_GAPS, *_TEXTS)]
_SLOW_STEPS = "vllm.timeline.slow_step_"  # A later release may know more causes.
# A gap is within 2% of its bucket's value.
_BUCKET_RATIO = 1.04
_LOG_RATIO = log(_BUCKET_RATIO)
_LAST_BUCKET = 699  # A gap of days.
_decode_counts = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]).decode


def bucket_of(nanoseconds: int) -> int:
    return round(log(max(nanoseconds / 1000, 1)) / _LOG_RATIO)


@functools.cache
def seconds_of(bucket: int) -> float:
    return _BUCKET_RATIO**bucket / 1e6


class PackedGaps(Mapping[int, int]):
    """A second's histogram for the readers, in a fifth of a dictionary's room."""

    __slots__ = ("packed",)

    def __init__(self, gaps: Mapping[int, int]) -> None:
        self.packed = array("I", chain.from_iterable(gaps.items())).tobytes()

    def _unpacked(self) -> dict[int, int]:
        numbers = array("I", self.packed)
        return dict(zip(numbers[::2], numbers[1::2], strict=True))

    def __getitem__(self, bucket: int) -> int:
        return self._unpacked()[bucket]

    def __iter__(self) -> Iterator[int]:
        return iter(self._unpacked())

    def __len__(self) -> int:
        return len(self.packed) // 8

    def items(self) -> ItemsView[int, int]:
        return self._unpacked().items()

    def values(self) -> ValuesView[int]:
        return self._unpacked().values()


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


def decode(
    start_ns: int, end_ns: int, attributes: Mapping[str, Any]
) -> Iterator[tuple[int, EngineSecond]]:
    """Each Unix second of a span. Raises ValueError if a text is damaged, or was cut short."""
    first, length = start_ns // 10**9, (end_ns - start_ns) // 10**9
    columns: dict[str, list[Any]] = {}
    for name in _series_among(attributes):
        if (text := attributes.get(name)) is not None:
            columns[name] = list(map(float, str(text).split()))
    for name in (*_TEXTS, _GAPS):
        if (texts := attributes.get(name)) is not None:
            texts = json.loads(texts) if isinstance(texts, str) else texts  # As Jaeger stores it.
            texts = [str(text or "") for text in texts]
            columns[name] = list(map(_decode_gaps, texts)) if name == _GAPS else texts
    if any(len(column) != length for column in columns.values()):
        raise ValueError("a series of the timeline does not have one value for each second")
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return enumerate([from_attributes(EngineSecond, row) for row in rows], first)


def _series_among(names: Iterable[str]) -> list[str]:
    return [*_SERIES, *sorted({name for name in names if name.startswith(_SLOW_STEPS)})]


def _encode_gaps(gaps: Mapping[int, int]) -> str:
    pairs, previous = [], 0
    for bucket in sorted(gaps):
        pairs.append(f"{bucket - previous}:{gaps[bucket]}")
        previous = bucket
    return " ".join(pairs)


def _decode_gaps(text: str) -> dict[int, int]:
    try:
        numbers = _decode_counts(f"[{text.replace(':', ',').replace(' ', ',')}]")
    except msgspec.DecodeError:
        raise ValueError("not a histogram") from None
    gaps = dict(zip(accumulate(numbers[::2]), numbers[1::2], strict=True))
    if gaps and (max(gaps) > _LAST_BUCKET or not all(gaps.values())):
        raise ValueError("not a histogram")
    return gaps
