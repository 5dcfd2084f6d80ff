"""What one engine's requests have been losing, against which a loss is unusual or not."""

from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

_REQUESTS, _ENOUGH = 400, 20
_EVERY = 2_000_000_000
_SNAPSHOTS = 300
# No loss shorter than this is unusual, however calm the engine.
_SHORTEST = 0.1


class Usual(NamedTuple):
    """Nine in ten requests lost no more than this to one cause."""

    seconds: float = 0.0
    share: float = 0.0


class Baseline:
    """A request is compared with those that ended before it began.

    Otherwise the first victims of an incident would make it look normal for the rest.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, Mapping[str, float]]] = deque(maxlen=_REQUESTS)
        self._times: list[int] = []
        self._snapshots: list[dict[str, Usual]] = []

    def add(self, now: int, seconds: float, losses: Mapping[str, float]) -> None:
        self._recent.append((seconds or 1.0, losses))
        if len(self._recent) >= _ENOUGH and (not self._times or now - self._times[-1] >= _EVERY):
            causes = {cause for _, lost in self._recent for cause in lost}
            self._times.append(now)
            self._snapshots.append({cause: self._usual(cause) for cause in causes})
            if len(self._times) > _SNAPSHOTS:
                del self._times[0], self._snapshots[0]

    def _usual(self, cause: str) -> Usual:
        rank = len(self._recent) * 9 // 10
        return Usual(
            seconds=sorted([lost.get(cause, 0.0) for _, lost in self._recent])[rank],
            share=sorted([lost.get(cause, 0.0) / whole for whole, lost in self._recent])[rank],
        )

    def is_unusual(self, cause: str, lost: float, seconds: float, began: int) -> bool | None:
        """None while too few requests have ended to say."""
        if lost < _SHORTEST:
            return False
        if not self._times:
            return None
        snapshot = self._snapshots[max(bisect_right(self._times, began) - 1, 0)]
        usual, share = snapshot.get(cause, Usual()), lost / seconds
        # A long answer loses more seconds than others, and a short one a larger share.
        return (share > 2 * usual.share and lost > usual.seconds / 2) or (
            lost > 2 * usual.seconds and share > usual.share
        )
