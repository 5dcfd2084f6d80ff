"""Who caused a request's losses, each by its own share, and whether one of them is the culprit."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.usage import Allocation, PrefillCost, RequestUsage

# A culprit's share is at least this much of what the victim lost to that kind of delay.
CULPRIT_SHARE = 1 / 3
# Past this many prefills or allocations in a victim's time, no one is looked for.
_MOST_LOOKED_AT = 2048


class Window(Struct, frozen=True):
    """An interval of the victim's time on one engine."""

    history: StepHistory
    usage: RequestUsage
    start: int
    end: int
    waits: bool = False  # Else it was running.
    # For a wait: how much of it the queue's limits explain, and the LoRA slots.
    in_queue: float = 0.0
    for_lora: float = 0.0
    unseen_until: int = 0  # Before this, the scheduler had not taken it in.


@dataclass(slots=True)
class Share:
    """What one request cost the victim, in seconds."""

    usage: RequestUsage
    seconds: float = 0.0
    while_waiting: float = 0.0
    tokens: int = 0  # Its prefill tokens in the steps that they shared.
    while_parked: float = 0.0  # The part for room that it held without running,
    parked: str | None = None  # and why it did.


Shares = dict[str, Share]


def _share_of(shares: Shares, usage: RequestUsage) -> Share:
    return shares.get(usage.identity) or shares.setdefault(usage.identity, Share(usage))


def most_for_filling_steps(windows: Sequence[Window]) -> float:
    """No one request's share can be more than this, which usually spares the search."""
    return max((w.history.largest_prefill.after(w.start) or 0.0 for w in windows), default=0.0)


def _prefills_in(window: Window) -> list[PrefillCost] | None:
    """None if they are too many."""
    history = window.history
    first, last = history.prefills_since(window.start), history.prefills_since(window.end)
    if last < len(history.prefill_costs) and history.prefill_costs[last].start < window.end:
        last = history.prefills_since(
            history.prefill_costs[last].end
        )  # That step can hold several.
    return history.prefill_costs[first:last] if last - first <= _MOST_LOOKED_AT else None


def count_filling_steps(windows: Sequence[Window]) -> int:
    return _count_others(windows, map(_prefills_in, windows))


def count_taking_room(windows: Sequence[Window]) -> int:
    return _count_others(windows, map(_allocations_in, windows))


def _count_others(
    windows: Sequence[Window], found: Iterable[Sequence[PrefillCost | Allocation] | None]
) -> int:
    """How many other requests these entries are of; 0 if that is not known."""
    identities: set[str] = set()
    for entries in found:
        if entries is None:
            return 0
        identities.update([entry.usage.identity for entry in entries])
    return len(identities - {window.usage.identity for window in windows})


def for_filling_steps(windows: Sequence[Window]) -> Shares:
    """The shares of those whose prefill was in the steps that it ran in or waited for."""
    shares: Shares = {}
    for window in windows:
        start, end = window.start, window.end
        # In a step with its own prefill, it lost only a part of what the decoders did.
        parts = {
            own.end: own.prefill_loss / (own.prefills_added - own.share)
            for own, _ in window.usage.prefills_within(start, end)
            if own.prefills_added > own.share
        }
        if (prefill_costs := _prefills_in(window)) is None:
            return {}
        for cost in prefill_costs:
            if not (within := cost.part_within(start, end)):
                continue
            share = _share_of(shares, cost.usage)
            if window.waits:
                seconds = waited_for(cost, window)
                share.while_waiting += seconds
            else:
                seconds = cost.share * within * parts.get(cost.end, 1.0)
            share.seconds += seconds
            if seconds and within > 0.5:
                share.tokens += cost.tokens
    return _without_own(shares, windows)


def waited_for(cost: PrefillCost, window: Window) -> float:
    """What a prefill cost one waiting request."""
    unseen = cost.part_within(window.start, min(window.unseen_until, window.end))
    queued = cost.part_within(window.start, window.end) - unseen
    return cost.share * unseen + cost.wait_share * queued * window.in_queue


