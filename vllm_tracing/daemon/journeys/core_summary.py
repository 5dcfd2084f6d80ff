"""An engine request whose records are in, worked out into what `llm_core` will say."""

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.journey import EngineRequest
from vllm_tracing.daemon.journeys.outcome import Conclusion
from vllm_tracing.schema.core import Milestone
from vllm_tracing.schema.endings import Ending


class TimedPhase(Struct, frozen=True):
    name: str
    start: int
    end: int
    waits: dict[str, int] | None
    merged: int = 1  # More than 1 for the sum of several, which has no true place in time.
    first_step: int | None = None  # Until then it was planned, and waited for the step before.


class CoreSummary(Struct):
    child: EngineRequest
    start: int
    end: int
    phases: list[TimedPhase]  # They fill start to end exactly, or there are none.
    milestones: list[Milestone]
    result: Conclusion
    partial: bool
    longest_gap: int | None = None
    other_engine_had_room: float | None = None  # Filled in with the request's verdict.


def never_ran(child: EngineRequest) -> bool:
    """vLLM refused it after the hand-off, and before the scheduler."""
    if child.core is not None or child.api_end is None or child.api_end.first_output is not None:
        return False
    ending = child.api_end.ending
    return (ending is not None and ending.is_refusal) or child.api_end.error_type == "engine_paused"


def _ended_naturally(child: EngineRequest) -> bool:
    return bool(child.api_end and child.api_end.ending and child.api_end.ending.is_natural)


def _finish_status(child: EngineRequest, result: Conclusion, in_core: Ending | None) -> str | None:
    if child.api_end and child.api_end.ending and _ended_naturally(child):
        return child.api_end.ending.finish_status  # Only the API side knows of a stop string.
    if in_core is not None and in_core.is_natural:
        return in_core.finish_status
    if in_core is Ending.ERROR and result.ending is not Ending.SHUTDOWN:
        return in_core.finish_status
    return None if result.ending is None or result.succeeded else result.ending.finish_status


def recorded_core(
    child: EngineRequest, core_request: CoreRequest, result: Conclusion
) -> CoreSummary:
    assert core_request.end is not None
    api_end, queued_at = child.api_end, core_request.queued.time
    start = min(child.handoff.time, queued_at) if child.handoff else queued_at
    end = max(
        core_request.end.at[1], core_request.phases.all[-1].start, core_request.milestones[-1].time
    )
    tokens = core_request.decode_done
    if api_end is not None and api_end.output_tokens is not None:
        # After a stop string the core runs on a little; those tokens are in no response.
        if tokens is None or _ended_naturally(child) or api_end.output_tokens > tokens:
            tokens = api_end.output_tokens
    answered = bool(tokens) or (api_end is not None and api_end.first_output is not None)
    contradicted = (tokens and core_request.first_token is None) or (
        answered and not core_request.scheduled
    )
    phases = []
    if (
        core_request.followed
        and not contradicted
        and not (core_request.partial and core_request.preemptions)
    ):
        starts = [start, *(phase.start for phase in core_request.phases.all[1:]), end]
        phases = [
            TimedPhase(
                phase.name,
                starts[n],
                starts[n + 1],
                _copy(phase.waits),
                phase.count,
                phase.first_step,
            )
            for n, phase in enumerate(core_request.phases.all)
        ]
        _add_input_queue_wait(phases[0].waits, start, queued_at, core_request.busy_on_arrival)
    unsure_of_prefill = contradicted or (core_request.partial and not core_request.first_token)
    finished = Milestone(
        "FINISHED",
        end,
        step=core_request.end.at[0] if core_request.end.ending else None,
        phase=core_request.phase if phases else None,
        prefill_done=None if unsure_of_prefill else core_request.prefill_done,
        prefill_total=core_request.prefill_total,
        decode_done=tokens,
        preemptions=core_request.preemptions if core_request.followed else None,
        finish_status=_finish_status(child, result, core_request.end.ending),
    )
    partial = core_request.partial or not phases or core_request.end.ending is None
    milestones = [*core_request.milestones, finished]
    if not core_request.followed:
        milestones = [replace(milestone, step=None) for milestone in milestones]
    longest_gap = core_request.tokens.longest_gap if core_request.tokens else None
    return CoreSummary(child, start, end, phases, milestones, result, partial, longest_gap)


def _copy(waits: dict[str, int] | None) -> dict[str, int] | None:
    return None if waits is None else dict(waits)


def _add_input_queue_wait(
    waits: dict[str, int] | None, start: int, queued_at: int, busy: tuple[int, int]
) -> None:
    """The core reads its input only between steps."""
    if waits is not None:
        behind_step = max(min(queued_at, busy[1]) - max(start, busy[0]), 0)
        rest = queued_at - start - behind_step
        for reason, time in (("running_step", behind_step), ("unknown", rest)):
            if time:
                waits[reason] = waits.get(reason, 0) + time


def unrecorded_core(
    child: EngineRequest, result: Conclusion, in_step_since: int | None
) -> CoreSummary:
    """The core died or froze before it reported this one, or its records were lost."""
    assert child.api_end is not None
    handoff = child.api_end.start
    end = max(child.api_end.time, handoff.time)
    finished = Milestone(
        "FINISHED",
        end,
        prefill_total=handoff.prompt_tokens,
        decode_done=child.api_end.output_tokens,
        finish_status=_finish_status(child, result, None),
    )
    phases = []
    if in_step_since and in_step_since <= handoff.time and child.api_end.first_output is None:
        # The core reads its input between steps, and has finished none since this came.
        phases = [TimedPhase("queue", handoff.time, end, {"running_step": end - handoff.time})]
        finished.phase, finished.prefill_done, finished.preemptions = "queue", 0, 0
    return CoreSummary(child, handoff.time, end, phases, [finished], result, partial=True)
