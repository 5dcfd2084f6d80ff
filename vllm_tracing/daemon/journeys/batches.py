"""Who is in an engine's unfinished steps, as far as its records have come."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.schema.records import Plan


class Batches(NamedTuple):
    plans: Sequence[Plan]
    members: Sequence[CoreRequest]  # The newest first.
    joined: Sequence[CoreRequest]  # Those members that were admitted in one of these steps.
    running: int
    waiting: int
    kv_usage: float | None

    @property
    def size(self) -> int:
        """Untraced requests count too."""
        return max([len(self.members), *(plan.batch for plan in self.plans)])

    @property
    def prefill_tokens(self) -> int:
        return sum(tokens for plan in self.plans for _, _, tokens, _ in plan.chunks)

    @property
    def decode_tokens(self) -> int:
        return max(sum(plan.tokens or 0 for plan in self.plans) - self.prefill_tokens, 0)


def running_requests(engine: EngineLog) -> dict[int, CoreRequest]:
    """By serial. Those that only wait may have been packed away, and are not touched."""
    return {
        serial: request
        for serial, request in engine.core_requests.items()
        if isinstance(request, CoreRequest) and request.engine is engine and request.allocation
    }


def unfinished_plans(engine: EngineLog) -> list[Plan]:
    return [pending.plan for pending in engine.pending_steps.values()]


def batches_of(engine: EngineLog, plans: Sequence[Plan]) -> Batches:
    running = running_requests(engine)
    serials: set[int] = set()
    for plan in plans:
        lane, left = engine.lanes.get(plan.lane), set(plan.left)
        serials.update(plan.joined, [serial for serial, *_ in plan.chunks])
        serials.update(
            serial
            for serial, request in running.items()
            if lane and request.tokens and request.tokens.lane is lane and serial not in left
        )
    members = [running[serial] for serial in serials if serial in running]
    members.sort(key=lambda request: request.scheduled or (0, 0), reverse=True)
    first_step = min((plan.step for plan in plans), default=0)
    joined = [one for one in members if one.scheduled and one.scheduled[0] >= first_step]
    return Batches(plans, members, joined, engine.running, engine.waiting, engine.kv_usage)


def work_of(engine: EngineLog, plan: Plan) -> Work:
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
