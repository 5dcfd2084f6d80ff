"""The objects that hold state inside vLLM, as the sender sees them."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from vllm_tracing.schema.records import Record, Snapshot

MAX_SNAPSHOT_ROWS = 8192
# If not all fit, only the oldest are worth vLLM's time: those are the ones that run.
_ROWS_OF_A_LONG_QUEUE = 1024
_ATTEMPTS = 10


class Tracker:
    """The sender's thread reads these while vLLM's threads change them."""

    introduction: Record | None = None  # What every export process must first learn of it.
    open: Collection[Any]  # Its requests. A default here would make Python slow to read it.

    def entries(self) -> int:
        """In all of its tables of requests."""
        return len(self.open)

    def rows(self) -> Iterable[tuple[str, int | None]]:
        """Each open request's key and output tokens."""
        return ()

    def queues(self) -> Iterable[tuple[int, int, int]]:
        """Its engine, if it has one, with the running and the waiting requests."""
        return ()

    def retire(self) -> None:
        """Tracing is being removed."""


def _rows_of(tracker: Tracker, most: int) -> list[tuple[str, int | None]]:
    for _ in range(_ATTEMPTS - 1):
        # vLLM's thread can change a table just as the tracker begins to copy it.
        with contextlib.suppress(RuntimeError):
            return list(itertools.islice(tracker.rows(), most))
    return list(itertools.islice(tracker.rows(), most))


def snapshot_of(trackers: Sequence[Tracker]) -> Snapshot:
    now = time.monotonic_ns()
    open_requests: Counter[str] = Counter()
    for tracker in trackers:
        open_requests[type(tracker).__name__] += len(tracker.open)
    fits = open_requests.total() < MAX_SNAPSHOT_ROWS
    most = MAX_SNAPSHOT_ROWS if fits else _ROWS_OF_A_LONG_QUEUE
    rows = [row for tracker in trackers for row in _rows_of(tracker, most)]
    return Snapshot(
        time=now,
        entries=sum(tracker.entries() for tracker in trackers),
        rows=rows,
        complete=fits and len(rows) < MAX_SNAPSHOT_ROWS,
        open=dict(open_requests),
        queues=[queue for tracker in trackers for queue in tracker.queues()],
    )
