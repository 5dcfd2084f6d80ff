"""A verdict as a sentence for the person who opens the trace."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vllm_tracing.daemon.causes.prefixes import CacheMiss
from vllm_tracing.daemon.causes.usage import IDLE, KEPT, LOADING
from vllm_tracing.daemon.causes.verdict import PRIORITY, Blame, Causes
from vllm_tracing.schema.cache_misses import MISS_REASONS
from vllm_tracing.schema.causes import (
    CAUSES,
    OWN_WORK,
    ROUTINE,
    SLOW_STEPS,
    WAIT_REASONS,
    clause,
    threshold,
)
from vllm_tracing.schema.formatting import count, duration
from vllm_tracing.schema.records import CACHE_RESET, LOAD_FAILED

_HOLDS = {
    "buffering": "a parser or other buffering held its tokens",
    "api_busy": "the API server was busy",
    "client": "the client did not read",
}
_PARKED = {
    LOADING: "KV blocks for a remote load",
    KEPT: "KV blocks that a connector kept after its end",
    IDLE: "{} while it waited for its client",
}
_OPENINGS = ("It", "It also", "And it")  # Of the sentences on losses.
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
    preempted_for: frozenset[str] = frozenset()
    recomputed_tokens: int | None = None
    miss: CacheMiss | None = None
    room_elsewhere: float | None = None
    slowed_by: float | None = None  # All of the engine's steps have become this much slower.
    asides: Mapping[str, str] | None = None  # What follows the clause of some causes.
    hold: StreamHold | None = None
    loop_was_idle: bool = False  # The API server's loop used no CPU for most of its blocks.
    waited_for_media: bool = False  # Its wait for a thread was for the one that processes media.


def notable_losses(causes: Causes) -> list[list[str]]:
    """Those that the culprit had a part in, the unusual one and a stall. The largest first."""
    times, culprit, unusual = causes.times, causes.culprit, causes.unusual
    groups = []
    if culprit is not None:
        blamed = sorted(filter(times.get, culprit.causes), key=times.__getitem__, reverse=True)
        # A small one is left out, unless the culprit's share would then exceed the rest.
        while len(blamed) > 1 and blamed[-1] != unusual:
            rest = _total(causes, blamed[:-1])
            if times[blamed[-1]] >= culprit.seconds / 5 or rest < culprit.seconds:
                break
            blamed.pop()
        groups.append(blamed)
    if unusual is not None and not (culprit and unusual in culprit.causes):
        groups.append([unusual])
    if causes.stall is not None and causes.stall != unusual:
        groups.append([causes.stall])
    return sorted(groups, key=lambda group: -_total(causes, group))


def _groups(causes: Causes) -> list[list[str]]:
    """The losses of each sentence. The verdict's own cause leads, and the rest go by size.

    Beside the notable ones, a loss is worth a word if it is half as large, or for routine
    sharing if it is larger.
    """
    times, groups = causes.times, notable_losses(causes)
    largest = _total(causes, groups[0])
    said = {*OWN_WORK, causes.unusual, causes.stall}
    said.update(causes.culprit.causes if causes.culprit else ())
    least = max(threshold(causes.seconds), largest / 2)
    others = [cause for cause in times if cause not in said and times[cause] >= least]
    others.sort(key=times.__getitem__, reverse=True)
    shared = [c for c in others if c in ROUTINE and (times[c] > largest or c == causes.name)]
    more = [[cause] for cause in others if cause not in ROUTINE] + [shared] * bool(shared)

    def place(group: list[str]) -> tuple[bool, float]:
        return causes.name not in group, -_total(causes, group)

    return sorted([*groups, *sorted(more, key=place)][: len(_OPENINGS)], key=place)


def _total(causes: Causes, group: Sequence[str]) -> float:
    return sum([causes.times[cause] for cause in group])


def describe(causes: Causes, details: Details) -> str:
    """It holds client text, such as a request's id, which a reader must escape.

    Whatever says more of a loss follows that loss at once.
    """
    groups = _groups(causes) if causes.is_notable else []
    waits = [group for group in groups if group[0].removeprefix("queue_") in WAIT_REASONS]
    stalls = [group for group in groups if group[0] in ("others_prefill", *SLOW_STEPS)]
    sentences: list[str] = []
    for group in groups:
        lost, culprit = _total(causes, group), causes.culprit
        *first, last = [
            clause(cause, causes.times[cause], causes.seconds) + _aside(cause, details)
            for cause in group
        ]
        listed = f"{', '.join(first)}, and {last}" if first else last
        sentences.append(f"{_OPENINGS[groups.index(group)]} {listed}.")
        if culprit is not None and group[0] in culprit.causes:
            whole = f"those {duration(lost)}" if first else "that"
            share = "all" if culprit.seconds >= 0.995 * lost else duration(culprit.seconds)
            name, how = _name(culprit, details), _how(culprit, details)
            sentences.append(f"{name} caused {share} of {whole}{how}.")
        elif causes.unusual in group and causes.shared_by and causes.shared_by > 1:
            sharers = count(causes.shared_by, "request")
            whose = "mostly of its own tenant" if causes.by_own_tenant else "and none stood out"
            sentences.append(f"That came from {sharers}, {whose}.")
        if waits and group is waits[0]:
            sentences += _about_the_wait(lost, causes, details)
        # The gap is worth saying only if it is much of the loss, as it is for a stream that froze.
        gap = details.longest_gap or 0.0
        if stalls and group is stalls[0] and gap >= max(lost / 5, _NOTICEABLE_GAP):
            sentences.append(f"Its longest gap between tokens was {duration(gap)}.")
    if groups and details.preempted_for - {LOAD_FAILED}:
        sentences.append(_preemptions(details))
    if details.hold is not None:
        sentences.append(_hold(details.hold))
    return " ".join(sentences)


def _about_the_wait(waited: float, causes: Causes, details: Details) -> Iterator[str]:
    if causes.slow_while_waiting >= waited / 3:
        slow = duration(min(causes.slow_while_waiting, waited))
        yield f"Slow steps, which are no request's fault, took {slow} of that wait."
    if details.room_elsewhere:
        room = duration(min(details.room_elsewhere, waited))
        yield f"Another engine had room for {room} of that wait."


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
    if held and culprit.parked:
        held = _PARKED[culprit.parked].format(held)
    return f" by holding {held}" if held else ""


def _preemptions(details: Details) -> str:
    times = {1: "once", 2: "twice"}.get(details.preemptions, f"{details.preemptions:,} times")
    again = details.recomputed_tokens
    why = " by a reset of the prefix cache" if details.preempted_for == {CACHE_RESET} else ""
    return f"It was preempted {times}{why}" + (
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
