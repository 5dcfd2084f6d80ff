"""The names that are about the tracer itself."""

from vllm_tracing.schema.names.metric import Metric

SPANS_SENT = Metric(
    "vllm.tracing.spans.sent",
    "counter",
    "{span}",
    "Spans delivered. The sink is `otlp` or `file`.",
    ("vllm.tracing.sink",),
)
SPANS_DROPPED = Metric(
    "vllm.tracing.spans.dropped",
    "counter",
    "{span}",
    "Spans given up. The sink is `otlp`, `file`, or `overload` for spans shed before either. "
    "The reason is `queue_full`, `refused`, `encoding`, `closed`, `processor` or `overload`.",
    ("vllm.tracing.sink", "vllm.tracing.drop.reason"),
)
TRACES_OVER_LIMIT = Metric(
    "vllm.tracing.traces.over_limit",
    "counter",
    "{trace}",
    "Traces that qualified to be kept beyond the ratio, but were over `TRACE_VLLM_KEEP_RATE`.",
    ("vllm.kept_for",),
)
RECORDS_DROPPED = Metric(
    "vllm.tracing.records.dropped",
    "counter",
    "{record}",
    "Records that no export process took, and one for each request that a killed one held.",
)
GUARD_FAILURES = Metric(
    "vllm.tracing.guard.failures", "counter", "{failure}", "Faults that the error guard caught."
)
OPEN_JOURNEYS = Metric("vllm.tracing.journeys.open", "gauge", "{request}", "Requests in flight.")

# Only in trace files and dumps. One with no length begins each file and marks each change; one
# with a length counts what is missing from that period.
COVERAGE_SPAN = "vllm.tracing.coverage"
COVERAGE_ATTRIBUTES = {
    "vllm.coverage.sampler": "The sampler in force; `recorder` in a dump.",
    "vllm.coverage.ratio": "The share of requests that it samples. Absent for a plug-in.",
    "vllm.coverage.paused": "True if tracing was paused, so that requests were not even counted.",
    "vllm.coverage.unsampled_requests": "Requests that sampling or their caller left out.",
    "vllm.coverage.shed_requests": "Requests that were shed under overload.",
    "vllm.coverage.dropped_records": "Records that were lost, so traces are partial or missing.",
    "vllm.coverage.dropped_spans": "Spans that could not be written to the file.",
}
