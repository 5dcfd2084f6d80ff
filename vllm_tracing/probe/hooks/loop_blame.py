"""Who blocked the event loop, from readings that another thread took meanwhile. Pure logic.

A call is named only for CPU time that it was seen to use. A loop that was stopped, starved or
asleep in a system call is nobody's fault.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Struct

from vllm_tracing.schema.records import BY_GC, BY_LOAD, BY_REQUEST, BY_UNKNOWN

_MS = 1_000_000
# Less CPU than this is an ordinary request's work.
_LEAST_CPU = 30 * _MS
# This much shows a heavy request, even if it was starved or set off a long collection.
_PLAIN_CPU = 100 * _MS
# Readings come every 20 ms, so a shorter piece cannot be told from its neighbour.
_SHORTEST_PIECE = 25 * _MS
# The reading thread was itself kept waiting, so some thread did not release the GIL.
_LATE_READING = 60 * _MS


class Reading(Struct):
    time: int
    cpu: int  # The CPU clock of the loop's thread.
    call: Any = None  # The call whose task the loop was running.
    running_since: int = 0  # That task cannot have had the loop for longer.
    job: Any = None  # The one job in the renderer's threads; it has the attribute `call`.
    job_cpu: int = 0  # The CPU time that it has used.


class Piece(NamedTuple):
    start: int
    end: int
    by: str
    call: Any = None


@dataclass(slots=True)
class _Evidence:
    start: int
    end: int = 0
    seen: int = 0  # The time between start and end in which it was seen.
    cpu: int = 0
    collecting: int = 0  # The part of `cpu` that garbage collections used.

    def convicts(self) -> bool:
        own, span = self.cpu - self.collecting, self.end - self.start
        if own < _LEAST_CPU or self.seen < span / 2:
            return False
        return own >= _PLAIN_CPU or (own >= self.collecting and self.cpu >= span / 4)


def split(
    start: int, end: int, readings: Sequence[Reading], collections: Sequence[tuple[int, int]]
) -> list[Piece]:
    """The block from `start` to `end`, as pieces in order that fill it."""
    evidence = _gather(readings, collections)
    known: list[Piece] = []
    for call, found in sorted(evidence.items(), key=lambda item: -item[1].cpu):
        if found.convicts():
            _claim(known, Piece(max(found.start, start), min(found.end, end), BY_REQUEST, call))
    for began, ended in collections:
        _claim(known, Piece(max(began, start), min(ended, end), BY_GC))
    known.sort(key=lambda piece: piece.start)

    pieces: list[Piece] = []
    reached = start
    for piece in known:
        if piece.start - reached >= _SHORTEST_PIECE:
            pieces.append(_unclaimed(reached, piece.start, readings))
            reached = piece.start
        pieces.append(piece._replace(start=reached))
        reached = piece.end
    if pieces and end - reached < _SHORTEST_PIECE:
        return [*pieces[:-1], pieces[-1]._replace(end=end)]
    return [*pieces, _unclaimed(reached, end, readings)]


def _gather(
    readings: Sequence[Reading], collections: Sequence[tuple[int, int]]
) -> dict[Any, _Evidence]:
    evidence: dict[Any, _Evidence] = {}
    for before, reading in pairwise(readings):
        call, since, cpu = reading.call, before.time, reading.cpu - before.cpu
        elapsed = reading.time - since
        job_cpu = reading.job_cpu - (before.job_cpu if before.job is reading.job else 0)
        if elapsed >= _LATE_READING and cpu < elapsed / 5 and job_cpu >= elapsed / 2:
            call, cpu = reading.job.call, job_cpu
        elif reading.running_since > since:
            # Whatever ran before that may have used the CPU for all of its time.
            cpu -= reading.running_since - since
            since = reading.running_since
        if call is None or cpu < (reading.time - since) / 20:
            continue
        found = evidence.setdefault(call, _Evidence(start=since))
        found.end = reading.time
        found.seen += reading.time - since
        found.cpu += cpu
        paused = sum(max(min(b, reading.time) - max(a, since), 0) for a, b in collections)
        found.collecting += min(paused, cpu)
    return evidence


def _claim(known: list[Piece], piece: Piece) -> None:
    """Earlier claims win, and the new one keeps its longest free end."""
    for other in known:
        if piece.start < other.end and other.start < piece.end:
            if other.start - piece.start > piece.end - other.end:
                piece = piece._replace(end=other.start)
            else:
                piece = piece._replace(start=other.end)
    if piece.end > piece.start:
        known.append(piece)


def _unclaimed(start: int, end: int, readings: Sequence[Reading]) -> Piece:
    cpu = 0.0
    for before, reading in pairwise(readings):
        overlap = min(reading.time, end) - max(before.time, start)
        if overlap > 0:
            cpu += (reading.cpu - before.cpu) * overlap / (reading.time - before.time)
    return Piece(start, end, BY_LOAD if cpu >= (end - start) / 2 else BY_UNKNOWN)
