"""The records of the API side: calls, the engine requests that they make, and the event loop.

A call is an HTTP request, a WebSocket connection or a row of `run-batch`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records.base import Message, Values

# Values of `Handoff.role`, for engine requests that are not themselves what the client asked for.
BEAM = "beam"  # One step of one beam.
PROBE = "probe"  # It prepares the real request, as Whisper's language detection does.

# The keys of `Handoff.shape` that count media, each with vLLM's name for its modality.
MEDIA = {"images": "image", "audios": "audio", "videos": "video"}

# Values of `LoopBlocked.by`.
BY_REQUEST, BY_GC, BY_LOAD, BY_UNKNOWN = "request", "gc", "load", "unknown"
# The parts of preprocess in which a call waits for one of the renderer's two pools of threads.
FOR_MEDIA = "media_wait"
THREAD_WAITS = "tokenizer_wait", FOR_MEDIA


class Parent(NamedTuple):
    """The caller's span."""

    span_id: str
    trace_state: str
    is_remote: bool
    has_random_trace_id: bool  # The flag of its `traceparent`, which all our spans then carry.


class Usage(Values, frozen=True):
    """Token counts."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    reasoning: int | None = None


class Stream(Values, frozen=True):
    """When the chunks of a streamed response were sent, from the first that had content."""

    first_content: int
    gap_start: int  # The longest gap between two chunks.
    gap_end: int
    # Waits for the client to read; None under a web server that does not show them.
    client_wait: int | None = None
    client_wait_in_gap: int = 0
    client_wait_before_content: int = 0
    # The event loop was running late then, though perhaps by too little to count as blocked.
    lagged_in_gap: bool = False
    lagged_before_content: bool = False


class PreprocessPart(Values, frozen=True):
    """A part of the work before the engine. A fetch or a wait for a thread lies within another."""

    name: str
    start: int
    end: int


class CallStart(Message, frozen=True):
    """A call arrived. Its first `Handoff` has its id. It is sent again if its parent changes."""

    request_key: str
    parent: Parent | None
    time: int
    route: str | None = None
    operation: str | None = None
    model: str | None = None
    request_id: str | None = None
    attributes: dict[str, Any] | None = None
    tenant: str | None = None


class CallEnd(Message, frozen=True):
    start: CallStart
    time: int
    status: int | None
    outcome: Ending | None  # Only what the HTTP layer can tell by itself.
    error_type: str | None = None
    response_id: str | None = None
    usage: Usage | None = None
    content: tuple[str | None, str | None] | None = None  # Input and output messages, as JSON.
    attributes: dict[str, Any] | None = None  # What only the bodies show, such as the tools.
    stream: Stream | None = None
    preprocess: Sequence[PreprocessPart] = ()
    discarded: tuple[str, ...] = ()  # The join keys of attempts that are not in the response.


class Handoff(Message, frozen=True):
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
    tenant: str | None = None
    role: str | None = None
    shape: dict[str, Any] | None = None  # Further parameters, by the fields of `Request`.


class ApiEnd(Message, frozen=True):
    """The API side is done with an engine request."""

    start: Handoff
    time: int
    ending: Ending | None
    first_output: int | None
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None = None
    dimensions: int | None = None
    error_type: str | None = None
    content: tuple[str | None, str | None] | None = None  # Input messages as JSON, and the text.


class ApiInfo(Message, frozen=True):
    """An API side introduces itself."""

    model: str | None
    remote_cores: bool


class LoopBlocked(Message, frozen=True):
    """The event loop ran nothing else for a while. These never overlap within a process."""

    start: int
    end: int
    by: str
    request_key: str | None = None  # With BY_REQUEST. A `Blocker` record says more.


class RendererJob(Message, frozen=True):
    """A call's job held one of the renderer's threads for long. A `Blocker` record says more."""

    start: int
    end: int
    pool: str  # One of THREAD_WAITS.
    threads: int
    request_key: str
    queued: float  # How many other calls waited for a thread meanwhile, on average.


class Blocker(Message, frozen=True):
    """A call that blocked the event loop or a thread. It is sent again once it has an id."""

    request_key: str
    request_id: str | None
    tenant: str | None
    route: str | None = None
    has_span: bool = True  # Routes that run no model, such as /tokenize, have none to link to.
