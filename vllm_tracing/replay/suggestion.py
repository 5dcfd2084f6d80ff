"""The `whatif` command that puts a value and a price on the advice for a cause."""

import os
import shlex
from collections.abc import Iterable
from typing import Any

from vllm_tracing.analysis.model import Server
from vllm_tracing.schema.advice import flag_of
from vllm_tracing.schema.causes import advice_for

_BLOCKS = "num_gpu_blocks_override"
KV_ROOM_FLAG = flag_of(_BLOCKS)
# The settings that give the KV cache room, which a replay counts in blocks.
_KV_ROOM = ("gpu_memory_utilization", "kv_cache_memory_bytes", "kv_cache_dtype", _BLOCKS)
# The settings that a replay can vary, and the multiples to try for a higher value.
_HIGHER = {
    "max_num_batched_tokens": (2, 4),
    "long_prefill_token_threshold": (2, 4),
    "max_num_seqs": (1.5, 2, 4),
    **dict.fromkeys(_KV_ROOM, (1.25, 2)),
}
_LOWER = (0.25, 0.5)
# The advice is a quarter of a prompt's chunk, rounded down, and a chunk is mostly below the budget.
_FIRST_THRESHOLD = (0.125, 0.25)


def whatif_command(causes: Iterable[str | None], server: Server, files: list[str]) -> str | None:
    """For the first of the causes whose advice a replay can try, if the files allow one."""
    advised = filter(None, (advice_for(cause, server.settings) for cause in causes))
    advice = next((each for each in advised if each.setting in _HIGHER), None)
    if advice is None or not server.step_models or server.settings.get("runner") == "pooling":
        return None
    name = advice.setting or ""
    factors = _HIGHER[name] if advice.higher else _LOWER
    name = _BLOCKS if name in _KV_ROOM else name
    settings: dict[str, Any] = {n: v for n, v in server.settings.items() if isinstance(v, int)}
    settings[_BLOCKS] = settings.get("num_gpu_blocks")
    if name == "long_prefill_token_threshold" and not settings.get(name):
        settings[name] = settings.get("max_num_batched_tokens")  # That limits a chunk until then.
        factors = _FIRST_THRESHOLD
    if not isinstance(settings.get(name), int):
        return None

    def is_allowed(value: int) -> bool:
        changed = settings | {name: value}
        least = changed.get("max_num_seqs", 1)
        if settings.get("enable_chunked_prefill") is False:
            least = max(least, changed.get("max_model_len", 1))
        return bool(changed.get("max_num_batched_tokens", least) >= least)

    values = filter(is_allowed, dict.fromkeys(round(settings[name] * each) for each in factors))
    if not (listing := ",".join(map(str, values))):
        return None
    # A recorder and standard input have names that are no paths.
    paths = shlex.join(files) if len(files) < 4 and all(map(os.path.exists, files)) else "FILE"
    return f"vllm-tracing whatif {paths} {flag_of(name)} {listing}"
