"""The names that say why a request took as long as it did, and their metrics."""

from vllm_tracing.schema.names.core import WAIT_REASONS
from vllm_tracing.schema.names.metric import MODEL_LABELS, Metric

# Each is an attribute `vllm.cause.time.<cause>` on llm_request.
CAUSES = {
    "own_prefill": "Its own share of the steps that computed its prompt.",
    "own_decode": "The steps that gave it tokens, as long as they take with no one's prefill.",
    "others_prefill": "What others' prefill added to its steps, before the first token too.",
    **{f"queue_{reason}": f"Waiting, for the reason `{reason}`." for reason in WAIT_REASONS},
    "preempted": "Computing again what a preemption had thrown away.",
    "cache_miss": "Computing a prefix that had been computed before.",
    "slow_step_gc": "Steps that took too long while the core collected garbage.",
    "slow_step_cpu": "Steps that took too long while the core was throttled, starved or stopped.",
    "slow_step_unexplained": "Steps that took far longer than their work explains.",
    "api_blocked": "The API server's event loop was blocked, before or after the engine's work.",
    "preprocess": "From arrival to the hand-off to the core.",
    "respond": "From the core's end to the response's last byte.",
    "idle": "A streaming-input session waited for its client.",
    "unknown": "Time that lost records hide, or steps that the step model cannot price.",
}
# The causes that are the request's own work. Any other is a loss.
OWN_WORK = ("own_prefill", "own_decode", "preprocess", "respond", "idle")

CAUSE_ATTRIBUTES = {
    "vllm.cause.time.<cause>": "Seconds for each cause; they add up to the span's length.",
    "vllm.cause.name": "The largest cause that is not its own work, if that matters; else its "
    "own work.",
    "vllm.cause.text": "The verdict in words, for a culprit, an unusual loss or a held stream.",
    "vllm.cause.unusual": "`true` if it lost far more than its engine's requests have lately.",
    "vllm.cause.advice": "What to change, given the server's settings; only beside a sentence.",
    "vllm.cause.shared_by": "How many requests caused its unusual loss, if none is the culprit.",
    "vllm.cause.unpriced": "Why the step model could not price steps that went to `unknown`: "
    "`too_few_steps`, `poor_fit`, `encoder`, `lock_step` or `untraced`.",
    "vllm.culprit.request_id": "The request that cost it most. A span link leads to it.",
    "vllm.culprit.tenant": "That request's tenant, or a tenant whose requests did so together.",
    "vllm.culprit.time": "The culprit's own share of the loss, in seconds.",
    "vllm.culprit.cause": "The cause under which the culprit cost it that time.",
    "vllm.delayed_others.time": "The seconds that it cost all other requests.",
    "vllm.device.time": "Its share of the engine's step time, in seconds.",
}

_TENANT_LABELS = (*MODEL_LABELS, "vllm.tenant")
CAUSE_TIME = Metric(
    "vllm.cause.time",
    "counter",
    "s",
    "The sum of `vllm.cause.time.*`.",
    (*_TENANT_LABELS, "vllm.cause.name"),
)
CAUSE_REQUESTS = Metric(
    "vllm.cause.requests",
    "counter",
    "{request}",
    "Ended requests, by `vllm.cause.name`.",
    (*_TENANT_LABELS, "vllm.cause.name"),
)
UNUSUAL_REQUESTS = Metric(
    "vllm.cause.unusual_requests",
    "counter",
    "{request}",
    "Requests with an unusual loss, by the cause of that loss.",
    (*_TENANT_LABELS, "vllm.cause.name"),
)
DELAYED_OTHERS_TIME = Metric(
    "vllm.delayed_others.time", "counter", "s", "The sum of that attribute.", _TENANT_LABELS
)
DEVICE_TIME = Metric(
    "vllm.device.time", "counter", "s", "The sum of that attribute.", _TENANT_LABELS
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
