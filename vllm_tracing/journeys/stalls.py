"""What a stream lost to other requests' prefill, worked out from one engine's steps.

A decoding request is in every step unless the scheduler says that it left it out. So its token
times are the steps' end times, and the engine need note nothing for each token.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import log2
from typing import NamedTuple

MAX_STEPS = 1 << 17
# Below these, timing noise could pass for a stall.
MIN_CULPRIT_TOKENS = 64
MIN_CULPRIT_NS = 5_000_000
_BASELINE_STEPS = 9


@dataclass(slots=True, eq=False)
class RequestRef:
    """All that is remembered of a request after it has gone."""

    trace_id: str
    span_id: str
    request_id: str | None


Prefills = Sequence[tuple[RequestRef | None, int]]


class Stall(NamedTuple):
    longest_gap: int | None
    lost: int | None
    culprit: RequestRef | None = None
    culprit_tokens: int | None = None


class StepHistory:
    """Steps that ran a batch, numbered from 0. Durations are nanoseconds."""

    def __init__(self) -> None:
        self.done = 0
        self.trusted_from = 0
        self._first = 0
        self._ends: list[int] = []
        self._gaps: list[int] = []
        self._extra: list[int] = []
        self._prefills: list[Prefills] = []
        # Recent decode-only durations, by batch size.
        self._calm: dict[int, deque[int]] = {}
        self._unpriced: list[tuple[int, int]] = []
        self._usual = 0

    def __len__(self) -> int:
        return len(self._ends)

    def add(self, end: int, duration: int, decodes: int, prefills: Prefills) -> None:
        self._gaps.append(max(end - self._ends[-1], 0) if self._ends else 0)
        self._ends.append(end)
        self._prefills.append(prefills)
        self._extra.append(0)
        size = int(4 * log2(max(decodes, 1)))
        if not prefills:
            self._calm.setdefault(size, deque(maxlen=_BASELINE_STEPS)).append(duration)
            for index, earlier in self._unpriced:
                self._price(index, earlier, size)
            self._unpriced.clear()
        elif decodes > 0 and self._calm:
            self._price(self.done, duration, size)
        elif decodes > 0 and len(self._unpriced) < MAX_STEPS:
            self._unpriced.append((self.done, duration))
        self.done += 1

    def _price(self, index: int, duration: int, size: int) -> None:
        """The step's time beyond the median decode-only step of the nearest batch size."""
        if size not in self._calm:
            size = min(self._calm, key=lambda known: abs(known - size))
        recent = sorted(self._calm[size])
        self._usual = recent[(len(recent) - 1) // 2]
        if index >= self._first:
            self._extra[index - self._first] = max(duration - self._usual, 0)

    def skip_to(self, index: int) -> None:
        """Records were lost, so nothing before `index` can be told."""
        self.done = self._first = self.trusted_from = index
        self._ends, self._gaps, self._extra, self._prefills = [], [], [], []

    def forget_before(self, index: int) -> None:
        count = min(max(index, self.done - MAX_STEPS), self.done - 1) - self._first
        if count > 0:
            for column in (self._ends, self._gaps, self._extra, self._prefills):
                del column[:count]
            self._first += count
            self.trusted_from = max(self.trusted_from, self._first)

    def stall(
        self, runs: Sequence[tuple[int, int, bool]], left_out: Collection[int], own_span: str
    ) -> Stall | None:
        """`runs` are (step of a first token, step after the last, continues the run before)."""
        runs = [(a, min(b, self.done), on) for a, b, on in runs if a < min(b, self.done)]
        if not runs or runs[0][0] < self.trusted_from:
            return None
        gaps, shared, last_token = [], [], None
        for start, stop, continues in runs:
            a, b = start - self._first, stop - self._first
            if continues and last_token is not None:
                gaps.append(self._ends[a] - last_token)
            if left_out and any(start < index < stop for index in left_out):
                times = [self._ends[i] for i in range(a, b) if i + self._first not in left_out]
                gaps += [later - earlier for earlier, later in zip(times, times[1:], strict=False)]
                last_token = times[-1] if times else None
            else:
                if b - a > 1:
                    gaps.append(max(self._gaps[a + 1 : b]))
                last_token = self._ends[b - 1]
            shared.append((a + 1, b))
        if not gaps:
            return None
        if self._unpriced:
            return Stall(max(gaps), None)  # No decode-only step yet to compare with.
        return self._blame(max(max(gaps), 0), shared, own_span)

    def _blame(self, longest_gap: int, shared: list[tuple[int, int]], own_span: str) -> Stall:
        lost = sum(sum(self._extra[a:b]) for a, b in shared)
        enough = max(MIN_CULPRIT_NS, self._usual)
        if lost < enough:
            return Stall(longest_gap, lost)
        costs: dict[RequestRef | None, list[float]] = {}
        for a, b in shared:
            for extra, prefills in zip(self._extra[a:b], self._prefills[a:b], strict=True):
                if prefills:
                    per_token = extra / (sum([tokens for _, tokens in prefills]) or 1)
                    for ref, tokens in prefills:
                        cost = costs.setdefault(ref, [0, 0])
                        cost[0] += per_token * tokens
                        cost[1] += tokens
        likely = [
            (ref, time, tokens)
            for ref, (time, tokens) in costs.items()
            if tokens >= MIN_CULPRIT_TOKENS and (ref is None or ref.span_id != own_span)
        ]
        culprit, time, total = max(likely, key=lambda entry: entry[1], default=(None, 0, 0))
        if culprit is None or time < enough:
            return Stall(longest_gap, lost)
        return Stall(longest_gap, lost, culprit, int(total))
