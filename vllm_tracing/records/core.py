"""The records of an engine core: its scheduler's steps, and each request's way through them."""

from collections.abc import Sequence
from typing import NamedTuple

Moment = tuple[int, int]  # scheduler step, time
Chunk = tuple[int, int, int, int]  # serial, first token, tokens, tokens known in all


class EngineInfo(NamedTuple):
    """A scheduler introduces itself. `engine` and `serial` numbers are unique in a process."""

    engine: int
    rank: int | None
    model: str | None
    kind: str = "engine"


class Queued(NamedTuple):
    engine: int
    serial: int
    join_key: str
    step: int
    time: int
    prompt_tokens: int | None
    max_tokens: int | None
    engine_request_id: str | None  # Only when no local API side will tell it.
    kind: str = "queued"


class Plan(NamedTuple):
    """What `schedule()` decided. A chunk for a waiting request is its admission."""

    engine: int
    step: int
    time: int
    tokens: int | None
    batch: int
    running: int | None
    waiting: int | None
    kv_usage: float | None
    wait_reason: str | None
    chunks: Sequence[Chunk]
    left_out: Sequence[int]  # Running, yet not in this batch.
    kind: str = "plan"


class StepDone(NamedTuple):
    engine: int
    step: int
    time: int
    kind: str = "done"


class FirstTokens(NamedTuple):
    at: Moment
    counts: Sequence[tuple[int, int]]  # serial, tokens
    kind: str = "first_tokens"


class Preempted(NamedTuple):
    serial: int
    at: Moment
    computed_tokens: int | None
    output_tokens: int | None
    kind: str = "preempted"


class Blocked(NamedTuple):
    """A waiting request's own obstacle came or (None) went."""

    serial: int
    time: int
    reason: str | None
    kind: str = "blocked"


class Turn(NamedTuple):
    """A streaming-input session went idle, or queued for its next chunk."""

    serial: int
    time: int
    idle: bool
    prompt_tokens: int | None
    kind: str = "turn"


class CoreEnd(NamedTuple):
    start: Queued
    at: Moment
    status: str | None  # A finish.status, or `shutdown`.
    scheduled: Moment | None
    first_token: Moment | None
    output_tokens: int | None
    preemptions: int | None  # None if its steps could not be followed.
    cache_hits: tuple[int | None, int | None] | None  # local, external
    drafts: tuple[int, int] | None  # drafted, accepted
    error_type: str | None
    kind: str = "core_end"


CoreRecord = (
    EngineInfo | Queued | Plan | StepDone | FirstTokens | Preempted | Blocked | Turn | CoreEnd
)
