"""The one table of causes: what each is called, how it is said, and what to do about it."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tracing.schema import advice
from vllm_tracing.schema.advice import Advice, Advise, EngineSettings
from vllm_tracing.schema.cache_misses import MISS_REASONS
from vllm_tracing.schema.formatting import share_of

# A second is the request's own work, or a loss, or cannot be told to be either.
OWN, LOSS, UNKNOWN = "own", "loss", "unknown"
HANDOVER = "handover"
# A loss matters if it took this share of the request, or this many seconds.
_MATTERS_SHARE, _MATTERS_SECONDS = 0.1, 0.5


class Cause(NamedTuple):
    name: str  # In the attribute `vllm.cause.time.<name>`.
    label: str  # For tables.
    meaning: str  # For the reference.
    clause: str  # Follows "It" in a sentence, and holds the place for the time.
    phase: str = "preempted"  # Whose colour it takes; "stall" and "preempted" are those of a loss.
    kind: str = LOSS
    advise: Advise | None = None
    held: str | None = None  # What a culprit holds, to cause it.


def _wait(
    reason: str, why: str, advise: Advise | None = None, *, note: str = "", held: str | None = None
) -> Cause:
    """`note` is for the reference alone."""
    meaning = f"It waited {why} ({note})." if note else f"It waited {why}."
    words = f"queue: {reason}", meaning, "waited {} " + why
    return Cause(f"queue_{reason}", *words, "queue", LOSS, advise, held)


def _slow_step(evidence: str, label: str, when: str, remedy: str | None = None) -> Cause:
    """A hook that notes a stall named `evidence` is all that such a cause needs besides."""
    name, meaning = f"slow_step_{evidence}", f"Time lost {when}."
    advise = advice.fixed(remedy) if remedy else None
    return Cause(name, f"slow steps: {label}", meaning, "lost {} " + when, advise=advise)


TOKENIZER = "queue_tokenizer"
_CAUSES = (
    Cause(
        "own_prefill",
        "own prefill",
        "The steps that computed its prompt, as long as they would take with it alone.",
        "spent {} on its own prompt",
        phase="prefill",
        kind=OWN,
    ),
    Cause(
        "own_decode",
        "own decode",
        "The steps that gave it tokens, as long as they would take with it alone.",
        "spent {} generating its answer",
        phase="decode",
        kind=OWN,
    ),
    Cause(
        "others_prefill",
        "others' prefill",
        "What others' prefill added to its steps, before the first token too.",
        "lost {} in steps shared with other requests' prefill",
        phase="stall",
        advise=advice.shorter_steps,
    ),
    Cause(
        "others_decode",
        "others' decode",
        "What others' decoding added to its steps, by their number and their contexts.",
        "lost {} in steps shared with other requests' decoding",
        phase="stall",
        advise=advice.fixed(
            "Every step slows with the number of streams and their contexts. Spread them over "
            "more replicas, or give long contexts a replica of their own."
        ),
    ),
    _wait("max_num_seqs", "because every sequence slot was taken", advice.more_slots, held="slots"),
    _wait(
        "token_budget",
        "because other requests used up each step's tokens",
        advice.more_tokens,
        note="`--max-num-batched-tokens`",
    ),
    _wait(
        "kv_cache",
        "because the KV cache was full",
        advice.more_kv_room,
        note="for it, or for the request ahead of it",
        held="KV blocks",
    ),
    _wait(
        "lora_slots",
        "because other adapters held every LoRA slot",
        advice.higher("max_loras", "runs more adapters in one batch"),
        note="`--max-loras`",
        held="a LoRA slot",
    ),
    _wait(
        "grammar",
        "while its structured-output grammar compiled",
        advice.fixed("A simpler schema compiles sooner, and a repeated one is cached."),
    ),
    _wait("remote_kv", "while a KV connector loaded its cache"),
    _wait(
        "remote_encoder", "while a connector fetched its encoded media", note="from another node"
    ),
    _wait("prefix_in_flight", "while another request computed the prefix that they share"),
    _wait(
        "priority",
        "while later, more urgent requests passed it",
        advice.fixed(
            "Under --scheduling-policy priority, a request waits for as long as more urgent ones "
            "come. A lower `priority` value in the request makes it more urgent."
        ),
    ),
    _wait("microbatch_cap", "because the pipeline's micro-batches were full"),
    _wait(
        "draft_slots",
        "because draft tokens took the rest of each step",
        advice.higher("max_num_batched_tokens", "leaves room beside the drafts"),
    ),
    _wait(
        "encoder_budget",
        "because the multimodal encoder's budget was used up",
        advice.higher("max_num_batched_tokens", "raises the encoder's budget too"),
        note="or its cache",
    ),
    _wait("kv_load_limit", "because the KV connector was at its limit of loads", advice.more_loads),
    _wait(
        "prefill_interval",
        "for a step in which prefills are allowed",
        advice.lower("prefill_schedule_interval", "admits prompts more often"),
        note="`--prefill-schedule-interval`",
    ),
    _wait(
        "prefill_hold",
        "while the ranks held prefills back to run them together",
        advice.higher("prefill_hold_ttft_weight", "holds prefills for less long"),
        note="`--enable-prefill-hold`",
    ),
    _wait("paused", "while the scheduler was paused"),
    _wait("running_step", "behind a step that was already running", advice.shorter_steps),
    _wait(
        "unknown",
        "for a reason that the scheduler did not show",
        note="as in the brief hand-over to an idle core",
    ),
    Cause(
        "preempted",
        "recompute after preemption",
        "Computing again what a preemption had thrown away.",
        "spent {} computing again what a preemption threw away",
        phase="recompute",
        advise=advice.fewer_preemptions,
    ),
    Cause(
        "kv_load_failed",
        "failed KV load",
        "Computing what a KV connector failed to load.",
        "spent {} computing what a KV connector had failed to load",
        phase="recompute",
        advise=advice.fixed("Look in the server's log for the KV connector's error at that time."),
    ),
    Cause(
        "cache_miss",
        "prefix cache miss",
        "Computing a prefix that had been computed before.",
        "spent {} on a prefix that had been computed before",
        phase="recompute",
    ),
    # Where two stalls overlap, as with a collection inside a compilation, the first here counts.
    _slow_step(
        "gc",
        "GC",
        "while the engine collected garbage",
        "VLLM_GC_DEBUG=1 logs each collection in the core, and what it found.",
    ),
    _slow_step(
        "compile",
        "compilation",
        "while a kernel was compiled or tuned",
        "Send such a request before the server takes traffic, and keep the compilers' caches "
        "across restarts.",
    ),
    _slow_step(
        "lora",
        "LoRA load",
        "while an adapter was loaded",
        "--lora-modules loads adapters at the start. A higher --max-cpu-loras keeps more of them "
        "in memory, and a higher --max-loras on the device.",
    ),
    _slow_step(
        "rebalance",
        "expert rebalancing",
        "while experts were rebalanced",
        "A higher step_interval in --eplb-config does that less often.",
    ),
    _slow_step(
        "kv_transfer",
        "KV transfer",
        "while a KV connector blocked the step",
        "Check the connector's store and network, and whether it can transfer asynchronously.",
    ),
    _slow_step("call", "a call to the core", "while the core served a call between steps"),
    _slow_step(
        "cpu",
        "no CPU",
        "while the engine got no CPU, being throttled, starved or stopped",
        "Check the container's CPU limit, and what else runs on the engine's cores.",
    ),
    _slow_step(
        "rank",
        "a late worker",
        "while the workers waited for one that was late",
        "If it is always the same rank, profile that process, and check its card and its cores.",
    ),
    _slow_step(
        "unexplained",
        "unexplained",
        "in steps that took far longer than their work explains",
        "Look in the server's log at that time, and at the card for throttling.",
    ),
    Cause(
        "api_blocked",
        "API server blocked",
        "The API server's event loop was blocked, before or after the engine's work.",
        "lost {} while the API server's event loop was blocked",
        advise=advice.fixed(
            "With a higher --api-server-count, a blocked API process holds up fewer requests."
        ),
    ),
    Cause(
        TOKENIZER,
        "queue: tokenizer",
        "Other requests held the API server's threads for templates, tokenizers and media.",
        "waited {} for a thread of the API server to prepare its prompt",
        advise=advice.higher(
            "renderer_num_workers", "tokenizes more prompts at once, if there are CPUs for that"
        ),
        held="the threads",
    ),
    Cause(
        "preprocess",
        "preprocess",
        "From arrival to the hand-off to the core.",
        "spent {} before the engine, where it is read, templated and tokenized",
        phase="preprocess",
        kind=OWN,
    ),
    Cause(
        "respond",
        "respond",
        "From the core's end to the response's last byte.",
        "spent {} after the engine was done, until the response was delivered",
        phase="respond",
        kind=OWN,
    ),
    Cause(
        HANDOVER,
        "hand-over",
        "In the tools only: a split request's time between its prefill node and its decode node.",
        "spent {} between the prefill node and the decode node",
        phase=HANDOVER,
    ),
    Cause(
        "idle",
        "idle",
        "A streaming-input session waited for its client.",
        "spent {} waiting for the client's next chunk of input",
        phase="idle",
        kind=OWN,
    ),
    Cause(
        "unknown",
        "unknown cause",
        "Time that lost records hide, and steps that never ended or that cannot be priced.",
        "spent {} that the trace cannot account for",
        phase="unknown",
        kind=UNKNOWN,
    ),
)
# Advice that takes the place of a cause's own, where the request shows that this helps more.
LONG_PROMPT, CAPACITY, ROUTING = "long_prompt", "capacity", "routing"
_REMEDIES = {
    LONG_PROMPT: advice.shorter_chunks,
    CAPACITY: advice.fixed(
        "Prompts keep the device busy, so a higher budget would gain little. Spread them over "
        "more replicas."
    ),
    ROUTING: advice.fixed(
        "Route requests by each engine's load, and do not pin them to one with "
        "`X-data-parallel-rank`."
    ),
}

CAUSES = {cause.name: cause for cause in _CAUSES}
WAIT_REASONS = {c.name.removeprefix("queue_"): c for c in _CAUSES if c.phase == "queue"}
SLOW_STEPS = tuple(name for name in CAUSES if name.startswith("slow_step_"))
OWN_WORK = tuple(cause.name for cause in _CAUSES if cause.kind == OWN)
SHARED_STEPS = ("others_prefill", "others_decode")
# These are how a busy server works, so they need a reason to be mentioned.
ROUTINE = (*SHARED_STEPS, "queue_running_step")
NO_LOSS = frozenset(cause.name for cause in _CAUSES if cause.kind != LOSS)


def cause_named(name: str) -> Cause:
    """One from a later release's file is a loss, and is shown by its name."""
    plain = name.replace("{", "").replace("}", "")
    return CAUSES.get(name) or Cause(name, name, "", "spent {} on " + plain)


def clause(cause: str, seconds: float, whole: float) -> str:
    """Such as "waited 3.10 s (62%) because the KV cache was full"."""
    return cause_named(cause).clause.format(share_of(seconds, whole))


def time_lost(ledger: Mapping[str, float]) -> float:
    return sum([seconds for cause, seconds in ledger.items() if cause not in NO_LOSS])


def threshold(seconds: float) -> float:
    """From how many seconds a loss matters to a request of this length."""
    return min(_MATTERS_SHARE * seconds, _MATTERS_SECONDS)


def advice_for(subject: str | None, settings: EngineSettings) -> Advice | None:
    """`subject` is a cause, the reason for a cache miss, or a remedy. Many have no advice."""
    row = CAUSES.get(subject or "") or MISS_REASONS.get(subject or "")
    advise = row.advise if row else _REMEDIES.get(subject or "")
    return advise(settings) if advise else None
