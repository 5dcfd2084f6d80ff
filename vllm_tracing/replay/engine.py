"""Builds vLLM's own EngineCore around a made-up model. The replay drives its scheduler."""

import dataclasses
import inspect
import json
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from vllm import ModelRegistry, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine import core as engine_core
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

from vllm_tracing.replay.jobs import Arrival, CannotReplay
from vllm_tracing.schema.kv_groups import MAMBA, WINDOW_FIELDS, KvGroup, parse_groups
from vllm_tracing.simulator.clock import DeviceClock
from vllm_tracing.simulator.model import BatchResult
from vllm_tracing.simulator.pipeline import PipelineExecutor
from vllm_tracing.simulator.worker import SimulatedWorker

# The scheduler reads none of these, but vLLM checks them.
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 64,
    "vocab_size": 2**30,
}
_REQUIRED = [
    name for name, p in inspect.signature(Request).parameters.items() if p.default is p.empty
]

# Otherwise vLLM imports itself again in a subprocess, to inspect the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
# It would walk the whole heap for each job, and then keep that job's engine for ever.
engine_core.freeze_gc_heap = lambda: None


class ReplayWorker(SimulatedWorker):
    """It answers vLLM's questions at start-up, with one layer for each group of the KV cache."""

    groups: tuple[KvGroup, ...] = ()

    def init_device(self) -> None:
        self._clock = DeviceClock(0, stages=1, keeps_log=False)
        self._model: Any = SimpleNamespace(pooling=False, logprobs=lambda answer: None)

    def determine_available_memory(self) -> int:
        return 1 << 50  # The number of blocks is always given.

    def get_kv_cache_spec(self) -> dict[str, Any]:
        if any(group.kind == MAMBA for group in self.groups):
            raise ValueError("Mamba layers are replayed from vLLM 0.36 on.")
        return {
            f"layers.{index}": self._layout(group, f"{group.kind}Spec", **_window_of(group))
            for index, group in enumerate(self.groups)
        }

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """Takes the place of `get_kv_cache_spec` in newer releases."""
        return {f"layers.{n}": self._layer_config(group) for n, group in enumerate(self.groups)}

    def _layer_config(self, group: KvGroup) -> Any:
        manager = getattr(managers, f"{group.kind}Manager")
        if group.kind != MAMBA:
            return manager.layer_config(self._layout(group, "AttentionSpec"), **_window_of(group))
        page = self._layout(KvGroup("FullAttention"), "AttentionSpec").page_size_bytes
        state = {"shapes": ((page,),), "dtypes": (torch.uint8,), "block_size": group.block_size}
        return manager.layer_config(
            kv_cache_interface.MambaSpec(**state),
            enable_prefix_caching=self.cache_config.enable_prefix_caching,
            num_speculative_blocks=self.vllm_config.num_speculative_tokens,
        )

    def _layout(self, group: KvGroup, spec: str, **more: int) -> Any:
        """Every group's blocks take the same bytes, as they come from one pool."""
        usual = self.cache_config.block_size
        sizes = [each.block_size or usual for each in self.groups if each.kind != MAMBA]
        size = group.block_size or usual
        more |= {"block_size": size, "head_size": 8 * math.lcm(usual, *sizes) // size}
        return self._attention(getattr(kv_cache_interface, spec), **more)

    def _finished_loads(self) -> None:
        return None


def _window_of(group: KvGroup) -> dict[str, int]:
    return {WINDOW_FIELDS[group.kind]: group.window} if group.window else {}


class Engine:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Raises CannotReplay if vLLM would not start with these settings."""
        try:
            core = _build(settings)
        except ValueError as problem:
            raise CannotReplay(f"vLLM refuses these settings: {_why(problem, settings)}") from None
        self.scheduler, self.depth = core.scheduler, core.batch_queue_size
        self._hasher = core.request_block_hasher
        self._worker = core.model_executor.driver_worker.worker

    def add(self, request_id: str, arrival: Arrival) -> Any:
        tokens: list[int] = []
        for source, end in arrival.prompt:
            tokens += [source] * (end - len(tokens))
        number = arrival.adapter
        values = {
            "request_id": request_id,
            "prompt_token_ids": tokens,
            "sampling_params": SamplingParams(max_tokens=arrival.output_tokens, ignore_eos=True),
            "arrival_time": arrival.time,
            "priority": arrival.priority,
            "lora_request": LoRARequest(str(number), number, "none") if number else None,
            "block_hasher": self._hasher,
        }
        request = Request(**{**dict.fromkeys(_REQUIRED), **values})
        request.num_computed_tokens = arrival.loaded_tokens  # As when a connector's load has ended.
        self.scheduler.add_request(request)
        return request

    def update(self, batch: Any, answer: BatchResult) -> list[Any]:
        """Gives the scheduler a step's tokens, and returns what it sends to the API server."""
        by_client = self.scheduler.update_from_output(batch, self._worker._output(answer))
        return [output for own in by_client.values() for output in own.outputs]


def _why(problem: ValueError, settings: Mapping[str, Any]) -> str:
    # pydantic puts a heading above the message, and its input after it.
    text = str(problem).partition("Value error, ")[2] or str(problem)
    sentence = re.split(r"(?<=\.) |\s\[type=", " ".join(text.split()))[0]
    if "max seq len" in sentence:  # It goes on with the made-up model's gigabytes.
        return f"{settings['num_gpu_blocks_override']:,} KV blocks cannot hold --max-model-len."
    return sentence


def _build(settings: Mapping[str, Any]) -> Any:
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    flags = {name: value for name, value in settings.items() if name in known}
    flags["enable_lora"] = "max_loras" in settings
    if drafts := settings.get("num_speculative_tokens"):
        # The drafter is never run, and this one needs no model.
        method = "ngram_gpu" if settings.get("async_scheduling") else "ngram"
        flags["speculative_config"] = {"method": method, "num_speculative_tokens": drafts}
    ReplayWorker.groups = parse_groups(settings.get("kv_cache_groups", "FullAttention"))
    with tempfile.TemporaryDirectory() as model:
        made_up = {**_MODEL, "max_position_embeddings": settings["max_model_len"]}
        Path(model, "config.json").write_text(json.dumps(made_up))
        config = EngineArgs(
            model=model,
            dtype="float16",
            skip_tokenizer_init=True,
            enforce_eager=True,
            generation_config="vllm",
            worker_cls=f"{ReplayWorker.__module__}.{ReplayWorker.__name__}",
            **flags,
        ).create_engine_config()
        has_stages = settings.get("pipeline_parallel_size", 1) > 1
        return engine_core.EngineCore(
            config, PipelineExecutor if has_stages else UniProcExecutor, False
        )
