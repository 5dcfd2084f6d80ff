"""The records of an engine's start, and of its freezes and crashes."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Building(NamedTuple):
    """This process has begun to build an engine core."""

    time: int
    rank: int | None
    model: str | None
    settings: dict[str, Any]
    kind: str = "building"


class StartupStage(NamedTuple):
    """A stage has begun, or with `end`, has ended. Stages nest by their times."""

    name: str
    start: int
    end: int | None = None
    error_type: str | None = None
    kind: str = "startup_stage"


class Failure(NamedTuple):
    """An exception has ended an engine or its start. The ends of its requests come after this."""

    time: int
    error_type: str
    stack: str
    in_startup: bool
    kind: str = "failure"


class CoresEnding(NamedTuple):
    """vLLM is about to stop the cores that are still `alive`."""

    alive: Sequence[int]  # Process ids.
    exits: Sequence[tuple[int, int]] = ()  # Process id, and exit code or negative signal.
    kind: str = "cores_ending"


class Pulse(NamedTuple):
    """The answer to a Probe. None comes while the process is stopped, or a thread keeps the GIL."""

    time: int
    serves_http: bool
    loop_stuck_since: int | None
    loop_ran_at: int | None  # When the event loop last took up a probe.
    stacks: Sequence[str] = ()
    kind: str = "pulse"


EngineRecord = Building | StartupStage | Failure | CoresEnding | Pulse
