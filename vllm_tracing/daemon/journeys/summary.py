"""A journey whose records are in, worked out into what its spans and metrics will say."""

from msgspec import Struct

from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.journeys.cause_summary import culprits_of, find_causes
from vllm_tracing.daemon.journeys.core_summary import (
    CoreSummary,
    never_ran,
    recorded_core,
    unrecorded_core,
)
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.latency import missed_limits
from vllm_tracing.daemon.journeys.outcome import judge, judge_child
from vllm_tracing.daemon.journeys.request_summary import RequestSummary, summarize_request
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import REQUEST_SPAN_ID
from vllm_tracing.schema.slo import Slo


class Summary(Struct):
    journey: Journey
    request: RequestSummary | None
    cores: list[CoreSummary]
    causes: Causes | None  # None if there is no llm_request.
    slo_missed: list[str] | None  # None if it is not judged.

    @property
    def linked(self) -> dict[str, str]:
        """For each span that `llm_request` links to, by id, the key of that request."""
        if self.request is None or self.causes is None:
            return {}
        return {key[REQUEST_SPAN_ID]: key for key, _ in culprits_of(self.request, self.causes)}


def summarize(journey: Journey, slo: Slo | None = None) -> Summary:
    return add_causes(outline(journey, slo))


def add_causes(summary: Summary) -> Summary:
    summary.causes = find_causes(summary.journey, summary.request)
    return summary


def outline(journey: Journey, slo: Slo | None) -> Summary:
    """All but its causes."""
    children = list(journey.children.values())
    results = [judge_child(child, journey.stopped) for child in children]
    overall = judge(journey, results)
    cores = []
    for child, result in zip(children, results, strict=True):
        # vLLM cancels the rest of a request that fails or is refused; name the real cause.
        if result.ending is Ending.CLIENT_DISCONNECT:
            result = overall
        if child.core is not None:
            cores.append(recorded_core(child, child.core, result))
        elif child.api_end is not None and not journey.remote_cores and not never_ran(child):
            cores.append(unrecorded_core(child, result, journey.cores_in_step_since))
    has_request = not journey.only_cores and (journey.call or journey.first)
    request = summarize_request(journey, overall, cores) if has_request else None
    return Summary(journey, request, cores, None, missed_limits(slo, request))
