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
UP = Metric(
    "vllm.tracing.up", "gauge", "{server}", "1 while the server runs, and 0 in its last export."
)

COVERAGE_SPAN = "vllm.tracing.coverage"
REQUEST_LOG_SPAN = "vllm.request_log"
