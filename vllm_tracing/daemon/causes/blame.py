"""Who caused a request's losses, each by its own share."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache, cached_property

from msgspec import Struct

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


class _TooManyError(Exception):
    pass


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

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows

    @cached_property
    def shares(self) -> list[Share]:
        try:
            found = [share for window in self._windows for share in self._shares_in(window)]
        except _TooManyError:
            return []
        own = {window.usage.identity for window in self._windows}
        return [share for share in found if share.seconds > 0 and share.usage.identity not in own]

    def most(self) -> float:
        """No one request's shares add up to more than this, which usually spares the search."""
        return float("inf")

    def _shares_in(self, window: Window) -> list[Share]:
        raise NotImplementedError


class KnownShares(Interference):
    def __init__(self, cause: str, shares: list[Share]) -> None:
        self.causes, self.shares = (cause,), shares


class FillingSteps(Interference):
    """By the prefills in the steps that it ran in or waited for."""

    causes = ("others_prefill", *QUEUE_FOR_STEPS)

    def most(self) -> float:
        peaks = [window.history.largest_prefill.after(window.start) for window in self._windows]
        return max(filter(None, peaks), default=0.0)

    def _shares_in(self, window: Window) -> list[Share]:
        costs = prefills_within(window.history.prefill_costs, window.start, window.end)
        if len(costs) > _MOST_LOOKED_AT:
            raise _TooManyError
        return shares_of_prefills(costs, window)


class TakingRoom(Interference):
    """By the holders of the slots or blocks that it waited for."""

    causes = QUEUE_FOR_ROOM

    def most(self) -> float:
        waits = [window for window in self._windows if window.waits]
        return sum([_most_accrued(rate, w.history, w) for w in waits for rate in (ROOM, LORA)])

    def _shares_in(self, window: Window) -> list[Share]:
        return shares_of_room(_holders(window.history, window), window) if window.waits else []


class Decoding(Interference):
    """By those that decoded in the steps that it ran in, on any rank."""

    causes = ("others_decode",)

    def most(self) -> float:
        runs = [window for window in self._windows if not window.waits]
        return sum([_most_accrued(DECODE, rank, run) for run in runs for rank in run.history.ranks])

    def _shares_in(self, window: Window) -> list[Share]:
        return [
            Share(one.usage, rank.totals.accrued(DECODE, one, window.start, window.end))
            for rank in (() if window.waits else window.history.ranks)
            for one in _holders(rank, window)
        ]


def shares_of_prefills(costs: list[PrefillCost], window: Window) -> list[Share]:
    start, end, waits, shares = window.start, window.end, bool(window.waits), []
    in_queue = 1 - window.part_for(*_OWN_OBSTACLES) if waits else 0.0
    # In a step with its own prefill, it lost only a part of what the decoders did.
    exposures = {
        own.end: own.prefill_loss / (own.prefills_added - own.share)
        for own in prefills_within(window.usage.prefill_costs, start, end)
        if own.prefills_added > own.share
    }
    for cost in costs:
        within = cost.part_within(start, end)
        if waits:
            unseen = cost.part_within(start, min(window.unseen_until, end))
            seconds = cost.share * unseen + cost.wait_share * (within - unseen) * in_queue
        else:
            seconds = cost.share * within * exposures.get(cost.end, 1.0)
        shares.append(Share(cost.usage, seconds, waits, cost.tokens if within > 0.5 else 0))
    return shares


def shares_of_room(holders: Sequence[Allocation], wait: Window) -> list[Share]:
    totals, start, end, shares = wait.history.totals, wait.start, wait.end, []
    in_queue, for_lora = 1 - wait.part_for(*_OWN_OBSTACLES), wait.part_for(FOR_LORA_SLOTS)
    for one in holders if for_lora or any(totals.rate(ROOM, start, end)) else ():
        seconds = totals.accrued(ROOM, one, start, end) * in_queue
        if one.has_lora:
            seconds += totals.accrued(LORA, one, start, end) * for_lora
        shares.append(Share(one.usage, seconds, while_waiting=True, parked=one.parked))
    return shares


def _holders(history: StepHistory, window: Window) -> list[Allocation]:
    holders = history.holders
    first = bisect_right(holders.past, window.start, key=END)
    if len(holders.past) - first > _MOST_LOOKED_AT:
        raise _TooManyError
    return [one for one in (*holders.past[first:], *holders.current) if one.start < window.end]


def _most_accrued(column: int, history: StepHistory, window: Window) -> float:
    each, per_token = history.totals.rate(column, window.start, window.end)
    return history.most_members * (each + history.holders.longest_since(window.start) * per_token)


def overtakes(other: RequestUsage, victim: RequestUsage) -> bool:
    return other.priority < victim.priority and other.arrival > victim.arrival


def time_passed_over(wait: Window) -> float:
    """Seconds from when its turn would have come, in order of arrival, to the last overtaking."""
    try:
        holders = _holders(wait.history, wait)
    except _TooManyError:
        return 0.0
    admitted = [one for one in holders if one.start > wait.start and not one.parked]
    passing = [one.start for one in admitted if overtakes(one.usage, wait.usage)]
    if not passing:
        return 0.0
    turn = sorted([one.start for one in admitted])[-len(passing)]
    return max(max(passing) - turn, 0) / 1e9
