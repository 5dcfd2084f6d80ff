"""The names on `llm_request` that say what was asked and how it ended, and their metrics."""

from vllm_tracing.schema.names.metric import GEN_AI_LABELS, MODEL_LABELS, TENANT_LABELS, Metric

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

# Each is an attribute `vllm.preprocess.<part>`.
PREPROCESS_PARTS = {
    "read": "Seconds to receive, parse and validate the body.",
    "render": "Seconds to apply the chat template, and to fetch media.",
    "tokenize": "Seconds to tokenize the prompts.",
    "media": "Seconds in the model's processor for images, audio and video.",
    "wait": "Seconds queued behind other requests for one of the renderer's threads.",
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
TIME_TO_FIRST_CHUNK = Metric(
    "vllm.stream.time_to_first_chunk",
    "histogram",
    "s",
    "From arrival to the first chunk with content, as sent, for successful streams.",
    MODEL_LABELS,
    TIME_TO_FIRST_TOKEN.bounds,
)
LONGEST_GAP = Metric(
    "vllm.stream.longest_gap",
    "histogram",
    "s",
    "Each stream's longest gap between two chunks, less any wait for its client to read.",
    MODEL_LABELS,
    (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
HELD_STREAMS = Metric(
    "vllm.stream.holds",
    "counter",
    "{request}",
    "Streams whose tokens were kept from the wire for 0.1 s or more.",
    (*MODEL_LABELS, "vllm.stream.held.by"),
)
REQUESTS = Metric(
    "vllm.requests",
    "counter",
    "{request}",
    "Ended requests.",
    ("gen_ai.operation.name", *MODEL_LABELS, "vllm.outcome"),
)
SLO_REQUESTS = Metric(
    "vllm.slo.requests",
    "counter",
    "{request}",
    "Requests judged by `TRACE_VLLM_SLO`: all but `validation_error`, `unauthorized` and halves "
    "of split requests. Those that met it have no `vllm.slo.missed`; commas join several limits.",
    (*TENANT_LABELS, "vllm.slo.missed"),
)
INPUT_TOKENS = Metric("vllm.tokens.input", "counter", "{token}", "Prompt tokens.", TENANT_LABELS)
OUTPUT_TOKENS = Metric(
    "vllm.tokens.output", "counter", "{token}", "Generated tokens.", TENANT_LABELS
)
CACHED_TOKENS = Metric(
    "vllm.tokens.cached", "counter", "{token}", "Cached prompt tokens.", TENANT_LABELS
)

# The attributes that say what a client asked for begin with this.
SHAPE_PREFIX = "vllm.request."
