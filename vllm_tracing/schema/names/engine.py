"""The names that are about an engine as a whole."""

from vllm_tracing.schema.names.metric import MODEL_LABELS, Metric

STEPS_SPAN = "scheduler_steps"
STEP_EVENT = "step.BATCH_SUMMARY"

STEP_EVENT_ATTRIBUTES = {
    "step.id": "The same count as `scheduler.step`.",
    "step.duration": "Seconds, with the forward pass. Overlapped steps count their shared time "
    "once.",
    "queue.running": "Requests running.",
    "queue.waiting": "Requests waiting.",
    "batch.prefill_tokens": "Prompt and recomputed tokens in the batch.",
    "batch.decode_tokens": "The other tokens in the batch, drafts included.",
    "batch.finished": "Requests that finished in this step.",
    "batch.preempted": "Requests preempted to plan this step.",
    "kv.usage": "The share of the KV cache in use, from 0 to 1.",
}

STARTUP_SPAN = "vllm.engine.startup"
STAGE_SPAN_PREFIX = "vllm.startup."
FREEZE_SPAN = "vllm.engine.freeze"
CRASH_SPAN = "vllm.engine.crash"
TIMELINE_SPAN = "vllm.engine.timeline"
STEP_MODEL_SPAN = "vllm.engine.step_model"
CONFIG_PREFIX = "vllm.config."

_ENGINE = {"vllm.engine.index": "The engine's data-parallel rank."}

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

STARTUP_ATTRIBUTES = {
    **_ENGINE,
    "vllm.version": "vLLM's version.",
    "vllm.config.<setting>": "A setting that bears on latency, by the name of its flag, such as "
    "`max_num_seqs`; and `model`, the served name.",
    "vllm.startup.failed_stage": "The stage in which the start failed.",
    "vllm.startup.stack": "`file:line function` for each frame of its exception, innermost last.",
    "vllm.startup.observed": "`false` if only the settings are known, as after a restart of the "
    "export process. The span then has no length.",
    "error.type": "The class of the exception that ended the start, or `process_died`.",
}

_BATCHES = {
    "vllm.batch.steps": "The unfinished steps, oldest first.",
    "vllm.batch.size": "Engine requests in them.",
    "vllm.batch.prefill_tokens": "Their prompt and recomputed tokens.",
    "vllm.batch.decode_tokens": "Their other tokens.",
    "vllm.batch.request_ids": "Up to 128 of their requests, newest first. Each sampled one also "
    "has a link.",
    "vllm.batch.joined_request_ids": "Those that had just joined: no step of theirs had finished.",
    "vllm.batch.joined": "How many had just joined.",
    "vllm.queue.running": "Engine requests that were running.",
    "vllm.queue.waiting": "Engine requests that were waiting in the scheduler.",
    "vllm.kv.usage": "The share of the KV cache in use.",
}

FREEZE_ATTRIBUTES = {
    **_ENGINE,
    "vllm.freeze.id": "The same on both spans of one freeze. Both begin when it did.",
    "vllm.freeze.of": "What stood still: `step`, or `event_loop` in an API server.",
    "vllm.freeze.state": "`ongoing` on the first span. On the second, which has its whole "
    "length: `recovered`, `died`, or `unknown` if tracing was paused or stopped first.",
    "vllm.freeze.text": "The sentence in the log.",
    "vllm.freeze.expected": "Seconds that the step should have taken, if the step model fits.",
    "vllm.freeze.stacks": "One text for each thread: its name, then `file:line function` for each "
    "frame, innermost last. Left out if the process could not answer.",
    "vllm.freeze.threads": "What the kernel says of the process and its workers.",
    "process.pid": "The process that stood still.",
    **_BATCHES,
}

CRASH_ATTRIBUTES = {
    **_ENGINE,
    "vllm.crash.id": "Also on each request that it ended.",
    "vllm.crash.kind": "`exception`, or `killed` if the process ended without a word.",
    "vllm.crash.text": "The sentence in the log.",
    "vllm.crash.stack": "`file:line function` for each frame of the exception, innermost last.",
    "vllm.crash.signal": "The signal that killed it, such as `SIGSEGV`, if its parent could tell.",
    "vllm.crash.out_of_memory": "`true` if the kernel killed a process of this control group for "
    "lack of memory just then.",
    "error.type": "The class of the exception, or `process_died`.",
    "process.pid": "The core's process.",
    **_BATCHES,
}

# On the `llm_request` and `llm_core` spans of the requests that a crash ended.
CRASHED_REQUEST_ATTRIBUTES = {
    "vllm.crash.id": "The crash that ended it. A link leads there.",
    "vllm.crash.role": "`in_step` if it was in an unfinished step, else `running`, `waiting` or "
    "`other_engine`. `unknown` if a killed core had not reported it yet.",
    "vllm.crash.just_joined": "With `in_step`: whether no step of its own had finished yet.",
}

# `vllm_tracing.timeline` writes and reads these.
TIMELINE_ATTRIBUTES = {
    **_ENGINE,
    "vllm.timeline.running": "Mean engine requests running. Like the next ones, this is a text "
    "with one number for each second from the span's start, and is left out if all are 0.",
    "vllm.timeline.waiting": "Mean engine requests waiting.",
    "vllm.timeline.kv_usage": "The highest share of the KV cache in use.",
    "vllm.timeline.steps": "Steps that ended.",
    "vllm.timeline.prefill_tokens": "Their prompt and recomputed tokens.",
    "vllm.timeline.decode_tokens": "Their other tokens, drafts included.",
    "vllm.timeline.preemptions": "Preemptions.",
    "vllm.timeline.busy": "Seconds spent in steps.",
    "vllm.timeline.prefill": "Of those, the seconds that the step model gives to prefill.",
    "vllm.timeline.slow_steps": "Slow steps that ended.",
    "vllm.timeline.slow_step_gc": "The excess seconds of slow steps, in garbage collection.",
    "vllm.timeline.slow_step_cpu": "The same, without a CPU.",
    "vllm.timeline.slow_step_unexplained": "The same, with no evidence.",
    "vllm.timeline.speed_change": "A lasting change: steps now take this many times as long.",
    "vllm.timeline.gaps": "The gaps between tokens, as a text for each second: `bucket:count` "
    "pairs, each bucket after the first counted from the one before. Bucket b is 1.04^b µs.",
}

STEP_MODEL_ATTRIBUTES = {
    **_ENGINE,
    "vllm.step_model.curve": "Its coefficients in seconds, as JSON.",
    "vllm.step_model.steps": "The steps that it has learned from.",
    "vllm.step_model.error": "The median relative error of recent steps.",
    "vllm.step_model.prefill_error": "The same, of those that held a prefill.",
    "vllm.step_model.problem": "Why it should not be relied on, if so.",
    "vllm.step_model.seen": "The least and most `sequences`, `tokens`, `attention` and `context` "
    "in the batches that it has learned from, as JSON.",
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

# Set to "true" by the simulator, through OTEL_RESOURCE_ATTRIBUTES.
SIMULATED_RESOURCE = "vllm.device.simulated"
