"""The objects that hold per-request state inside vLLM, as the sender sees them."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from typing import Protocol

from vllm_tracing.schema.records import EngineInfo, Record, Snapshot

MAX_SNAPSHOT_ROWS = 8192
# If not all fit, only the oldest are worth vLLM's time: those are the ones that run.
_ROWS_OF_A_LONG_QUEUE = 1024
_ATTEMPTS = 10


class Tracker(Protocol):
    """The sender's thread reads these while vLLM's threads change them.

    A tracker that introduces an engine also has `counts()`: its running and waiting requests.
    """

    introduction: Record | None

    @property
    def open(self) -> Sized: ...

    def entries(self) -> int: ...

    def rows(self) -> Iterable[tuple[str, int | None]]: ...

    def retire(self) -> None: ...


def _rows_of(tracker: Tracker, most: int) -> list[tuple[str, int | None]]:
    for _ in range(_ATTEMPTS - 1):
        # vLLM's thread can change a table just as the tracker begins to copy it.
        with contextlib.suppress(RuntimeError):
            return list(itertools.islice(tracker.rows(), most))
    return list(itertools.islice(tracker.rows(), most))


def snapshot_of(trackers: Sequence[Tracker]) -> Snapshot:
    now = time.monotonic_ns()
    fits = sum(len(tracker.open) for tracker in trackers) < MAX_SNAPSHOT_ROWS
    most = MAX_SNAPSHOT_ROWS if fits else _ROWS_OF_A_LONG_QUEUE
    rows = [row for tracker in trackers for row in _rows_of(tracker, most)]
    open_requests: Counter[str] = Counter()
    queues = []
    for tracker in trackers:
        open_requests[type(tracker).__name__] += len(tracker.open)
        counts = getattr(tracker, "counts", None)
        if counts is not None and isinstance(tracker.introduction, EngineInfo):
            running, waiting = counts()
            queues.append((tracker.introduction.engine, running, waiting))
    return Snapshot(
        time=now,
        entries=sum(tracker.entries() for tracker in trackers),
        rows=rows,
        complete=fits and len(rows) < MAX_SNAPSHOT_ROWS,
        open=dict(open_requests),
        queues=queues,
    )
