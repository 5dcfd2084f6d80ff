"""Who caused a request's losses, each by its own share, and whether one of them is the culprit."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.daemon.causes.accounts import Account, Charge, Holding
from vllm_tracing.daemon.causes.books import Books

# A culprit's share is at least this much of what the victim lost in that way.
CULPRIT_SHARE = 1 / 3
# Past this many prefills or stays in a victim's time, no one is looked for.
_MOST_LOOKED_AT = 2048


class Window(NamedTuple):
    """A stretch of the victim's time on one engine."""

    books: Books
    account: Account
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

    account: Account
    seconds: float = 0.0
    while_waiting: float = 0.0
    tokens: int = 0  # Its prefill tokens in the steps that they shared.


Shares = dict[str, Share]


def _share_of(shares: Shares, account: Account) -> Share:
    return shares.get(account.identity) or shares.setdefault(account.identity, Share(account))


def most_for_filling_steps(windows: Sequence[Window]) -> float:
    """No one request's share can be more than this, which usually spares the search."""
    return max((w.books.largest_prefill.after(w.start) or 0.0 for w in windows), default=0.0)


def _charges_in(window: Window) -> list[Charge] | None:
    """None if they are too many."""
    books = window.books
    first, last = books.charges_since(window.start), books.charges_since(window.end)
    if last < len(books.charges) and books.charges[last].start < window.end:
        last = books.charges_since(books.charges[last].end)  # That step can hold several.
    return books.charges[first:last] if last - first <= _MOST_LOOKED_AT else None


def count_filling_steps(windows: Sequence[Window]) -> int:
    return _count_others(windows, map(_charges_in, windows))


def count_holding(windows: Sequence[Window]) -> int:
    return _count_others(windows, map(_holdings_in, windows))


def _count_others(
    windows: Sequence[Window], found: Iterable[Sequence[Charge | Holding] | None]
) -> int:
    """How many other requests these entries are of; 0 if that is not known."""
    identities: set[str] = set()
    for entries in found:
        if entries is None:
            return 0
        identities.update([entry.account.identity for entry in entries])
    return len(identities - {window.account.identity for window in windows})


def for_filling_steps(windows: Sequence[Window]) -> Shares:
    """The shares of those whose prefill was in the steps that it ran in or waited for."""
    shares: Shares = {}
    for window in windows:
        start, end = window.start, window.end
        # In a step with its own prefill, it lost only a part of what the decoders did.
        own_charges = window.account.charges_within(start, end)
        parts = {own.end: own.loss / own.others for own, _ in own_charges if own.others}
        if (charges := _charges_in(window)) is None:
            return {}
        for charge in charges:
            if not (within := charge.part_within(start, end)):
                continue
            share = _share_of(shares, charge.account)
            if window.waits:
                seconds = waited_for(charge, window)
                share.while_waiting += seconds
            else:
                seconds = charge.share * within * parts.get(charge.end, 1.0)
            share.seconds += seconds
            if seconds and within > 0.5:
                share.tokens += charge.tokens
    return _without_own(shares, windows)


def waited_for(charge: Charge, window: Window) -> float:
    """What a prefill cost one waiting request."""
    unseen = charge.part_within(window.start, min(window.unseen_until, window.end))
    queued = charge.part_within(window.start, window.end) - unseen
    return charge.share * unseen + charge.wait_share * queued * window.in_queue


def most_for_holding(windows: Sequence[Window]) -> float:
    most = 0.0
    for window in windows:
        books, totals = window.books, window.books.between(window.start, window.end)
        one = totals.slot + totals.lora_slot + books.longest_request * totals.block_token
        most += books.most_members * one
    return most


def _holdings_in(window: Window) -> list[Holding] | None:
    """None if they are too many."""
    past = window.books.past_holdings
    first = bisect_right(past, window.start, key=lambda holding: holding.end or 0)
    if len(past) - first > _MOST_LOOKED_AT:
        return None
    return [one for one in (*past[first:], *window.books.holdings) if one.start < window.end]


def for_holding(windows: Sequence[Window]) -> Shares:
    """The shares of those that held the slots or blocks that it waited for."""
    shares: Shares = {}
    for window in windows:
        if (holdings := _holdings_in(window)) is None:
            return {}
        for holding, seconds in held_up(holdings, window):
            share = _share_of(shares, holding.account)
            share.seconds += seconds
            share.while_waiting += seconds
    return _without_own(shares, windows)


def overtakes(other: Account, victim: Account) -> bool:
    return other.priority < victim.priority and other.arrival > victim.arrival


def time_passed_over(wait: Window) -> float:
    """Seconds from when its turn would have come, in order of arrival, to the last overtaking."""
    admitted = [one for one in _holdings_in(wait) or () if one.start > wait.start]
    passing = [one.start for one in admitted if overtakes(one.account, wait.account)]
    if not passing:
        return 0.0
    turn = sorted([one.start for one in admitted])[-len(passing)]
    return max(max(passing) - turn, 0) / 1e9


def held_up(holdings: Iterable[Holding], window: Window) -> Iterator[tuple[Holding, float]]:
    """What each of these cost the request that waited in this window, if anything."""
    books, start, end = window.books, window.start, window.end
    opening, closing = books.room_at(start), books.room_at(end)
    if opening == closing:
        return
    for holding in holdings:
        a, b = opening, closing
        if holding.start >= end or (holding.end is not None and holding.end <= start):
            continue
        if holding.start > start:
            a = holding.at_start or books.room_at(holding.start)
            holding.at_start = a if holding.start <= books.priced_until else None
        if holding.end is not None and holding.end < end:
            b = holding.at_end or books.room_at(holding.end)
            holding.at_end = b if holding.end <= books.priced_until else None
        blocks = (
            holding.offset * (b.block_token - a.block_token) + b.block_progress - a.block_progress
        )
        seconds = (b.slot - a.slot + blocks) * window.in_queue
        if holding.has_lora:
            seconds += (b.lora_slot - a.lora_slot) * window.for_lora
        if seconds > 0:
            yield holding, seconds


def _without_own(shares: Shares, windows: Sequence[Window]) -> Shares:
    for window in windows:
        shares.pop(window.account.identity, None)
    return {identity: share for identity, share in shares.items() if share.seconds > 0}


def largest(shares: Shares) -> Share | None:
    return max(shares.values(), key=lambda share: share.seconds, default=None)


def largest_tenant(shares: Shares) -> tuple[str, float] | None:
    by_tenant: defaultdict[str, float] = defaultdict(float)
    for share in shares.values():
        if share.account.tenant is not None:
            by_tenant[share.account.tenant] += share.seconds
    return max(by_tenant.items(), key=lambda item: item[1], default=None)
