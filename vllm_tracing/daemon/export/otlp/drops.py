"""Why a destination lost spans: the keys of a sink's `dropped_by`, and the words for them."""

from vllm_tracing.daemon.export.otlp import otel_settings as otel

QUEUE_FULL = "queue_full"
REFUSED = "refused"
ENCODING = "encoding"
CLOSED = "closed"
PROCESSOR = "processor"

EXPLANATIONS = {
    QUEUE_FULL: f"its queue was full ({otel.QUEUE_SIZE.variable})",
    REFUSED: "the destination refused them",
    ENCODING: "they could not be encoded",
    CLOSED: "they were still waiting when it was closed",
    PROCESSOR: "the span processor raised or timed out",
}
