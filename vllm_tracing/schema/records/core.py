"""The records of an engine core: its scheduler's steps, and each request's way through them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records.api import Handoff
from vllm_tracing.schema.records.base import Message

Moment = tuple[int, int]  # scheduler step, time

# Names of `Interval` records. Any but a cache's reset is evidence for `slow_step_<name>`.
GARBAGE_COLLECTION, CACHE_RESET = "gc", "cache_reset"
# Besides a reset of the cache, what a request is preempted for.
NO_ROOM, LOAD_FAILED = "no_room", "kv_load_failed"


class Chunk(NamedTuple):
    """The tokens of one request that a step prefills."""

    serial: int
    position: int  # Of its first token.
    tokens: int
    total: int  # All that the request has to prefill.


class EngineInfo(Message, frozen=True):
    """A scheduler introduces itself. `engine` and `serial` numbers are unique in a process."""

    engine: int
    rank: int | None
    model: str | None
    settings: dict[str, Any] | None = None  # By vLLM's names for them, such as `max_num_seqs`.


class EngineGone(Message, frozen=True):
    """A scheduler was shut down or freed. Its process may live on."""

    engine: int


class Queued(Message, frozen=True):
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
    stand_in: Handoff | None = None  # For a request that came through no API side of ours.


class Plan(Message, frozen=True):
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
    chunks: Sequence[Chunk] = ()
    left: Sequence[int] = ()  # Serials that were in this lane and are not in this batch.
    joined: Sequence[int] = ()  # Serials that decode in this batch and were not in this lane.
    lane: int = 0
    encodes: bool = False  # The step also runs an encoder, as for an image.
    deferral: str | None = None  # The wait reason of running prefills that this batch leaves out.


class StepDone(Message, frozen=True):
    engine: int
    step: int
    time: int


class Prefix(Message, frozen=True):
    """A prompt's fingerprints at its first admission: one for each `stride` tokens.

    If its answer adds any, they all come again just before its end.
    """

    serial: int
    stride: int
    fingerprints: Sequence[int]
    hit_limit: int | None = None  # The most tokens that it may read from the cache.
    # What some layers of a hybrid cache still held, if that was more than the others did.
    partly_cached: int = 0


class FirstTokens(Message, frozen=True):
    at: Moment
    counts: Sequence[tuple[int, int]]  # serial, tokens


class Preempted(Message, frozen=True):
    serial: int
    at: Moment
    computed_tokens: int | None
    output_tokens: int | None
    reason: str = NO_ROOM


class Blocked(Message, frozen=True):
    """A waiting request's own obstacle came or (None) went."""

    serial: int
    time: int
    reason: str | None


class Loading(Message, frozen=True):
    """A waiting request got KV blocks for this many tokens, which a connector is to fill."""

    serial: int
    time: int
    tokens: int


class LoadFailed(Message, frozen=True):
    """Its asynchronous load failed, so it is now admitted to compute those tokens itself."""

    serial: int


class Kept(Message, frozen=True):
    """A connector keeps the blocks of the request that ends next, or (0 tokens) let go."""

    engine: int
    serial: int
    time: int
    tokens: int


class Turn(Message, frozen=True):
    """A streaming-input session went idle, or queued for its next chunk."""

    serial: int
    time: int
    idle: bool
    prompt_tokens: int | None


class CoreEnd(Message, frozen=True):
    start: Queued
    at: Moment
    ending: Ending | None
    scheduled: Moment | None
    first_token: Moment | None
    output_tokens: int | None
    preemptions: int | None  # None if its steps could not be followed.
    cache_hits: tuple[int | None, int | None] | None = None  # local, external
    drafts: tuple[int, int] | None = None  # drafted, accepted
    error_type: str | None = None


class WorkerMarks(Message, frozen=True):
    """When a worker last began and ended steps. Each of those is a mark, counted from 1."""

    latest: int
    times: Sequence[int]  # The latest's comes last.
