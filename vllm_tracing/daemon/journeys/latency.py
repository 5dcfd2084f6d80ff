"""A request's latencies, as its span, the metrics and the SLO all take them."""

import math
from typing import NamedTuple

from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema.slo import FAILED, FAILED_OUTCOMES, UNCOUNTED_OUTCOMES, Slo


class Latency(NamedTuple):
    """In seconds. None is a time that the request does not have."""

    ttft: float | None
    tpot: float | None
    duration: float


def latency_of(request: RequestSummary) -> Latency:
    duration = (request.end - request.start) / 1e9
    if request.is_beam_search:  # The engine saw single steps, not what the client asked for.
        return Latency(None, None, duration)
    ttft = None if request.first_output is None else (request.first_output - request.start) / 1e9
    time = gaps = 0
    for child in request.children:
        # With streaming input, the time between two tokens can be the client's.
        api_end = None if child.core and child.core.had_turns else child.api_end
        if api_end and api_end.first_output and api_end.output_tokens and api_end.output_tokens > 1:
            time += max(api_end.time - api_end.first_output, 0)
            gaps += api_end.output_tokens - 1
    return Latency(ttft, time / gaps / 1e9 if gaps else None, duration)


def missed_limits(slo: Slo | None, request: RequestSummary | None) -> list[str] | None:
    """Empty if it met the SLO, and None if it is not judged."""
    if slo is None or request is None or request.result.outcome in UNCOUNTED_OUTCOMES:
        return None
    if request.result.outcome in FAILED_OUTCOMES:
        return [FAILED]
    times = [math.nan if time is None else time for time in latency_of(request)]
    return [limit for limit, is_over in slo.exceeded(*times).items() if is_over]
