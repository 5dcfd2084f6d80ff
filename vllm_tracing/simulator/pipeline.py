"""Pipeline parallelism in one process: a single worker keeps the time of every stage.

The core and its scheduler run as they do with a worker for each stage, with as many batches in
flight.
"""

from typing import Any

from vllm.v1.executor.uniproc_executor import UniProcExecutor

# vLLM plans the KV cache from one answer to these calls for each stage.
_ASKED_OF_EACH_STAGE = (
    "get_kv_cache_spec",
    "get_kv_cache_layer_configs",
    "determine_available_memory",
)


class PipelineExecutor(UniProcExecutor):
    supports_pp = True

    @property
    def max_concurrent_batches(self) -> int:
        """Older releases ask the executor. Newer ones work it out from their configuration."""
        return int(self.parallel_config.pipeline_parallel_size)

    def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        answers = super().collective_rpc(method, *args, **kwargs)
        if method in _ASKED_OF_EACH_STAGE:
            return answers * self.parallel_config.pipeline_parallel_size
        return answers
