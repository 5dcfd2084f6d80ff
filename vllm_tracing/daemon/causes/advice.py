"""What an operator could change about a loss, given the settings that the server runs with."""

from collections.abc import Callable, Mapping
from typing import Any

Settings = Mapping[str, Any]


def _flag(settings: Settings, name: str) -> str:
    """Such as "--max-num-seqs (now 256)"."""
    flag, value = "--" + name.replace("_", "-"), settings.get(name)
    if value is None:
        return flag
    return f"{flag} (now {value:,})" if isinstance(value, int) else f"{flag} (now {value})"


def _limit_in_force(settings: Settings, narrower: str, wider: str) -> str:
    """Of two settings that cap the same thing, the one that is reached first."""
    is_narrower = 0 < settings.get(narrower, 0) < settings.get(wider, float("inf"))
    return _flag(settings, narrower if is_narrower else wider)


def _token_limit(settings: Settings) -> str:
    # With speculation, vLLM lowers the narrower one by itself.
    if settings.get("num_speculative_tokens"):
        return _flag(settings, "max_num_batched_tokens")
    return _limit_in_force(settings, "max_num_scheduled_tokens", "max_num_batched_tokens")


def _slot_limit(settings: Settings) -> str:
    return _limit_in_force(settings, "max_num_active_seqs", "max_num_seqs")


def _shorter_steps(settings: Settings) -> str:
    if settings.get("enable_chunked_prefill") is False:
        if settings.get("runner") == "pooling":
            return f"A lower {_token_limit(settings)} makes steps shorter, and throughput lower."
        return "--enable-chunked-prefill cuts long prompts into shorter steps."
    limit = _token_limit(settings)
    if settings.get("long_prefill_token_threshold"):
        limit = _flag(settings, "long_prefill_token_threshold")
    return f"A lower {limit} spreads long prompts over shorter steps, and delays their first token."


def _more_tokens(settings: Settings) -> str:
    text = f"A higher {_token_limit(settings)} admits more prompt tokens in a step, and makes "
    text += "steps longer."
    if settings.get("enable_chunked_prefill") and not settings.get("long_prefill_token_threshold"):
        text += " --long-prefill-token-threshold keeps one prompt from taking them all."
    return text


def _more_kv_room(settings: Settings) -> str:
    fixed = [n for n in ("num_gpu_blocks_override", "kv_cache_memory_bytes") if settings.get(n)]
    ways = [f"A higher {_flag(settings, name)}" for name in fixed[:1]]
    if not fixed and settings.get("gpu_memory_utilization", 0) < 0.95:
        ways.append(f"A higher {_flag(settings, 'gpu_memory_utilization')}")
    if settings.get("kv_cache_dtype", "auto") == "auto" and "num_gpu_blocks_override" not in fixed:
        ways.append("--kv-cache-dtype fp8")
    ways = ways or [f"A higher {_flag(settings, 'tensor_parallel_size')}"]
    return f"{' or '.join(ways)} gives the KV cache more room."


def _higher(name: str, effect: str) -> Callable[[Settings], str]:
    return lambda settings: f"A higher {_flag(settings, name)} {effect}."


def _more_loads(settings: Settings) -> str:
    names = "max_num_inflight_kv_loads", "max_async_kv_loads_per_step"
    flags = " or ".join(_flag(settings, name) for name in names if settings.get(name))
    return f"A higher {flags or _flag(settings, names[0])} lets more loads run at once."


_ADVICE: dict[str, Callable[[Settings], str]] = {
    "others_prefill": _shorter_steps,
    "queue_running_step": _shorter_steps,
    "queue_token_budget": _more_tokens,
    "queue_draft_slots": _higher("max_num_batched_tokens", "leaves room beside the drafts"),
    "queue_encoder_budget": _higher("max_num_batched_tokens", "raises the encoder's budget too"),
    "queue_microbatch_cap": _higher("pp_microbatch_min_tokens", "makes micro-batches larger"),
    "queue_lora_slots": _higher("max_loras", "runs more adapters in one batch"),
    "queue_kv_load_limit": _more_loads,
    "queue_kv_cache": _more_kv_room,
    "evicted": _more_kv_room,
    "queue_max_num_seqs": lambda settings: (
        f"A higher {_slot_limit(settings)} runs more requests at once, if the KV cache has room."
    ),
    "preempted": lambda settings: (
        f"{_more_kv_room(settings)} A lower {_slot_limit(settings)} queues requests instead of "
        "preempting them."
    ),
    "queue_prefill_interval": lambda settings: (
        f"A lower {_flag(settings, 'prefill_schedule_interval')} admits prompts more often."
    ),
    "queue_priority": lambda _: (
        "Under --scheduling-policy priority, a request waits for as long as more urgent ones come. "
        "A lower `priority` value in the request makes it more urgent."
    ),
    "queue_grammar": lambda _: "A simpler schema compiles sooner, and a repeated one is cached.",
    "other_engine": lambda _: "Route requests that share a prefix to the same engine.",
    "slow_step_cpu": lambda _: (
        "Check the container's CPU limit, and what else runs on the engine's cores."
    ),
    "slow_step_gc": lambda _: (
        "VLLM_GC_DEBUG=1 logs each collection in the core, and what it found."
    ),
    "slow_step_unexplained": lambda _: (
        "Look in the server's log for a compilation at that time, and at the card for throttling."
    ),
    "api_blocked": lambda _: (
        "With a higher --api-server-count, a blocked API process holds up fewer requests."
    ),
}


def advice_for(cause: str, settings: Settings) -> str | None:
    """`cause` may also be the reason for a cache miss. Most causes have no setting behind them."""
    advise = _ADVICE.get(cause)
    return advise(settings) if advise else None
