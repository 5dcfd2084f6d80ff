"""Where we attach to learn what made a step slow. Each target is in only some installations."""

import functools

from vllm_tracing.probe.extractors import worker as extract
from vllm_tracing.probe.hooks import patching, stalls, worker
from vllm_tracing.probe.hooks.wrappers import Observing

_Hook = functools.partial(patching.Hook, needed=False)
_WORKER = ("vllm.v1.worker.worker_base", "WorkerWrapperBase")
_CONNECTOR = ("vllm.distributed.kv_transfer.kv_connector.v1.base", "KVConnectorBase_V1")
_ADAPTERS = "vllm.lora.worker_manager"

HOOKS = (
    _Hook(*_WORKER, "init_device", (), Observing(worker.starting), "all that workers report"),
    _Hook(
        *_WORKER,
        "execute_model",
        (),
        Observing(worker.passed_mark, worker.passed_mark, worker.passed_mark),
        "the rank that was late",
    ),
    _Hook(
        *("triton.runtime.jit", "JITFunction"),
        "_do_compile",
        (),
        stalls.timed("compile", extract.kernel_name),
        "the compilation of Triton kernels",
    ),
    _Hook(
        *("triton.runtime.autotuner", "Autotuner"),
        "_bench",
        (),
        stalls.timed("compile", extract.kernel_name),
        "the tuning of Triton kernels",
    ),
    _Hook(
        *("torch._dynamo.convert_frame", ""),
        "_compile",
        ("code",),
        stalls.timed("compile", extract.function_name),
        "the work of torch.compile",
    ),
    _Hook(
        *("vllm.utils.jit_monitor", ""),
        "_handle_jit_event",
        ("backend", "fn_name"),
        Observing(worker.compiling),
        "the compilation of other kernels",
    ),
    _Hook(
        *(_ADAPTERS, "WorkerLoRAManager"),
        "_load_adapter",
        ("lora_request",),
        stalls.timed("lora", extract.adapter_name),
        "the loading of an adapter",
    ),
    # Once a step. What it calls for each adapter would cost more with a larger batch.
    _Hook(
        *(_ADAPTERS, "LRUCacheWorkerLoRAManager"),
        "_apply_adapters",
        (),
        stalls.timed("lora", waits=True),
        "the copying of an adapter to the device",
    ),
    _Hook(*_CONNECTOR, "__init__", (), Observing(after=stalls.connector_built), "KV connectors"),
    _Hook(
        *_CONNECTOR,
        "start_load_kv",
        (),
        stalls.timed("kv_transfer", lambda _: "load"),
        "blocking KV loads",
        overridable=True,
    ),
    _Hook(
        *_CONNECTOR,
        "wait_for_save",
        (),
        stalls.timed("kv_transfer", lambda _: "save", waits=True),
        "blocking KV saves",
        overridable=True,
    ),
    _Hook(
        *("vllm.distributed.eplb.eplb_state", "EplbState"),
        "rearrange",
        (),
        stalls.timed("rebalance", waits=True),
        "expert rebalancing",
    ),
    _Hook(
        *("vllm.v1.engine.core", "EngineCoreProc"),
        "_handle_client_request",
        ("request_type", "request"),
        Observing(stalls.handling, stalls.handled),
        "calls that the core serves between steps",
    ),
)
