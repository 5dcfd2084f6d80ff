"""One rank of a tensor-parallel engine, as `torchrun` would start it."""

import os

from tests.journeys.scripts.common import ENGINE, describe
from tests.support.report import report
from vllm_tracing.simulator.worker import SimulatedWorker


class RankWorker(SimulatedWorker):
    def init_device(self):
        # The ranks meet in a file, as torch's TCP store would listen on every interface.
        self.distributed_init_method = f"file://{os.environ['TEST_RENDEZVOUS']}"
        self._join_process_groups()
        super().init_device()


if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    llm = LLM(
        **ENGINE,
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=2,
        hf_overrides={"num_attention_heads": 8, "num_key_value_heads": 2},
        worker_cls="tests.deployments.scripts.rank.RankWorker",
        seed=0,
    )
    outputs = llm.generate(["Hello", "Good morning"], SamplingParams(max_tokens=5), use_tqdm=False)
    report(outputs=list(map(describe, outputs)))