def most_for_taking_room(windows: Sequence[Window]) -> float:
    most = 0.0
    for window in windows:
        history, start, end = window.history, window.start, window.end
        each, per_token = history.room.between(start, end)
        one = (
            each + history.longest_request * per_token + history.lora_slot.between(start, end).each
        )
        most += history.most_members * one
    return most


def _allocations_in(window: Window) -> list[Allocation] | None:
    """None if they are too many."""
    holders = window.history.holders
    first = bisect_right(holders.past, window.start, key=lambda allocation: allocation.end or 0)
    if len(holders.past) - first > _MOST_LOOKED_AT:
        return None
    return [one for one in (*holders.past[first:], *holders.current) if one.start < window.end]


def _on_every_rank(windows: Sequence[Window]) -> list[Window]:
    return [replace(window, history=rank) for window in windows for rank in window.history.ranks]


def most_for_decoding(windows: Sequence[Window]) -> float:
    most = 0.0
    for window in _on_every_rank(windows):
        history, allocations = window.history, _allocations_in(window) or ()
        each, per_token = history.decode.between(window.start, window.end)
        progress = history.holders.progress
        lengths = [one.usage.members * (one.offset + one.slope * progress) for one in allocations]
        most += history.most_members * each + max(lengths, default=0.0) * per_token
    return most


def count_decoding(windows: Sequence[Window]) -> int:
    return _count_others(windows, map(_allocations_in, _on_every_rank(windows)))


def for_decoding(windows: Sequence[Window]) -> Shares:
    """The shares of those that decoded in the steps that it ran in."""
    shares: Shares = {}
    for window in _on_every_rank(windows):
        if (allocations := _allocations_in(window)) is None:
            return {}
        for one in allocations:
            if seconds := window.history.decode.of(
                one, one.decoding_since(window.start), window.end
            ):
                _share_of(shares, one.usage).seconds += seconds
    return _without_own(shares, windows)


def for_taking_room(windows: Sequence[Window]) -> Shares:
    """The shares of those that held the slots or blocks that it waited for."""
    shares: Shares = {}
    for window in windows:
        if (allocations := _allocations_in(window)) is None:
            return {}
        for allocation, seconds in held_up(allocations, window):
            share = _share_of(shares, allocation.usage)
            share.seconds += seconds
            share.while_waiting += seconds
            if allocation.parked:
                share.while_parked, share.parked = share.while_parked + seconds, allocation.parked
    return _without_own(shares, windows)


def overtakes(other: RequestUsage, victim: RequestUsage) -> bool:
    return other.priority < victim.priority and other.arrival > victim.arrival


def time_passed_over(wait: Window) -> float:
    """Seconds from when its turn would have come, in order of arrival, to the last overtaking."""
    admitted = [one for one in _allocations_in(wait) or () if one.start > wait.start]
    admitted = [one for one in admitted if not one.parked]
    passing = [one.start for one in admitted if overtakes(one.usage, wait.usage)]
    if not passing:
        return 0.0
    turn = sorted([one.start for one in admitted])[-len(passing)]
    return max(max(passing) - turn, 0) / 1e9


def held_up(
    allocations: Iterable[Allocation], window: Window
) -> Iterator[tuple[Allocation, float]]:
    """What each of these cost the request that waited in this window, if anything."""
    history, start, end = window.history, window.start, window.end
    if not window.for_lora and not any(history.room.between(start, end)):
        return
    for allocation in allocations:
        seconds = history.room.of(allocation, start, end) * window.in_queue
        if allocation.has_lora:
            seconds += history.lora_slot.of(allocation, start, end) * window.for_lora
        if seconds > 0:
            yield allocation, seconds


def _without_own(shares: Shares, windows: Sequence[Window]) -> Shares:
    for window in windows:
        shares.pop(window.usage.identity, None)
    return {identity: share for identity, share in shares.items() if share.seconds > 0}


def largest(shares: Shares) -> Share | None:
    return max(shares.values(), key=lambda share: share.seconds, default=None)


def largest_tenant(shares: Shares) -> tuple[str, float] | None:
    by_tenant: defaultdict[str, float] = defaultdict(float)
    for share in shares.values():
        if share.usage.tenant is not None:
            by_tenant[share.usage.tenant] += share.seconds
    return max(by_tenant.items(), key=lambda item: item[1], default=None)
