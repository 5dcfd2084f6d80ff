"""Where an engine's workers stood during a freeze, and which of them the others waited for."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tracing.schema.records import Pulse

# A thread in one of these waits for other processes.
_COLLECTIVES = ("torch/distributed/", "vllm/distributed/device_communicators/")


class FrozenWorker(NamedTuple):
    pulse: Pulse | None  # None if it did not answer.
    state: str | None  # Of its main thread, by the kernel.

    @property
    def stack(self) -> str:
        """Of its main thread, which runs the steps."""
        return self.pulse.stacks[0] if self.pulse and self.pulse.stacks else ""


def awaited_ranks(workers: Mapping[int, FrozenWorker], *, has_stages: bool) -> list[int]:
    """Those that never came, by the surest sign that sets some apart. Empty if none does."""
    marks = {rank: worker.pulse.marks for rank, worker in workers.items() if worker.pulse}
    signs = [[rank for rank in workers if rank not in marks]]
    # The stages of a pipeline are always in different steps.
    if not has_stages:
        signs.append([rank for rank in marks if marks[rank] < max(marks.values())])
    # Outside a step, the rank that replies to the core may only be waiting for the device.
    if all(count % 2 for count in marks.values()):
        signs.append([r for r in marks if not any(c in workers[r].stack for c in _COLLECTIVES)])
    return next((sorted(ranks) for ranks in signs if 0 < len(ranks) < len(workers)), [])
