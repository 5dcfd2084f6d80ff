"""Decides whether an engine or an event loop stands still, and since when."""

from dataclasses import dataclass

from vllm_tracing.daemon.journeys.batches import unfinished_plans, work_of
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import SECOND
from vllm_tracing.schema.records import Pulse

# The step model's estimate of a rare, long step is rough.
_TIMES_THE_EXPECTED = 2


@dataclass(slots=True)
class Answers:
    """How one process has been answering probes."""

    pulse: Pulse | None = None
    silent_since: int | None = None  # When the oldest unanswered probe was sent.
    probed_at: int = 0


def loop_stuck_since(answers: Answers) -> int | None:
    pulse = answers.pulse
    if pulse is None or not pulse.serves_http:
        return None
    return pulse.loop_stuck_since or answers.silent_since


def step_stuck_since(engine: EngineLog) -> int | None:
    """None if the engine has nothing to run, or may not run it."""
    plan = engine.last_plan
    if plan is None or is_paused(engine):
        return None
    if engine.pending_steps:
        return engine.in_step_since
    # The plan of the step that hangs may never have left its process.
    if plan.batch and engine.running and engine.last_step:
        return engine.last_step.end
    return None


def is_paused(engine: EngineLog) -> bool:
    plan = engine.last_plan
    return plan is not None and plan.wait_reason == "paused" and not plan.batch


def expected_seconds(engine: EngineLog) -> float | None:
    """Of all unfinished steps, since a core may report none until it has run them all."""
    engine.history.flush()
    model, plans = engine.history.model, unfinished_plans(engine)
    if not (model.steps and plans):
        return None
    return sum(model.expect(work_of(engine, plan), 0).seconds for plan in plans)


def is_expected(engine: EngineLog, elapsed: int) -> bool:
    expected, seconds = expected_seconds(engine), elapsed / SECOND
    if expected is None:
        return False
    works = [work_of(engine, plan) for plan in unfinished_plans(engine)]
    is_slow = all(engine.history.model.expect(work, seconds).is_slow for work in works)
    return not is_slow or seconds < _TIMES_THE_EXPECTED * expected
