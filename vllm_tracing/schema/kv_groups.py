"""The setting `kv_cache_groups`: the groups of layers that draw on the one pool of KV blocks."""

from collections.abc import Iterable
from typing import NamedTuple

# For each kind that keeps only recent tokens, vLLM's name for how many.
WINDOW_FIELDS = {"SlidingWindow": "sliding_window", "ChunkedLocalAttention": "attention_chunk_size"}
MAMBA = "Mamba"


class KvGroup(NamedTuple):
    kind: str  # vLLM's class for it, without `Spec` or `Manager`.
    block_size: int = 0
    window: int = 0


def text_of_groups(groups: Iterable[KvGroup]) -> str:
    """Such as `FullAttention:16,SlidingWindow:16:1024`."""
    return ",".join(":".join(map(str, group)).removesuffix(":0") for group in groups)


def parse_groups(text: str) -> tuple[KvGroup, ...]:
    """Raises ValueError."""
    groups = (part.split(":") for part in text.split(","))
    return tuple(KvGroup(kind, *map(int, numbers[:2])) for kind, *numbers in groups)
