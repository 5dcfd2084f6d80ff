"""The records that are about a whole process, and the questions that the commands ask."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Interval(NamedTuple):
    """A stretch of time that a process measured, such as a garbage collection."""

    name: str
    start: int
    end: int
    attributes: dict[str, Any] | None = None
    kind: str = "interval"


class Health(NamedTuple):
    """Sent when a count has grown; they count from the previous one."""

    dropped: int
    guard_failures: int
    unconfirmed: int = 0  # Ended requests that an export process took, and died holding.
    kind: str = "health"


class Snapshot(NamedTuple):
    """What a process holds right now, on request. Rows are (key, output tokens)."""

    time: int
    entries: int
    rows: Sequence[tuple[str, int | None]]
    complete: bool
    kind: str = "snapshot"


class Stopping(NamedTuple):
    """The server is being stopped on purpose; with `leaving`, this process is exiting."""

    time: int
    leaving: bool
    kind: str = "stopping"


class Flush(NamedTuple):
    number: int
    kind: str = "flush"


class StatusQuery(NamedTuple):
    kind: str = "status"


ProcessRecord = Interval | Health | Snapshot | Stopping | Flush | StatusQuery
