"""Where we attach in an engine core and its workers."""

import functools

from vllm_tracing.probe.extractors import worker as extract
from vllm_tracing.probe.hooks import liveness, scheduler, stalls, startup, worker
from vllm_tracing.probe.hooks.patching import hook, optional_hook
from vllm_tracing.probe.hooks.scheduler import SchedulerState as State
from vllm_tracing.probe.hooks.wrappers import Deciding, Observing

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_CORE = "vllm.v1.engine.core:EngineCore"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_WORKER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"
_KERNEL = stalls.timed("compile", extract.kernel_name)
_MARKS = Observing(worker.passed_mark, worker.passed_mark, worker.passed_mark)
_with_state = functools.partial(Observing, state=State)

SCHEDULING = (
    hook(
        f"{_SCHEDULER}.__init__", Observing(after=scheduler.built), "an early start, and subclasses"
    ),
    hook(
        f"{_SCHEDULER}.add_request(request)", _with_state(State.queue), "llm_core", overridable=True
    ),
    hook(
        f"{_SCHEDULER}.schedule(throttle_prefills=None)",
        _with_state(State.begin_plan, State.end_plan, State.interrupted),
        "phases and wait reasons",
        overridable=True,
    ),
    hook(
        f"{_SCHEDULER}.update_from_output(scheduler_output)",
        _with_state(State.begin_update, State.end_update, State.interrupted),
        "the first token and stalls",
        overridable=True,
    ),
    # Runs first, because vLLM resets `num_computed_tokens` here. Releases without this method
    # are covered by scanning for preempted requests.
    optional_hook(
        f"{_SCHEDULER}._preempt_request(request)",
        _with_state(State.preempt),
        "preemptions outside a step",
    ),
    # Every finish passes here.
    hook(
        f"{_SCHEDULER}._free_request(request)",
        _with_state(after=State.finish),
        "how llm_core ended",
    ),
    optional_hook(
        f"{_SCHEDULER}.set_pause_state",
        _with_state(after=State.pause_changed),
        "the wait reason `paused`",
    ),
    optional_hook(
        "vllm.v1.core.sched.pp_utils:PPMicrobatchCap.apply",
        Observing(after=scheduler.step_capped),
        "the wait reason `microbatch_cap`",
    ),
    hook(
        f"{_SCHEDULER}.reset_prefix_cache",
        _with_state(after=State.cache_reset),
        "telling a reset of the prefix cache from an eviction",
    ),
    hook(
        f"{_SCHEDULER}.shutdown",
        _with_state(State.shutting_down),
        "the progress of requests in a core that stops",
    ),
)

START_AND_END = (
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

# What made a step slow. Each target is in only some installations.
STALLS = (
    optional_hook(f"{_WORKER}.init_device", Observing(worker.starting), "all that workers report"),
    optional_hook(f"{_WORKER}.execute_model", _MARKS, "the rank that was late"),
    optional_hook(
        "triton.runtime.jit:JITFunction._do_compile", _KERNEL, "the compilation of Triton kernels"
    ),
    optional_hook(
        "triton.runtime.autotuner:Autotuner._bench", _KERNEL, "the tuning of Triton kernels"
    ),
    optional_hook(
        "torch._dynamo.convert_frame:_compile(code)",
        stalls.timed("compile", extract.function_name),
        "the work of torch.compile",
    ),
    optional_hook(
        "vllm.utils.jit_monitor:_handle_jit_event(backend, fn_name)",
        Observing(worker.compiling),
        "the compilation of other kernels",
    ),
    optional_hook(
        "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter(lora_request)",
        stalls.timed("lora", extract.adapter_name),
        "the loading of an adapter",
    ),
    # Once a step. What it calls for each adapter would cost more with a larger batch.
    optional_hook(
        "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager._apply_adapters",
        stalls.timed("lora", waits=True),
        "the copying of an adapter to the device",
    ),
    optional_hook(
        f"{_CONNECTOR}.__init__", Observing(after=stalls.connector_built), "KV connectors"
    ),
    optional_hook(
        f"{_CONNECTOR}.start_load_kv",
        stalls.timed("kv_transfer", lambda _: "load"),
        "blocking KV loads",
        overridable=True,
    ),
    optional_hook(
        f"{_CONNECTOR}.wait_for_save",
        stalls.timed("kv_transfer", lambda _: "save", waits=True),
        "blocking KV saves",
        overridable=True,
    ),
    optional_hook(
        "vllm.distributed.eplb.eplb_state:EplbState.rearrange",
        stalls.timed("rebalance", waits=True),
        "expert rebalancing",
    ),
    optional_hook(
        "vllm.v1.engine.core:EngineCoreProc._handle_client_request(request_type, request)",
        Observing(stalls.handling, stalls.handled),
        "calls that the core serves between steps",
    ),
)
