"""Works a journey whose records are in out into its summary."""

import math

from vllm_tracing import guard
from vllm_tracing.daemon.causes.disclosure import shown_to
from vllm_tracing.daemon.journeys.call_facts import add_call
from vllm_tracing.daemon.journeys.core_facts import cores_of
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.outcome import judge, judge_child
from vllm_tracing.daemon.journeys.request_facts import add_content, request_of
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.daemon.journeys.verdicts import details_of, find_causes
from vllm_tracing.schema import settings
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.slo import FAILED, FAILED_OUTCOMES, UNCOUNTED_OUTCOMES, Slo


class Summarizer:
    """Its two steps are apart so that a batch of journeys can take each in turn."""

    def __init__(self, slo: Slo | None) -> None:
        self._slo, self._content_limit = slo, settings.content_limit()
        self._names_culprits = settings.names_culprits()
        self._shields_tenants = settings.shields_tenants()

    def outline(self, journey: Journey, wall: int) -> Summary:
        """All but the verdict. A fault in `llm_request` costs the other spans nothing."""
        results = [judge_child(child, journey.stopped) for child in journey.children.values()]
        result, opening = judge(journey, results), journey.opening
        cores = cores_of(journey, results, result, wall)
        key = journey.call.request_key if opening and journey.call else next(iter(journey.children))
        parent = opening.parent if opening else None
        summary = Summary(journey, wall, key, parent, result, cores, cores)
        try:
            summary.request = self._request_of(summary) if opening else None
        except Exception as error:
            guard.failed("the llm_request span", error)
        return summary

    def _request_of(self, summary: Summary) -> Request:
        request, journey = request_of(summary), summary.journey
        if journey.call_end and journey.source:
            add_call(request, summary, journey.call_end, journey.source.loop)
        if self._slo is not None and request.outcome not in UNCOUNTED_OUTCOMES:
            request.slo_missed = _missed_limits(self._slo, request) or None
            summary.counts_for_slo = _is_whole(request)
        if self._content_limit:
            with guard.guarded("content capture"):
                add_content(request, summary, self._content_limit)
        return request

    def add_verdict(self, summary: Summary) -> Summary:
        """Call it once: it closes the journey's usages."""
        try:
            for engine, _ in summary.journey.usages:
                engine.history.flush(summary.journey.last_core_end)
            if summary.request is not None:
                self._add_verdict(summary, summary.request)
        except Exception as error:
            guard.failed("the verdict", error)
        summary.journey.close()
        return summary

    def _add_verdict(self, summary: Summary, request: Request) -> None:
        finding = find_causes(summary, request)
        summary.unusual = finding.unusual
        if summary.hold is None and not finding.is_notable:
            request.verdict = finding.verdict  # There is nothing to say, as for most requests.
            return
        details = details_of(summary)
        verdict, linked = shown_to(finding, details, lambda tenant: self._names_culprits)
        # A back end may route a trace to the caller who began it, who is only one of the tenants.
        if self._shields_tenants and summary.parent:
            own = request.tenant
            summary.for_caller = shown_to(finding, details, lambda it: bool(own) and it == own)
        # Last, so that a fault above lets no name through.
        request.verdict, summary.linked = verdict, linked


def _missed_limits(slo: Slo, request: Request) -> list[str]:
    """What one half of a split request missed by itself, the whole has missed too."""
    if request.outcome in FAILED_OUTCOMES:
        return [FAILED]
    ttft, tpot = (math.nan if t is None else t for t in (request.first_token, request.tpot))
    return [limit for limit, over in slo.exceeded(ttft, tpot, request.seconds).items() if over]


def _is_whole(request: Request) -> bool:
    """A half cannot tell that the whole met the SLO, and two halves would count twice."""
    if request.split_role is not None:
        guard.warn_once(
            "split SLO",
            "This node sees only one half of a split (prefill/decode) request, so those are left "
            "out of vllm.slo.requests. `vllm-tracing explain` on both nodes' files judges them.",
        )
    return request.split_role is None
