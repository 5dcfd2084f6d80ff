"""A server whose workers stall on order, for the tests and for `benchmarks/workers.py`."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Server
from vllm_tracing import simulator

# Each kind of stall, and the cause that it should get.
KINDS = {
    "gc": "slow_step_gc",
    "stop": "slow_step_cpu",
    "compile": "slow_step_compile",
    "tuning": "slow_step_compile",
    "other_compiler": "slow_step_compile",
    "torch_compile": "slow_step_compile",
    "lora": "slow_step_lora",
    "kv_load": "slow_step_kv_transfer",
    "kv_save": "slow_step_kv_transfer",
    "rebalance": "slow_step_rebalance",
    "sleep": "slow_step_rank",
}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}  # Divisible among the ranks.
RANK = "vllm.slow_step.rank"
_SLOW = "vllm.cause.time.slow_step_"


class StallingServer(Server):
    def __init__(self, directory, ranks, *args, env=None, step_ms=20):
        super().__init__(
            directory,
            f"--tensor-parallel-size={ranks}",
            f"--distributed-executor-backend={'mp' if ranks > 1 else 'uni'}",
            f"--hf-overrides={json.dumps(HEADS)}",
            "--worker-cls=tests.workers.stalling_worker.StallingWorker",
            "--enable-lora",
            *simulator.CONNECTOR_ARGS,
            *args,
            env={
                "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Spawning imports vLLM for each rank.
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
                "TRITON_CACHE_DIR": directory / "triton",
                **(env or {}),
            },
            step_ms=step_ms,
        )

    def warm_up(self):
        """So that the step model has learned."""
        with ThreadPoolExecutor(4) as pool:
            for reply in pool.map(lambda n: self.generate(20 + 15 * (n % 5)), range(12)):
                self.trace(reply)

    def generate(self, tokens, **fields):
        return self.complete("Hello", max_tokens=tokens, ignore_eos=True, **fields)

    def stall(self, kind, seconds, rank=None, *, tokens=20, after=8, steps=1, **fields):
        """A request in whose steps a rank stalls; with no rank, all of them do."""
        order = {"stall": kind, "seconds": seconds, "after": after, "steps": steps}
        order |= {} if rank is None else {"rank": rank}
        return self.generate(tokens, vllm_xargs=order, **fields)

    def stalled_for(self, name):
        """By the clock of the worker that stalled longest for the request or adapter."""
        lines = map(json.loads, (self.directory / "stalls.jsonl").read_text().splitlines())
        return max(line["end"] - line["start"] for line in lines if name in line["request"])


def slow_steps(attributes):
    """A request's seconds in slow steps, by cause, the largest first."""
    times = {n.rpartition(".")[2]: s for n, s in attributes.items() if n.startswith(_SLOW)}
    return dict(sorted(times.items(), key=lambda item: -item[1]))
