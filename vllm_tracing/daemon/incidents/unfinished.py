"""An engine's unfinished steps: who is in them, and how long they should take."""

from collections.abc import Sequence

from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.export.otlp.model import Link
from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.schema import settings
from vllm_tracing.schema.engine import Batch
from vllm_tracing.schema.formatting import count
from vllm_tracing.schema.records import (
    CORE_SPAN_ID,
    DECISION,
    REFUSED_BY_CALLER,
    SAMPLED,
    TRACE_ID,
    Plan,
)

_MOST_NAMED = 128
# The step model's estimate of a rare, long step is rough.
_TIMES_THE_EXPECTED = 2


def plans_of(engine: EngineLog) -> list[Plan]:
    return [pending.plan for pending in engine.pending_steps.values()]


def stuck_since(engine: EngineLog) -> int | None:
    """None if the engine has nothing to run."""
    if engine.pending_steps:
        return engine.in_step_since
    # The plan of the step that hangs may never have left its process.
    if engine.last_plan and engine.last_plan.batch and engine.running and engine.last_step:
        return engine.last_step.end
    return None


def expected_seconds(engine: EngineLog) -> float | None:
    """Of all unfinished steps, since a core may report none until it has run them all."""
    engine.history.flush()
    model, works = engine.history.model, _works(engine)
    return sum(model.expect(work, 0).seconds for work in works) if model.steps and works else None


def is_expected(engine: EngineLog, seconds: float) -> bool:
    if (expected := expected_seconds(engine)) is None:
        return False
    is_slow = all(engine.history.model.expect(work, seconds).is_slow for work in _works(engine))
    return not is_slow or seconds < _TIMES_THE_EXPECTED * expected


def _works(engine: EngineLog) -> list[Work]:
    """What the step model needs to know of each step that has not ended."""
    holders, works = engine.history.holders, []
    held = holders.held()
    for plan in plans_of(engine):
        prefills = [(position, tokens) for _, position, tokens, _ in plan.chunks if tokens > 1]
        share = min((plan.batch - len(prefills)) / held.decoders, 1) if held.decoders else 0
        attention = sum(holders.attention(*prefill) for prefill in prefills)
        context = held.decoder_tokens * share
        works.append(
            Work(plan.batch, plan.tokens or plan.batch, attention, context, bool(prefills))
        )
    return works


class Unfinished:
    """`batch` and `links` go on the span of a freeze or a crash."""

    def __init__(self, engine: EngineLog, plans: Sequence[Plan]) -> None:
        # By serial. Those that only wait may have been packed away, and are not touched.
        self.running = running = {
            serial: request
            for serial, request in engine.core_requests.items()
            if isinstance(request, CoreRequest) and request.engine is engine and request.allocation
        }
        serials: set[int] = set()
        for plan in plans:
            lane, left = engine.lanes.get(plan.lane), set(plan.left)
            serials.update(plan.joined, [serial for serial, *_ in plan.chunks])
            serials.update(
                serial
                for serial, request in running.items()
                if lane and request.tokens.lane is lane and serial not in left
            )
        self.members = members = [running[serial] for serial in serials if serial in running]
        members.sort(key=lambda request: request.scheduled or (0, 0), reverse=True)
        first_step = min((plan.step for plan in plans), default=0)
        self.joined = [one for one in members if one.scheduled and one.scheduled[0] >= first_step]

        keys = [request.queued.join_key for request in _nameable(members)]
        self.links = [Link(k[TRACE_ID], k[CORE_SPAN_ID]) for k in keys if k[DECISION] == SAMPLED]
        self.batch = batch = Batch(
            running=engine.running, waiting=engine.waiting, kv_usage=engine.kv_usage
        )
        if plans:
            batch.steps, batch.joined = [str(plan.step) for plan in plans], len(self.joined)
            # Untraced requests count too.
            batch.size = max(len(members), *(plan.batch for plan in plans))
            batch.prefill_tokens = sum(chunk.tokens for plan in plans for chunk in plan.chunks)
            tokens = sum(plan.tokens or 0 for plan in plans)
            batch.decode_tokens = max(tokens - batch.prefill_tokens, 0)
            batch.request_ids, batch.joined_ids = _ids(members), _ids(self.joined)


def batch_words(batch: Batch) -> str:
    """Such as "in step 7, with 3 requests (1 had just joined) and 512 prefill tokens"."""
    if not batch.steps:
        return f"with {count(batch.running or 0, 'request')} running"
    words = f"in step{'s' * (len(batch.steps) > 1)} {' and '.join(batch.steps)}"
    words += f", with {count(batch.size or 0, 'request')}"
    if batch.joined:
        words += f" ({batch.joined} had just joined)"
    if batch.prefill_tokens:
        words += f" and {count(batch.prefill_tokens, 'prefill token')}"
    return words


def _nameable(requests: Sequence[CoreRequest]) -> list[CoreRequest]:
    allowed = [one for one in requests if one.queued.join_key[DECISION] != REFUSED_BY_CALLER]
    return allowed[:_MOST_NAMED] if settings.names_culprits() else []


def _ids(requests: Sequence[CoreRequest]) -> list[str] | None:
    ids = [request.usage.request_id for request in _nameable(requests)]
    return list(dict.fromkeys(filter(None, ids))) or None
