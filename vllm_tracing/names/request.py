"""The names on `llm_request` that say what was asked and how it ended, and their metrics."""

from vllm_tracing.names.metric import GEN_AI_LABELS, MODEL_LABELS, Metric

REQUEST_SPAN = "llm_request"

OUTCOMES = {
    "success": "It ran to its end.",
    "client_disconnect": "The client hung up, or the caller cancelled the call.",
    "validation_error": "vLLM refused it (HTTP 4xx).",
    "overloaded": "vLLM shed it, as a limit such as `--max-num-queued-reqs` was reached.",
    "unauthorized": "It had no valid API key (HTTP 401 or 403).",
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
    "vllm.tenant": "Opt-in: who sent it, from the source that `TRACE_VLLM_TENANT` names.",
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

# Each set of bounds holds the GenAI conventions' own, with finer and larger ones added.
REQUEST_DURATION = Metric(
    "gen_ai.server.request.duration",
    "histogram",
    "s",
    "The length of `llm_request`. `error.type` is set unless it was a success: it is the outcome.",
    (*GEN_AI_LABELS, "error.type"),
    tuple(0.01 * 2**power for power in range(17)),
)
TIME_TO_FIRST_TOKEN = Metric(
    "gen_ai.server.time_to_first_token",
    "histogram",
    "s",
    "From arrival to the first token, for successful generations.",
    GEN_AI_LABELS,
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5)
    + (5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0),
)
TIME_PER_OUTPUT_TOKEN = Metric(
    "gen_ai.server.time_per_output_token",
    "histogram",
    "s",
    "A successful request's mean time for each token after the first.",
    GEN_AI_LABELS,
    (0.0005, 0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.035)
    + (0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
)
REQUESTS = Metric(
    "vllm.requests",
    "counter",
    "{request}",
    "Ended requests.",
    ("gen_ai.operation.name", *MODEL_LABELS, "vllm.outcome"),
)
INPUT_TOKENS = Metric("vllm.tokens.input", "counter", "{token}", "Prompt tokens.", MODEL_LABELS)
OUTPUT_TOKENS = Metric(
    "vllm.tokens.output", "counter", "{token}", "Generated tokens.", MODEL_LABELS
)
CACHED_TOKENS = Metric(
    "vllm.tokens.cached", "counter", "{token}", "Cached prompt tokens.", MODEL_LABELS
)
