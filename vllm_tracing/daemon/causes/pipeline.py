"""Pipeline parallelism: several steps are under way at once, and only their ends are seen.

The step model needs the time that a step takes through all stages, which follows from its work.
The ledger needs the time from one end to the next, which is what the running requests go through.
"""

from collections import deque

from msgspec.structs import replace

from vllm_tracing.daemon.causes.finished_step import FinishedStep, RankBatch
from vllm_tracing.daemon.causes.step_timing import StepTiming

# A step had queued behind the one before if it ended less than a stage's time after it. As ends are
# seen late, it must be this share of that time, unless that batch was larger by this factor.
_QUEUED, _LARGER = 0.2, 1.1
# Roughly, and in tokens: what an empty step costs, and one token of context.
_EMPTY_STEP, _CONTEXT = 256, 1 / 400


class Pipeline:
    """Takes its S stages to be equal. A step with x in each of them then has

    start = max(its plan, the first stage is free, the end of the step S before it)
    end   = max(start + S x, the end of the step before + x)
    """

    def __init__(self, stages: int) -> None:
        self._stages, self._first_stage_free = stages, 0
        self._ends = deque([0] * stages, maxlen=stages)
        self._batches: deque[RankBatch] = deque(maxlen=stages - 1)

    def latency(self, step: FinishedStep) -> int:
        """S x, in nanoseconds. Call it for each step in turn, which also gets its `rotation`."""
        start = step.start
        follows_larger = any(_size(one) > _LARGER * _size(step.batch) for one in self._batches)
        if step.overlaps:
            free = self._ends[0]
            # Behind decoding both are the same moment, and the later of two guesses would be late.
            if follows_larger or any(one.prefills for one in self._batches):
                free = max(free, self._first_stage_free)
            start = min(max(step.submitted, free), start)
        in_a_stage, gap = (step.end - start) // self._stages, step.end - step.start
        if gap < (in_a_stage if follows_larger else _QUEUED * in_a_stage):
            in_a_stage = gap
        step.rotation = [batch.decoding for batch in self._batches]
        self._batches.append(step.batch)
        self._first_stage_free = start + in_a_stage
        self._ends.append(step.end)
        return max(self._stages * in_a_stage, gap)


def _size(batch: RankBatch) -> float:
    return _EMPTY_STEP + batch.work.tokens + _CONTEXT * batch.work.context


def between_ends(timing: StepTiming, step: FinishedStep) -> StepTiming:
    """The part of a step's timing that fell after the end of the step before."""
    part = (step.end - step.start) / (timing.end - timing.start)
    excess, regained = (
        seconds and seconds.scaled(part) for seconds in (timing.excess, timing.regained)
    )
    seconds = part * timing.seconds
    return replace(timing, start=step.start, seconds=seconds, excess=excess, regained=regained)
