"""The notes that vLLM's processes take, and the export process reads.

Times are `time.monotonic_ns()`, which all processes of one host share. None means unknown.
An end record holds its start record, so that it stands on its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

# A token joins the two sides of one engine request. It is the origin (whose export process
# hears the API side), the sampling decision, and the ids of the trace and of the two spans.
JOIN_HEADER = "vllm-tracing"
ORIGIN, DECISION, TRACE_ID = slice(0, 8), 8, slice(9, 41)
REQUEST_SPAN_ID, CORE_SPAN_ID = slice(41, 57), slice(57, 73)
JOIN_KEY_LENGTH = 73
NO_ORIGIN, NO_SPAN = "-" * 8, "0" * 16
SAMPLED, OUTSIDE_RATIO, REFUSED_BY_CALLER = "1", "0", "x"

MAX_ID_LENGTH = 256

Parent = tuple[str, str, bool]  # span id, tracestate, is remote
Usage = tuple[int | None, int | None, int | None]  # input, output and cached tokens
Moment = tuple[int, int]  # scheduler step, time
Chunk = tuple[int, int, int, int]  # serial, first token, tokens, tokens known in all


class CallStart(NamedTuple):
    """An HTTP request arrived. `prefix` is a token without its core span id."""

    request_key: str
    parent: Parent | None
    time: int
    route: str | None
    operation: str | None
    model: str | None
    request_id: str | None
    attributes: dict[str, Any] | None
    kind: str = "call"


class CallEnd(NamedTuple):
    start: CallStart
    time: int
    status: int | None
    outcome: str | None  # Only what the HTTP layer can tell by itself.
    error_type: str | None = None
    response_id: str | None = None
    usage: Usage | None = None
    content: tuple[str | None, str | None] | None = None
    kind: str = "call_end"


class Handoff(NamedTuple):
    """The API side handed one engine request to the core. `arrival` is None within a call."""

    join_key: str
    parent: Parent | None
    arrival: int | None
    time: int
    model: str | None
    request_id: str | None
    engine_request_id: str
    choice: int | None
    choices: int | None
    prompt_tokens: int | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    lora: str | None
    operation: str | None
    kind: str = "handoff"


class ApiEnd(NamedTuple):
    """The API side is done with an engine request.

    `ending` is vLLM's finish reason (`core_abort` for its `abort`), or else an outcome.
    """

    start: Handoff
    time: int
    ending: str | None
    first_output: int | None
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    dimensions: int | None
    error_type: str | None
    content: tuple[str | None, str | None] | None  # input messages as JSON, output text
    kind: str = "front_end"


class ApiInfo(NamedTuple):
    """An API side introduces itself."""

    model: str | None
    remote_cores: bool
    kind: str = "frontend"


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


class Health(NamedTuple):
    """Sent when a count has grown; they count from the previous one."""

    dropped: int
    guard_failures: int
    unconfirmed: int = 0  # Ended requests that an export process took, and died holding.
    kind: str = "health"


class Snapshot(NamedTuple):
    """What a process holds right now, on request. Rows are (token or prefix, output tokens)."""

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


Record = (
    CallStart
    | CallEnd
    | Handoff
    | ApiEnd
    | ApiInfo
    | EngineInfo
    | Queued
    | Plan
    | StepDone
    | FirstTokens
    | Preempted
    | Blocked
    | Turn
    | CoreEnd
    | Health
    | Snapshot
    | Stopping
    | Flush
    | StatusQuery
)
_TYPES: dict[str, Any] = {kind._field_defaults["kind"]: kind for kind in Record.__args__}
_STARTS: dict[Any, Any] = {CallEnd: CallStart, ApiEnd: Handoff, CoreEnd: Queued}


def from_row(row: list[Any]) -> Record:
    """The record that was encoded as this JSON array; raises if there is none."""
    kind = _TYPES[row[-1]]
    if kind in _STARTS:
        row[0] = _STARTS[kind]._make(row[0])
    record: Record = kind._make(row)
    return record
