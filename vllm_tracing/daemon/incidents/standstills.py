"""Decides whether an engine stands still, and since when."""

from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.incidents.unfinished import unfinished_plans
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.schema.records import Plan

# The step model's estimate of a rare, long step is rough.
_TIMES_THE_EXPECTED = 2


def step_stuck_since(engine: EngineLog) -> int | None:
    """None if the engine has nothing to run."""
    if engine.pending_steps:
        return engine.in_step_since
    # The plan of the step that hangs may never have left its process.
    if engine.last_plan and engine.last_plan.batch and engine.running and engine.last_step:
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
    return sum(model.expect(_work_of(engine, plan), 0).seconds for plan in plans)


def is_expected(engine: EngineLog, seconds: float) -> bool:
    if (expected := expected_seconds(engine)) is None:
        return False
    works = [_work_of(engine, plan) for plan in unfinished_plans(engine)]
    is_slow = all(engine.history.model.expect(work, seconds).is_slow for work in works)
    return not is_slow or seconds < _TIMES_THE_EXPECTED * expected


def _work_of(engine: EngineLog, plan: Plan) -> Work:
    """What the step model needs to know of a step that has not ended."""
    holders = engine.history.holders
    prefills = [(position, tokens) for _, position, tokens, _ in plan.chunks if tokens > 1]
    held = holders.held()
    share = min((plan.batch - len(prefills)) / held.decoders, 1) if held.decoders else 0
    return Work(
        sequences=plan.batch,
        tokens=plan.tokens or plan.batch,
        attention=sum(holders.attention(*prefill) for prefill in prefills),
        context=held.decoder_tokens * share,
        has_prefill=bool(prefills),
    )
