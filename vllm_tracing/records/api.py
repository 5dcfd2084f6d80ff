"""The records of the API side: HTTP calls, and the engine requests that they hand to a core."""

from typing import Any, NamedTuple

Parent = tuple[str, str, bool]  # span id, tracestate, is remote
Usage = tuple[int | None, int | None, int | None]  # input, output and cached tokens


class CallStart(NamedTuple):
    """An HTTP request arrived."""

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


ApiRecord = CallStart | CallEnd | Handoff | ApiEnd | ApiInfo
