"""Every span, event, attribute and metric name that we export, with its meaning.

These are a public contract. The reference page is generated from here, and a test fails on an
exported name that is missing here.
"""

from typing import NamedTuple

REQUEST_SPAN = "llm_request"
CORE_SPAN = "llm_core"
STEPS_SPAN = "scheduler_steps"
STEP_EVENT = "step.BATCH_SUMMARY"

# Each is a span `vllm.<phase>` under llm_core.
CORE_PHASES = ("queue", "prefill", "decode", "preempted", "recompute", "idle")
# Each is an attribute `vllm.time.<part>` on llm_request.
TIME_PARTS = ("preprocess", *CORE_PHASES, "respond")

WAIT_REASONS = {
    "max_num_seqs": "Every sequence slot was taken (`--max-num-seqs`).",
    "token_budget": "Other requests used the step's tokens (`--max-num-batched-tokens`).",
    "kv_cache": "The KV cache had no room for it, or for the request ahead of it.",
    "lora_slots": "Other adapters held every LoRA slot (`--max-loras`).",
    "grammar": "Its structured-output grammar was compiling.",
    "remote_kv": "A KV connector was loading its cache.",
    "paused": "The scheduler was paused.",
    "running_step": "It arrived while a step ran, and the scheduler had not looked at it yet.",
    "unknown": "None of the above was seen to hold, as in the brief hand-over to an idle core.",
}

OUTCOMES = {
    "success": "It ran to its end.",
    "client_disconnect": "The client hung up, or the caller cancelled the call.",
    "validation_error": "vLLM refused it (HTTP 4xx).",
    "engine_error": "The server failed it, or died.",
    "shutdown": "The server was stopped while it ran.",
    "abort": "It was aborted through the engine's API, or by a pause or sleep.",
}

REQUEST_ATTRIBUTES = {
    "gen_ai.operation.name": "`chat`, `text_completion`, `embeddings`, or the route's own kind.",
    "gen_ai.provider.name": "`vllm`.",
    "gen_ai.request.id": "vLLM's id for the request, cut to 256 characters.",
    "gen_ai.request.model": "The first served model name, or the LoRA adapter's name.",
    "gen_ai.request.temperature": "As the engine used it.",
    "gen_ai.request.top_p": "As the engine used it.",
    "gen_ai.request.max_tokens": "As the engine used it.",
    "gen_ai.request.choice.count": "`n`.",
    "gen_ai.request.n": "The same, under the built-in span's name.",
    "gen_ai.response.id": "The id in the response.",
    "gen_ai.response.finish_reasons": "The engine's reason for each choice.",
    "gen_ai.usage.input_tokens": "As in the response's `usage`.",
    "gen_ai.usage.output_tokens": "As in the response's `usage`; so far, if it was cut short.",
    "gen_ai.usage.cache_read.input_tokens": "Prompt tokens that the prefix cache held.",
    "gen_ai.usage.prompt_tokens": "Input tokens, under the built-in span's name.",
    "gen_ai.usage.completion_tokens": "Output tokens, under the built-in span's name.",
    "gen_ai.embeddings.dimension.count": "The length of an embedding.",
    "gen_ai.latency.e2e": "Seconds from arrival to the engine's last output.",
    "gen_ai.latency.time_to_first_token": "Seconds from arrival to the engine's first output.",
    "gen_ai.latency.time_in_queue": "Seconds from QUEUED to the first SCHEDULED.",
    "gen_ai.latency.time_in_model_prefill": "Seconds from the first SCHEDULED to FIRST_TOKEN.",
    "gen_ai.latency.time_in_model_decode": "Seconds from FIRST_TOKEN on; not for streaming input.",
    "gen_ai.latency.time_in_model_inference": "The same, from the first SCHEDULED.",
    "gen_ai.input.messages": "Opt-in: the prompt, as JSON.",
    "gen_ai.output.messages": "Opt-in: one message for each choice, as JSON.",
    "http.route": "The route's template.",
    "http.request.method": "`POST`.",
    "http.response.status_code": "Absent if the client left before a response began.",
    "http.request.header.<name>": "Opt-in: a request header on the allow-list.",
    "error.type": "With status ERROR: the exception's type, an error code, or `process_died`.",
    "vllm.lora.name": "The LoRA adapter.",
    "vllm.outcome": "How it ended: see the outcomes.",
    "vllm.time.<part>": "Seconds in each part that it reached; they add up to the span's length.",
    "vllm.bottleneck": "The largest part, such as `queue`.",
    "vllm.kept_for": "Why it was kept against the ratio: `error`, `aborted`, `preempted`, `slow`.",
    "vllm.partial": "`true` if records were missing, so that the trace tells only what is known.",
    "vllm.cores.omitted": "How many `llm_core` spans were left out, past the first 128.",
}

REQUEST_EVENTS = {
    "api.ARRIVED": "The request reached vLLM.",
    "api.HANDOFF_TO_CORE": "Its first prompt was tokenized and handed to the engine core.",
    "api.FIRST_RESPONSE_FROM_CORE": "The core's first output came back.",
    "api.DEPARTED": "The response was complete.",
    "api.ABORTED": "It ended in another way. `reason` holds the outcome.",
}

