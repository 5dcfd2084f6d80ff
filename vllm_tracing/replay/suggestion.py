"""The `whatif` command that puts a value and a price on the advice for a cause."""

import os
import shlex
from collections.abc import Iterable

from vllm_tracing.analysis.engines import Server

_SMALLER_STEPS = "max_num_batched_tokens", (0.25, 0.5)
_LARGER_CACHE = "num_gpu_blocks", (1.25, 2)
# For each cause, a recorded setting and the multiples of it to try.
_TO_TRY = {
    "others_prefill": _SMALLER_STEPS,
    "queue_running_step": _SMALLER_STEPS,
    "queue_token_budget": ("max_num_batched_tokens", (2, 4)),
    "queue_max_num_seqs": ("max_num_seqs", (1.5, 2, 4)),
    "queue_kv_cache": _LARGER_CACHE,
    "preempted": _LARGER_CACHE,
    "evicted": _LARGER_CACHE,
}


def whatif_command(causes: Iterable[str | None], server: Server, files: list[str]) -> str | None:
    """For the first of the causes that a replay can address, if the files allow one."""
    settings = {name: int(text) for name, text in server.settings.items() if text.isdecimal()}
    name, factors = next((_TO_TRY[c] for c in causes if c in _TO_TRY), ("", ()))
    if name not in settings or not server.step_models or server.settings.get("runner") == "pooling":
        return None

    def is_allowed(value: int) -> bool:
        changed = settings | {name: value}
        least = changed.get("max_num_seqs", 1)
        if server.settings.get("enable_chunked_prefill") == "false":
            least = max(least, changed.get("max_model_len", 1))
        return changed.get("max_num_batched_tokens", least) >= least

    values = filter(is_allowed, dict.fromkeys(round(settings[name] * each) for each in factors))
    if not (listing := ",".join(map(str, values))):
        return None
    flag = name.replace("num_gpu_blocks", "num_gpu_blocks_override").replace("_", "-")
    # A recorder and standard input have names that are no paths.
    paths = shlex.join(files) if len(files) < 4 and all(map(os.path.exists, files)) else "FILE"
    return f"vllm-tracing whatif {paths} --{flag} {listing}"
