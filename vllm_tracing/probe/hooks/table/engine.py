"""Where we attach to follow an engine's start and its end."""

from vllm_tracing.probe.hooks import liveness, startup
from vllm_tracing.probe.hooks.patching import hook, optional_hook
from vllm_tracing.probe.hooks.wrappers import Deciding, Observing

_CORE = "vllm.v1.engine.core:EngineCore"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"

HOOKS = (
    hook(
        "vllm.engine.arg_utils:EngineArgs.create_engine_config",
        Observing(startup.configuring, startup.configured, startup.configuring_failed),
        "the first stages of the start-up",
    ),
    hook(
        f"{_EXECUTOR}.__init__(vllm_config)",
        Observing(startup.building, startup.stage_ended, startup.stage_failed),
        "the start-up trace",
    ),
    hook(
        f"{_CORE}._initialize_kv_caches",
        startup.stage("prepare_model"),
        "the stage `prepare_model`",
    ),
    *(
        optional_hook(f"{_EXECUTOR}.{method}", startup.stage(name), f"the stage `{name}`")
        for method, name in (
            ("determine_available_memory", "profile_memory"),
            ("compile_or_warm_up_model", "warm_up"),
        )
    ),
    optional_hook(
        "vllm.tracing.otel:propagate_trace_to_env",
        Deciding(startup.choose_for_mark),
        "the stages that vLLM marks itself",
    ),
    hook(
        f"{_CORE}.__init__",
        Observing(on_error=startup.failed),
        "the error of a start that fails between two stages",
    ),
    # It runs before the API side learns of the failure, and kills the core.
    hook(
        "vllm.v1.engine.core:EngineCoreProc._send_engine_dead",
        Observing(liveness.core_failed),
        "the exception of a crash",
    ),
    hook(
        f"{_CORE}.shutdown",
        Observing(liveness.core_shutting_down),
        "telling a core's shutdown from its crash",
    ),
    optional_hook(
        "vllm.v1.engine.utils:shutdown(procs)",
        Observing(liveness.stopping_cores),
        "the signal that killed a core",
    ),
)
