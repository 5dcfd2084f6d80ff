"""What an operator could change, given the server's settings. `causes` says what helps where."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

EngineSettings = Mapping[str, Any]  # By vLLM's names for them, such as `max_num_seqs`.


class Advice(NamedTuple):
    text: str
    setting: str | None = None  # The one that the text names first, which `whatif` would try.
    higher: bool = True


# Beside the settings, if it is known: the most tokens of the culprit's prompt in one step.
LONGEST_CHUNK = "longest_chunk"

Advise = Callable[[EngineSettings], Advice]


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _flag(settings: EngineSettings, name: str) -> str:
    """Such as "--max-num-seqs (now 256)"."""
    flag, value = flag_of(name), settings.get(name)
    if value is None:
        return flag
    return f"{flag} (now {value:,})" if isinstance(value, int) else f"{flag} (now {value})"


def higher(name: str, effect: str) -> Advise:
    return lambda settings: Advice(f"A higher {_flag(settings, name)} {effect}.", name)


def lower(name: str, effect: str) -> Advise:
    return lambda settings: Advice(f"A lower {_flag(settings, name)} {effect}.", name, False)


def fixed(text: str) -> Advise:
    return lambda _: Advice(text)


def _and(advice: Advice, text: str) -> Advice:
    return advice._replace(text=f"{advice.text} {text}")


def _limit_in_force(settings: EngineSettings, narrower: str, wider: str) -> str:
    """Of two settings that cap the same thing, the one that is reached first."""
    is_narrower = 0 < settings.get(narrower, 0) < settings.get(wider, float("inf"))
    return narrower if is_narrower else wider


def token_limit(settings: EngineSettings) -> str:
    # With speculation, vLLM lowers the narrower one by itself.
    if settings.get("num_speculative_tokens"):
        return "max_num_batched_tokens"
    return _limit_in_force(settings, "max_num_scheduled_tokens", "max_num_batched_tokens")


def slot_limit(settings: EngineSettings) -> str:
    return _limit_in_force(settings, "max_num_active_seqs", "max_num_seqs")


def shorter_steps(settings: EngineSettings) -> Advice:
    limit = token_limit(settings)
    if settings.get("enable_chunked_prefill") is False:
        if settings.get("runner") == "pooling":
            return lower(limit, "makes steps shorter, and throughput lower")(settings)
        # Without chunks the budget holds the longest prompt, so the first flag alone cuts nothing.
        text = f"--enable-chunked-prefill with a lower {_flag(settings, limit)} shortens the steps."
        return Advice(text, "enable_chunked_prefill")
    effect = "shortens the longest gaps between tokens, and delays first tokens"
    return lower(limit, effect)(settings)


def shorter_chunks(settings: EngineSettings) -> Advice:
    """A lower budget would not do: the long prompt would still take all of it."""
    name = "long_prefill_token_threshold"
    chunk = settings.get(LONGEST_CHUNK) or settings.get(name) or settings.get(token_limit(settings))
    value = 1 << max((chunk or 2048).bit_length() - 3, 0)  # A quarter, down to a power of two.
    now = f" (now {settings[name]:,})" if settings.get(name) else ""
    effect = "cuts a long prompt into short steps with room for others, and delays its first token"
    return Advice(f"{flag_of(name)} {value}{now} {effect}.", name, False)


def more_tokens(settings: EngineSettings) -> Advice:
    effect = "admits more prompt tokens in a step, and makes steps longer"
    return higher(token_limit(settings), effect)(settings)


def more_slots(settings: EngineSettings) -> Advice:
    effect = "runs more requests at once, if the KV cache has room"
    return higher(slot_limit(settings), effect)(settings)


def more_kv_room(settings: EngineSettings) -> Advice:
    names = [n for n in ("num_gpu_blocks_override", "kv_cache_memory_bytes") if settings.get(n)][:1]
    if not names and settings.get("gpu_memory_utilization", 0) < 0.95:
        names.append("gpu_memory_utilization")
    if settings.get("kv_cache_dtype", "auto") == "auto" and "num_gpu_blocks_override" not in names:
        names.append("kv_cache_dtype")
    names = names or ["tensor_parallel_size"]
    ways = [
        "--kv-cache-dtype fp8" if name == "kv_cache_dtype" else f"A higher {_flag(settings, name)}"
        for name in names
    ]
    return Advice(f"{' or '.join(ways)} gives the KV cache more room.", names[0])


def more_checkpoints(settings: EngineSettings) -> Advice:
    name, effect = "prefix_cache_retention_interval", "keeps more checkpoints, in more of the cache"
    if settings.get(name):
        return lower(name, effect)(settings)
    # Mamba layers take no interval.
    return Advice(f"{flag_of(name)} None (now 0) {effect}.")


def fewer_preemptions(settings: EngineSettings) -> Advice:
    queueing = lower(slot_limit(settings), "queues requests instead of preempting them")
    return _and(more_kv_room(settings), queueing(settings).text)


def more_loads(settings: EngineSettings) -> Advice:
    limits = ["max_num_inflight_kv_loads", "max_async_kv_loads_per_step"]
    limits = [name for name in limits if settings.get(name)] or limits[:1]
    flags = " or ".join(_flag(settings, name) for name in limits)
    return Advice(f"A higher {flags} lets more loads run at once.", limits[0])
