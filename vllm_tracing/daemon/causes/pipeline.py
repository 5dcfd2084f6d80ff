"""Pipeline parallelism: several steps are under way at once, and only their ends are seen.

The step model needs the time that a step takes through all stages, which follows from its work.
The ledger needs the time from one end to the next, which is what the running requests go through.
"""

from collections import deque

from vllm_tracing.daemon.causes.finished_step import FinishedStep
from vllm_tracing.daemon.causes.step_timing import StepTiming

# With less than this share of a stage's time since the last end, a step had queued behind that one.
_QUEUED = 0.6


class Pipeline:
    """Takes its S stages to be equal. A step with x in each of them then has

    start = max(its plan, the first stage is free, the end of the step S before it)
    end   = max(start + S x, the end of the step before + x)
    """

    def __init__(self, stages: int) -> None:
        self._stages, self._first_stage_free = stages, 0
        self._ends = deque([0] * stages, maxlen=stages)

    def latency(self, step: FinishedStep) -> int:
        """S x, in nanoseconds. Call it for each step in turn."""
        start = step.start
        if step.overlaps:
            start = min(max(step.submitted, self._first_stage_free, self._ends[0]), start)
        in_a_stage, gap = (step.end - start) // self._stages, step.end - step.start
        if gap < _QUEUED * in_a_stage:
            in_a_stage = gap
        self._first_stage_free = start + in_a_stage
        self._ends.append(step.end)
        return max(self._stages * in_a_stage, gap)


def between_ends(timing: StepTiming, step: FinishedStep) -> StepTiming:
    """The part of a step's timing that fell after the end of the step before."""
    part = (step.end - step.start) / (timing.end - timing.start)
    excess, regained = (
        seconds and seconds.scaled(part) for seconds in (timing.excess, timing.regained)
    )
    seconds = part * timing.seconds
    return timing._replace(start=step.start, seconds=seconds, excess=excess, regained=regained)
