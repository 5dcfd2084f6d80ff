"""The records of an engine core: its scheduler's steps, and each request's way through them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm_tracing.schema.endings import Ending

# These two are made for each request inside the engine, where a named tuple costs too much.
Moment = tuple[int, int]  # scheduler step, time
Chunk = tuple[int, int, int, int]  # serial, position of its first token, tokens, tokens in all

# Names of `Interval` records.
GARBAGE_COLLECTION, CACHE_RESET = "gc", "cache_reset"


class EngineInfo(NamedTuple):
    """A scheduler introduces itself. `engine` and `serial` numbers are unique in a process."""

    engine: int
    rank: int | None
    model: str | None
    settings: dict[str, Any] | None = None  # By vLLM's names for them, such as `max_num_seqs`.
    kind: str = "engine"


class EngineGone(NamedTuple):
    """A scheduler was shut down or freed. Its process may live on."""

    engine: int
    kind: str = "engine_gone"


class Queued(NamedTuple):
    engine: int
    serial: int
    join_key: str
    step: int
    time: int
    prompt_tokens: int | None
    max_tokens: int | None
    engine_request_id: str | None  # Only when no API side on this host will send it.
    priority: int | None = None
    tenant: str | None = None
    has_lora: bool = False
    kind: str = "queued"


class Plan(NamedTuple):
    """What `schedule()` decided. A chunk for a waiting request is its admission.

    Decoding requests are not listed. They stay in their `lane`, and are in each of its batches,
    from their last chunk on until a plan says otherwise. Pipeline parallelism has several lanes.
    """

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
    left: Sequence[int]  # Serials that were in this lane and are not in this batch.
    joined: Sequence[int] = ()  # Serials that decode in this batch and were not in this lane.
    lane: int = 0
    encodes: bool = False  # The step also runs an encoder, as for an image.
    kind: str = "plan"


class StepDone(NamedTuple):
    engine: int
    step: int
    time: int
    kind: str = "done"


class Prefix(NamedTuple):
    """A prompt's fingerprints at its first admission: one for each `stride` tokens."""

    serial: int
    stride: int
    fingerprints: Sequence[int]
    kind: str = "prefix"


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
    ending: Ending | None
    scheduled: Moment | None
    first_token: Moment | None
    output_tokens: int | None
    preemptions: int | None  # None if its steps could not be followed.
    cache_hits: tuple[int | None, int | None] | None  # local, external
    drafts: tuple[int, int] | None  # drafted, accepted
    error_type: str | None
    kind: str = "core_end"


CoreRecord = (
    EngineInfo
    | EngineGone
    | Queued
    | Plan
    | StepDone
    | Prefix
    | FirstTokens
    | Preempted
    | Blocked
    | Turn
    | CoreEnd
)
