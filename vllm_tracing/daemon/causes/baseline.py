"""What one engine's requests have been losing, against which a loss is unusual or not."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping
from functools import cached_property
from operator import attrgetter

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


class EndedRequest(Struct, gc=False):
    seconds: float
    times: Mapping[str, float]  # Its ledger.
    tenant: str | None
    delayed_others: float


class _RecentRequests:
    """The latest requests at one time. Its figures are worked out only if someone asks."""

    def __init__(self, time: int, ended: int, recent: deque[EndedRequest]) -> None:
        self.time, self.ended, self._recent = time, ended, tuple(recent)
        self._usual: dict[str, tuple[float, float]] = {}

    def usual(self, cause: str) -> tuple[float, float]:
        """Nine in ten lost no more to it than these seconds, and than this share of their time."""
        if cause not in self._usual:
            seconds = [one.times.get(cause, 0.0) for one in self._recent]
            shares = [one.times.get(cause, 0.0) / (one.seconds or 1.0) for one in self._recent]
            rank = len(seconds) * 9 // 10
            self._usual[cause] = sorted(seconds)[rank], sorted(shares)[rank]
        return self._usual[cause]

    @cached_property
    def tenants(self) -> Mapping[str | None, float]:
        """Each one's share of the time that requests cost others."""
        total = sum([one.delayed_others for one in self._recent]) or 1.0
        shares: dict[str | None, float] = defaultdict(float)
        for one in self._recent:
            shares[one.tenant] += one.delayed_others / total
        return shares


class Baseline:
    """A request is compared with those that ended before it began.

    Otherwise the first victims of an incident would make it look normal for the rest.
    """

    def __init__(self) -> None:
        self._recent: deque[EndedRequest] = deque(maxlen=_REQUESTS)
        self._ended = 0
        self._snapshots: list[_RecentRequests] = []

    def add(self, now: int, request: EndedRequest) -> None:
        self._recent.append(request)
        self._ended += 1
        if snapshots := self._snapshots:
            last = snapshots[-1]
            is_due = now - last.time >= _EVERY or self._ended - last.ended >= _REQUESTS
        else:
            is_due = self._ended >= _ENOUGH
        if is_due:
            snapshots.append(_RecentRequests(now, self._ended, self._recent))
            while len(snapshots) > _SNAPSHOTS or self._ended - snapshots[0].ended > _STEADY:
                del snapshots[0]

    def _before(self, time: int, enough: int) -> _RecentRequests | None:
        """If nothing is known from before, as in a large batch, the oldest that is known."""
        index = bisect_right(self._snapshots, time, key=attrgetter("time"))
        found = self._snapshots[max(index - 1, 0)] if index or self._ended > _REQUESTS else None
        return found if found and found.ended >= enough else None

    def is_unusual(self, cause: str, lost: float, seconds: float, began: int) -> bool | None:
        """None if too few requests had ended to say."""
        if lost < _SHORTEST:
            return False
        enough = _ENOUGH_FOR_SHARING if cause.startswith("others_") else _ENOUGH
        if (snapshot := self._before(began, enough)) is None:
            return None
        (usual_seconds, usual_share), share = snapshot.usual(cause), lost / seconds
        # A long answer loses more seconds than others, and a short one a larger share.
        return (share > 2 * usual_share and lost > usual_seconds / 2) or (
            lost > 2 * usual_seconds and share > usual_share
        )

    def usual_share(self, tenant: str, began: int) -> float | None:
        snapshot = self._before(began, _ENOUGH_FOR_SHARING)
        return snapshot.tenants.get(tenant, 0.0) if snapshot else None
