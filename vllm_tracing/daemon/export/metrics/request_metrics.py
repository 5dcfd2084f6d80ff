"""A finished request's counts and latencies, as metrics."""

from msgspec.structs import astuple

from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema import names
from vllm_tracing.schema.records import REQUEST_SPAN_ID, TRACE_ID


def measure_request(metrics: Instruments, request: RequestSummary, wall: int, kept: bool) -> None:
    model, outcome = (request.model,), request.result.outcome
    labels = (request.operation, "vllm", request.model)
    request_key = request.request_key
    exemplar = (
        (request_key[TRACE_ID], request_key[REQUEST_SPAN_ID], request.end + wall) if kept else None
    )
    error = None if request.result.succeeded else outcome
    duration = (request.end - request.start) / 1e9
    metrics.record(names.REQUEST_DURATION, (*labels, error), duration, exemplar)
    metrics.add(names.REQUESTS, (request.operation, request.model, outcome), 1)
    metrics.add_each(names.PHASE_TIME, model, request.parts, 1e9)
    counters = names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHED_TOKENS
    for counter, tokens in zip(counters, astuple(request.usage), strict=False):
        if tokens is not None:
            metrics.add(counter, model, tokens)
    if (stream := request.stream) is not None:
        gap = stream.gap_end - stream.gap_start - stream.client_wait_in_gap
        metrics.record(names.LONGEST_GAP, model, max(gap, 0) / 1e9, exemplar)
        if request.result.succeeded:
            first = (stream.first_content - request.start) / 1e9
            metrics.record(names.TIME_TO_FIRST_CHUNK, model, first, exemplar)
    if request.held is not None:
        metrics.add(names.HELD_STREAMS, (request.model, request.held.by), 1)
    if not request.result.succeeded or request.is_beam_search or not request.usage.output:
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
