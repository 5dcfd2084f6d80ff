"""vLLM's HTTP app: its routes, what its handlers leave in the scope, and the socket under it."""

import socket
import struct
import sys
from collections.abc import Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Any

from vllm_tracing.probe.extractors.fields import UNREADABLE, Fields, optional, read
from vllm_tracing.schema.records import MAX_ID_LENGTH, THREAD_WAITS, Usage

# These get a span even when refused. Any other POST gets one if it reaches the engine.
OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/chat/completions/batch": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/cohere/v2/chat": "chat",
    "/v1/completions": "text_completion",
    "/inference/v1/generate": "text_completion",
    "/v1/embeddings": "embeddings",
    "/v2/embed": "embeddings",
    "/pooling": "pooling",
    "/classify": "classify",
    "/score": "score",
    "/v1/score": "score",
    "/generative_scoring": "score",
    "/rerank": "rerank",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
    "/v1/audio/transcriptions": "transcription",
    "/v1/audio/translations": "translation",
    "/v1/decisions": "decision",
    "/v1/systemone": "decision",
    "/invocations": None,
}
REALTIME = "/v1/realtime"  # The one WebSocket that gets a span even when refused.
_SHARED_TASKS = (
    "AsyncLLM._run_output",
    "AsyncMicrobatchTokenizer._",
    "AsyncMPClient._",
    "DPAsyncMPClient._",
)

_read_metadata = Fields(
    "RequestResponseMetadata", {"request_id": str, "final_usage_info": object}
).of
_read_usage = Fields(
    "UsageInfo",
    {
        "prompt_tokens": int,
        "completion_tokens": int,
        "prompt_tokens_details": object,
        "completion_tokens_details": object,
    },
    only_some_have=("completion_tokens_details",),
).of

NO_FLOW_CONTROL = SimpleNamespace(write_paused=False)
# Linux's struct tcp_info, up to tcpi_last_data_recv, which is in milliseconds.
_LAST_DATA_RECEIVED = struct.Struct("52xI")


def is_vllm_app(app: Any) -> bool:
    return any(
        read(app.state, "State", name, object, UNREADABLE, required=False) is not UNREADABLE
        for name in ("engine_client", "vllm_config")
    )


def route_of(app: Any, scope: Mapping[str, Any]) -> str:
    """The path, without the prefix that a proxy's `--root-path` adds."""
    path: str = scope["path"]
    prefix = optional(app, "FastAPI", "root_path", str) or scope.get("root_path", "")
    return path.removeprefix(prefix)


def matched_route(scope: Mapping[str, Any]) -> str | None:
    """The router's template, which is known only once the request has been routed."""
    return getattr(scope.get("route"), "path", None)


def response_id(scope: Mapping[str, Any]) -> str | None:
    metadata = (scope.get("state") or {}).get("request_metadata")
    return None if metadata is None else _read_metadata(metadata)[0]


def response_id_and_usage(scope: Mapping[str, Any]) -> tuple[str | None, Usage | None]:
    """What the handler put in the response, where it keeps a copy."""
    metadata = (scope.get("state") or {}).get("request_metadata")
    name, usage = (None, None) if metadata is None else _read_metadata(metadata)
    name = name and name[:MAX_ID_LENGTH]
    if usage is None:
        return name, None
    prompt, completion, prompt_details, details = _read_usage(usage)
    cached = prompt_details and read(usage, "UsageInfo", "prompt_tokens_details.cached_tokens", int)
    reasoning = details and optional(details, "CompletionTokensDetails", "reasoning_tokens", int)
    return name, Usage(prompt, completion, cached, reasoning)


def parsed_json(handler_arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """What Starlette parsed to make the request model."""
    document = getattr(handler_arguments.get("raw_request"), "_json", None)
    return document if type(document) is dict else None


def renderer_threads(app: Any) -> Iterator[tuple[Any, str, int]]:
    """The pools that run templates, tokenizers and media processors; the waits for them; sizes."""
    renderer = read(app.state, "State", "engine_client.renderer", required=False)
    pools = [optional(renderer, "BaseRenderer", name) for name in ("_executor", "_mm_executor")]
    for pool, wait in zip(dict.fromkeys(pools), THREAD_WAITS, strict=False):  # They may be one.
        if callable(getattr(type(pool), "submit", None)):
            yield pool, wait, optional(pool, "Executor", "_max_workers", int) or 1


def flow_control(send: Any) -> Any:
    """uvicorn's, whose `write_paused` says that the client is not reading."""
    flow = getattr(getattr(send, "__self__", None), "flow", None)
    return flow if hasattr(flow, "write_paused") else NO_FLOW_CONTROL


def unread_for(send: Any) -> int:
    """Nanoseconds since the kernel received the request's latest bytes; 0 if it cannot say."""
    transport = getattr(getattr(send, "__self__", None), "transport", None)
    if transport is None or sys.platform != "linux":
        return 0
    try:
        connection = transport.get_extra_info("socket")
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
        return int(_LAST_DATA_RECEIVED.unpack(info)[0]) * 1_000_000
    except (AttributeError, OSError, ValueError, struct.error):  # Closed already, or not TCP.
        return 0


def output_in_progress(frame: FrameType | None) -> tuple[Any, Any]:
    """The OutputProcessor that this stack runs, and the id of the request that it has reached."""
    while frame is not None:
        if frame.f_code.co_name == "process_outputs" and "req_id" in frame.f_code.co_varnames:
            return frame.f_locals.get("self"), frame.f_locals.get("req_id")
        frame = frame.f_back
    return None, None


def serves_everyone(task: Any) -> bool:
    """These tasks work for all requests, though the first request starts them."""
    return getattr(task.get_coro(), "__qualname__", "").startswith(_SHARED_TASKS)