CORE_ATTRIBUTES = {
    "vllm.request.id": "The engine's id for this prompt and choice.",
    "vllm.engine.index": "The data-parallel rank that ran it.",
    "vllm.abort.reason": "The outcome that cut it short.",
    "vllm.abort.unconfirmed": "`true` if only the core was heard, to which a stop string looks "
    "like an abort.",
    "vllm.preemption.count": "How often it was preempted.",
    "vllm.preemption.recomputed_tokens": "Tokens computed again because of preemption.",
    "vllm.cache.local_tokens": "Prompt tokens found in the local prefix cache.",
    "vllm.cache.external_tokens": "Prompt tokens loaded by a KV connector.",
    "vllm.spec_decode.drafted_tokens": "Draft tokens, with `--per-request-spec-decode-metrics`.",
    "vllm.spec_decode.accepted_tokens": "Accepted draft tokens, likewise.",
    "vllm.stall.longest_gap": "The most seconds between two of its tokens, preemption included.",
    "vllm.stall.time": "Extra seconds in decode steps shared with other requests' prefill.",
    "vllm.stall.culprit.request_id": "The request whose prefill cost it most. A span link leads "
    "to that request's `llm_request`.",
    "vllm.stall.culprit.prefill_tokens": "The culprit's tokens in the steps that they shared.",
    "vllm.partial": "As on `llm_request`.",
    "error.type": "As on `llm_request`.",
}

CORE_EVENTS = {
    "journey.QUEUED": "The scheduler took it in.",
    "journey.SCHEDULED": "It entered a batch. `schedule.kind` is `FIRST` or `RESUME`.",
    "journey.FIRST_TOKEN": "Its first token was sampled. Once.",
    "journey.PREEMPTED": "It lost its place and its KV blocks.",
    "journey.FINISHED": "`finish.status` is `stopped`, `length`, `aborted`, `ignored` or `error`.",
}

JOURNEY_EVENT_ATTRIBUTES = {
    "scheduler.step": "Counts `schedule()` calls from 1.",
    "phase": "The phase that it entered, such as `prefill`; on FINISHED, the one it ended in.",
    "prefill.done_tokens": "A high-water mark, cached tokens included: preemption never lowers it.",
    "prefill.total_tokens": "The prompt's length.",
    "decode.done_tokens": "Tokens generated so far.",
    "decode.max_tokens": "The most that it may generate.",
    "num_preemptions": "Preemptions so far.",
}

PHASE_ATTRIBUTES = {
    "vllm.wait.reason": "On `vllm.queue` and `vllm.preempted`: what held it longest.",
}

STEP_EVENT_ATTRIBUTES = {
    "step.id": "The same count as `scheduler.step`.",
    "step.duration": "Seconds, with the forward pass. Overlapped steps count their shared time "
    "once.",
    "queue.running": "Requests running.",
    "queue.waiting": "Requests waiting.",
    "batch.prefill_tokens": "Prompt and recomputed tokens in the batch.",
    "batch.decode_tokens": "The other tokens in the batch, drafts included.",
    "batch.finished": "Requests that finished in this step.",
    "batch.preempted": "Requests preempted to plan this step.",
    "kv.usage": "The share of the KV cache in use, from 0 to 1.",
}

# Set to "true" by the simulator, through OTEL_RESOURCE_ATTRIBUTES.
SIMULATED_RESOURCE = "vllm.device.simulated"


class Metric(NamedTuple):
    name: str
    kind: str  # histogram, counter or gauge
    unit: str
    meaning: str
    labels: tuple[str, ...] = ()
    bounds: tuple[float, ...] = ()


_MODEL = ("gen_ai.request.model",)
_GEN_AI = ("gen_ai.operation.name", "gen_ai.provider.name", *_MODEL)

# Each set of bounds holds the GenAI conventions' own, with finer and larger ones added.
REQUEST_DURATION = Metric(
    "gen_ai.server.request.duration",
    "histogram",
    "s",
    "The length of `llm_request`. `error.type` is set unless it was a success: it is the outcome.",
    (*_GEN_AI, "error.type"),
    tuple(0.01 * 2**power for power in range(17)),
)
TIME_TO_FIRST_TOKEN = Metric(
    "gen_ai.server.time_to_first_token",
    "histogram",
    "s",
    "From arrival to the first token, for successful generations.",
    _GEN_AI,
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5)
    + (5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0),
)
TIME_PER_OUTPUT_TOKEN = Metric(
    "gen_ai.server.time_per_output_token",
    "histogram",
    "s",
    "A successful request's mean time for each token after the first.",
    _GEN_AI,
    (0.0005, 0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.035)
    + (0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
)
REQUESTS = Metric(
    "vllm.requests",
    "counter",
    "{request}",
    "Ended requests.",
    ("gen_ai.operation.name", *_MODEL, "vllm.outcome"),
)
PHASE_TIME = Metric(
    "vllm.phase.time", "counter", "s", "The sum of `vllm.time.*`.", (*_MODEL, "vllm.phase")
)
WAIT_TIME = Metric(
    "vllm.wait.time",
    "counter",
    "s",
    "Time that engine requests spent queued or preempted.",
    (*_MODEL, "vllm.wait.reason"),
)
INPUT_TOKENS = Metric("vllm.tokens.input", "counter", "{token}", "Prompt tokens.", _MODEL)
OUTPUT_TOKENS = Metric("vllm.tokens.output", "counter", "{token}", "Generated tokens.", _MODEL)
CACHED_TOKENS = Metric("vllm.tokens.cached", "counter", "{token}", "Cached prompt tokens.", _MODEL)
RECOMPUTED_TOKENS = Metric(
    "vllm.tokens.recomputed", "counter", "{token}", "Tokens computed twice.", _MODEL
)
PREEMPTIONS = Metric("vllm.preemptions", "counter", "{preemption}", "Preemptions.", _MODEL)
STALL_TIME = Metric("vllm.stall.time", "counter", "s", "The sum of `vllm.stall.time`.", _MODEL)
STALLED_REQUESTS = Metric(
    "vllm.stall.requests", "counter", "{request}", "Requests whose stall had a culprit.", _MODEL
)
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
    "Spans given up. The sink is `otlp`, `file`, or `overload` for spans shed before either.",
    ("vllm.tracing.sink",),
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

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
