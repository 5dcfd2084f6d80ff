"""Who caused a request's losses, each by its own share, and whether one of them is the culprit."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.causes.accounts import Account, Charge, Holding
from vllm_tracing.causes.books import Books
from vllm_tracing.causes.pricing import Totals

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
    identity = account.identity
    if identity not in shares:
        shares[identity] = Share(account)
    return shares[identity]


def most_for_filling_steps(windows: Sequence[Window]) -> float:
    """No one request's share can be more than this, which usually spares the search."""
    return max((w.books.largest_prefill.after(w.start) or 0.0 for w in windows), default=0.0)


def for_filling_steps(windows: Sequence[Window]) -> Shares:
    """The shares of those whose prefill was in the steps that it ran in or waited for."""
    shares: Shares = {}
    for window in windows:
        books, start, end = window.books, window.start, window.end
        # In a step with its own prefill, it lost only a part of what the decoders did.
        own_charges = window.account.charges_within(start, end)
        parts = {own.end: own.loss / own.others for own, _ in own_charges if own.others}
        first = books.charges_since(start)
        charges = books.charges[first : books.charges_since(end) + 1]
        if len(charges) > _MOST_LOOKED_AT:
            return {}
        if charges:  # The step that the window ends in can hold several.
            charges = books.charges[first : books.charges_since(charges[-1].end)]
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


def _held_up(holding: Holding, totals: Totals, window: Window) -> float:
    """What a holder cost one waiting request, in the time of these totals."""
    blocks = holding.offset * totals.block_token + totals.block_progress
    seconds = (totals.slot + blocks) * window.in_queue
    return max(seconds + holding.has_lora * totals.lora_slot * window.for_lora, 0.0)


def most_for_holding(windows: Sequence[Window]) -> float:
    most = 0.0
    for window in windows:
        books, totals = window.books, window.books.between(window.start, window.end)
        one = totals.slot + totals.lora_slot + books.longest_request * totals.block_token
        most += books.most_members * one
    return most


def for_holding(windows: Sequence[Window]) -> Shares:
    """The shares of those that held the slots or blocks that it waited for."""
    shares: Shares = {}
    for window in windows:
        past = window.books.past_holdings
        first = bisect_right(past, window.start, key=lambda holding: holding.end or 0)
        if len(past) - first > _MOST_LOOKED_AT:
            return {}
        whole = window.books.between(window.start, window.end)
        for holding in (*past[first:], *window.books.holdings):
            if seconds := held_within(holding, window, whole):
                share = _share_of(shares, holding.account)
                share.seconds += seconds
                share.while_waiting += seconds
    return _without_own(shares, windows)


def held_within(holding: Holding, window: Window, whole: Totals) -> float:
    """`whole` are the window's totals."""
    start, end = max(holding.start, window.start), min(holding.end or window.end, window.end)
    if end <= start:
        return 0.0
    if (start, end) != (window.start, window.end):
        whole = window.books.between(start, end)
    return _held_up(holding, whole, window)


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
