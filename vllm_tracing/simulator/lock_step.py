"""Data-parallel ranks of a mixture of experts, which meet before every forward pass."""

from typing import Any

import torch

from vllm_tracing.simulator.timing import Submission


class Peers:
    def __init__(self, parallel_config: Any) -> None:
        self._group = parallel_config.stateless_init_dp_group()

    def meet(self, own: Submission) -> Submission:
        """Waits for every rank, as vLLM's exchange of batch sizes does. The slowest decides."""
        values = torch.tensor(own, dtype=torch.float64)
        torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MAX, self._group)
        return Submission(*values.tolist())
