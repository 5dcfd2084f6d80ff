"""Ranks that wait for each other in every step."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_tracing.simulator.timing import Submission


class Peers:
    """The data-parallel ranks of a mixture of experts, which meet before a forward pass."""

    def __init__(self, parallel_config: Any) -> None:
        self._group = parallel_config.stateless_init_dp_group()

    def meet(self, own: Submission) -> Submission:
        """Waits for every rank, as vLLM's exchange of batch sizes does. The slowest decides."""
        values = torch.tensor(own, dtype=torch.float64)
        torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MAX, self._group)
        return Submission(*values.tolist())


def slowest_rank(own_end: float) -> Callable[[], float]:
    """Tensor-parallel ranks launch a step without waiting, and it ends with the slowest's.

    The function that is returned waits until all have launched it, and gives that end.
    """
    from vllm.distributed import get_tp_group

    end, group = torch.tensor([own_end], dtype=torch.float64), get_tp_group().cpu_group
    work = torch.distributed.all_reduce(end, torch.distributed.ReduceOp.MAX, group, async_op=True)

    def wait() -> float:
        work.wait()
        return float(end.item())

    return wait
