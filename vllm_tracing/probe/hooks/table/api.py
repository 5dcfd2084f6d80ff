"""Where we attach on the API side."""

from functools import partial

from vllm_tracing.probe.extractors import refusals
from vllm_tracing.probe.hooks import engine, frontend, http, offline, preprocess, retries, startup
from vllm_tracing.probe.hooks.frontend import FrontendState as Frontend
from vllm_tracing.probe.hooks.patching import hook, optional_hook
from vllm_tracing.probe.hooks.wrappers import Deciding, Observing

_PROCESSOR = "vllm.v1.engine.output_processor:OutputProcessor"
_ASYNC = "vllm.v1.engine.async_llm:AsyncLLM"
_OFFLINE = "vllm.v1.engine.llm_engine:LLMEngine"
_API_SERVERS = "vllm.v1.utils:APIServerProcessManager"
_LLM = "vllm.entrypoints.llm:LLM"
_ENGINE_START = Observing(engine.starting, engine.started, startup.failed)
_RENDER = Observing(preprocess.rendering, preprocess.rendered, preprocess.rendering_failed)
_TOKENIZE = Observing(preprocess.tokenizing, preprocess.tokenized, preprocess.tokenized)
_CHAT = offline.llm_call("chat")
_OFFLINE_OPERATIONS = {
    **dict.fromkeys(("generate", "enqueue", "beam_search"), "text_completion"),
    **dict.fromkeys(("encode", "score")),
}
_on_state = partial(Observing, state=Frontend)

HOOKS = (
    # It is outside all middleware, so it sees the status that the client gets.
    hook(
        "fastapi.applications:FastAPI.__call__(scope, receive, send)",
        Deciding(http.choose),
        "one llm_request for each HTTP request",
    ),
    # FastAPI and Starlette have parsed the body here, and have yet to serialize the response.
    optional_hook(
        "fastapi.routing:run_endpoint_function(values)",
        Observing(preprocess.handler_starting),
        "the time to read a body, its tools and its user",
    ),
    optional_hook(
        "starlette.responses:JSONResponse.render(content)",
        Observing(http.json_response),
        "the finish reasons and errors of a response that is not streamed",
    ),
    *(
        optional_hook(f"vllm.renderers.base:BaseRenderer.{name}", action, "the parts of preprocess")
        for name, action in (
            ("render_chat_async", _RENDER),
            ("render_cmpl_async", _RENDER),
            ("tokenize_prompts_async", _TOKENIZE),
        )
    ),
    optional_hook(
        "vllm.multimodal.media.connector:MediaConnector.load_from_url_async",
        Observing(preprocess.fetching, preprocess.fetched, preprocess.fetched),
        "the time to fetch media",
    ),
    optional_hook(
        "vllm.entrypoints.speech_to_text.base.temperature_fallback"
        ":generate_with_temperature_fallback(request_id)",
        Deciding(retries.choose),
        "the retries of a transcription",
    ),
    hook(f"{_ASYNC}.__init__(vllm_config)", _ENGINE_START, "the model's name"),
    hook(
        f"{_ASYNC}.add_request(request_id, trace_headers)",
        Observing(engine.adding, engine.added, engine.refused),
        "the parent of a direct call, and why a request was refused",
    ),
    # On the errors and not on the check, which every request passes twice.
    *(
        optional_hook(
            f"vllm.exceptions:{error}.__init__",
            Observing(engine.overloaded),
            "the outcome `overloaded`",
        )
        for error in refusals.LIMITS
    ),
    hook(
        f"{_ASYNC}.shutdown",
        Observing(engine.stopping, engine.stopped, engine.stopped),
        "telling a shutdown from a failure",
    ),
    hook(f"{_OFFLINE}.__init__(vllm_config)", _ENGINE_START, "the model's name, offline"),
    hook(
        f"{_OFFLINE}.add_request(request_id)",
        Observing(on_error=offline.request_refused),
        "the span of a refused request, for a direct call",
    ),
    hook(
        f"{_OFFLINE}.step",
        Observing(on_error=engine.step_failed),
        "the failure of an offline engine",
    ),
    hook(f"{_LLM}.chat(messages)", _CHAT, "the chat operation and its roles, offline"),
    optional_hook(f"{_LLM}.enqueue_chat(messages)", _CHAT, "the same, for enqueued chats"),
    *(
        optional_hook(f"{_LLM}.{method}", offline.llm_call(operation), "offline refusals")
        for method, operation in _OFFLINE_OPERATIONS.items()
    ),
    # A row goes through one of these two: the second if its endpoint is not served.
    *(
        optional_hook(
            f"vllm.entrypoints.{package}.run_batch:{function}(request)",
            Observing(offline.row_began, offline.row_ended, offline.row_failed),
            "one llm_request for each row of run-batch",
        )
        for package in ("launchers", "openai")
        for function in ("run_request", "make_async_error_request_output")
    ),
    hook(
        f"{_API_SERVERS}.__init__(args)",
        Observing(engine.supervising),
        "the last spans of several API servers",
    ),
    *(
        optional_hook(
            f"{_API_SERVERS}.{method}",
            Observing(engine.stopping_api_servers),
            "telling a shutdown of several API servers from a failure",
        )
        for method in ("shutdown", "close")
    ),
    hook(
        "vllm.v1.engine.utils:CoreEngineProcManager.__init__(vllm_config)",
        Observing(engine.launching_cores),
        "telling a shutdown from a crash, with no Python API server",
    ),
    hook(
        "vllm.v1.engine.utils:get_env_vars_to_copy",
        Observing(after=engine.add_our_settings),
        "llm_core from a Ray actor",
    ),
    optional_hook(
        "vllm.engine.llm_engine:LLMEngine._init_tokenizer",
        Observing(engine.notice_v0),
        "a notice on the V0 engine",
    ),
    # vLLM drops trace headers in two earlier places. This runs after both, once for each choice,
    # and before the request is serialized for the core.
    hook(
        f"{_PROCESSOR}.add_request(request)",
        _on_state(after=Frontend.added),
        "the link between llm_request and llm_core",
    ),
    hook(
        f"{_PROCESSOR}.process_outputs(engine_core_outputs)",
        _on_state(Frontend.outputs_arriving, Frontend.outputs_handled, Frontend.outputs_handled),
        "the first response and cached tokens",
    ),
    # Runs with stats off too, and is the only place that knows of a stop string.
    hook(
        f"{_PROCESSOR}._update_stats_from_finished(req_state, finish_reason)",
        _on_state(Frontend.finished),
        "finish reasons",
    ),
    hook(
        f"{_PROCESSOR}.abort_requests",
        _on_state(Frontend.aborting, Frontend.aborted, Frontend.aborted),
        "why a request was aborted",
    ),
    hook(
        f"{_PROCESSOR}.propagate_error(e)",
        _on_state(Frontend.engine_failed),
        "the failure of the engine",
    ),
    optional_hook(
        f"{_PROCESSOR}.do_tracing",
        Deciding(frontend.replace_builtin_span),
        "one llm_request, not two, beside the built-in tracing",
    ),
)
