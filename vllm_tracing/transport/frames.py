"""The wire format: a line of JSON for each batch of records or commands.

A torn frame costs only itself, as the next begins after the newline. Records can wait a long time
in the export process's spool, so a frame that holds an urgent one begins with `!`. The export
process finds those without decoding the rest.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from vllm_tracing.schema import records as r

T = TypeVar("T")

MAX_FRAME = 8 << 20
# These are never dropped. The export process sees each twice: when it arrives, and in its turn.
URGENT = frozenset(
    {r.Flush, r.Health, r.LiveSettings, r.Query, r.Snapshot, r.Stopping, r.ApiInfo, r.EngineInfo}
    | {r.CoresEnding, r.Pulse}
)
_URGENT_MARK = b"!"

_encode_text = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _to_json(rows: Sequence[Any]) -> bytes:
    """vLLM has loaded msgspec, which writes the same JSON in a tenth of the time."""
    try:
        data: bytes = sys.modules["msgspec"].json.encode(rows)
        return data
    except Exception:  # It is absent, or refuses what the standard library takes.
        return _encode_text(rows).encode()


def encode(rows: Sequence[Any]) -> tuple[bytes, int]:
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
    count, api_end, call_end = 0, r.ApiEnd, r.CallEnd
    for record in records:
        if type(record) is api_end:
            start = record[0]
            count += start.arrival is not None and not start.choice
        elif type(record) is call_end:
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


class Decoder(Generic[T]):
    """Whole frames in, records or commands out. `unreadable` counts what was neither."""

    def __init__(self, from_row: Callable[[list[Any]], T]) -> None:
        self.unreadable = 0
        self._from_row = from_row

    def decode(self, frames: bytes) -> Iterator[T]:
        for line in frames.split(b"\n")[:-1]:
            try:
                rows = json.loads(line.lstrip(_URGENT_MARK)) if len(line) < MAX_FRAME else None
            except (ValueError, RecursionError):
                rows = None
            if not isinstance(rows, list):
                self.unreadable += 1
                continue
            for row in rows:
                try:
                    yield self._from_row(row)
                except (LookupError, TypeError):
                    self.unreadable += 1


def is_only_a_pulse(frames: bytes) -> bool:
    """An idle process sends nothing else."""
    return frames.endswith(b',[],"pulse"]]\n') and frames.count(b"[") == 3


def urgent_records(frames: bytes) -> Iterator[r.Record]:
    if frames.startswith(_URGENT_MARK) or b"\n" + _URGENT_MARK in frames:
        marked = [line + b"\n" for line in frames.split(b"\n") if line.startswith(_URGENT_MARK)]
        for record in Decoder(r.from_row).decode(b"".join(marked)):
            if type(record) in URGENT:
                yield record
