"""The metrics that say why requests took as long as they did."""

from vllm_tracing.schema.names.metric import MODEL_LABELS, TENANT_LABELS, Metric

CAUSE_TIME = Metric(
    "vllm.cause.time",
    "counter",
    "s",
    "The sum of `vllm.cause.time.*`.",
    (*TENANT_LABELS, "vllm.cause.name"),
)
CAUSE_REQUESTS = Metric(
    "vllm.cause.requests",
    "counter",
    "{request}",
    "Ended requests, by `vllm.cause.name`.",
    (*TENANT_LABELS, "vllm.cause.name"),
)
UNUSUAL_REQUESTS = Metric(
    "vllm.cause.unusual_requests",
    "counter",
    "{request}",
    "Requests with an unusual loss, by the cause of that loss.",
    (*TENANT_LABELS, "vllm.cause.name"),
)
DELAYED_OTHERS_TIME = Metric(
    "vllm.delayed_others.time", "counter", "s", "The sum of that attribute.", TENANT_LABELS
)
DEVICE_TIME = Metric(
    "vllm.device.time", "counter", "s", "The sum of that attribute.", TENANT_LABELS
)
SLOW_STEP_TIME = Metric(
    "vllm.slow_step.time",
    "counter",
    "s",
    "The time by which slow steps exceeded what was expected of them.",
    (*MODEL_LABELS, "vllm.cause.name"),
)
CACHE_MISSED_TOKENS = Metric(
    "vllm.cache.miss.tokens",
    "counter",
    "{token}",
    "Prompt tokens that the prefix cache did not hold, by the reason.",
    (*MODEL_LABELS, "vllm.cache.miss.reason"),
)
