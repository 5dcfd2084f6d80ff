"""The names that are about an engine as a whole."""

from vllm_tracing.schema.names.metric import MODEL_LABELS, Metric

STEPS_SPAN = "scheduler_steps"
STEP_EVENT = "step.BATCH_SUMMARY"


STARTUP_SPAN = "vllm.engine.startup"
STAGE_SPAN_PREFIX = "vllm.startup."
FREEZE_SPAN = "vllm.engine.freeze"
CRASH_SPAN = "vllm.engine.crash"
TIMELINE_SPAN = "vllm.engine.timeline"
STEP_MODEL_SPAN = "vllm.engine.step_model"


STARTUP_STAGES = {
    "imports": "From the start of a server's process until it reads its configuration.",
    "configure": "Reading the arguments and the model's configuration.",
    "launch": "Loading the tokenizer, and starting the core's process.",
    "workers": "Starting the workers, which includes the next two stages.",
    "init_device": "Setting up the device and the distributed groups.",
    "load_model": "Fetching and loading the weights.",
    "prepare_model": "All from the memory profile to the warm-up.",
    "profile_memory": "A trial run that finds the memory left for the KV cache.",
    "compile": "torch.compile.",
    "allocate_kv_cache": "Allocating the KV cache.",
    "warm_up": "Warm-up runs.",
    "capture_graphs": "Capturing CUDA graphs.",
    "<mark>": "Any other stage that vLLM marks, such as `load_weights`.",
}


FROZEN = Metric(
    "vllm.engine.frozen",
    "gauge",
    "s",
    "For how long a step or an API server's event loop has stood still; 0 unless it is a freeze.",
    (*MODEL_LABELS, "vllm.freeze.of"),
)
FREEZES = Metric(
    "vllm.engine.freezes", "counter", "{freeze}", "Freezes.", (*MODEL_LABELS, "vllm.freeze.of")
)
CRASHES = Metric("vllm.engine.crashes", "counter", "{crash}", "Engines that died.", MODEL_LABELS)

_BATCH_LABELS = (*MODEL_LABELS, "vllm.engine.index", "vllm.equal_work.batch")
EQUAL_WORK_STEPS = Metric(
    "vllm.equal_work.steps",
    "counter",
    "{step}",
    "Steps, by the nearest standard batch: `decode` or `prefill`, its tokens and its context.",
    _BATCH_LABELS,
)
EQUAL_WORK_TIME = Metric(
    "vllm.equal_work.time",
    "counter",
    "s",
    "What those steps would have taken with exactly that batch, without the excess of slow steps.",
    _BATCH_LABELS,
)

# Set to "true" by the simulator, through OTEL_RESOURCE_ATTRIBUTES.
SIMULATED_RESOURCE = "vllm.device.simulated"
