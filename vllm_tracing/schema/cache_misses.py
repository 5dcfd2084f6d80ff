"""Why the prefix cache lacked a part of a prompt, how that is said, and what to do about it."""

from typing import NamedTuple

from vllm_tracing.schema import advice
from vllm_tracing.schema.advice import Advise


class MissReason(NamedTuple):
    name: str
    meaning: str
    clause: str | None = None  # Follows the number of tokens.
    advise: Advise | None = None


_MISS_REASONS = (
    MissReason("new", "No earlier request that is remembered began this way."),
    MissReason(
        "evicted",
        "This engine had computed it, and has since given its blocks to others.",
        "had been evicted",
        advise=advice.more_kv_room,
    ),
    MissReason(
        "not_retained",
        "This engine had computed it, but its window or Mamba layers kept no checkpoint there.",
        "had no checkpoint in the window or Mamba layers",
        advise=advice.more_checkpoints,
    ),
    MissReason(
        "skipped",
        "The request may not read the cache, as with `prompt_logprobs`. That counts as no loss.",
    ),
    MissReason(
        "reset",
        "This engine had computed it, and its prefix cache has since been reset.",
        "were lost in a reset of the prefix cache",
    ),
    MissReason(
        "in_flight",
        "A request with the same prefix was still in prefill.",
        "were still being computed for another request",
    ),
    MissReason(
        "other_engine",
        "Only another data-parallel engine had computed it.",
        "had been computed on another engine",
        advise=advice.fixed("Route requests that share a prefix to the same engine."),
    ),
)
MISS_REASONS = {reason.name: reason for reason in _MISS_REASONS}
