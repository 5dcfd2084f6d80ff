"""Joins the steps of data-parallel ranks that run in lock step.

Their experts are spread over all of them, so they share each forward pass, which lasts as long as
the slowest rank's. A rank with nothing to do runs a dummy batch, and reports no step.
"""

from collections.abc import Sequence

from vllm_tracing.daemon.causes.attribution import slowest
from vllm_tracing.daemon.causes.finished_step import FinishedStep
from vllm_tracing.daemon.causes.step_curve import StepCurve, Work
from vllm_tracing.daemon.causes.step_timing import LOCK_STEP

# A core sends its records four times a second, so its latest steps may not be known yet.
UNKNOWN_YET = 500_000_000

Round = dict[int, FinishedStep]  # By the rank's place in the list.


def shared_work(step: FinishedStep, curve: StepCurve) -> Work:
    """What the step model should learn that the ranks' step took so long for."""
    works = [batch.work for batch in (step.batch, *step.peers)]
    if any(work.has_prefill for work in works):
        return slowest(curve, works)
    # Ranks that only decode are nearly as slow as each other. A curve that chose among them would
    # choose the rank that bears out its own errors.
    return Work._make(map(max, *works))


def join(pending: Sequence[Sequence[FinishedStep]], until: int) -> list[int]:
    """Gives each rank's steps up to `until` their peers. Returns how many of each rank's it did."""
    joined = [0] * len(pending)
    rounds = _rounds(pending)
    for members, following in zip(rounds, [*rounds[1:], {}], strict=False):
        if (ended := min([step.end for step in members.values()])) > until:
            break
        hidden_work = next((s.hidden_work for s in members.values() if s.hidden_work), None)
        # A core that was held up reports its part in this round late, in a round of its own.
        absent = [rank for rank in range(len(pending)) if rank not in members]
        coming = [step for r in absent for step in pending[r][joined[r] : joined[r] + 1]]
        if any(_follows_on(step) and step.start < ended for step in coming):
            hidden_work = hidden_work or LOCK_STEP
        for rank, step in members.items():
            step.peers = [peer.batch for peer in members.values() if peer is not step]
            step.hidden_work = hidden_work
            joined[rank] += 1
            # The ranks launch a batch together, so any rank's prefill makes all of them late.
            if rank in following and following[rank].overlaps:
                large = [one.batch.work.tokens for one in following.values() if one.batch.prefills]
                step.next_prefill_batch = max(large, default=0)
        # A rank that had run dummy batches planned its step while the round before was under way.
        for rank, step in following.items():
            if rank not in members and not _follows_on(step):
                began = min(max(step.start, ended), step.end - 1)
                step.start = step.submitted = step.planned = began
    return joined


def _follows_on(step: FinishedStep) -> bool:
    """Its rank ran no dummy batch since its last step."""
    return step.start < step.planned or step.overlaps


def _rounds(pending: Sequence[Sequence[FinishedStep]]) -> list[Round]:
    """The ranks meet before each pass, so all report one step before any reports the next."""
    ends = [
        (step.end, rank, index)
        for rank, steps in enumerate(pending)
        for index, step in enumerate(steps)
    ]
    rounds: list[Round] = []
    opened = next_opens = 0
    for end, rank, index in sorted(ends):
        step, steps = pending[rank][index], pending[rank]
        is_near = step.start < opened and end - opened < next_opens - end
        if not rounds or rank in rounds[-1] or not is_near:
            rounds.append({})
            opened = end
            next_opens = steps[index + 1].end if index + 1 < len(steps) else 2 * end - step.start
        rounds[-1][rank] = step
    return rounds
