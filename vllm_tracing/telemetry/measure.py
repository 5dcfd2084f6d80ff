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
    request_key = request.request_key
    exemplar = (
        (request_key[TRACE_ID], request_key[REQUEST_SPAN_ID], request.end + wall) if kept else None
    )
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
    for child in request.children:
        api_end = None if child.core and child.core.had_turns else child.api_end
        if api_end and api_end.first_output and api_end.output_tokens and api_end.output_tokens > 1:
            time += max(api_end.time - api_end.first_output, 0)
            gaps += api_end.output_tokens - 1
    if gaps:
        metrics.record(names.TIME_PER_OUTPUT_TOKEN, labels, time / gaps / 1e9, exemplar)


def _core(metrics: Instruments, core: CoreSummary, name: str | None) -> None:
    core_request = core.child.core
    if core_request is None:
        return
    name = name or (core_request.engine.about.model if core_request.engine.about else None)
    model = (name,)
    for phase in core.phases:
        if phase.waits:
            for reason, time in phase.waits.items():
                metrics.add(names.WAIT_TIME, (name, reason), time / 1e9)
    stall = core_request.stall
    metrics.add(names.PREEMPTIONS, model, core_request.preemptions)
    metrics.add(names.RECOMPUTED_TOKENS, model, core_request.recomputed or 0)
    metrics.add(names.STALL_TIME, model, (stall and stall.lost or 0) / 1e9)
    metrics.add(names.STALLED_REQUESTS, model, int(bool(stall and stall.culprit)))
