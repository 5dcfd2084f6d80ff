"""The names that are about an engine as a whole."""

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

# Set to "true" by the simulator, through OTEL_RESOURCE_ATTRIBUTES.
SIMULATED_RESOURCE = "vllm.device.simulated"
