"""A finished journey's contribution to the metrics. No label comes from client text."""

from vllm_tracing import names
from vllm_tracing.journeys.summary import CoreSummary, RequestSummary, Summary
from vllm_tracing.otlp.instruments import Instruments
from vllm_tracing.records import REQUEST_SPAN_ID, TRACE_ID


def measure(metrics: Instruments, summary: Summary, wall: int, *, kept: bool) -> None:
    if summary.request is not None:
        _request(metrics, summary.request, wall, kept)
    for core in summary.cores:
        _core(metrics, core, summary.request.model if summary.request else None)


def _request(metrics: Instruments, request: RequestSummary, wall: int, kept: bool) -> None:
    model, outcome = (request.model,), request.verdict.outcome
    labels = (request.operation, "vllm", request.model)
    prefix = request.prefix
    exemplar = (prefix[TRACE_ID], prefix[REQUEST_SPAN_ID], request.end + wall) if kept else None
    error = None if outcome == "success" else outcome
    duration = (request.end - request.start) / 1e9
    metrics.record(names.REQUEST_DURATION, (*labels, error), duration, exemplar)
    metrics.add(names.REQUESTS, (request.operation, request.model, outcome), 1)
    for part, time in request.parts.items():
        metrics.add(names.PHASE_TIME, (request.model, part), time / 1e9)
    counters = names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHED_TOKENS
    for counter, tokens in zip(counters, request.usage, strict=True):
        if tokens is not None:
            metrics.add(counter, model, tokens)
    if outcome != "success" or request.is_beam_search or not request.usage.output:
        return
    if request.first_output is not None:
        first = (request.first_output - request.start) / 1e9
        metrics.record(names.TIME_TO_FIRST_TOKEN, labels, first, exemplar)
    time = gaps = 0
    for leg in request.legs:
        front = None if leg.core and leg.core.had_turns else leg.front
        if front and front.first_output and front.output_tokens and front.output_tokens > 1:
            time += max(front.time - front.first_output, 0)
            gaps += front.output_tokens - 1
    if gaps:
        metrics.record(names.TIME_PER_OUTPUT_TOKEN, labels, time / gaps / 1e9, exemplar)


def _core(metrics: Instruments, core: CoreSummary, name: str | None) -> None:
    story = core.leg.core
    if story is None:
        return
    name = name or (story.engine.about.model if story.engine.about else None)
    model = (name,)
    for phase in core.phases:
        if phase.waits:
            for reason, time in phase.waits.items():
                metrics.add(names.WAIT_TIME, (name, reason), time / 1e9)
    stall = story.stall
    metrics.add(names.PREEMPTIONS, model, story.preemptions)
    metrics.add(names.RECOMPUTED_TOKENS, model, story.recomputed or 0)
    metrics.add(names.STALL_TIME, model, (stall and stall.lost or 0) / 1e9)
    metrics.add(names.STALLED_REQUESTS, model, int(bool(stall and stall.culprit)))
