"""vLLM's worker interface: answers each batch from the scripted model, after the modelled time."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import wrapt
from vllm.v1 import outputs
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker import worker_base

from vllm_tracing import guard, simulator
from vllm_tracing.schema.kv_groups import KvGroup
from vllm_tracing.simulator import orders
from vllm_tracing.simulator.clock import DeviceClock, sleep_until
from vllm_tracing.simulator.kv_cache import KvLayers
from vllm_tracing.simulator.lock_step import Peers, slowest_rank
from vllm_tracing.simulator.model import BatchResult, ScriptedModel

DEFAULT_BLOCKS = 65536
SAMPLES_SEPARATELY = hasattr(worker_base.WorkerBase, "sample_tokens")
OUTPUT_FIELDS = {field.name for field in dataclasses.fields(outputs.ModelRunnerOutput)}


class PendingOutput(outputs.AsyncModelRunnerOutput):
    def __init__(self, output: Any, ready_at: Callable[[], float]) -> None:
        self._output, self._ready_at = output, ready_at

    def get_output(self) -> Any:
        sleep_until(self._ready_at())
        return self._output

    def get_kv_connector_output(self) -> Any:
        return self._output.kv_connector_output


class SimulatedWorker(worker_base.WorkerBase):
    def init_device(self) -> None:
        guard.log.warning(simulator.NOTICE)
        parallel = self.parallel_config
        if parallel.distributed_executor_backend == "mp":
            self._join_process_groups()
        index = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        stages = parallel.pipeline_parallel_size
        is_moe = getattr(self.model_config, "is_moe", False)
        self._in_lock_step = is_moe and parallel.data_parallel_size > 1 and self.rank == 0
        peers = Peers(parallel) if self._in_lock_step else None
        self._clock = DeviceClock(index, stages=stages, keeps_log=self.rank == 0, peers=peers)
        self._model = ScriptedModel(self.vllm_config)
        self._overlapped = stages > 1 or (
            self.scheduler_config.async_scheduling and not self._model.pooling
        )
        self._answer = BatchResult([], [])
        self._ready_at: Callable[[], float] = lambda: 0.0
        self._has_shards = parallel.distributed_executor_backend == "mp" and parallel.world_size > 1
        _let_requests_slow_their_grammars()

    def _join_process_groups(self) -> None:
        """Tensor-parallel ranks meet in them, and vLLM gives a worker its title by them."""
        from vllm import distributed, envs

        parallel, meeting = self.parallel_config, self.distributed_init_method
        if meeting.startswith("tcp:"):  # torch would listen on every interface.
            os.makedirs(envs.VLLM_CACHE_ROOT, exist_ok=True)
            port = meeting.rpartition(":")[2]
            meeting = f"file://{envs.VLLM_CACHE_ROOT}/workers-{os.getppid()}-{port}"
        distributed.init_distributed_environment(
            parallel.world_size, self.rank, meeting, self.local_rank, "gloo"
        )
        distributed.ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )

    def execute_model(self, scheduler_output: Any) -> Any:
        self._ended_transfers = getattr(scheduler_output.kv_connector_metadata, "ended", None)
        answer = self._model.answer(scheduler_output)
        if not answer.ids:
            return self._output(answer)
        if self._has_shards:
            # A worker gets one step ahead of the others at most, as its inputs share one buffer.
            self._clock.device.hold_until(self._ready_at())
        end = self._clock.book(scheduler_output, answer)
        self._answer = answer
        self._ready_at = slowest_rank(end) if self._has_shards else lambda: end
        if SAMPLES_SEPARATELY and not self._model.pooling:
            return None
        # In releases that sample in this call, the grammar's bitmask is on the scheduler's output.
        return self.sample_tokens(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        self._model.obey(grammar_output, self._answer)
        pending = PendingOutput(self._output(self._answer), self._ready_at)
        return pending if self._overlapped else pending.get_output()

    def execute_dummy_batch(self) -> None:
        if self._in_lock_step:
            self._clock.book_dummy_batch()

    def take_draft_token_ids(self) -> Any:
        return self._model.propose(self._answer) if self._model.draft_length else None

    def _output(self, answer: BatchResult) -> Any:
        return runner_output(
            answer.ids,
            answer.tokens,
            logprobs=self._model.logprobs(answer),
            pooler_output=answer.vectors,
            kv_connector_output=self._ended_transfers,
        )

    def add_lora(self, lora_request: Any) -> bool:
        path = os.path.join(lora_request.lora_path, simulator.ADAPTER_CONFIG)
        if not os.path.isfile(path):
            raise ValueError(f"No LoRA adapter here: {path} is missing")
        return True

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("embed",) if self._model.pooling else ("generate",)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return self._layers().specs()

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {} if self.model_config.runner_type == "pooling" else self._layers().layer_configs()

    def _layers(self) -> KvLayers:
        groups = [KvGroup("FullAttention")]
        if window := simulator.device_settings().sliding_window:
            groups.append(KvGroup("SlidingWindow", window=window))
        return KvLayers(self.vllm_config, groups)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        return DEFAULT_BLOCKS * self._layers().page_bytes

    def compile_or_warm_up_model(self) -> Any:
        times = getattr(worker_base, "CompilationTimes", None)
        return times(0.0, 0.0) if times else 0.0

    def shutdown(self) -> None:
        if hasattr(self, "_clock"):
            self._clock.close()

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    load_model = initialize_from_config = initialize_cache = update_max_model_len = _nothing
    reset_mm_cache = reset_encoder_cache = synchronize_device = _nothing
    get_kv_connector_handshake_metadata = sleep = wake_up = _nothing


def runner_output(ids: list[str], tokens: list[list[int]], **fields: Any) -> Any:
    fields = {"logprobs": None, "prompt_logprobs_dict": {}, "pooler_output": [], **fields}
    if "req_id_to_index" in OUTPUT_FIELDS:
        fields["req_id_to_index"] = {id_: index for index, id_ in enumerate(ids)}
    return outputs.ModelRunnerOutput(req_ids=ids, sampled_token_ids=tokens, **fields)


@functools.cache
def _let_requests_slow_their_grammars() -> None:
    """Delays compilation, as a grammar that is really slow takes a different time everywhere."""

    def slowly(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        time.sleep(orders.of(args[0].sampling_params).grammar_seconds)
        return wrapped(*args, **kwargs)

    for name in ("_create_grammar", "_async_create_grammar"):
        if hasattr(StructuredOutputManager, name):
            wrapt.wrap_function_wrapper(StructuredOutputManager, name, slowly)
