"""A verdict as a sentence for the person who opens the trace."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_tracing.daemon.causes.prefixes import CacheMiss
from vllm_tracing.daemon.causes.verdict import PRIORITY, Blame, Causes
from vllm_tracing.schema.causes import CAUSES, MISS_REASONS, OWN_WORK, SLOW_STEPS, clause, threshold
from vllm_tracing.schema.formatting import count, duration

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

    name_culprit: bool = True
    longest_gap: float | None = None
    preemptions: int = 0
    recomputed_tokens: int | None = None
    miss: CacheMiss | None = None
    room_elsewhere: float | None = None
    slowed_by: float | None = None  # All of the engine's steps have become this much slower.
    asides: Mapping[str, str] | None = None  # What follows the clause of some causes.
    hold: StreamHold | None = None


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
            sentences.append(
                f"{_name(culprit, details)} caused {share} of that{_how(culprit, details)}."
            )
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
    if cause == "cache_miss" and (miss := details.miss) is not None and miss.tokens:
        idle = f" after {duration(miss.age / 1e9)} unused" if miss.age else ""
        idle = idle if miss.reason == "evicted" else ""
        return f": {count(miss.tokens, 'token')} {MISS_REASONS[miss.reason].clause}{idle}"
    if details.asides and cause in details.asides:
        return details.asides[cause]
    if cause.startswith("slow_step_") and details.slowed_by:
        return f"; all of the engine's steps were taking {details.slowed_by:.1f} times as long"
    return ""


def _name(culprit: Blame, details: Details) -> str:
    if culprit.usage is None:
        tenant = f"tenant {culprit.tenant}" if details.name_culprit else "another tenant"
        return f"The requests of {tenant}"
    if not details.name_culprit or culprit.usage.request_id is None:
        return "One other request"
    tenant = f" of tenant {culprit.tenant}" if culprit.tenant else ""
    return f"Request {culprit.usage.request_id}{tenant}"


def _how(culprit: Blame, details: Details) -> str:
    if culprit.cause == PRIORITY:
        return " by going first"
    if culprit.tokens:
        return f" with {count(culprit.tokens, 'prompt token')}" if details.name_culprit else ""
    held = CAUSES[culprit.cause].held
    return f" by holding {held}" if held else ""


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
