"""A finished request's counts and latencies, as metrics."""

from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.journeys.summary import Summary
from vllm_tracing.schema import names
from vllm_tracing.schema.request import Request


def measure_request(
    metrics: Instruments, request: Request, summary: Summary, tenant: str | None, kept: bool
) -> None:
    model, outcome = summary.model, request.outcome
    labels = (request.operation, "vllm", model, tenant)
    exemplar = (request.trace_id, request.span_id, request.end_ns) if kept else None
    succeeded = outcome == "success"
    error = None if succeeded else outcome
    metrics.record(names.REQUEST_DURATION, (*labels, error), request.seconds, exemplar)
    metrics.add(names.REQUESTS, (request.operation, model, outcome), 1)
    metrics.add_each(names.PHASE_TIME, (model,), request.times)
    for counter, tokens in (
        (names.INPUT_TOKENS, request.input_tokens),
        (names.OUTPUT_TOKENS, request.output_tokens),
        (names.CACHED_TOKENS, request.cached_tokens),
    ):
        if tokens is not None:
            metrics.add(counter, (model, tenant), tokens)
    if (call := summary.journey.call_end) and (stream := call.stream):
        gap = stream.gap_end - stream.gap_start - stream.client_wait_in_gap
        metrics.record(names.LONGEST_GAP, (model,), max(gap, 0) / 1e9, exemplar)
    if succeeded and request.first_chunk is not None:
        metrics.record(names.TIME_TO_FIRST_CHUNK, (model,), request.first_chunk, exemplar)
    if request.held is not None:
        metrics.add(names.HELD_STREAMS, (model, request.held.by), 1)
    if error is None and request.output_tokens:
        if request.first_token is not None:
            metrics.record(names.TIME_TO_FIRST_TOKEN, labels, request.first_token, exemplar)
        if request.tpot is not None:
            metrics.record(names.TIME_PER_OUTPUT_TOKEN, labels, request.tpot, exemplar)
