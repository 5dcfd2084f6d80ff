"""The names on `llm_request` that say what was asked and how it ended, and their metrics."""

from vllm_tracing.schema.names.metric import GEN_AI_LABELS, MODEL_LABELS, Metric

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
MEDIA_COUNTS = {
    "vllm.request.images": "How many images its prompts hold.",
    "vllm.request.audios": "How many audio clips they hold.",
    "vllm.request.videos": "How many videos they hold.",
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
    "gen_ai.request.stream": "`true` if it asked for a stream.",
    "gen_ai.output.type": "`json` if the output was constrained to JSON.",
    "gen_ai.response.time_to_first_chunk": "Seconds from arrival to the first streamed chunk with "
    "content: text, reasoning or a tool call.",
    "gen_ai.response.id": "The id in the response.",
    "gen_ai.response.finish_reasons": "The engine's reason for each choice.",
    "gen_ai.usage.input_tokens": "As in the response's `usage`.",
    "gen_ai.usage.output_tokens": "As in the response's `usage`; so far, if it was cut short.",
    "gen_ai.usage.cache_read.input_tokens": "Prompt tokens that the prefix cache held.",
    "gen_ai.usage.reasoning.output_tokens": "Those that were reasoning, if vLLM counts them.",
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
    "http.request.method": "`POST`, or `GET` for a WebSocket.",
    "http.request.body.size": "In bytes.",
    "http.response.status_code": "Absent if the client left before a response began.",
    "http.request.header.<name>": "Opt-in: a request header on the allow-list.",
    "error.type": "With status ERROR: the exception's type, an error code, or `process_died`.",
    "vllm.lora.name": "The LoRA adapter.",
    "vllm.request.custom_id": "The `custom_id` of a row of `run-batch`.",
    "vllm.request.priority": "Its scheduling priority, unless 0. It can be negative.",
    "vllm.request.logprobs": "The log probabilities for each output token; -1 for all.",
    "vllm.request.prompt_logprobs": "The same for each prompt token.",
    "vllm.request.structured_output": "`json`, `json_object`, `regex`, `choice`, `grammar` or "
    "`structural_tag`.",
    "vllm.request.tools": "How many tools it offered.",
    "vllm.request.tool_choice": "With tools: `auto`, `required`, `named` or `none`.",
    **MEDIA_COUNTS,
    "vllm.response.finish_reasons": "As the client got them, such as `tool_calls`.",
    "vllm.refusal.kind": "Why it was refused: `too_long`, `structured_output`, `unknown_model`, "
    "`malformed_body`, `media`, `chat_template`, `unsupported` or `invalid_parameter`; if "
    "overloaded, `queued_requests` or `queued_tokens`.",
    "vllm.refusal.parameter": "The request's field that vLLM named in its refusal.",
    **{f"vllm.preprocess.{part}": meaning for part, meaning in PREPROCESS_PARTS.items()},
    "vllm.media.fetch_time": "The seconds of `render` that went to fetching and decoding media.",
    "vllm.stream.longest_gap": "The most seconds between two chunks, as they were sent.",
    "vllm.stream.held.by": "What kept its tokens from the wire for 0.1 s or more: `buffering` (by "
    "a parser, say), `api_busy`, or `client`, which did not read.",
    "vllm.stream.held.at": "`first_chunk` or `gap`.",
    "vllm.stream.held.time": "For how many seconds.",
    "vllm.api.blocked.time": "Seconds in which something else blocked the API server's event loop.",
    "vllm.api.blocked.by": "What did most of that: `request`, `gc`, `load` or `unknown`.",
    "vllm.api.blocked.route": "With `request`: that request's route, which may run no model.",
    "vllm.api.blocking.time": "Seconds for which it blocked that loop itself.",
    "vllm.tenant": "Opt-in: who sent it, from the source that `TRACE_VLLM_TENANT` names.",
    "vllm.outcome": "How it ended: see the outcomes.",
    "vllm.time.<part>": "Seconds in each part that it reached; they add up to the span's length.",
    "vllm.bottleneck": "The largest part, such as `queue`.",
    "vllm.kept_for": "Why it was kept against the ratio: `error`, `aborted`, `preempted`, `slow`.",
    "vllm.partial": "`true` if records were missing, so that the trace shows only what is known.",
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
INPUT_TOKENS = Metric("vllm.tokens.input", "counter", "{token}", "Prompt tokens.", MODEL_LABELS)
OUTPUT_TOKENS = Metric(
    "vllm.tokens.output", "counter", "{token}", "Generated tokens.", MODEL_LABELS
)
CACHED_TOKENS = Metric(
    "vllm.tokens.cached", "counter", "{token}", "Cached prompt tokens.", MODEL_LABELS
)
