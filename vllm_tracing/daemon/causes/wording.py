"""A verdict as a sentence for the person who opens the trace."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_tracing.daemon.causes.prefixes import Miss
from vllm_tracing.daemon.causes.verdict import PRIORITY, SLOW_STEPS, Causes, Culprit, threshold
from vllm_tracing.schema.formatting import count, duration, percent
from vllm_tracing.schema.names import OWN_WORK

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
_NOTICEABLE_GAP = 0.1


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
    """The culprit's and the unusual one first, then others that matter and are about as large."""
    times, culprit = causes.times, causes.culprit
    blamed = []
    if culprit is not None:
        blamed = [c for c in culprit.causes if times.get(c, 0.0) >= culprit.seconds / 20]
        blamed.sort(key=times.__getitem__, reverse=True)
    first = blamed
    if causes.unusual is not None and causes.unusual not in blamed:
        is_larger = times[causes.unusual] > sum([times[cause] for cause in blamed])
        first = [causes.unusual, *blamed] if is_larger else [*blamed, causes.unusual]
    least = max([threshold(causes.seconds), *(times[cause] / 2 for cause in first)])
    rest = [c for c in times if c not in OWN_WORK and c not in first and times[c] >= least]
    rest.sort(key=times.__getitem__, reverse=True)
    return [*first, *rest[: max(_MOST_LOSSES - len(first), 0)]]


def describe(causes: Causes, details: Details) -> str:
    """It holds client text, such as a request's id, which a reader must escape."""
    culprit = causes.culprit
    mentioned = losses_to_mention(causes) if culprit or causes.unusual else []
    blamed = [cause for cause in mentioned if culprit and cause in culprit.causes]
    waits = [cause for cause in mentioned if cause.startswith("queue_")]
    sentences: list[str] = []
    for cause in mentioned:
        opening = "It also" if sentences else "It"
        text = clause(cause, causes.times[cause], causes.seconds)
        sentences.append(f"{opening} {text}{_aside(cause, details)}.")
        if culprit is not None and blamed and cause == blamed[-1]:
            share = duration(min(culprit.seconds, sum([causes.times[c] for c in blamed])))
            sentences.append(f"{_name(culprit, details)} caused {share} of that{_how(culprit)}.")
        elif cause == causes.unusual and causes.shared_by and causes.shared_by > 1:
            sharers = count(causes.shared_by, "request")
            sentences.append(f"That came from {sharers}, and none stood out.")
        if waits and cause == waits[-1]:
            sentences += _about_the_wait(sum([causes.times[c] for c in waits]), causes, details)
    if details.preemptions and mentioned:
        sentences.append(_preemptions(details))
    stalls = [causes.times[c] for c in mentioned if c == "others_prefill" or c in SLOW_STEPS]
    # The gap is worth saying only if it is much of the loss, as it is for a stream that froze.
    if stalls and (gap := details.longest_gap or 0.0) >= max(max(stalls) / 5, _NOTICEABLE_GAP):
        sentences.append(f"Its longest gap between tokens was {duration(gap)}.")
    if details.hold is not None:
        sentences.append(_hold(details.hold))
    return " ".join(sentences)


def _about_the_wait(waited: float, causes: Causes, details: Details) -> Iterator[str]:
    if causes.slow_while_waiting >= waited / 3:
        slow = duration(min(causes.slow_while_waiting, waited))
        yield f"Slow steps, which are no request's fault, took {slow} of that wait."
    if details.room_elsewhere:
        yield f"Another engine had room for {duration(details.room_elsewhere)} of that wait."


def _aside(cause: str, details: Details) -> str:
    if cause == "cache_miss" and (miss := details.miss) is not None and miss.reason in _MISSES:
        idle = f" after {duration(miss.age / 1e9)} unused" if miss.age else ""
        idle = idle if miss.reason == "evicted" else ""
        return f": {count(miss.tokens, 'token')} {_MISSES[miss.reason]}{idle}"
    if cause.startswith("slow_step_") and details.slowed_by:
        return f"; all of the engine's steps were taking {details.slowed_by:.1f} times as long"
    return ""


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
