"""The core's objects: Scheduler, SchedulerOutput and Request."""

import enum
from collections.abc import Mapping
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors.fields import UNREADABLE, Fields, optional, read
from vllm_tracing.schema.endings import Ending

NEW_REQUEST = Fields(
    "Request",
    {
        "request_id": str,
        "trace_headers": Mapping,
        "num_prompt_tokens": int,
        "max_tokens": int,
        "priority": int,
        "resumable": bool,
        "structured_output_request": object,
    },
    none_is_an_answer=("trace_headers",),
    only_some_have=("resumable", "structured_output_request"),
)
PROGRESS = Fields("Request", {"num_computed_tokens": int, "num_tokens": int})
OUTPUT = Fields("Request", {"num_output_tokens": int})
STANDING = Fields(
    "Request",
    {
        "request_id": str,
        "status": enum.Enum,
        "num_output_tokens": int,
        "spec_decode_metrics": object,
    },
    only_some_have=("spec_decode_metrics",),
)
BATCH = Fields(
    "SchedulerOutput",
    {
        "num_scheduled_tokens": Mapping,
        "total_num_scheduled_tokens": int,
        "scheduled_encoder_inputs": object,
    },
)
QUEUES = Fields("Scheduler", {"requests": Mapping, "running": list})
_read_cache_hits = Fields(
    "PrefillStats", {"num_local_cached_tokens": int, "num_external_cached_tokens": int}
).of
_ENDINGS = {
    "FINISHED_STOPPED": Ending.STOP,
    "FINISHED_REPETITION": Ending.REPETITION,
    "FINISHED_LENGTH_CAPPED": Ending.LENGTH,
    "FINISHED_ABORTED": Ending.CORE_ABORT,
    "FINISHED_IGNORED": Ending.IGNORED,
    "FINISHED_ERROR": Ending.ERROR,
}
PREEMPTED, WAITING, SESSION_IDLE = "PREEMPTED", "WAITING", "WAITING_FOR_STREAMING_REQ"
LOADING = "WAITING_FOR_REMOTE_KVS"


def ending(status: Any) -> Ending | None:
    if status is None:
        return None
    found = _ENDINGS.get(status._name_)
    if found is None:
        guard.failed("RequestStatus", f"{status._name_} is new to us")
    return found


def status_name(request: Any) -> str | None:
    """By name, as the numbers shift between releases."""
    status = read(request, "Request", "status", enum.Enum)
    return None if status is None else str(status._name_)


def prompt_tokens(request: Any) -> int | None:
    return read(request, "Request", "num_prompt_tokens", int)


def is_stub(request: Any) -> bool:
    """One that only releases remote KV, and that no client made."""
    return optional(request, "Request", "abort_immediately", bool) is True


def kv_usage(scheduler: Any) -> float | None:
    return read(scheduler, "Scheduler", "kv_cache_manager.usage", float)


def cache_hits(request: Any, has_connector: bool) -> tuple[int | None, int | None] | None:
    """Local and external, right after its first admission."""
    try:
        stats = request.prefill_stats
    except Exception:
        stats = optional(request, "Request", "prefill_stats")
    if stats is not None:
        return _read_cache_hits(stats)
    total = read(request, "Request", "num_cached_tokens", int)
    external = optional(request, "Request", "num_external_computed_tokens", int)
    if not has_connector:
        external = 0
    if total is None or total < 0 or external is None:
        return None
    external = min(external, total)
    return total - external, external


def hit_limit(request: Any) -> int | None:
    """How much of its prompt it may read from the prefix cache; None for all of it."""
    name = "prefix_cache_hit_limit"
    limit: int | None = read(request, "Request", name, int, UNREADABLE, required=False)
    if limit is not UNREADABLE:
        return limit
    skips = optional(request, "Request", "skip_reading_prefix_cache", bool)
    if skips is None:
        path = "sampling_params.prompt_logprobs"
        skips = read(request, "Request", path, required=False) is not None
    return 0 if skips else None


def partly_cached(request: Any) -> int:
    return optional(request, "Request", "shared_prefix_boundary", int) or 0


def has_failed_load(request: Any) -> bool:
    return optional(request, "Request", "has_failed_kv_load", bool) is True


def drafts(counts: Any) -> tuple[int, int] | None:
    """Drafted and accepted tokens, where vLLM was asked to count them for each request."""
    drafted = read(counts, "RequestSpecDecodeMetrics", "num_draft_tokens", int)
    histogram = read(counts, "RequestSpecDecodeMetrics", "histogram", list)
    if drafted is None or histogram is None:
        return None
    return drafted, sum(accepted * int(steps) for accepted, steps in enumerate(histogram))


def computed_before_preemption(request: Any) -> int | None:
    """For a decoding request whose count vLLM has zeroed: all but the newest token."""
    _, tokens = PROGRESS.of(request)
    in_flight = read(request, "Request", "num_output_placeholders", int)
    return None if tokens is None or in_flight is None else int(tokens + in_flight - 1)


def hash_block_size(scheduler: Any) -> int | None:
    """The tokens that each of a request's block hashes covers."""
    for path in ("hash_block_size", "block_size", "cache_config.block_size"):
        if size := read(scheduler, "Scheduler", path, int, required=False):
            return int(size)
    return None


def fingerprints(request: Any, every: int, count: int) -> list[int]:
    """63 bits of every so many of the block hashes that vLLM has made. Each covers all before."""
    hashes = optional(request, "Request", "block_hashes", list) or ()
    chosen = hashes[every - 1 : every * count : every]
    return [int.from_bytes(one[:8], "little") >> 1 for one in chosen if type(one) is bytes]


def owner_of_cap(cap: Any) -> Any:
    return read(cap, "PPMicrobatchCap", "scheduler")
