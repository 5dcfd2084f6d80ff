"""Where we attach to learn what made a step slow. Each target is in only some installations."""

from vllm_tracing.probe.extractors import worker as extract
from vllm_tracing.probe.hooks import stalls, worker
from vllm_tracing.probe.hooks.patching import optional_hook
from vllm_tracing.probe.hooks.wrappers import Observing

_WORKER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1"
_KERNEL = stalls.timed("compile", extract.kernel_name)
_MARKS = Observing(worker.passed_mark, worker.passed_mark, worker.passed_mark)

HOOKS = (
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
