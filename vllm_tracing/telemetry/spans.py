"""A finished journey's spans."""

from vllm_tracing import guard, settings
from vllm_tracing.journeys.summary import Summary
from vllm_tracing.otlp.model import Attributes, Span
from vllm_tracing.telemetry.core_span import core_spans
from vllm_tracing.telemetry.request_span import request_span
from vllm_tracing.telemetry.values import MAX_CORES


class SpanBuilder:
    def __init__(self) -> None:
        self._name_culprits = settings.NAME_CULPRITS.get()
        self._content_limit = settings.content_limit()

    def build(self, summary: Summary, wall: int, kept_for: str | None = None) -> list[Span]:
        """`wall` is added to monotonic times. A span that cannot be built costs only itself."""
        spans: list[Span] = []
        request, cores = summary.request, summary.cores
        state = request.parent[1] if request and request.parent else ""
        if len(cores) > MAX_CORES:
            cores = [*cores[: MAX_CORES - 1], request and request.last_core or cores[-1]]
            cores = list({id(core): core for core in cores}.values())
        if request is not None:
            with guard.guarded("the llm_request span"):
                extra: Attributes = {
                    "vllm.kept_for": kept_for,
                    "vllm.cores.omitted": len(summary.cores) - len(cores) or None,
                }
                spans.append(
                    request_span(
                        request, summary.journey.call_end, wall, extra, self._content_limit
                    )
                )
        for core in cores:
            with guard.guarded("the llm_core span"):
                spans += core_spans(core, wall, state, summary.journey.foreign, self._name_culprits)
        return spans
