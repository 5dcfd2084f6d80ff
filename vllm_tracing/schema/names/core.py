"""The names on `llm_core` and its phases, and their metrics."""

from vllm_tracing.schema.names.metric import MODEL_LABELS, Metric
from vllm_tracing.schema.names.request import LONGEST_GAP

CORE_SPAN = "llm_core"

# Each is a span `vllm.<phase>` under llm_core.
CORE_PHASES = ("queue", "prefill", "decode", "preempted", "recompute", "idle")
# Each is an attribute `vllm.time.<part>` on llm_request.
TIME_PARTS = ("preprocess", *CORE_PHASES, "respond")

WAIT_REASONS = {
    "max_num_seqs": "Every sequence slot was taken (`--max-num-seqs`).",
    "token_budget": "Other requests used the step's tokens (`--max-num-batched-tokens`).",
    "kv_cache": "The KV cache had no room for it, or for the request ahead of it.",
    "lora_slots": "Other adapters held every LoRA slot (`--max-loras`).",
    "grammar": "Its structured-output grammar was compiling.",
    "remote_kv": "A KV connector was loading its cache.",
    "priority": "Requests that came later and were more urgent took what it waited for.",
    "microbatch_cap": "Pipeline parallelism capped the step's tokens.",
    "draft_slots": "The room that speculation reserves for drafts used the step's last tokens.",
    "encoder_budget": "The multimodal encoder's budget or cache was used up.",
    "kv_load_limit": "A KV connector was at its limit of loads.",
    "prefill_interval": "Prefills were deferred (`--prefill-schedule-interval`).",
    "paused": "The scheduler was paused.",
    "running_step": "It arrived while a step ran, and the scheduler had not looked at it yet.",
    "unknown": "None of the above was seen to hold, as in the brief hand-over to an idle core.",
}

CORE_ATTRIBUTES = {
    "vllm.request.id": "The engine's id for this prompt and choice.",
    "vllm.engine.index": "The data-parallel rank that ran it.",
    "vllm.abort.reason": "The outcome that cut it short.",
    "vllm.abort.unconfirmed": "`true` if only the core reported it, to which a stop string looks "
    "like an abort.",
    "vllm.preemption.count": "How often it was preempted.",
    "vllm.preemption.recomputed_tokens": "Tokens computed again because of preemption.",
    "vllm.cache.local_tokens": "Prompt tokens found in the local prefix cache.",
    "vllm.cache.external_tokens": "Prompt tokens loaded by a KV connector.",
    "vllm.spec_decode.drafted_tokens": "Draft tokens, if every step drafted in full, or with "
    "`--per-request-spec-decode-metrics`.",
    "vllm.spec_decode.accepted_tokens": "Accepted draft tokens. Without that flag, only those in "
    "the output, and not after a preemption.",
    "vllm.cache.miss.reason": "Why the prefix cache lacked part of its prompt: see the reasons.",
    "vllm.cache.miss.tokens": "Tokens that it computed, and that had been computed before.",
    "vllm.cache.miss.age": "Seconds since those tokens were last in use.",
    "vllm.cache.prefix.parts": "In the trace file only: a serial number for each part of the "
    "prompt, such as `1-4,90`. Within one run of a server, equal numbers mean an equal prefix.",
    "vllm.cache.prefix.stride": "In the trace file only: the tokens in each such part.",
    "vllm.wait.other_engine_had_room": "Seconds of its wait in the queue during which another "
    "engine on the host had no queue and a free slot.",
    "vllm.followed": "`true` on those of several cores that the request's phases follow.",
    "vllm.phases.omitted": "Phase spans left out, past the first 1,024. Totals include them.",
    "vllm.events.omitted": "Events left out, past the first 2,048.",
    "vllm.stall.longest_gap": "The most seconds between two of its tokens, preemption included.",
    "vllm.stall.time": "Extra seconds in decode steps shared with other requests' prefill.",
    "vllm.stall.culprit.request_id": "The request whose prefill cost it at least a third of "
    "that, if that share matters. A span link leads to it.",
    "vllm.stall.culprit.prefill_tokens": "The culprit's tokens in the steps that they shared.",
    "vllm.partial": "As on `llm_request`.",
    "error.type": "As on `llm_request`.",
}

MISS_REASONS = {
    "new": "No earlier prompt that is remembered began this way.",
    "evicted": "This engine had computed it, and has since given its blocks to others.",
    "reset": "This engine had computed it, and its prefix cache has since been reset.",
    "in_flight": "A request with the same prefix was still in prefill.",
    "other_engine": "Only another data-parallel engine had computed it.",
}

CORE_EVENTS = {
    "journey.QUEUED": "The scheduler took it in.",
    "journey.SCHEDULED": "It entered a batch. `schedule.kind` is `FIRST` or `RESUME`.",
    "journey.FIRST_TOKEN": "Its first token was sampled. Once.",
    "journey.PREEMPTED": "It lost its place and its KV blocks.",
    "journey.FINISHED": "`finish.status` is `stopped`, `length`, `aborted`, `ignored` or `error`.",
}

JOURNEY_EVENT_ATTRIBUTES = {
    "scheduler.step": "Counts `schedule()` calls from 1.",
    "phase": "The phase that it entered, such as `prefill`; on FINISHED, the one it ended in.",
    "prefill.done_tokens": "A high-water mark, cached tokens included: preemption never lowers it.",
    "prefill.total_tokens": "The prompt's length.",
    "decode.done_tokens": "Tokens generated so far.",
    "decode.max_tokens": "The most that it may generate.",
    "num_preemptions": "Preemptions so far.",
}

PHASE_ATTRIBUTES = {
    "vllm.wait.reason": "On `vllm.queue` and `vllm.preempted`: what held it longest.",
}
PHASE_TIME = Metric(
    "vllm.phase.time", "counter", "s", "The sum of `vllm.time.*`.", (*MODEL_LABELS, "vllm.phase")
)
WAIT_TIME = Metric(
    "vllm.wait.time",
    "counter",
    "s",
    "Time that engine requests spent queued or preempted.",
    (*MODEL_LABELS, "vllm.wait.reason"),
)
RECOMPUTED_TOKENS = Metric(
    "vllm.tokens.recomputed", "counter", "{token}", "Tokens computed twice.", MODEL_LABELS
)
PREEMPTIONS = Metric("vllm.preemptions", "counter", "{preemption}", "Preemptions.", MODEL_LABELS)
STALL_TIME = Metric(
    "vllm.stall.time", "counter", "s", "The sum of `vllm.stall.time`.", MODEL_LABELS
)
ENGINE_LONGEST_GAP = Metric(
    "vllm.stall.longest_gap",
    "histogram",
    "s",
    "Each engine request's longest gap between two tokens, preemption included.",
    MODEL_LABELS,
    LONGEST_GAP.bounds,
)
STALLED_REQUESTS = Metric(
    "vllm.stall.requests",
    "counter",
    "{request}",
    "Requests whose stall had a culprit.",
    MODEL_LABELS,
)
