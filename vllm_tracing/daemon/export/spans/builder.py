"""A finished journey's spans."""

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.model import Attributes, Span
from vllm_tracing.daemon.export.spans.cause_attributes import cause_attributes
from vllm_tracing.daemon.export.spans.core_span import core_spans
from vllm_tracing.daemon.export.spans.request_span import request_span
from vllm_tracing.daemon.export.spans.values import MAX_CORES, links_to
from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import has_random_trace_id


class SpanBuilder:
    def __init__(self) -> None:
        self._name_culprits = settings.NAME_CULPRITS.get()
        self._content_limit = settings.content_limit()

    def build(self, summary: Summary, wall: int) -> list[Span]:
        """`wall` is added to monotonic times. A span that cannot be built costs only itself."""
        spans: list[Span] = []
        request = summary.request
        followed = request.followed if request and len(summary.cores) > 1 else []
        followed_ids = {id(core) for core in followed}
        cores = _within_the_limit(summary.cores, followed)
        if request is not None:
            with guard.guarded("the llm_request span"):
                extra: Attributes = {
                    "vllm.cores.omitted": len(summary.cores) - len(cores) or None,
                }
                spans.append(self._request(summary, request, wall, extra))
        for core in cores:
            with guard.guarded("the llm_core span"):
                spans += core_spans(
                    core,
                    wall,
                    trace_state=request.parent[1] if request and request.parent else "",
                    is_foreign=summary.journey.foreign,
                    is_followed=id(core) in followed_ids,
                    name_culprits=self._name_culprits,
                )
        if request and has_random_trace_id(request.parent):
            spans = [span._replace(random_trace_id=True) for span in spans]
        return spans

    def _request(
        self, summary: Summary, request: RequestSummary, wall: int, extra: Attributes
    ) -> Span:
        causes = summary.causes
        if causes is not None:
            with guard.guarded("the verdict"):
                extra |= cause_attributes(request, causes, name_culprits=self._name_culprits)
        span = request_span(request, summary.journey.call_end, wall, extra, self._content_limit)
        if self._name_culprits and (keys := summary.culprit_keys):
            return span._replace(links=[*links_to(keys), *span.links])
        return span


def _within_the_limit(cores: list[CoreSummary], followed: list[CoreSummary]) -> list[CoreSummary]:
    """Those that the request's phases follow are the last to be left out."""
    if len(cores) <= MAX_CORES:
        return cores
    kept = list(dict.fromkeys(map(id, (*reversed(followed), *cores))))[:MAX_CORES]
    return [core for core in cores if id(core) in kept]
