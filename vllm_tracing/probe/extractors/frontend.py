"""The API side's objects: EngineCoreRequest, RequestState and EngineCoreOutput."""

import enum
from collections.abc import Mapping, Sized
from operator import index
from typing import Any

import msgspec

from vllm_tracing import guard
from vllm_tracing.probe.extractors.fields import UNREADABLE, Fields, optional, read
from vllm_tracing.schema.endings import Ending

REQUEST = Fields(
    "EngineCoreRequest",
    {"request_id": str, "trace_headers": Mapping, "arrival_time": float, "pooling_params": object},
    none_is_an_answer=("trace_headers", "pooling_params"),
)
STATE = Fields(
    "RequestState",
    {
        "parent_req": object,
        "external_req_id": str,
        "detokenizer": object,
        "request_index": int,
        "prompt_len": int,
        "max_tokens_param": int,
        "temperature": float,
        "top_p": float,
        "lora_name": str,
    },
    none_is_an_answer=("parent_req",),
    only_some_have=("external_req_id",),
)
# A disaggregated decode node reports its prefill node's cached tokens.
FINISHED = Fields(
    "RequestState",
    {"request_id": str, "remote_prefill_cached_tokens": int},
    only_some_have=("remote_prefill_cached_tokens",),
)
PROCESSOR = Fields("OutputProcessor", {"request_states": Mapping})
_read_output = Fields(
    "EngineCoreOutput",
    {
        "new_token_ids": list,
        "pooling_output": object,
        "num_cached_tokens": int,
        "prefill_stats": object,
    },
    only_some_have=("num_cached_tokens", "prefill_stats"),
).of
_read_stats = Fields("PrefillStats", {"num_cached_tokens": int}).of
_ENDINGS = {
    "STOP": Ending.STOP,
    "LENGTH": Ending.LENGTH,
    "REPETITION": Ending.REPETITION,
    "ABORT": Ending.CORE_ABORT,
    "ERROR": Ending.ERROR,
}


def processor_of(engine: Any) -> Any:
    found = read(engine, "engine", "output_processor")
    if found is None or any(kind.__name__ == "OutputProcessor" for kind in type(found).__mro__):
        return found
    guard.failed("engine.output_processor", f"this vLLM holds a {type(found).__name__} there")
    return None


def takes_our_header(request: Any) -> bool:
    """The core decodes requests by their declared types, and a misfit kills its input thread."""
    with guard.guarded("the type of EngineCoreRequest.trace_headers"):
        if isinstance(request, msgspec.Struct):
            for field in msgspec.structs.fields(request):
                if field.name == "trace_headers":
                    msgspec.convert({"name": "value"}, field.type)
        return True
    return False


def external_id(parent: Any, engine_request_id: str) -> str | None:
    """The id that the caller knows, in releases that keep no field for it."""
    return read(parent, "ParentRequest", "request_id", str) if parent else engine_request_id


def choices(parent: Any) -> int | None:
    count: int | None = read(parent, "ParentRequest", "n", int)
    return count


def pooling_operation(params: Any) -> str | None:
    task: str | None = read(params, "PoolingParams", "task", str, UNREADABLE)
    if task is UNREADABLE:
        return None
    return {"embed": "embeddings", "classify": "classify", "score": "score"}.get(
        task or "", "pooling"
    )


def chunk_tokens(request: Any) -> int | None:
    """The prompt tokens that a streaming-input chunk adds; the closing chunk adds none."""
    resumable = read(request, "EngineCoreRequest", "resumable", bool)
    if not resumable:
        return None if resumable is None else 0
    tokens = read(request, "EngineCoreRequest", "prompt_token_ids", Sized)
    return None if tokens is None else len(tokens)


def outputs_for(outputs: Any, request_ids: Any) -> list[Any]:
    if not isinstance(outputs, (list, tuple)):
        raise TypeError("iterating might use up what vLLM has yet to read")
    if not outputs or optional(outputs[0], "EngineCoreOutput", "request_id", str) is None:
        read(next(iter(outputs), None), "EngineCoreOutput", "request_id", str)  # To report it.
        return []
    return [output for output in outputs if output.request_id in request_ids]


def first_output(output: Any) -> tuple[int | None, int | None] | None:
    """Cached tokens and embedding size; None for an output that only reports an abort or error.

    Cached tokens are the legacy field, then `prefill_stats`, which only the first output has.
    """
    tokens, pooled, cached, stats = _read_output(output)
    if pooled is None and not tokens:
        return None
    if cached is None and stats is not None:
        (cached,) = _read_stats(stats)
    shape = None if pooled is None else read(pooled, "Tensor", "shape", tuple)
    size = int(shape[0]) if shape and len(shape) == 1 else None
    return cached if cached is not None and cached >= 0 else None, size


def cached_tokens(state: Any) -> int | None:
    """The last resort, for a request that had an output. Before that, vLLM holds 0 here."""
    count: int | None = read(state, "RequestState", "num_cached_tokens", int)
    return count


def output_tokens(detokenizer: Any) -> int | None:
    if detokenizer is None:
        return None
    try:
        if hasattr(detokenizer, "num_output_tokens"):
            return index(detokenizer.num_output_tokens())
        return len(detokenizer.output_token_ids)
    except Exception as error:
        guard.failed("IncrementalDetokenizer.num_output_tokens", error)
        return None


def prompt_text(state: Any) -> str | None:
    text: str | None = read(state, "RequestState", "prompt", str)
    return text


def output_text(detokenizer: Any) -> str | None:
    text: str | None = optional(detokenizer, "IncrementalDetokenizer", "output_text", str)
    return text


def ending(finish_reason: Any) -> Ending | None:
    """Matched by name, as the numbers differ between releases."""
    if isinstance(type(finish_reason), enum.EnumMeta):
        name = finish_reason._name_
        return _ENDINGS.get(name) or Ending(name.lower())
    guard.failed("FinishReason", f"this vLLM uses a {type(finish_reason).__name__} for it")
    return None


def ending_of(output: Any) -> tuple[Ending | None, str | None]:
    """With the error's type, for a request that left without passing the finish hook."""
    error = optional(output, "EngineCoreOutput", "error")
    if error is not None:
        code = read(error, "RequestError", "code", str)
        refused = code == "validation_error"
        return (Ending.VALIDATION_ERROR, None) if refused else (Ending.ERROR, code)
    reason = read(output, "EngineCoreOutput", "finish_reason")
    return None if reason is None else ending(reason), None
