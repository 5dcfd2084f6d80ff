"""The engine requests that hold a slot and KV blocks, and the time that accrues to each of them.

No record says how long a decoding request has become. All of them grow alike, so one counter,
`progress`, serves for all:

    length = offset + slope * progress

A length is what the request weighs in the KV cache and in attention. If a share w of the layers
sees only a window of W tokens, L tokens weigh (1 - w) L + w min(L, W). So the slope is 1, and
1 - w once the request has outgrown the window.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_tracing.daemon.causes.finished_step import Held
from vllm_tracing.daemon.causes.series import RunningTotals
from vllm_tracing.daemon.causes.step_curve import attention_of
from vllm_tracing.daemon.causes.usage import Allocation, RequestUsage

# How many past prefills and allocations are remembered, and so can be named as a culprit.
REMEMBERED = 8192
_CHECK_WINDOWS_EVERY = 32  # Tokens of progress.
# Each request that ends leaves this much weight to the acceptance of drafts before it.
_ACCEPTANCE_DECAY = 0.98


class _Lengths:
    """The sum of some allocations' lengths."""

    def __init__(self) -> None:
        self.count, self._offsets, self._slopes = 0, 0.0, 0.0

    def change(self, allocation: Allocation, sign: int) -> None:
        self.count += sign
        self._offsets += sign * allocation.offset
        self._slopes += sign * allocation.slope

    def at(self, progress: float) -> float:
        return max(self._offsets + self._slopes * progress, 0.0) if self.count else 0.0


