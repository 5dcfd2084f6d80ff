"""Builds vLLM's own EngineCore around a made-up model. The replay drives its scheduler."""

import dataclasses
import inspect
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm import ModelRegistry, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.v1.engine import core as engine_core
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

from vllm_tracing.replay.jobs import Arrival, CannotReplay
from vllm_tracing.schema.kv_groups import KvGroup, parse_groups
from vllm_tracing.simulator.kv_cache import KvLayers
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
    """It only answers vLLM's questions at start-up."""

    groups: tuple[KvGroup, ...] = ()

    def init_device(self) -> None:
        pass

    def determine_available_memory(self) -> int:
        return 1 << 50  # The number of blocks is always given.

    def _layers(self) -> KvLayers:
        return KvLayers(self.vllm_config, self.groups)


def request_of(request_id: str, arrival: Arrival, core: Any) -> Any:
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
        "block_hasher": core.request_block_hasher,
    }
    request = Request(**{**dict.fromkeys(_REQUIRED), **values})
    request.num_computed_tokens = arrival.loaded_tokens  # As when a connector's load has ended.
    return request


def core_with(settings: Mapping[str, Any]) -> Any:
    """Raises CannotReplay if vLLM would not start with them."""
    try:
        return _build(settings)
    except ValueError as problem:
        raise CannotReplay(f"vLLM refuses these settings: {_why(problem, settings)}") from None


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
