"""Where we attach on the API side."""

from vllm_tracing.hooks import engine, frontend, http
from vllm_tracing.hooks.patching import Hook
from vllm_tracing.hooks.wrappers import deciding, observing

_PROCESSOR = ("vllm.v1.engine.output_processor", "OutputProcessor")
_ASYNC = ("vllm.v1.engine.async_llm", "AsyncLLM")
_OFFLINE = ("vllm.v1.engine.llm_engine", "LLMEngine")
_API_SERVERS = ("vllm.v1.utils", "APIServerProcessManager")
_ENGINE_START = observing(engine.starting, engine.started)

HOOKS = (
    # Outermost, so it sees the status that the client gets; and no vLLM release has moved it.
    Hook(
        *("fastapi.applications", "FastAPI"),
        "__call__",
        ("scope", "receive", "send"),
        deciding(http.choose),
        "one llm_request for each HTTP request",
    ),
    Hook(*_ASYNC, "__init__", ("vllm_config",), _ENGINE_START, "the model's name"),
    Hook(
        *_ASYNC,
        "add_request",
        ("request_id", "trace_headers"),
        deciding(engine.choose_for_async_request),
        "the parent of a direct call, and why a request was refused",
    ),
    Hook(
        *_ASYNC,
        "shutdown",
        (),
        observing(engine.stopping, engine.stopped, engine.stopped),
        "telling a shutdown from a failure",
    ),
    Hook(*_OFFLINE, "__init__", ("vllm_config",), _ENGINE_START, "the model's name, offline"),
    Hook(
        *_OFFLINE,
        "step",
        (),
        observing(on_error=engine.step_failed),
        "the failure of an offline engine",
    ),
    Hook(
        *("vllm.entrypoints.llm", "LLM"),
        "chat",
        ("messages",),
        deciding(engine.choose_for_chat),
        "the chat operation and its roles, offline",
    ),
    Hook(
        *_API_SERVERS,
        "__init__",
        ("args",),
        observing(engine.supervising),
        "the last spans of several API servers",
    ),
    *(
        Hook(
            *_API_SERVERS,
            method,
            (),
            observing(engine.stopping_api_servers),
            "telling a shutdown of several API servers from a failure",
            needed=False,
        )
        for method in ("shutdown", "close")
    ),
    Hook(
        *("vllm.v1.engine.utils", ""),
        "get_env_vars_to_copy",
        (),
        observing(after=engine.add_our_settings),
        "llm_core from a Ray actor",
    ),
    Hook(
        *("vllm.engine.llm_engine", "LLMEngine"),
        "_init_tokenizer",
        (),
        observing(engine.notice_v0),
        "a notice on the V0 engine",
        needed=False,
    ),
    # Past both of vLLM's gates on trace headers, once for each choice, before serialization.
    Hook(
        *_PROCESSOR,
        "add_request",
        ("request",),
        observing(after=frontend.added),
        "the link between llm_request and llm_core",
    ),
    Hook(
        *_PROCESSOR,
        "process_outputs",
        ("engine_core_outputs",),
        observing(frontend.outputs_arriving, frontend.outputs_handled, frontend.outputs_handled),
        "the first response and cached tokens",
    ),
    # Runs with stats off too, and is the only place that knows of a stop string.
    Hook(
        *_PROCESSOR,
        "_update_stats_from_finished",
        ("req_state", "finish_reason"),
        observing(frontend.finished),
        "finish reasons",
    ),
    Hook(
        *_PROCESSOR,
        "abort_requests",
        (),
        observing(frontend.aborting, frontend.aborted, frontend.aborted),
        "why a request was aborted",
    ),
    Hook(
        *_PROCESSOR,
        "propagate_error",
        ("e",),
        observing(frontend.engine_failed),
        "the failure of the engine",
    ),
    Hook(
        *_PROCESSOR,
        "do_tracing",
        (),
        deciding(frontend.replace_builtin_span),
        "one llm_request, not two, beside the built-in tracing",
        needed=False,
    ),
)
