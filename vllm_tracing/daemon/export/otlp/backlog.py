"""The bounded queue of encoded traces. Not thread-safe: its sink holds the lock."""

import math
from collections import deque

from msgspec import Struct

from vllm_tracing.daemon.export.otlp import otel_settings as otel


class Entry(Struct, frozen=True, gc=False):
    number: int  # Counts up in the order of arrival.
    data: bytes
    spans: int
    important: bool


class Backlog:
    """`spans` and the limits leave out the batch that is `in_flight`."""

    def __init__(self, batch_bytes: int) -> None:
        self._max_bytes, self._batch_bytes = otel.QUEUE_SIZE.get(), batch_bytes
        self._max_spans = otel.MAX_QUEUE_SPANS.get() or math.inf
        self._batch_spans = otel.MAX_BATCH_SPANS.get() or math.inf
        self._ordinary: deque[Entry] = deque()
        self._important: deque[Entry] = deque()
        self.in_flight: list[Entry] = []
        self._bytes = self.spans = 0
        self.half_full = self.has_a_batch = False

    @property
    def all_spans(self) -> int:
        return self.spans + sum(entry.spans for entry in self.in_flight)

    @property
    def oldest_number(self) -> float:
        queue = self.in_flight or self._queue_with_oldest()
        return queue[0].number if queue else math.inf

    def add(self, entry: Entry) -> int:
        """Returns the number of spans shed to make room, as `put_back` does."""
        (self._important if entry.important else self._ordinary).append(entry)
        self._count(len(entry.data), entry.spans)
        return self._shed() if self.half_full else 0

    def take(self) -> list[Entry]:
        """The oldest entries that fit in a batch, and at least one."""
        batch: list[Entry] = []
        size = spans = 0
        while queue := self._queue_with_oldest():
            entry = queue[0]
            too_large = size + len(entry.data) > self._batch_bytes
            if batch and (too_large or spans + entry.spans > self._batch_spans):
                break
            batch.append(queue.popleft())
            size, spans = size + len(entry.data), spans + entry.spans
        self._count(-size, -spans)
        self.in_flight = batch
        return batch

    def put_back(self) -> int:
        while self.in_flight:
            entry = self.in_flight.pop()
            (self._important if entry.important else self._ordinary).appendleft(entry)
            self._count(len(entry.data), entry.spans)
        return self._shed()

    def let_go(self) -> int:
        """Forget the batch in flight. Returns the number of its spans."""
        batch, self.in_flight = self.in_flight, []
        return sum([entry.spans for entry in batch])

    def _queue_with_oldest(self) -> deque[Entry]:
        ordinary, important = self._ordinary, self._important
        if ordinary and important:
            return ordinary if ordinary[0].number < important[0].number else important
        return ordinary or important

    def _shed(self) -> int:
        before = self.spans
        while self._bytes > self._max_bytes or self.spans > self._max_spans:
            entry = (self._ordinary or self._important).popleft()
            self._count(-len(entry.data), -entry.spans)
        return before - self.spans

    def _count(self, more_bytes: int, more_spans: int) -> None:
        size = self._bytes = self._bytes + more_bytes
        spans = self.spans = self.spans + more_spans
        self.half_full = size * 2 >= self._max_bytes or spans * 2 >= self._max_spans
        self.has_a_batch = self.half_full or size >= self._batch_bytes or spans >= self._batch_spans
