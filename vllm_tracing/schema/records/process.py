"""The records that are about a whole process, and the questions that the commands ask."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vllm_tracing.schema.records.base import Message


class Interval(Message, frozen=True):
    """An interval that a process measured, such as a garbage collection."""

    name: str
    start: int
    end: int
    attributes: dict[str, Any] | None = None


class Health(Message, frozen=True):
    """What went wrong in a process since its previous Health record."""

    dropped: int
    guard_failures: int
    unconfirmed: int = 0  # Ended requests that an export process took, and died holding.
    shed: int = 0  # Requests whose ends are among the dropped records.


class Snapshot(Message, frozen=True):
    """What a process holds right now. The export process asks for it."""

    time: int
    entries: int  # In all of its per-request tables.
    rows: Sequence[tuple[str, int | None]]  # join key, output tokens
    complete: bool  # False if there were too many rows to list.
    open: Mapping[str, int] = {}  # The open requests, by the kind of tracker that holds them.
    queues: Sequence[tuple[int, int, int]] = ()  # engine, running, waiting


class Stopping(Message, frozen=True):
    """The server is being stopped on purpose; with `leaving`, this process is exiting."""

    time: int
    leaving: bool


class Flush(Message, frozen=True):
    """Asks for a FlushResult once the requests that have ended are delivered."""

    number: int
    timeout: float


class Change(NamedTuple):
    variable: str
    value: str
    until: int | None


class LiveSettings(Message, frozen=True):
    """What `vllm-tracing set` has changed.

    The export process sends it to each sender, which sends it back: as a confirmation, and so that
    a new export process learns it. The higher revision wins.
    """

    revision: int = 0
    changes: Sequence[Change] = ()  # The oldest first.

    @property
    def values(self) -> dict[str, str]:
        return {variable: value for variable, value, _ in self.changes}


class Query(Message, frozen=True):
    """A command's question to the export process: `status`, `dump` or `set`."""

    name: str
    arguments: Mapping[str, Any] = {}
