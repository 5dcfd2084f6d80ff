"""The wire format: a line of JSON for each batch of records.

A torn frame costs only itself, as the next begins after the newline. The export process
answers with lines of one word and a number.
"""

import json
import sys
from collections.abc import Iterator, Sequence

from vllm_tracing.records import ApiEnd, CallEnd, Record, from_row

MAX_FRAME = 8 << 20

READY = b"ready"  # With its pid. Repeated every second, as a sign of life.
ASK_SNAPSHOT = b"snapshot"
DELIVERED, UNDELIVERED = b"delivered", b"undelivered"  # With the flush's number.
SETTLED = b"settled"  # With how many of the peer's ended requests it no longer holds.
GOODBYE = b"goodbye"  # To its last senders, when it has done all that it could.

_encode_text = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _encode(records: Sequence[Record]) -> bytes:
    """vLLM has loaded msgspec, which writes the same JSON in a tenth of the time."""
    try:
        data: bytes = sys.modules["msgspec"].json.encode(records)
        return data
    except Exception:  # It is absent, or refuses what the standard library takes.
        return _encode_text(records).encode()


def ends_request(record: Record) -> bool:
    """True for one record of each `llm_request`. Both ends count these, to agree on a loss."""
    if type(record) is ApiEnd:
        return record.start.arrival is not None and not record.start.choice
    return type(record) is CallEnd


def count_ends(records: Sequence[Record]) -> int:
    return sum([ends_request(r) for r in records if type(r) is ApiEnd or type(r) is CallEnd])


def encode(records: Sequence[Record]) -> tuple[bytes, int]:
    """The frames, and how many records had to be left out. A bad record loses only itself."""
    try:
        frame = _encode(records) + b"\n"
        if len(frame) <= MAX_FRAME:
            return frame, 0
    except (TypeError, ValueError, RecursionError):
        pass
    if len(records) == 1:
        return b"", 1
    half = len(records) // 2
    (first, lost_first), (second, lost_second) = encode(records[:half]), encode(records[half:])
    return first + second, lost_first + lost_second


class Decoder:
    """Bytes in, records out. `unreadable` counts the frames and records that were not."""

    def __init__(self) -> None:
        self.unreadable = 0
        self._partial = bytearray()

    def feed(self, data: bytes) -> Iterator[Record]:
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        if len(self._partial) <= MAX_FRAME:
            self._partial += rest
        for line in lines:
            yield from self._records(line)

    def _records(self, line: bytes) -> Iterator[Record]:
        try:
            rows = json.loads(line) if len(line) <= MAX_FRAME else None
        except (ValueError, RecursionError):
            rows = None
        if not isinstance(rows, list):
            self.unreadable += 1
            return
        for row in rows:
            try:
                yield from_row(row)
            except (LookupError, TypeError):
                self.unreadable += 1
