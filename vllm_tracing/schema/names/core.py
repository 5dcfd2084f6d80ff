"""The names on `llm_core` and its phases, and their metrics."""

from vllm_tracing.schema.names.metric import MODEL_LABELS, Metric
from vllm_tracing.schema.names.request import LONGEST_GAP

CORE_SPAN = "llm_core"

# Each is a span `vllm.<phase>` under llm_core.
CORE_PHASES = ("queue", "prefill", "decode", "preempted", "recompute", "idle")
# Each is an attribute `vllm.time.<part>` on llm_request.
TIME_PARTS = ("preprocess", *CORE_PHASES, "respond")


CORE_EVENTS = {
    "journey.QUEUED": "The scheduler took it in.",
    "journey.SCHEDULED": "It entered a batch.",
    "journey.FIRST_TOKEN": "Its first token was sampled. Once.",
    "journey.PREEMPTED": "It lost its place and its KV blocks.",
    "journey.FINISHED": "It left the scheduler.",
}


PHASE_TIME = Metric(
    "vllm.phase.time", "counter", "s", "The sum of `vllm.time.*`.", (*MODEL_LABELS, "vllm.phase")
)
WAIT_TIME = Metric(
    "vllm.wait.time",
    "counter",
    "s",
    "Time that engine requests spent queued or preempted.",
    (*MODEL_LABELS, "vllm.wait.reason"),
)
RECOMPUTED_TOKENS = Metric(
    "vllm.tokens.recomputed", "counter", "{token}", "Tokens computed twice.", MODEL_LABELS
)
PREEMPTIONS = Metric("vllm.preemptions", "counter", "{preemption}", "Preemptions.", MODEL_LABELS)
ENGINE_LONGEST_GAP = Metric(
    "vllm.stall.longest_gap",
    "histogram",
    "s",
    "Each engine request's longest gap between two tokens, preemption included.",
    MODEL_LABELS,
    LONGEST_GAP.bounds,
)
