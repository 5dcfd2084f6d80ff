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
        # From the oldest to the newest. The spared are important ones that shedding passed over.
        self.in_flight: list[Entry] = []
        self._spared: deque[Entry] = deque()
        self._waiting: deque[Entry] = deque()
        self._bytes = self.spans = 0
        self.half_full = self.has_a_batch = False

    @property
    def spans_in_flight(self) -> int:
        return sum([entry.spans for entry in self.in_flight])

    def holds(self, number: int) -> bool:
        oldest = self.in_flight or self._spared or self._waiting
        return bool(oldest) and oldest[0].number <= number

    def add(self, entry: Entry) -> int:
        """Returns the number of spans shed to make room, as `put_back` does."""
        self._waiting.append(entry)
        self._count(len(entry.data), entry.spans)
        return self._shed() if self.half_full else 0

    def take(self) -> list[Entry]:
        """The oldest entries that fit in a batch, and at least one."""
        size = spans = 0
        while queue := self._spared or self._waiting:
            entry = queue[0]
            too_large = size + len(entry.data) > self._batch_bytes
            if self.in_flight and (too_large or spans + entry.spans > self._batch_spans):
                break
            self.in_flight.append(queue.popleft())
            size, spans = size + len(entry.data), spans + entry.spans
        self._count(-size, -spans)
        return self.in_flight

    def put_back(self) -> int:
        self._waiting.extendleft(reversed([*self.in_flight, *self._spared]))
        self._count(sum(len(entry.data) for entry in self.in_flight), self.spans_in_flight)
        self.in_flight, self._spared = [], deque()
        return self._shed()

    def _shed(self) -> int:
        before = self.spans
        while self._bytes > self._max_bytes or self.spans > self._max_spans:
            if self._waiting and self._waiting[0].important:
                self._spared.append(self._waiting.popleft())
            else:
                entry = (self._waiting or self._spared).popleft()
                self._count(-len(entry.data), -entry.spans)
        return before - self.spans

    def _count(self, more_bytes: int, more_spans: int) -> None:
        size = self._bytes = self._bytes + more_bytes
        spans = self.spans = self.spans + more_spans
        self.half_full = size * 2 >= self._max_bytes or spans * 2 >= self._max_spans
        self.has_a_batch = self.half_full or size >= self._batch_bytes or spans >= self._batch_spans
