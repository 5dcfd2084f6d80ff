"""A verdict as a sentence for the person who opens the trace."""

from dataclasses import dataclass

from vllm_tracing.causes.figures import count, duration, percent
from vllm_tracing.causes.prefixes import Miss
from vllm_tracing.causes.verdict import PRIORITY, Causes, Culprit, threshold
from vllm_tracing.names import OWN_WORK

# Each follows "It" and holds the place for the time.
_CLAUSES = {
    "own_prefill": "spent {} on its own prompt",
    "own_decode": "spent {} generating its answer",
    "others_prefill": "lost {} in steps shared with other requests' prefill",
    "queue_max_num_seqs": "waited {} because every sequence slot was taken",
    "queue_token_budget": "waited {} because other requests used up each step's tokens",
    "queue_kv_cache": "waited {} because the KV cache was full",
    "queue_lora_slots": "waited {} because other adapters held every LoRA slot",
    "queue_priority": "waited {} while later, more urgent requests passed it",
    "queue_microbatch_cap": "waited {} because the pipeline's micro-batches were full",
    "queue_draft_slots": "waited {} because draft tokens took the rest of each step",
    "queue_encoder_budget": "waited {} because the multimodal encoder's budget was used up",
    "queue_kv_load_limit": "waited {} because the KV connector was at its limit of loads",
    "queue_prefill_interval": "waited {} for a step in which prefills are allowed",
    "queue_grammar": "waited {} while its structured-output grammar compiled",
    "queue_remote_kv": "waited {} while a KV connector loaded its cache",
    "queue_paused": "waited {} while the scheduler was paused",
    "queue_running_step": "waited {} behind a step that was already running",
    "queue_unknown": "waited {} for a reason that the scheduler did not show",
    "preempted": "spent {} computing again what a preemption threw away",
    "cache_miss": "spent {} on a prefix that had been computed before",
    "slow_step_gc": "lost {} while the engine core collected garbage",
    "slow_step_cpu": "lost {} while the engine got no CPU (throttled, starved or stopped)",
    "slow_step_unexplained": "lost {} in steps that took far longer than their work explains",
    "api_blocked": "lost {} while the API server's event loop was blocked",
    "preprocess": "spent {} before the engine, where it is read, templated and tokenized",
    "respond": "spent {} after the engine was done, until the response was delivered",
    "idle": "spent {} waiting for the client's next chunk of input",
    "unknown": "spent {} that the trace cannot account for",
}
_MISSES = {
    "evicted": "had been evicted",
    "reset": "were lost in a reset of the prefix cache",
    "in_flight": "were still being computed for another request",
    "other_engine": "had been computed on another engine",
}
_HOLDS = {
    "buffering": "a parser or other buffering held its tokens",
    "api_busy": "the API server was busy",
    "client": "the client did not read",
}
_MOST_LOSSES = 3


@dataclass(frozen=True, slots=True)
class StreamHold:
    """Tokens that the engine had made were not sent."""

    by: str  # A key of _HOLDS.
    at_first_chunk: bool
    seconds: float
    blocker: str | None = None  # What blocked the event loop, in words.


@dataclass(frozen=True, slots=True)
class Details:
    """What a sentence may add to the ledger."""

    name_culprits: bool = True
    longest_gap: float | None = None
    preemptions: int = 0
    recomputed_tokens: int | None = None
    miss: Miss | None = None
    room_elsewhere: float | None = None
    slowed_by: float | None = None  # All of the engine's steps have become this much slower.
    hold: StreamHold | None = None


def clause(cause: str, seconds: float, whole: float) -> str:
    """Such as "waited 3.10 s (62%) because the KV cache was full"."""
    spent = duration(seconds) + (f" ({percent(min(seconds / whole, 1.0))})" if whole else "")
    return _CLAUSES.get(cause, "spent {} on " + cause.replace("{", "").replace("}", "")).format(
        spent
    )


def losses_to_mention(causes: Causes) -> list[str]:
    """The culprit's and the unusual one first, then others that matter and are as large."""
    times = causes.times
    first = [causes.culprit.cause] if causes.culprit else []
    first += [causes.unusual] if causes.unusual and causes.unusual not in first else []
    first.sort(key=lambda cause: -times.get(cause, 0.0))
    least = max([threshold(causes.seconds), *(times.get(cause, 0.0) / 2 for cause in first)])
    rest = [c for c in times if c not in OWN_WORK and c not in first and times[c] >= least]
    return [*first, *sorted(rest, key=times.__getitem__, reverse=True)][:_MOST_LOSSES]


