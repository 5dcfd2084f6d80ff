"""The API side's records for a request that has no API side, made from what its core saw."""

from msgspec.structs import replace

from vllm_tracing.daemon.journeys.core import CoreRequest
from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.schema.records import ApiEnd, Handoff

# A core that has run no step for this long is waiting for input, and reads it at once.
_IDLE = 50_000_000


def handoff_on(engine: EngineLog, noted: Handoff) -> Handoff:
    """The core reads its input before each plan, so the request came after the last of those."""
    arrival, time = noted.arrival or noted.time, noted.time
    _, busy_until = engine.busy_period(time)
    if engine.last_plan and busy_until > max(arrival, time - _IDLE):
        time = min(max(arrival, engine.last_plan.time), time)
    model = engine.about.model if engine.about else None
    return replace(noted, time=time, model=model)


def api_end_of(handoff: Handoff, core: CoreRequest) -> ApiEnd:
    assert core.end is not None
    local, external = core.end.cache_hits or (None, None)
    return ApiEnd(
        start=handoff,
        time=core.end.at[1],
        ending=core.end.ending,
        first_output=core.first_token[1] if core.first_token else None,
        prompt_tokens=core.prefill_total,
        output_tokens=None if handoff.max_tokens is None else core.decode_done,
        cached_tokens=None if local is None else local + (external or 0),
        error_type=core.end.error_type,
    )
