"""The core says what the API side would have, for a request that came through none of ours."""

import re
import time
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import frontend, shape
from vllm_tracing.probe.extractors.fields import optional, read
from vllm_tracing.schema.records import MAX_ID_LENGTH, Handoff, Parent

_LONGEST_PREPROCESSING = 3600
_OPERATIONS = {"chatcmpl": "chat", "cmpl": "text_completion"}
# A frontend makes the engine's id unique by adding this to the one in its response.
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")


def handoff_for(
    scheduler: Any, request: Any, join_key: str, parent: Parent | None, now: int
) -> Handoff:
    guard.warn_once(
        "core only",
        "Requests reach this core through no traced Python API server (the Rust frontend?), so "
        "their llm_request has vllm.core_only, and no route, status, tenant or stream times.",
    )
    engine_id = read(request, "Request", "request_id", str)
    pooling = optional(request, "Request", "pooling_params")
    sampling = optional(request, "Request", "sampling_params")
    lora = read(request, "Request", "lora_request.lora_name", str)
    operation = _OPERATIONS.get(engine_id.partition("-")[0])
    return Handoff(
        join_key=join_key,
        parent=parent,
        arrival=now - _time_in_frontend(scheduler, request),
        time=now,
        model=None,
        request_id=_RANDOM_SUFFIX.sub("", engine_id)[:MAX_ID_LENGTH],
        engine_request_id=engine_id[:MAX_ID_LENGTH],
        choice=0,
        choices=1,
        prompt_tokens=read(request, "Request", "num_prompt_tokens", int),
        max_tokens=read(request, "Request", "max_tokens", int) if pooling is None else None,
        temperature=optional(sampling, "SamplingParams", "temperature", float),
        top_p=optional(sampling, "SamplingParams", "top_p", float),
        lora=lora and lora[:MAX_ID_LENGTH],
        operation=operation if pooling is None else frontend.pooling_operation(pooling),
        shape=shape.of_engine_request(request, engine_id),
    )


def _time_in_frontend(scheduler: Any, request: Any) -> int:
    """The frontend stamps the arrival by its wall clock, which is ours only on the same host."""
    path = "parallel_config.data_parallel_master_ip"
    if read(scheduler, "Scheduler", path, str, required=False) not in ("127.0.0.1", "localhost"):
        return 0
    seconds = time.time() - (optional(request, "Request", "arrival_time", float) or 0.0)
    return int(seconds * 1e9) if 0 < seconds < _LONGEST_PREPROCESSING else 0
