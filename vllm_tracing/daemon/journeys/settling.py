"""Journeys that have ended, and wait a little for records that may still come."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator


class Settling(OrderedDict[str, tuple[int, int]]):
    """From a journey's key to since when and until when it waits. The oldest comes first."""

    def __init__(self) -> None:
        super().__init__()
        self._deadlines: list[tuple[int, str]] = []  # A heap, in which stale entries linger.

    def wait(self, key: str, now: int, grace: int) -> None:
        since, until = self.get(key, (now, None))
        if until != since + grace:
            self[key] = since, since + grace
            heapq.heappush(self._deadlines, (since + grace, key))

    def due(self, now: int, hurry_before: int) -> Iterator[str]:
        """The caller removes each before it asks for the next."""
        while self._deadlines and self._deadlines[0][0] <= now:
            until, key = heapq.heappop(self._deadlines)
            if key in self and self[key][1] == until:
                yield key
        while self and (oldest := next(iter(self.items())))[1][0] < hurry_before:
            yield oldest[0]
        if not self:
            self._deadlines.clear()
