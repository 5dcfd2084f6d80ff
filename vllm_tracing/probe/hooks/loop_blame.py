"""Who blocked the event loop, from readings that another thread took meanwhile. Pure logic.

A call is named only for CPU time that it was seen to use. A loop that was stopped, starved or
asleep in a system call is nobody's fault.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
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
# For a call that works in many short turns: how often it must be seen, and its share of the loop's
# CPU time. That share is larger if the loop was starved, as then any work looks long.
_LEAST_SAMPLES, _SHARE_OF_LOAD, _SHARE_IF_STARVED = 6, 1 / 3, 2 / 3


class Reading(Struct, gc=False):
    time: int
    cpu: int  # The CPU clock of the loop's thread.
    call: Any = None  # The call whose task the loop was running.
    running_since: int = 0  # That task cannot have had the loop for longer.
    job: Any = None  # The one job in the renderer's threads; it has the attribute `call`.
    job_cpu: int = 0  # The CPU time that it has used.
    is_sample: bool = False  # It was taken by the clock, and so shows what the loop mostly does.
    output_for: Any = None  # The call whose output a task that serves everyone was processing.


class Sample(NamedTuple):
    """What the loop was doing at one moment, and the CPU time since the moment before."""

    time: int
    call: Any
    cpu: int


class Piece(NamedTuple):
    start: int
    end: int
    by: str
    call: Any = None


@dataclass(slots=True)
class _BlockEvidence:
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


def samples_of(readings: Sequence[Reading]) -> list[Sample]:
    """One that came late says little of the time before it, and gets no more weight for that."""
    return [
        Sample(one.time, one.call or one.output_for, min(one.cpu - before.cpu, _LEAST_CPU))
        for before, one in pairwise(readings)
        if one.is_sample
    ]


def share_out(pieces: Sequence[Piece], samples: Sequence[Sample]) -> Iterator[Piece]:
    """Gives unclaimed pieces to a call that fills the loop with turns too short to be seen whole.

    Such a call makes many blocks in a row, so the `samples` include those of the latest ones.
    """
    cpu: Counter[Any] = Counter()
    for sample in samples:
        cpu[sample.call] += sample.cpu
    whole = cpu.total()
    del cpu[None]
    call, own = cpu.most_common(1)[0] if cpu else (None, 0)
    seen = [sample for sample in samples if sample.call is call]
    share = own / whole if len(seen) >= _LEAST_SAMPLES and own >= _PLAIN_CPU else 0.0
    for piece in pieces:
        start, end, by, _ = piece
        is_its_own = by == BY_LOAD and share >= _SHARE_OF_LOAD
        if by == BY_UNKNOWN and share >= _SHARE_IF_STARVED:
            # A loop that was stopped or asleep used next to no CPU.
            used = sum([sample.cpu for sample in seen if start < sample.time <= end])
            is_its_own = used >= (end - start) / 10
        if is_its_own and any(start < sample.time <= end for sample in seen):
            until = start + int(share * (end - start))
            yield Piece(start, until, BY_REQUEST, call)
            piece = piece._replace(start=until)
        if piece.end > piece.start:
            yield piece


def _gather(
    readings: Sequence[Reading], collections: Sequence[tuple[int, int]]
) -> dict[Any, _BlockEvidence]:
    evidence: dict[Any, _BlockEvidence] = {}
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
        found = evidence.setdefault(call, _BlockEvidence(start=since))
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
