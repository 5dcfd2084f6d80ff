"""The records of an engine's start, and of its freezes and crashes."""

from collections.abc import Sequence
from typing import Any

from vllm_tracing.schema.records.base import Message


class Building(Message, frozen=True):
    """This process has begun to build an engine core."""

    time: int
    rank: int | None
    model: str | None
    settings: dict[str, Any]


class StartupStage(Message, frozen=True):
    """A stage has begun, or with `end`, has ended. Stages nest by their times."""

    name: str
    start: int
    end: int | None = None
    error_type: str | None = None


class Failure(Message, frozen=True):
    """An exception has ended an engine or its start. The ends of its requests come after this."""

    time: int
    error_type: str
    stack: str
    in_startup: bool


class CoresEnding(Message, frozen=True):
    """vLLM is about to stop the cores that are still `alive`."""

    alive: Sequence[int]  # Process ids.
    exits: Sequence[tuple[int, int]] = ()  # Process id, and exit code or negative signal.


class Pulse(Message, frozen=True):
    """The answer to a Probe. None comes while the process is stopped, or a thread keeps the GIL."""

    time: int
    serves_http: bool
    loop_stuck_since: int | None
    loop_ran_at: int | None  # When the event loop last took up a probe.
    stacks: Sequence[str] = ()
    marks: int = 0  # See `WorkerMarks`.


class WorkerInfo(Message, frozen=True):
    """A worker with a process of its own introduces itself."""

    rank: int
    stage: int  # Of the pipeline. Only the ranks of one stage keep pace with each other.
    core_pid: int


EngineRecord = Building | StartupStage | Failure | CoresEnding | Pulse | WorkerInfo
