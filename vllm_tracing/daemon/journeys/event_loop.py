"""When one API process's event loop was blocked and its threads were taken, and by whom."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.schema import records as r
from vllm_tracing.schema.records import NO_SPAN, REQUEST_SPAN_ID, Blocker

# A block lasts at least 50 ms, so this holds minutes even of a loop that is always blocked.
MAX_BLOCKS = 8192
_MAX_BLOCKERS = 4096
_MOST_JOBS_IN_A_WAIT = 2048  # Only this many are looked at.


class Block(NamedTuple):
    """`by` is one of records' BY_ values. `blocker` is set for BY_REQUEST."""

    start: int
    end: int
    by: str
    blocker: Blocker | None = None


class Blocking(Struct):
    """What one request did to the loop."""

    blocker: Blocker
    time: int = 0
    others_time: int = 0  # What other calls lost to it, before and after the engine's work.
    others_queued: int = 0  # What they waited for the threads that it held.


class LoopLog:
    def __init__(self) -> None:
        self._blocks: list[r.LoopBlocked] = []
        self._jobs: list[r.RendererJob] = []  # In the order of their ends.
        self._blockers: OrderedDict[str, Blocking] = OrderedDict()  # By the span's id.

    def add(self, record: r.LoopBlocked) -> None:
        if self._blocks and record.start < self._blocks[-1].end:
            return  # It was sent twice.
        self._blocks.append(record)
        if len(self._blocks) > MAX_BLOCKS:
            del self._blocks[: MAX_BLOCKS // 8]
        if record.request_key and (blocking := self.blocking_by(record.request_key)):
            blocking.time += record.end - record.start

    def add_job(self, record: r.RendererJob) -> None:
        self._jobs.append(record)
        if len(self._jobs) > MAX_BLOCKS:
            del self._jobs[: MAX_BLOCKS // 8]
        if blocking := self.blocking_by(record.request_key):
            blocking.others_queued += round(
                (record.end - record.start) * record.queued / record.threads
            )

    def thread_holders(self, wait: r.PreprocessPart, own_key: str) -> Iterator[tuple[Blocker, int]]:
        """Whose jobs ran during this wait, each with its share of it."""
        first = bisect_right(self._jobs, wait.start, key=lambda job: job.end)
        for job in self._jobs[first : first + _MOST_JOBS_IN_A_WAIT]:
            overlap = min(job.end, wait.end) - max(job.start, wait.start)
            is_own = job.request_key[REQUEST_SPAN_ID] == own_key[REQUEST_SPAN_ID]
            if overlap > 0 and job.pool == wait.name and not is_own:
                if blocking := self.blocking_by(job.request_key):
                    yield blocking.blocker, overlap // job.threads

    def name(self, record: Blocker) -> None:
        blocker, key = record, record.request_key[REQUEST_SPAN_ID]
        if not blocker.has_span:  # A link would lead nowhere, and it has no id but its route.
            unlinked = blocker.request_key[: REQUEST_SPAN_ID.start] + NO_SPAN
            name = blocker.request_id or f"POST {blocker.route or 'to an unknown route'}"
            blocker = replace(blocker, request_key=unlinked, request_id=name)
        self._blockers.setdefault(key, Blocking(blocker)).blocker = blocker
        self._blockers.move_to_end(key)
        if len(self._blockers) > _MAX_BLOCKERS:
            self._blockers.popitem(last=False)

    def blocking_by(self, request_key: str) -> Blocking | None:
        return self._blockers.get(request_key[REQUEST_SPAN_ID]) if self._blockers else None

    def attribute_wait(self, start: int, end: int, request_key: str) -> None:
        """This request needed the loop from `start` to `end`, so its blockers delayed it."""
        if self._blockers:
            for block in self.blocks_during(start, end, request_key):
                if block.blocker and (blocking := self.blocking_by(block.blocker.request_key)):
                    blocking.others_time += block.end - block.start

    def blocks_during(self, start: int, end: int, but_not_by: str = "") -> list[Block]:
        """Clipped to that time and in order. `but_not_by` is a request key."""
        if not self._blocks or self._blocks[-1].end <= start:
            return []
        first = bisect_right(self._blocks, start, key=lambda block: block.end)
        last = bisect_left(self._blocks, end, key=lambda block: block.start)
        found = []
        for block in self._blocks[first:last]:
            by = block.request_key
            if by is None or by[REQUEST_SPAN_ID] != but_not_by[REQUEST_SPAN_ID]:
                blocking = self.blocking_by(by) if by else None
                blocker = blocking.blocker if blocking else None
                found.append(Block(max(block.start, start), min(block.end, end), block.by, blocker))
        return found