class Holders:
    def __init__(self) -> None:
        self.current: set[Allocation] = set()
        self.past: list[Allocation] = []  # In the order of their ends.
        self.progress = 0.0  # Tokens that a request decoding from the start would have by now.
        self._all, self._decoding = _Lengths(), _Lengths()
        self._with_lora = self._with_slot = 0
        self._window, self._windowed_share, self._windows_checked_at = 0, 0.0, 0.0
        self._decoded_tokens = self._decode_steps = 1.0

    def configure(self, settings: Mapping[str, Any]) -> None:
        self._window = settings.get("sliding_window", 0)
        self._windowed_share = settings.get("windowed_share", 0.0)
        # Until a request has ended and shown better, half of the drafts count as accepted.
        self._decoded_tokens = 1 + settings.get("num_speculative_tokens", 0) / 2
        self._decode_steps = 1.0

    def held(self) -> Held:
        everyone, decoding, progress = self._all, self._decoding, self.progress
        return Held(
            holders=self._with_slot,
            tokens=everyone.at(progress),
            lora_holders=self._with_lora,
            decoders=decoding.count,
            decoder_tokens=decoding.at(progress),
            progress=progress,
        )

    def largest_tenant(self, *, by_length: bool) -> tuple[str, float]:
        """With its share of the slots, or of the lengths. '' stands for those with no tenant."""
        held: defaultdict[str, float] = defaultdict(float)
        for one in self.current:
            length = max(one.offset + one.slope * self.progress, 1.0)
            held[one.usage.tenant or ""] += length if by_length else 1
        tenant = max(held, key=held.__getitem__, default="")
        return tenant, held[tenant] / sum(held.values()) if tenant else 0.0

    def attention(self, position: int, tokens: int) -> float:
        """Of a prefill chunk, whose tokens each attend to the length before them."""
        full, share = attention_of(position, tokens), self._windowed_share
        return (1 - share) * full + share * min(full, tokens * self._window)

    def admit(self, usage: RequestUsage, now: int, tokens: int, *, has_lora: bool) -> Allocation:
        allocation = Allocation(usage, now, tokens - self.progress, has_lora)
        if self._windowed_share and tokens >= self._window:
            self._outgrow_window(allocation)
        self.current.add(allocation)
        self._count(allocation, 1)
        return allocation

    def park(self, usage: RequestUsage, now: int, tokens: int, why: str) -> Allocation:
        """It holds blocks without running, so its length stays as it is."""
        share = self._windowed_share
        length = (1 - share) * tokens + share * min(tokens, self._window)
        allocation = Allocation(usage, now, length, has_lora=False, slope=0.0, parked=why)
        self.current.add(allocation)
        self._count(allocation, 1)
        return allocation

    def start_decoding(self, allocation: Allocation, now: int) -> None:
        if allocation.decodes_from is None and allocation.end is None:
            allocation.decodes_from = now
            self._decoding.change(allocation, 1)

    def release(self, allocation: Allocation, now: int) -> None:
        past = self.past
        allocation.end = max(now, allocation.start, past[-1].end or 0 if past else 0)
        self.current.remove(allocation)
        self._count(allocation, -1)
        past.append(allocation)
        if len(past) > REMEMBERED:
            del past[: REMEMBERED // 4]

    def decoded(self, tokens: int, steps: int) -> None:
        """With speculation: a request has ended, and got this many tokens in its decode steps."""
        self._decoded_tokens = _ACCEPTANCE_DECAY * self._decoded_tokens + tokens
        self._decode_steps = _ACCEPTANCE_DECAY * self._decode_steps + steps

    def advance(self, now: int, in_batch: float) -> None:
        """A step has ended that held this share of the decoders."""
        self.progress += in_batch * self._decoded_tokens / self._decode_steps
        if self._windowed_share and self.progress > self._windows_checked_at + _CHECK_WINDOWS_EVERY:
            self._windows_checked_at = self.progress
            for allocation in self.current:
                if allocation.slope == 1 and allocation.offset + self.progress >= self._window:
                    self._count(allocation, -1)
                    allocation.within_window = now, allocation.offset
                    self._outgrow_window(allocation)
                    self._count(allocation, 1)

    def _outgrow_window(self, allocation: Allocation) -> None:
        share = self._windowed_share
        allocation.offset = (1 - share) * allocation.offset + share * self._window
        allocation.slope = 1 - share

    def _count(self, allocation: Allocation, sign: int) -> None:
        self._all.change(allocation, sign)
        self._with_slot += sign * allocation.has_slot
        self._with_lora += sign * allocation.has_lora
        if allocation.decodes_from is not None:
            self._decoding.change(allocation, sign)


class Rate(NamedTuple):
    """The seconds that one step puts on each holder: `each + per_token * length`."""

    each: float = 0.0
    per_token: float = 0.0


class Accrual:
    """Sums a `Rate` over the steps, once for all holders. For any one of them, over any interval:

    seconds = sum(each) + offset * sum(per_token) + slope * sum(per_token * progress)
    """

    def __init__(self) -> None:
        self._totals = RunningTotals(3)
        # Every victim of a queue asks again about the same starts and ends.
        self._known: dict[int, tuple[float, ...]] = {}

    def add(self, start: int, end: int, rate: Rate, progress: float) -> None:
        each, per_token = rate
        if each or per_token:
            self._totals.add(start, end, (each, per_token, per_token * progress))

    def between(self, start: int, end: int) -> Rate:
        (each, per_token, _), (each_then, per_token_then, _) = self._at(end), self._at(start)
        return Rate(each - each_then, per_token - per_token_then)

    def of(self, allocation: Allocation, start: int | None, end: int) -> float:
        """What accrued to it in as much of this interval as it lasted. With no `start`, nothing."""
        if start is None or start >= self._totals.end:
            return 0.0
        start, end = max(start, allocation.start), min(end, allocation.end or end)
        if not allocation.has_slot:
            return allocation.offset * self.between(start, end).per_token if end > start else 0.0
        seconds = 0.0
        if allocation.within_window is not None:
            until, offset = allocation.within_window
            seconds = self._of_line(offset, 1.0, start, min(until, end))
            start = max(start, until)
        return seconds + self._of_line(allocation.offset, allocation.slope, start, end)

    def _of_line(self, offset: float, slope: float, start: int, end: int) -> float:
        if end <= start:
            return 0.0
        a, b = self._at(start), self._at(end)
        return b[0] - a[0] + offset * (b[1] - a[1]) + slope * (b[2] - a[2])

    def _at(self, time: int) -> tuple[float, ...]:
        if (totals := self._known.get(time)) is None:
            totals = tuple(self._totals.at(time))
            if time <= self._totals.end:
                if len(self._known) >= REMEMBERED:
                    self._known.clear()
                self._known[time] = totals
        return totals
