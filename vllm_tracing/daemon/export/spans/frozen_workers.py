"""Where an engine's workers stood during a freeze, and which of them the others waited for."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tracing.schema.records import Pulse

# A thread in one of these waits for other processes.
_COLLECTIVES = ("torch/distributed/", "vllm/distributed/device_communicators/")


class FrozenWorker(NamedTuple):
    stage: int  # Of the pipeline.
    pulse: Pulse | None  # None if it did not answer.
    state: str | None  # Of its main thread, by the kernel.

    @property
    def stack(self) -> str:
        """Of its main thread, which runs the steps."""
        return self.pulse.stacks[0] if self.pulse and self.pulse.stacks else ""


def awaited_ranks(workers: Mapping[int, FrozenWorker]) -> list[int]:
    """Those that never came, by the surest sign that sets some apart. Empty if none does."""
    marks = {rank: worker.pulse.marks for rank, worker in workers.items() if worker.pulse}
    silent = [rank for rank in workers if rank not in marks]
    waiting = [rank for rank in marks if any(c in workers[rank].stack for c in _COLLECTIVES)]
    stopped = [rank for rank in silent if (workers[rank].state or "").startswith("stopped")]
    # A rank may be silent because it waits with the GIL held.
    if len(waiting) < len(marks) <= len(silent):
        silent = []
    # The stages of a pipeline are always in different steps.
    behind = [
        rank
        for rank in marks
        if any(marks[r] > marks[rank] and workers[r].stage == workers[rank].stage for r in marks)
    ]
    # Outside a step, a rank may only be waiting for the device or for the core.
    elsewhere = [rank for rank in marks if marks[rank] % 2 and rank not in waiting]
    signs = [stopped, silent, behind, elsewhere if waiting else []]
    return next((sorted(ranks) for ranks in signs if 0 < len(ranks) < len(workers)), [])