def describe(causes: Causes, details: Details) -> str:
    """It holds client text, such as a request's id, which a reader must escape."""
    mentioned = losses_to_mention(causes) if causes.culprit or causes.unusual else []
    sentences: list[str] = []
    for cause in mentioned:
        opening = "It also" if sentences else "It"
        text = f"{opening} {clause(cause, causes.times.get(cause, 0.0), causes.seconds)}"
        sentences += [f"{text}{_aside(cause, details)}.", *_who(cause, causes, details)]
    waited = sum([causes.times.get(c, 0.0) for c in mentioned if c.startswith("queue_")])
    if waited and causes.slow_while_waiting >= waited / 3:
        slow = duration(min(causes.slow_while_waiting, waited))
        sentences.append(f"Slow steps, which are no request's fault, took {slow} of that wait.")
    if waited and details.room_elsewhere:
        sentences.append(f"Another engine had room for {duration(details.room_elsewhere)} of it.")
    if details.preemptions and mentioned:
        sentences.append(_preemptions(details))
    if details.hold is not None:
        sentences.append(_hold(details.hold))
    return " ".join(sentences)


def _aside(cause: str, details: Details) -> str:
    if cause == "cache_miss" and (miss := details.miss) is not None and miss.reason in _MISSES:
        idle = f" after {duration(miss.age / 1e9)} unused" if miss.age else ""
        idle = idle if miss.reason == "evicted" else ""
        return f": {count(miss.tokens, 'token')} {_MISSES[miss.reason]}{idle}"
    if cause.startswith("slow_step_") and details.slowed_by:
        return f"; all of the engine's steps were taking {details.slowed_by:.1f} times as long"
    stalls = cause == "others_prefill" or cause.startswith("slow_step_")
    if stalls and details.longest_gap and details.longest_gap >= 0.1 and not details.preemptions:
        return f"; its longest gap between tokens was {duration(details.longest_gap)}"
    return ""


def _who(cause: str, causes: Causes, details: Details) -> list[str]:
    culprit = causes.culprit
    if culprit is not None and culprit.cause == cause:
        return [f"{_name(culprit, details)} cost it {duration(culprit.seconds)}{_how(culprit)}."]
    if cause == causes.unusual and causes.shared_by and causes.shared_by > 1:
        return [f"{count(causes.shared_by, 'request')} had a share in that, and none a third."]
    return []


def _name(culprit: Culprit, details: Details) -> str:
    if culprit.account is None:
        tenant = f"tenant {culprit.tenant}" if details.name_culprits else "another tenant"
        return f"The requests of {tenant}"
    if not details.name_culprits or culprit.account.request_id is None:
        return "One other request"
    tenant = f" of tenant {culprit.tenant}" if culprit.tenant else ""
    return f"Request {culprit.account.request_id}{tenant}"


def _how(culprit: Culprit) -> str:
    if culprit.cause == PRIORITY:
        return " by going first"
    if culprit.tokens:
        return f" with {count(culprit.tokens, 'prompt token')}"
    held = {"queue_kv_cache": "KV blocks", "queue_lora_slots": "a LoRA slot"}
    held["queue_max_num_seqs"] = "slots"
    return f" by holding {held[culprit.cause]}" if culprit.cause in held else ""


def _preemptions(details: Details) -> str:
    times = {1: "once", 2: "twice"}.get(details.preemptions, f"{details.preemptions:,} times")
    again = details.recomputed_tokens
    return f"It was preempted {times}" + (
        f", and {count(again, 'token')} computed again." if again else "."
    )


def _hold(hold: StreamHold) -> str:
    late = (
        "Its first content was sent {} late"
        if hold.at_first_chunk
        else "Its stream stood still for {}"
    )
    why = f"{hold.blocker} blocked the API server" if hold.blocker else _HOLDS.get(hold.by, hold.by)
    return f"{late.format(duration(hold.seconds))} while the engine went on: {why}."
