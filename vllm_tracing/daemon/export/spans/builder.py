"""A finished journey's spans."""

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.export.otlp.model import Link, Span, Withheld
from vllm_tracing.daemon.export.spans.core_span import core_of, core_spans
from vllm_tracing.daemon.export.spans.request_span import request_of, request_span
from vllm_tracing.daemon.export.spans.values import MAX_CORES
from vllm_tracing.daemon.export.spans.verdicts import culprit_links, verdict_of
from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema import settings
from vllm_tracing.schema.attributes import to_attributes
from vllm_tracing.schema.core import Core
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict


class Facts(Struct, frozen=True):
    """What a journey's spans and its row in the request log are both made from."""

    request: Request | None
    cores: list[tuple[CoreSummary, Core]]


class SpanBuilder:
    def __init__(self) -> None:
        self._names_culprits = settings.names_culprits()
        self._shields_tenants = settings.shields_tenants()
        self._content_limit = settings.content_limit()

    def facts(self, summary: Summary, wall: int) -> Facts:
        """`wall` is added to monotonic times. A span that cannot be built costs only itself."""
        request, written, cores = summary.request, None, []
        followed = request.followed if request and len(summary.cores) > 1 else []
        followed_ids, is_foreign = {id(core) for core in followed}, summary.journey.foreign
        within = _within_the_limit(summary.cores, followed)
        if request is not None:
            with guard.guarded("the llm_request span"):
                written = request_of(request, summary.journey.call_end, wall, self._content_limit)
                written.cores_omitted = len(summary.cores) - len(within)
                written.slo_missed = summary.slo_missed or None
                written.core_only = summary.journey.has_stand_in
                if summary.causes is not None:
                    with guard.guarded("the verdict"):
                        may_see = self._operator_may_see
                        written.verdict = verdict_of(request, summary.causes, may_see)
        for core in within:
            with guard.guarded("the llm_core span"):
                is_followed = id(core) in followed_ids
                cores.append((core, core_of(core, wall, is_foreign, is_followed)))
        return Facts(written, cores)

    def build(self, summary: Summary, wall: int, facts: Facts | None = None) -> list[Span]:
        spans: list[Span] = []
        facts = facts or self.facts(summary, wall)
        request, written = summary.request, facts.request
        if request is not None and written is not None:
            with guard.guarded("the llm_request span"):
                spans.append(self._request(written, request, summary.causes, wall))
        state = request.parent.trace_state if request and request.parent else ""
        for each, core in facts.cores:
            with guard.guarded("the llm_core span"):
                spans += core_spans(core, each, wall, state, is_foreign=summary.journey.foreign)
        if request and request.parent and request.parent.has_random_trace_id:
            spans = [replace(span, random_trace_id=True) for span in spans]
        return spans

    def _request(
        self, written: Request, request: RequestSummary, causes: Causes | None, wall: int
    ) -> Span:
        if causes is None or (verdict := written.verdict) is None:
            return request_span(written, request, wall)
        with guard.guarded("the verdict"):
            links, withheld = culprit_links(request, causes, self._operator_may_see), None
            if self._shields_tenants and request.parent and (verdict.text or links):
                withheld = _withheld_from_caller(request, causes, verdict, links)
            return request_span(written, request, wall, links=links, withheld=withheld)
        # A fault above must not let a name through.
        return request_span(replace(written, verdict=None), request, wall)

    def _operator_may_see(self, tenant: str | None) -> bool:
        return self._names_culprits


def _withheld_from_caller(
    request: RequestSummary, causes: Causes, verdict: Verdict, links: list[Link]
) -> Withheld:
    """A back end may route a trace to the caller who began it, who is only one of the tenants."""

    def is_own(tenant: str | None) -> bool:
        return tenant is not None and tenant == request.tenant

    shown = to_attributes(verdict_of(request, causes, is_own))
    allowed = culprit_links(request, causes, is_own)
    return Withheld(
        {
            name: shown.get(name)
            for name, v in to_attributes(verdict).items()
            if shown.get(name) != v
        },
        [link for link in links if link not in allowed],
    )


def _within_the_limit(cores: list[CoreSummary], followed: list[CoreSummary]) -> list[CoreSummary]:
    """Those that the request's phases follow are the last to be left out."""
    if len(cores) <= MAX_CORES:
        return cores
    kept = list(dict.fromkeys(map(id, (*reversed(followed), *cores))))[:MAX_CORES]
    return [core for core in cores if id(core) in kept]
