"""What one engine's requests have been losing, against which a loss is unusual or not."""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

_REQUESTS, _ENOUGH = 400, 20
# Sharing steps grows as a server fills up, so its first requests say little about that.
_ENOUGH_FOR_SHARING = 100
_EVERY = 2_000_000_000
_SNAPSHOTS = 300
# A loss that this many requests in a row have had is steady, whenever they arrived.
_STEADY = 1000
# No loss shorter than this is unusual, however calm the engine.
_SHORTEST = 0.1


class Usual(NamedTuple):
    """Nine in ten requests lost no more than this to one cause."""

    seconds: float = 0.0
    share: float = 0.0


class _Ended(Struct, frozen=True):
    seconds: float
    losses: Mapping[str, float]
    tenant: str | None
    delayed_others: float


class _Snapshot(NamedTuple):
    ended: int  # Requests so far.
    losses: dict[str, Usual]
    tenants: dict[str | None, float]  # Each one's share of the time that requests cost others.


class Baseline:
    """A request is compared with those that ended before it began.

    Otherwise the first victims of an incident would make it look normal for the rest.
    """

    def __init__(self) -> None:
        self._recent: deque[_Ended] = deque(maxlen=_REQUESTS)
        self._ended = 0
        self._times: list[int] = []
        self._snapshots: list[_Snapshot] = []

    def add(
        self,
        now: int,
        *,
        seconds: float,
        losses: Mapping[str, float],
        tenant: str | None,
        delayed_others: float,
    ) -> None:
        self._recent.append(_Ended(seconds or 1.0, losses, tenant, delayed_others))
        self._ended += 1
        if self._snapshots:
            is_due = now - self._times[-1] >= _EVERY
            is_due = is_due or self._ended - self._snapshots[-1].ended >= _REQUESTS
        else:
            is_due = self._ended >= _ENOUGH
        if is_due:
            self._times.append(now)
            self._snapshots.append(self._take_snapshot())
            while len(self._times) > _SNAPSHOTS or self._ended - self._snapshots[0].ended > _STEADY:
                del self._times[0], self._snapshots[0]

    def _take_snapshot(self) -> _Snapshot:
        recent, rank = self._recent, len(self._recent) * 9 // 10
        losses = {
            cause: Usual(
                seconds=sorted([one.losses.get(cause, 0.0) for one in recent])[rank],
                share=sorted([one.losses.get(cause, 0.0) / one.seconds for one in recent])[rank],
            )
            for cause in {cause for one in recent for cause in one.losses}
        }
        total = sum([one.delayed_others for one in recent]) or 1.0
        tenants: dict[str | None, float] = {}
        for one in recent:
            tenants[one.tenant] = tenants.get(one.tenant, 0.0) + one.delayed_others / total
        return _Snapshot(self._ended, losses, tenants)

    def _before(self, time: int) -> _Snapshot | None:
        """If nothing is known from before, as in a large batch, the oldest that is known."""
        index = bisect_right(self._times, time)
        return self._snapshots[max(index - 1, 0)] if index or self._ended > _REQUESTS else None

    def is_unusual(self, cause: str, lost: float, seconds: float, began: int) -> bool | None:
        """None if too few requests had ended to say."""
        if lost < _SHORTEST:
            return False
        snapshot = self._before(began)
        enough = _ENOUGH_FOR_SHARING if cause.startswith("others_") else _ENOUGH
        if snapshot is None or snapshot.ended < enough:
            return None
        usual, share = snapshot.losses.get(cause, Usual()), lost / seconds
        # A long answer loses more seconds than others, and a short one a larger share.
        return (share > 2 * usual.share and lost > usual.seconds / 2) or (
            lost > 2 * usual.seconds and share > usual.share
        )

    def usual_share(self, tenant: str, began: int) -> float | None:
        snapshot = self._before(began)
        if snapshot is None or snapshot.ended < _ENOUGH_FOR_SHARING:
            return None
        return snapshot.tenants.get(tenant, 0.0)
