"""A finished request's counts and latencies, as metrics."""

from msgspec.structs import astuple

from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.journeys.latency import latency_of
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema import names
from vllm_tracing.schema.records import REQUEST_SPAN_ID, TRACE_ID


def measure_request(
    metrics: Instruments, request: RequestSummary, tenant: str | None, wall: int, kept: bool
) -> None:
    model, outcome = (request.model,), request.result.outcome
    labels = (request.operation, "vllm", request.model, tenant)
    request_key = request.request_key
    exemplar = (
        (request_key[TRACE_ID], request_key[REQUEST_SPAN_ID], request.end + wall) if kept else None
    )
    error = None if request.result.succeeded else outcome
    ttft, tpot, duration = latency_of(request)
    metrics.record(names.REQUEST_DURATION, (*labels, error), duration, exemplar)
    metrics.add(names.REQUESTS, (request.operation, request.model, outcome), 1)
    metrics.add_each(names.PHASE_TIME, model, request.parts, 1e9)
    counters = names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHED_TOKENS
    for counter, tokens in zip(counters, astuple(request.usage), strict=False):
        if tokens is not None:
            metrics.add(counter, (request.model, tenant), tokens)
    if (stream := request.stream) is not None:
        gap = stream.gap_end - stream.gap_start - stream.client_wait_in_gap
        metrics.record(names.LONGEST_GAP, model, max(gap, 0) / 1e9, exemplar)
        if request.result.succeeded:
            first = (stream.first_content - request.start) / 1e9
            metrics.record(names.TIME_TO_FIRST_CHUNK, model, first, exemplar)
    if request.held is not None:
        metrics.add(names.HELD_STREAMS, (request.model, request.held.by), 1)
    if error is None and request.usage.output:
        if ttft is not None:
            metrics.record(names.TIME_TO_FIRST_TOKEN, labels, ttft, exemplar)
        if tpot is not None:
            metrics.record(names.TIME_PER_OUTPUT_TOKEN, labels, tpot, exemplar)
