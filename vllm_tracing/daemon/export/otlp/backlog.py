"""The bounded queue of encoded traces. Not thread-safe: its sink holds the lock."""

import math
from collections import deque

from msgspec import Struct


class Entry(Struct, frozen=True):
    number: int  # Counts up in the order of arrival.
    data: bytes
    spans: int
    important: bool


class Backlog:
    def __init__(self, max_bytes: int, max_spans: float = math.inf) -> None:
        self._max_bytes, self._max_spans = max_bytes, max_spans
        self._ordinary: deque[Entry] = deque()
        self._important: deque[Entry] = deque()
        self.bytes = self.spans = 0

    @property
    def half_full(self) -> bool:
        return self.bytes * 2 >= self._max_bytes or self.spans * 2 >= self._max_spans

    @property
    def oldest_number(self) -> float:
        queue = self._queue_with_oldest()
        return queue[0].number if queue else math.inf

    def add(self, entry: Entry) -> int:
        """Returns the number of spans shed to make room, as `put_back` does."""
        (self._important if entry.important else self._ordinary).append(entry)
        self._count(entry, +1)
        return self._shed()

    def put_back(self, batch: list[Entry]) -> int:
        for entry in reversed(batch):
            (self._important if entry.important else self._ordinary).appendleft(entry)
            self._count(entry, +1)
        return self._shed()

    def take(self, max_bytes: float, max_spans: float) -> list[Entry]:
        """The oldest entries that fit, and at least one."""
        batch: list[Entry] = []
        while queue := self._queue_with_oldest():
            max_bytes -= len(queue[0].data)
            max_spans -= queue[0].spans
            if batch and (max_bytes < 0 or max_spans < 0):
                break
            batch.append(queue.popleft())
            self._count(batch[-1], -1)
        return batch

    def _queue_with_oldest(self) -> deque[Entry]:
        ordinary, important = self._ordinary, self._important
        if ordinary and important:
            return ordinary if ordinary[0].number < important[0].number else important
        return ordinary or important

    def _shed(self) -> int:
        before = self.spans
        while self.bytes > self._max_bytes or self.spans > self._max_spans:
            self._count((self._ordinary or self._important).popleft(), -1)
        return before - self.spans

    def _count(self, entry: Entry, sign: int) -> None:
        self.bytes += sign * len(entry.data)
        self.spans += sign * entry.spans
