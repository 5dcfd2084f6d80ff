"""The wire format: a line of JSON for each batch of records or commands.

A torn frame costs only itself, as the next begins after the newline. Records can wait a long time
in the export process's spool, so a frame that holds an urgent one begins with `!`. The export
process finds those without decoding the rest.
"""

import functools
import json
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from vllm_tracing.schema import records as r
from vllm_tracing.schema.records import ApiEnd, CallEnd

T = TypeVar("T")

MAX_FRAME = 8 << 20
# These are never dropped. The export process sees each twice: when it arrives, and in its turn.
URGENT = frozenset(
    {r.Flush, r.Health, r.LiveSettings, r.Query, r.Snapshot, r.Stopping, r.ApiInfo, r.EngineInfo}
    | {r.CoresEnding, r.Pulse, r.WorkerInfo}
)
_URGENT_MARK = b"!"
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


def _plain(value: object) -> object:
    """vLLM passes on what its callers gave it, such as numpy's numbers and strings."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(type(value).__name__)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def _to_json(rows: Sequence[r.Message]) -> bytes:
    try:
        return _encode(rows)
    except UnicodeEncodeError:  # A client's JSON can hold half of a surrogate pair.
        values = msgspec.to_builtins(rows, enc_hook=_plain)
        text = json.dumps(values, ensure_ascii=False).encode(errors="replace")
        return _encode(json.loads(text))  # The standard library writes NaN, which is no JSON.


def encode(rows: Sequence[r.Message]) -> tuple[bytes, int]:
    """The frames, and how many rows had to be left out. A bad row loses only itself."""
    try:
        frame = _to_json(rows) + b"\n"
        if len(frame) < MAX_FRAME:
            return frame if URGENT.isdisjoint(map(type, rows)) else _URGENT_MARK + frame, 0
    except (TypeError, ValueError, RecursionError):
        pass
    if len(rows) == 1:
        return b"", 1
    half = len(rows) // 2
    (first, lost_first), (second, lost_second) = encode(rows[:half]), encode(rows[half:])
    return first + second, lost_first + lost_second


def count_ends(records: Sequence[r.Record]) -> int:
    """One record ends each `llm_request`. Both sides count these, to agree on a loss."""
    count = 0
    for record in records:
        if type(record) is ApiEnd:
            start = record.start
            count += start.arrival is not None and not start.choice
        elif type(record) is CallEnd:
            count += 1
    return count


class Reassembler:
    """Holds back the last frame of each read until its newline has come."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def whole_frames(self, data: bytes) -> bytes:
        end = data.rfind(b"\n") + 1
        whole = b""
        if end:
            whole = bytes(self._partial) + data[:end]
            self._partial.clear()
        if len(self._partial) <= MAX_FRAME:
            self._partial += data[end:]
        return whole


@functools.cache
def _decoder_of(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


class Decoder(Generic[T]):
    """Whole frames in, records or commands out. `unreadable` counts what was neither."""

    def __init__(self, union: Any) -> None:
        self.unreadable = 0
        self._row, self._frame = _decoder_of(union), _decoder_of(list[union])

    def decode(self, frames: bytes) -> Iterator[T]:
        for line in frames.split(b"\n")[:-1]:
            frame = line.lstrip(_URGENT_MARK) if len(line) < MAX_FRAME else b""
            try:
                rows = self._frame.decode(frame)
            except _UNREADABLE:
                rows = self._row_by_row(frame)
            yield from rows

    def _row_by_row(self, frame: bytes) -> Iterator[T]:
        """So that a bad row costs only itself."""
        try:
            rows = _decoder_of(list[msgspec.Raw]).decode(frame)
        except _UNREADABLE:
            self.unreadable += 1
            return
        for row in rows:
            try:
                yield self._row.decode(row)
            except _UNREADABLE:
                self.unreadable += 1


def is_only_a_pulse(frames: bytes) -> bool:
    """An idle process sends nothing else."""
    return frames.startswith(b'![["Pulse",') and frames.count(b"[") == 3


def urgent_records(frames: bytes) -> Iterator[r.Record]:
    if frames.startswith(_URGENT_MARK) or b"\n" + _URGENT_MARK in frames:
        marked = [line + b"\n" for line in frames.split(b"\n") if line.startswith(_URGENT_MARK)]
        for record in Decoder[r.Record](r.Record).decode(b"".join(marked)):
            if type(record) in URGENT:
                yield record
