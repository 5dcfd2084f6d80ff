"""A verdict as sentences for the person who opens the trace."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from vllm_tracing.daemon.causes.ledger import WAITS
from vllm_tracing.daemon.causes.prefixes import EVICTED, CacheMiss
from vllm_tracing.daemon.causes.slow_step_log import Trait, main_clues
from vllm_tracing.daemon.causes.slow_steps import UNEXPLAINED, Clue
from vllm_tracing.daemon.causes.usage import IDLE, KEPT, LOADING, RequestUsage
from vllm_tracing.daemon.causes.verdict import PRIORITY, Blame, Finding
from vllm_tracing.schema.cache_misses import MISS_REASONS
from vllm_tracing.schema.causes import CAUSES, OWN_WORK, ROUTINE, SLOW_STEPS, clause, threshold
from vllm_tracing.schema.formatting import count, duration
from vllm_tracing.schema.records import CACHE_RESET, LOAD_FAILED, TRACE_ID, Blocker

# Whether the reader may learn of a tenant's requests.
MaySee = Callable[[str | None], bool]

_HOLDS = {
    "buffering": "a parser or other buffering held its tokens",
    "api_busy": "the API server was busy",
    "client": "the client did not read",
}
_BLOCKED = "blocked the API server"
_PARKED = {
    LOADING: "KV blocks for a remote load",
    KEPT: "KV blocks that a connector kept after its end",
    IDLE: "{} while it waited for its client",
}
_OPENINGS = ("It", "It also", "And it")  # Of the sentences on losses.
_NOTICEABLE_GAP = 0.1


class StreamHold(Struct):
    """Tokens that the engine had made were not sent."""

    by: str  # A key of _HOLDS.
    at_first_chunk: bool
    seconds: float
    # What blocked the event loop, if one thing did.
    blocker: Blocker | None = None
    by_collection: bool = False


class Details(Struct):
    """What a sentence or the advice may add to the ledger."""

    hold: StreamHold | None = None
    loop_was_idle: bool = False  # The API server's loop used no CPU for most of its blocks.
    waited_for_media: bool = False  # Its wait for a thread was for the one that processes media.
    # Of its last engine request:
    usage: RequestUsage | None = None
    longest_gap: float = 0.0
    preemptions: int = 0
    preempted_for: frozenset[str] = frozenset()
    recomputed_tokens: int | None = None
    miss: CacheMiss | None = None
    room_elsewhere: float = 0.0


def notable_losses(finding: Finding) -> list[list[str]]:
    """Those that the culprit had a part in, the unusual one and a stall. The largest first."""
    ledger, culprit, unusual = finding.ledger, finding.culprit, finding.unusual
    times, groups = ledger.times, []
    if culprit is not None:
        blamed = sorted(filter(times.get, culprit.causes), key=times.__getitem__, reverse=True)
        # A small one is left out, unless the culprit's share would then exceed the rest.
        while len(blamed) > 1 and blamed[-1] != unusual:
            rest = ledger.total(blamed[:-1])
            if times[blamed[-1]] >= culprit.seconds / 5 or rest < culprit.seconds:
                break
            blamed.pop()
        groups.append(blamed)
    if unusual is not None and not (culprit and unusual in culprit.causes):
        groups.append([unusual])
    if finding.stall is not None and finding.stall != unusual:
        groups.append([finding.stall])
    return sorted(groups, key=ledger.total, reverse=True)


def _groups(finding: Finding) -> list[list[str]]:
    """The losses of each sentence. The verdict's own cause leads, and the rest go by size.

    Beside the notable ones, a loss is worth a word if it is half as large, or for routine
    sharing if it is larger.
    """
    ledger, name, groups = finding.ledger, finding.verdict.cause, notable_losses(finding)
    times, largest = ledger.times, ledger.total(groups[0])
    said = {*OWN_WORK, finding.unusual, finding.stall}
    said.update(finding.culprit.causes if finding.culprit else ())
    least = max(threshold(ledger.seconds), largest / 2)
    others = [cause for cause in times if cause not in said and times[cause] >= least]
    others.sort(key=times.__getitem__, reverse=True)
    shared = [c for c in others if c in ROUTINE and (times[c] > largest or c == name)]
    more = [[cause] for cause in others if cause not in ROUTINE] + [shared] * bool(shared)

    def place(group: list[str]) -> tuple[bool, float]:
        return name not in group, -ledger.total(group)

    return sorted([*groups, *sorted(more, key=place)][: len(_OPENINGS)], key=place)


class Wording:
    """For one reader, who must escape it: it holds client text, such as a request's id."""

    def __init__(self, finding: Finding, details: Details, may_see: MaySee) -> None:
        self._finding, self._details, self._may_see = finding, details, may_see
        self._ledger, self._clues = finding.ledger, main_clues(finding.clues or {})

    def slow_step_detail(self) -> str | None:
        """That of the largest clue."""
        return self._detail_of([*self._clues.values()][-1]) if self._clues else None

    def sentences(self) -> Iterator[str]:
        """Whatever says more of a loss follows that loss at once."""
        ledger, details = self._ledger, self._details
        groups = _groups(self._finding) if self._finding.is_notable else []
        wait = next((group for group in groups if group[0] in WAITS), None)
        stall = next((it for it in groups if it[0] in ("others_prefill", *SLOW_STEPS)), None)
        for opening, group in zip(_OPENINGS, groups, strict=False):
            lost = ledger.total(group)
            *first, last = [
                clause(cause, ledger.times[cause], ledger.seconds) + self._aside(cause)
                for cause in group
            ]
            yield f"{opening} {', '.join(first)}, and {last}." if first else f"{opening} {last}."
            yield from self._whose_doing(group, lost)
            if group is wait:
                yield from self._about_the_wait(lost)
            # The gap is worth saying only if it is much of the loss, as for a stream that froze.
            if group is stall and details.longest_gap >= max(lost / 5, _NOTICEABLE_GAP):
                yield f"Its longest gap between tokens was {duration(details.longest_gap)}."
        if groups and details.preempted_for - {LOAD_FAILED}:
            yield _preemptions(details)
        if details.hold is not None:
            yield self._hold(details.hold)

    def _whose_doing(self, group: Sequence[str], lost: float) -> Iterator[str]:
        finding, culprit = self._finding, self._finding.culprit
        if culprit is not None and group[0] in culprit.causes:
            whole = f"those {duration(lost)}" if len(group) > 1 else "that"
            share = "all" if culprit.seconds >= 0.995 * lost else duration(culprit.seconds)
            is_named = self._may_see(culprit.tenant)
            yield f"{_name(culprit, is_named)} caused {share} of {whole}{_how(culprit, is_named)}."
        elif finding.unusual in group and (sharers := finding.verdict.shared_by or 0) > 1:
            whose = "mostly of its own tenant" if finding.by_own_tenant else "and none stood out"
            yield f"That came from {count(sharers, 'request')}, {whose}."

    def _about_the_wait(self, waited: float) -> Iterator[str]:
        if self._ledger.slow_while_waiting >= waited / 3:
            slow = duration(min(self._ledger.slow_while_waiting, waited))
            yield f"Slow steps, which are no request's fault, took {slow} of that wait."
        if self._details.room_elsewhere:
            room = duration(min(self._details.room_elsewhere, waited))
            yield f"Another engine had room for {room} of that wait."

    def _aside(self, cause: str) -> str:
        """What follows the clause of a cause."""
        if cause == "cache_miss" and (miss := self._details.miss) is not None and miss.tokens:
            age = miss.age if miss.reason == EVICTED else None
            idle = f" after {duration(age / 1e9)} unused" if age else ""
            return f": {count(miss.tokens, 'token')} {MISS_REASONS[miss.reason].clause}{idle}"
        if cause not in SLOW_STEPS or self._finding.history is None:
            return ""
        timer, start, end = self._finding.history.timer, self._ledger.start, self._ledger.end
        if cause == UNEXPLAINED and (company := timer.slow_steps.came_and_went_with(start, end)):
            return f"; they came and went with {self._company(company)}"
        if clue := self._clues.get(cause):
            places = {"engine": clue.engine, "rank": clue.rank}
            where = ", ".join([f"{kind} {n}" for kind, n in places.items() if n is not None])
            if words := ": ".join(filter(None, (where, self._detail_of(clue)))):
                return f" ({words})"
        factor = timer.slowed_by(start, end)
        return (
            f"; all of the engine's steps were taking {factor:.1f} times as long" if factor else ""
        )

    def _detail_of(self, clue: Clue) -> str | None:
        """An adapter may be any tenant's."""
        return clue.detail if clue.cause != "slow_step_lora" or self._may_see(None) else None

    def _company(self, found: Trait | RequestUsage) -> str:
        if isinstance(found, Trait):
            is_shown = not found.is_a_name or self._may_see(None)
            return f"the requests with {found.words if is_shown else 'one adapter'}"
        if found is self._details.usage:
            return "this request"
        is_shown = found.request_id is not None and self._may_see(found.tenant)
        return f"request {found.request_id}" if is_shown else "one other request"

    def _hold(self, hold: StreamHold) -> str:
        why, seconds = _HOLDS.get(hold.by, hold.by), duration(hold.seconds)
        if (blocker := hold.blocker) is not None:
            name = blocker.request_id
            who = f"request {name}" if name else f"trace {blocker.request_key[TRACE_ID]}"
            why = f"{who if self._may_see(blocker.tenant) else 'another request'} {_BLOCKED}"
        elif hold.by_collection:
            why = f"a garbage collection {_BLOCKED}"
        if hold.at_first_chunk:
            return f"Its first content was sent {seconds} late while the engine went on: {why}."
        return f"Its stream stood still for {seconds} while the engine went on: {why}."


def _name(culprit: Blame, is_named: bool) -> str:
    if culprit.usage is None:
        tenant = f"tenant {culprit.tenant}" if is_named else "another tenant"
        return f"The requests of {tenant}"
    if not is_named or culprit.usage.request_id is None:
        return "One other request"
    tenant = f" of tenant {culprit.tenant}" if culprit.tenant else ""
    return f"Request {culprit.usage.request_id}{tenant}"


def _how(culprit: Blame, is_named: bool) -> str:
    if culprit.cause == PRIORITY:
        return " by going first"
    if culprit.tokens:
        return f" with {count(culprit.tokens, 'prompt token')}" if is_named else ""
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
