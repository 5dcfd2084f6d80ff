"""Describes a KV cache to vLLM, with one tiny layer for each of its groups."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from vllm_tracing.schema.kv_groups import MAMBA, WINDOW_FIELDS, KvGroup


class KvLayers:
    def __init__(self, config: Any, groups: Sequence[KvGroup]) -> None:
        self._config, self._usual = config, config.cache_config.block_size
        self._groups = {f"layers.{index}": group for index, group in enumerate(groups)}
        sizes = (each.block_size or self._usual for each in groups if each.kind != MAMBA)
        self._page = 8 * math.lcm(self._usual, *sizes)
        self.page_bytes: int = self._attention("AttentionSpec").page_size_bytes

    def specs(self) -> dict[str, Any]:
        if any(group.kind == MAMBA for group in self._groups.values()):
            raise ValueError("Mamba layers are replayed from vLLM 0.36 on.")
        return {
            name: self._attention(f"{group.kind}Spec", group.block_size, **_window_of(group))
            for name, group in self._groups.items()
        }

    def layer_configs(self) -> dict[str, Any]:
        """They take the place of the specs in newer releases."""
        return {name: self._layer_config(group) for name, group in self._groups.items()}

    def _layer_config(self, group: KvGroup) -> Any:
        manager = getattr(managers, f"{group.kind}Manager")
        if group.kind != MAMBA:
            spec = self._attention("AttentionSpec", group.block_size)
            return manager.layer_config(spec, **_window_of(group))
        return manager.layer_config(
            kv_cache_interface.MambaSpec(
                shapes=((self.page_bytes,),), dtypes=(torch.uint8,), block_size=group.block_size
            ),
            enable_prefix_caching=self._config.cache_config.enable_prefix_caching,
            num_speculative_blocks=self._config.num_speculative_tokens,
        )

    def _attention(self, spec: str, block_size: int = 0, **window: int) -> Any:
        """Every group's blocks take the same bytes, as they come from one pool."""
        spec_class, size = getattr(kv_cache_interface, spec), block_size or self._usual
        values = {"block_size": size, "head_size": self._page // size, "num_kv_heads": 1}
        values |= {"dtype": torch.float16, "use_mla": False, **window}
        known = {field.name for field in dataclasses.fields(spec_class)}
        return spec_class(**{name: value for name, value in values.items() if name in known})


def _window_of(group: KvGroup) -> dict[str, int]:
    return {WINDOW_FIELDS[group.kind]: group.window} if group.window else {}
