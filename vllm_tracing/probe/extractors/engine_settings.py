"""The allow-list of vLLM's settings that bear on latency, as a running scheduler has them."""

import enum
import os
from typing import Any

from vllm_tracing.probe.extractors.fields import read
from vllm_tracing.schema import settings
from vllm_tracing.schema.kv_groups import WINDOW_FIELDS, KvGroup, text_of_groups
from vllm_tracing.schema.records import MAX_ID_LENGTH

# The name is the command-line flag's, where there is one. The path is from `VllmConfig`.
_PATHS = {
    "max_num_seqs": "scheduler_config.max_num_seqs",
    "max_num_active_seqs": "scheduler_config.max_num_active_seqs",
    "max_num_batched_tokens": "scheduler_config.max_num_batched_tokens",
    "max_num_scheduled_tokens": "scheduler_config.max_num_scheduled_tokens",
    "long_prefill_token_threshold": "scheduler_config.long_prefill_token_threshold",
    "long_prefill_token_threshold_adaptive": (
        "scheduler_config.long_prefill_token_threshold_adaptive"
    ),
    "async_scheduling_depth": "scheduler_config.async_scheduling_depth",
    "watermark": "scheduler_config.watermark",
    "cache_aware_admission_window": "scheduler_config.cache_aware_admission_window",
    "cache_aware_admission_threshold": "scheduler_config.cache_aware_admission_threshold",
    "scheduler_cls": "scheduler_config.scheduler_cls",
    "max_num_queued_reqs": "scheduler_config.max_num_queued_reqs",
    "enable_chunked_prefill": "scheduler_config.enable_chunked_prefill",
    "scheduling_policy": "scheduler_config.policy",
    "async_scheduling": "scheduler_config.async_scheduling",
    "scheduler_reserve_full_isl": "scheduler_config.scheduler_reserve_full_isl",
    "prefill_schedule_interval": "scheduler_config.prefill_schedule_interval",
    "pp_microbatch_min_tokens": "scheduler_config.pp_microbatch_min_tokens",
    "prefill_hold_ttft_weight": "scheduler_config.prefill_hold_ttft_weight",
    "max_async_kv_loads_per_step": "scheduler_config.max_async_kv_loads_per_step",
    "max_num_inflight_kv_loads": "scheduler_config.max_num_inflight_kv_loads",
    "enable_prefix_caching": "cache_config.enable_prefix_caching",
    "prefix_cache_retention_interval": "cache_config.prefix_cache_retention_interval",
    "gpu_memory_utilization": "cache_config.gpu_memory_utilization",
    "kv_cache_memory_bytes": "cache_config.kv_cache_memory_bytes",
    "num_gpu_blocks_override": "cache_config.num_gpu_blocks_override",
    "num_gpu_blocks": "cache_config.num_gpu_blocks",
    "block_size": "cache_config.block_size",
    "kv_cache_dtype": "cache_config.cache_dtype",
    "max_model_len": "model_config.max_model_len",
    "runner": "model_config.runner_type",
    "renderer_num_workers": "model_config.renderer_num_workers",
    "dtype": "model_config.dtype",
    "quantization": "model_config.quantization",
    "enforce_eager": "model_config.enforce_eager",
    "max_cudagraph_capture_size": "compilation_config.max_cudagraph_capture_size",
    "is_moe": "model_config.is_moe",
    "tensor_parallel_size": "parallel_config.tensor_parallel_size",
    "pipeline_parallel_size": "parallel_config.pipeline_parallel_size",
    "prefill_context_parallel_size": "parallel_config.prefill_context_parallel_size",
    "data_parallel_size": "parallel_config.data_parallel_size",
    "enable_expert_parallel": "parallel_config.enable_expert_parallel",
    "max_loras": "lora_config.max_loras",
    "speculative_method": "speculative_config.method",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "per_request_spec_decode_metrics": "observability_config.per_request_spec_decode_metrics",
    "kv_connector": "kv_transfer_config.kv_connector",
    "kv_role": "kv_transfer_config.kv_role",
}
_NAMED = (
    *("scheduler_cls", "scheduling_policy", "kv_cache_dtype", "runner", "quantization"),
    *("speculative_method", "per_request_spec_decode_metrics", "kv_connector", "kv_role"),
)
# The others are numbers or flags.
_KINDS: dict[str, Any] = {**dict.fromkeys(_NAMED, str | enum.Enum | type), "dtype": object}


def of_config(config: Any) -> dict[str, Any]:
    """Settings that are unset, or that this release lacks, are left out."""
    found = {}
    for name, path in _PATHS.items():
        # Named by its section, as where the scheduler's limits are read, so a fault warns once.
        section, _, field = path.partition(".")
        holder = read(config, "VllmConfig", section, required=False)
        found[name] = read(holder, section, field, _KINDS.get(name, int | float), required=False)
    if found["data_parallel_size"] == 1:
        found["data_parallel_size"] = int(os.environ.get(settings.DATA_PARALLEL_SIZE, 1))
    return {name: _plain(value) for name, value in found.items() if value is not None}


def pass_on_data_parallel_size(config: Any) -> None:
    """In the process that configures the engines, and then starts their cores."""
    size = read(config, "VllmConfig", _PATHS["data_parallel_size"], int)
    os.environ[settings.DATA_PARALLEL_SIZE] = str(size or 1)


def of_scheduler(scheduler: Any) -> dict[str, Any]:
    """With the kinds of KV cache, such as `FullAttentionSpec,SlidingWindowSpec`, and its window."""
    found = of_config(read(scheduler, "Scheduler", "vllm_config"))
    groups = read(scheduler, "Scheduler", "kv_cache_config.kv_cache_groups", list, required=False)
    caches = [cache for group in groups or () if (cache := _cache_of(group))]
    if caches:
        found["kv_cache_kinds"] = ",".join(sorted({f"{cache.kind}Spec" for cache in caches}))
        found["kv_cache_groups"] = text_of_groups(caches)
    # vLLM gives its groups about as many layers each.
    if windows := [cache.window for cache in caches if "Window" in cache.kind and cache.window]:
        found.update(sliding_window=max(windows), windowed_share=len(windows) / len(caches))
    return found


def _cache_of(group: Any) -> KvGroup | None:
    """Newer releases have a group's kind and its window in a manager, and not in a spec."""
    spec = read(group, "KVCacheGroup", "kv_cache_spec", required=False)
    manager = read(group, "KVCacheGroup", "manager_config.manager_cls", required=False)
    kind = manager if spec is None else type(spec)
    if not isinstance(kind, type):
        return None
    name = kind.__name__.removesuffix("Manager").removesuffix("Spec")
    policy = "manager_config.params" if spec is None else "kv_cache_spec"
    window_field = WINDOW_FIELDS.get(name, "sliding_window")
    sizes = (
        read(spec or group, "KVCacheGroup", "block_size", required=False),
        read(group, "KVCacheGroup", f"{policy}.{window_field}", required=False),
    )
    return KvGroup(name, *(size if isinstance(size, int) else 0 for size in sizes))


def _plain(value: Any) -> bool | int | float | str:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, type):
        value = f"{value.__module__}.{value.__qualname__}"
    return str(value).removeprefix("torch.")[:MAX_ID_LENGTH]
