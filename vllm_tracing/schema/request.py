"""`llm_request`: what was asked, how long it took and how it ended."""

from typing import Any

from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import (
    Attributed,
    Bytes,
    Count,
    Seconds,
    Signed,
    Spanned,
    Tokens,
    attribute,
    family,
)
from vllm_tracing.schema.engine import CrashMark
from vllm_tracing.schema.verdict import Verdict


class Hold(Attributed):
    """Tokens that the engine had made, and that the client was sent late."""

    by: str | None = attribute("vllm.stream.held.by")
    """What kept its tokens from the wire for 0.1 s or more: `buffering` (by a parser, say),
    `api_busy`, or `client`, which did not read."""
    at: str | None = attribute("vllm.stream.held.at")
    """`first_chunk` or `gap`."""
    seconds: Seconds = attribute("vllm.stream.held.time", 0.0)
    """For how many seconds."""


class Request(Spanned):
    """None means that it is not known."""

    span_name = names.REQUEST_SPAN
    # The names of vLLM's built-in span.
    aliases = {
        "gen_ai.request.n": "gen_ai.request.choice.count",
        "gen_ai.usage.prompt_tokens": "gen_ai.usage.input_tokens",
        "gen_ai.usage.completion_tokens": "gen_ai.usage.output_tokens",
    }

    id: str | None = attribute("gen_ai.request.id")
    """vLLM's id for the request, cut to 256 characters."""
    operation: str | None = attribute("gen_ai.operation.name")
    """`chat`, `text_completion`, `embeddings`, or the route's own kind."""
    provider: str | None = attribute("gen_ai.provider.name")
    """`vllm`."""
    model: str | None = attribute("gen_ai.request.model")
    """The first served model name, or the LoRA adapter's name."""
    conversation_id: str | None = attribute("gen_ai.conversation.id")
    """vLLM's `session_id`, from the body or the header `X-Session-ID`, cut to 256 characters."""
    tenant: str | None = attribute("vllm.tenant")
    """Who sent it, by `TRACE_VLLM_TENANT`."""
    outcome: str | None = attribute("vllm.outcome")
    """How it ended: see the outcomes."""
    error_type: str | None = attribute("error.type")
    """With status ERROR: the exception's type, an error code, or `process_died`."""
    partial: bool = attribute("vllm.partial", False)
    """`true` if records were missing, so that the trace shows only what is known."""
    core_only: bool = attribute("vllm.core_only", False)
    """`true` if only the core saw it, as behind the Rust frontend. Its end and usage are the
    engine's."""
    split_role: str | None = attribute("vllm.split.role")
    """`prefill` or `decode`: which half it is of a request that a proxy split between two nodes."""
    split_id: str | None = attribute("vllm.split.id")
    """The same on both halves: a hash of the `transfer_id` or `remote_request_id` in
    `kv_transfer_params`."""
    kept_for: str | None = attribute("vllm.kept_for")
    """Why it was kept against the ratio: `error`, `aborted`, `preempted`, `slow`, `unusual_loss`,
    `slo_miss` or `culprit`."""
    slo_missed: list[str] | None = attribute("vllm.slo.missed")
    """The limits of `TRACE_VLLM_SLO` that it passed, or `failed` if it was failed or shed."""
    cores_omitted: Count = attribute("vllm.cores.omitted", 0)
    """How many `llm_core` spans were left out, past the first 128."""

    input_tokens: Tokens | None = attribute("gen_ai.usage.input_tokens")
    """As in the response's `usage`; so far, if it was cut short."""
    output_tokens: Tokens | None = attribute("gen_ai.usage.output_tokens")
    """As in the response's `usage`; so far, if it was cut short."""
    cached_tokens: Tokens | None = attribute("gen_ai.usage.cache_read.input_tokens")
    """Prompt tokens that the prefix cache held."""
    reasoning_tokens: Tokens | None = attribute("gen_ai.usage.reasoning.output_tokens")
    """Those that were reasoning, if vLLM counts them."""

    temperature: float | None = attribute("gen_ai.request.temperature")
    """As the engine used it."""
    top_p: float | None = attribute("gen_ai.request.top_p")
    """As the engine used it."""
    top_k: int | None = attribute("gen_ai.request.top_k")
    """As the engine used it, unless it has no effect."""
    frequency_penalty: float | None = attribute("gen_ai.request.frequency_penalty")
    """As the engine used it, unless it has no effect."""
    presence_penalty: float | None = attribute("gen_ai.request.presence_penalty")
    """As the engine used it, unless it has no effect."""
    repetition_penalty: float | None = attribute("vllm.request.repetition_penalty")
    """As the engine used it, unless it has no effect."""
    seed: int | None = attribute("gen_ai.request.seed")
    """As the engine used it, unless it has no effect."""
    max_tokens: Tokens | None = attribute("gen_ai.request.max_tokens")
    """As the engine used it."""
    choices: Count | None = attribute("gen_ai.request.choice.count")
    """`n`."""
    stream: bool = attribute("gen_ai.request.stream", False)
    """`true` if it asked for a stream."""
    output_type: str | None = attribute("gen_ai.output.type")
    """`json` if the output was constrained to JSON."""
    lora: str | None = attribute("vllm.lora.name")
    """The LoRA adapter."""
    custom_id: str | None = attribute("vllm.request.custom_id")
    """The `custom_id` of a row of `run-batch`."""
    priority: Signed | None = attribute("vllm.request.priority")
    """Its scheduling priority, unless 0. It can be negative."""
    logprobs: int | None = attribute("vllm.request.logprobs")
    """The log probabilities for each output token; -1 for all."""
    prompt_logprobs: int | None = attribute("vllm.request.prompt_logprobs")
    """The same for each prompt token."""
    structured_output: str | None = attribute("vllm.request.structured_output")
    """`json`, `json_object`, `regex`, `choice`, `grammar` or `structural_tag`."""
    tools: Count | None = attribute("vllm.request.tools")
    """How many tools it offered."""
    tool_choice: str | None = attribute("vllm.request.tool_choice")
    """With tools: `auto`, `required`, `named` or `none`."""
    images: Count | None = attribute("vllm.request.images")
    """How many its prompts hold."""
    audios: Count | None = attribute("vllm.request.audios")
    """How many its prompts hold."""
    videos: Count | None = attribute("vllm.request.videos")
    """How many its prompts hold."""

    response_id: str | None = attribute("gen_ai.response.id")
    """The id in the response."""
    response_model: str | None = attribute("gen_ai.response.model")
    """The model or adapter that answered."""
    retries: Count = attribute("vllm.response.retries", 0)
    """Discarded attempts at a transcription. They add time and an `llm_core`, but no usage."""
    finish_reasons: list[str] | None = attribute("gen_ai.response.finish_reasons")
    """The engine's reason for each choice."""
    client_finish_reasons: list[str] | None = attribute("vllm.response.finish_reasons")
    """As the client got them, such as `tool_calls`."""
    dimensions: Count | None = attribute("gen_ai.embeddings.dimension.count")
    """The length of an embedding."""
    refusal_kind: str | None = attribute("vllm.refusal.kind")
    """Why it was refused: `too_long`, `structured_output`, `unknown_model`, `malformed_body`,
    `media`, `chat_template`, `unsupported` or `invalid_parameter`; if overloaded, `queued_requests`
    or `queued_tokens`."""
    refusal_parameter: str | None = attribute("vllm.refusal.parameter")
    """The request's field that vLLM named in its refusal."""
    route: str | None = attribute("http.route")
    """The route's template."""
    method: str | None = attribute("http.request.method")
    """`POST`, or `GET` for a WebSocket."""
    body_size: Bytes | None = attribute("http.request.body.size")
    """The length of the request's body."""
    http_status: Count | None = attribute("http.response.status_code")
    """Absent if the client left before a response began."""

    times: dict[str, Seconds] = family("vllm.time.<part>")
    """Its time in each part that it reached; they add up to the span's length."""
    last_token: Seconds | None = attribute("gen_ai.latency.e2e")
    """From arrival to the engine's last output."""
    first_token: Seconds | None = attribute("gen_ai.latency.time_to_first_token")
    """From arrival to the engine's first output."""
    tpot: Seconds | None = attribute("vllm.time_per_output_token")
    """The mean time for each token after the first, over all choices."""
    time_in_queue: Seconds | None = attribute("gen_ai.latency.time_in_queue")
    """From QUEUED to the first SCHEDULED."""
    time_in_prefill: Seconds | None = attribute("gen_ai.latency.time_in_model_prefill")
    """From the first SCHEDULED to FIRST_TOKEN."""
    time_in_decode: Seconds | None = attribute("gen_ai.latency.time_in_model_decode")
    """From FIRST_TOKEN on; not for streaming input."""
    time_in_inference: Seconds | None = attribute("gen_ai.latency.time_in_model_inference")
    """The same, from the first SCHEDULED."""
    preprocess: dict[str, Seconds] = family("vllm.preprocess.<part>")
    """Its time in each part of `preprocess`."""
    media_fetch_time: Seconds | None = attribute("vllm.media.fetch_time")
    """The part of `render` that went to fetching and decoding media."""
    first_chunk: Seconds | None = attribute("gen_ai.response.time_to_first_chunk")
    """From arrival to the first streamed chunk with content."""
    stream_gap: Seconds | None = attribute("vllm.stream.longest_gap")
    """The longest time between two chunks, as they were sent."""
    held: Hold | None = None
    blocked_time: Seconds | None = attribute("vllm.api.blocked.time")
    """For how long something else blocked the API server's event loop."""
    blocked_by: str | None = attribute("vllm.api.blocked.by")
    """What did most of that: `request`, `gc`, `load` or `unknown`."""
    blocked_route: str | None = attribute("vllm.api.blocked.route")
    """With `request`: that request's route, which may run no model."""
    blocking_time: Seconds | None = attribute("vllm.api.blocking.time")
    """For how long it blocked that loop itself."""

    verdict: Verdict | None = None
    crash: CrashMark | None = None

    input_messages: str | None = attribute("gen_ai.input.messages")
    """Opt-in: the prompt, and one message for each choice, as JSON."""
    output_messages: str | None = attribute("gen_ai.output.messages")
    """Opt-in: the prompt, and one message for each choice, as JSON."""
    headers: dict[str, list[str]] = family("http.request.header.<name>")
    """Opt-in: a request header on the allow-list."""
    others: dict[str, Any] = family("<key>")
    """Opt-in: baggage on the allow-list, and what a span processor adds."""
