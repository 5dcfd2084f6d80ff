"""Who caused a request's losses, each by its own share."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.daemon.causes.attribution import FOR_LORA_SLOTS, FOR_ROOM, FOR_STEPS
from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.step_totals import DECODE, LORA, ROOM
from vllm_tracing.daemon.causes.usage import (
    END,
    Allocation,
    PrefillCost,
    RequestUsage,
    prefills_within,
)

# Past this many prefills or allocations in a victim's time, no one is looked for.
_MOST_LOOKED_AT = 2048
_OWN_OBSTACLES = ("grammar", "remote_kv", FOR_LORA_SLOTS)


@cache
def queue_cause(reason: str) -> str:
    return f"queue_{reason}"


QUEUE_FOR_STEPS, QUEUE_FOR_ROOM = (tuple(map(queue_cause, it)) for it in (FOR_STEPS, FOR_ROOM))
QUEUE_FOR_LIMITS = (*QUEUE_FOR_STEPS, *QUEUE_FOR_ROOM)


class Window(Struct, gc=False):
    """An interval of the victim's time on one engine."""

    history: StepHistory
    usage: RequestUsage
    start: int
    end: int
    waits: Mapping[str, int] = {}  # Nanoseconds by reason. With none, it was running.
    unseen_until: int = 0  # Before this, the scheduler had not taken it in.

    def part_for(self, *reasons: str) -> float:
        return sum([self.waits.get(reason, 0) for reason in reasons]) / sum(self.waits.values())


class Share(Struct, gc=False):
    """What one prefill, allocation or job of another request cost the victim."""

    usage: RequestUsage
    seconds: float
    while_waiting: bool = False
    tokens: int = 0  # Of the prefill, if they shared its step.
    parked: str | None = None  # Why it held room without running.


class Interference:
    """One kind of delay that other requests cause. A subclass finds their shares in the history."""

    causes: Sequence[str]

    def __init__(self, windows: Iterable[Window]) -> None:
        self._windows = [part for window in windows for part in self.parts_of(window)]

    @cached_property
    def shares(self) -> list[Share]:
        found: list[Share] = []
        for window in self._windows:
            if (entries := self.entries_in(window)) is None:
                return []
            found += self.shares_of(entries, window)
        own = {window.usage.identity for window in self._windows}
        return [share for share in found if share.seconds > 0 and share.usage.identity not in own]

    def most(self) -> float:
        """No one request's shares add up to more than this, which usually spares the search."""
        return sum(map(self.most_in, self._windows))

    @staticmethod
    def parts_of(window: Window) -> Sequence[Window]:
        return (window,)

    @staticmethod
    def entries_in(window: Window) -> Sequence[Any] | None:
        """The allocations, unless a subclass says otherwise. None if they are too many."""
        holders = window.history.holders
        first = bisect_right(holders.past, window.start, key=END)
        if len(holders.past) - first > _MOST_LOOKED_AT:
            return None
        return [one for one in (*holders.past[first:], *holders.current) if one.start < window.end]

    @staticmethod
    def shares_of(entries: Sequence[Any], window: Window) -> list[Share]:
        raise NotImplementedError

    @staticmethod
    def most_in(window: Window) -> float:
        raise NotImplementedError


class KnownShares(Interference):
    def __init__(self, cause: str, shares: list[Share]) -> None:
        self.causes, self.shares = (cause,), shares

    def most(self) -> float:
        return float("inf")


class FillingSteps(Interference):
    """By the prefills in the steps that it ran in or waited for."""

    causes = ("others_prefill", *QUEUE_FOR_STEPS)

    def most(self) -> float:
        peaks = [window.history.largest_prefill.after(window.start) for window in self._windows]
        return max(filter(None, peaks), default=0.0)

    @staticmethod
    def entries_in(window: Window) -> list[PrefillCost] | None:
        costs = prefills_within(window.history.prefill_costs, window.start, window.end)
        return costs if len(costs) <= _MOST_LOOKED_AT else None

    @staticmethod
    def shares_of(entries: Sequence[PrefillCost], window: Window) -> list[Share]:
        start, end, waits, shares = window.start, window.end, bool(window.waits), []
        in_queue = 1 - window.part_for(*_OWN_OBSTACLES) if waits else 0.0
        # In a step with its own prefill, it lost only a part of what the decoders did.
        exposures = {
            own.end: own.prefill_loss / (own.prefills_added - own.share)
            for own in prefills_within(window.usage.prefill_costs, start, end)
            if own.prefills_added > own.share
        }
        for cost in entries:
            within = cost.part_within(start, end)
            if waits:
                unseen = cost.part_within(start, min(window.unseen_until, end))
                seconds = cost.share * unseen + cost.wait_share * (within - unseen) * in_queue
            else:
                seconds = cost.share * within * exposures.get(cost.end, 1.0)
            shares.append(Share(cost.usage, seconds, waits, cost.tokens if within > 0.5 else 0))
        return shares


class TakingRoom(Interference):
    """By the holders of the slots or blocks that it waited for."""

    causes = QUEUE_FOR_ROOM

    @staticmethod
    def parts_of(window: Window) -> Sequence[Window]:
        return (window,) if window.waits else ()

    @staticmethod
    def most_in(window: Window) -> float:
        return _most_accrued(ROOM, window) + _most_accrued(LORA, window)

    @staticmethod
    def shares_of(entries: Sequence[Allocation], window: Window) -> list[Share]:
        totals, start, end, shares = window.history.totals, window.start, window.end, []
        in_queue, for_lora = 1 - window.part_for(*_OWN_OBSTACLES), window.part_for(FOR_LORA_SLOTS)
        for one in entries if for_lora or any(totals.rate(ROOM, start, end)) else ():
            seconds = totals.accrued(ROOM, one, start, end) * in_queue
            if one.has_lora:
                seconds += totals.accrued(LORA, one, start, end) * for_lora
            shares.append(Share(one.usage, seconds, while_waiting=True, parked=one.parked))
        return shares


class Decoding(Interference):
    """By those that decoded in the steps that it ran in, on any rank."""

    causes = ("others_decode",)

    @staticmethod
    def parts_of(window: Window) -> Sequence[Window]:
        return () if window.waits else [replace(window, history=it) for it in window.history.ranks]

    @staticmethod
    def most_in(window: Window) -> float:
        return _most_accrued(DECODE, window)

    @staticmethod
    def shares_of(entries: Sequence[Allocation], window: Window) -> list[Share]:
        accrued, start, end = window.history.totals.accrued, window.start, window.end
        return [Share(one.usage, accrued(DECODE, one, start, end)) for one in entries]


def _most_accrued(column: int, window: Window) -> float:
    history = window.history
    each, per_token = history.totals.rate(column, window.start, window.end)
    return history.most_members * (each + history.holders.longest_since(window.start) * per_token)


def overtakes(other: RequestUsage, victim: RequestUsage) -> bool:
    return other.priority < victim.priority and other.arrival > victim.arrival


def time_passed_over(wait: Window) -> float:
    """Seconds from when its turn would have come, in order of arrival, to the last overtaking."""
    holders = TakingRoom.entries_in(wait) or ()
    admitted = [one for one in holders if one.start > wait.start and not one.parked]
    passing = [one.start for one in admitted if overtakes(one.usage, wait.usage)]
    if not passing:
        return 0.0
    turn = sorted([one.start for one in admitted])[-len(passing)]
    return max(max(passing) - turn, 0) / 1e9
