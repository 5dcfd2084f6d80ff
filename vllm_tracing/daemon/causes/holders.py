"""The engine requests that hold a slot and KV blocks, and how long they are.

No record says how long a decoding request has become. All of them grow alike, so one counter,
`progress`, serves for all:

    length = offset + slope * progress

A length is what the request weighs in the KV cache and in attention. If a share w of the layers
sees only a window of W tokens, L tokens weigh (1 - w) L + w min(L, W). So the slope is 1, and
1 - w once the request has outgrown the window.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from vllm_tracing.daemon.causes.series import Peaks
from vllm_tracing.daemon.causes.step_curve import attention_of
from vllm_tracing.daemon.causes.usage import IDLE, REMEMBERED, Allocation, RequestUsage

_REVIEW_EVERY = 32  # Tokens of progress.
# Each request that ends leaves this much weight to the acceptance of drafts before it.
_ACCEPTANCE_DECAY = 0.98


class Held(Struct, gc=False):
    """The holders at one moment: how many have each thing, and the sums of their lengths."""

    holders: int = 0  # Of a slot.
    tokens: float = 0.0
    lora_holders: int = 0
    decoders: int = 0
    decoder_tokens: float = 0.0
    progress: float = 0.0


class Holders:
    def __init__(self) -> None:
        self.current: set[Allocation] = set()
        self.past: list[Allocation] = []  # In the order of their ends.
        self._last_end = 0
        self.progress = 0.0  # Tokens that a request decoding from the start would have by now.
        self._with_slot = self._with_lora = self._decoders = 0
        self._offsets = self._slopes = self._decoder_offsets = self._decoder_slopes = 0.0
        self._window, self._windowed_share = 0, 0.0
        # No holder since the last review has been longer than this. `_peaks` has the earlier ones.
        self._longest, self._peaks, self._reviewed_at = 0.0, Peaks(), 0.0
        self._decoded_tokens = self._decode_steps = 1.0

    def configure(self, settings: Mapping[str, Any]) -> None:
        self._window = settings.get("sliding_window", 0)
        self._windowed_share = settings.get("windowed_share", 0.0)
        # Until a request has ended and shown better, half of the drafts count as accepted.
        self._decoded_tokens = 1 + settings.get("num_speculative_tokens", 0) / 2
        self._decode_steps = 1.0

    def held(self) -> Held:
        tokens = self._offsets + self._slopes * self.progress if self.current else 0.0
        decoding = self._decoder_offsets + self._decoder_slopes * self.progress
        decoders = self._decoders, max(decoding, 0.0) if self._decoders else 0.0
        return Held(self._with_slot, max(tokens, 0.0), self._with_lora, *decoders, self.progress)

    def longest_since(self, time: int) -> float:
        """An upper bound."""
        return max(self._longest, self._peaks.after(time) or 0.0)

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
        return (1 - share) * full + share * min(full, tokens * self._window) if share else full

    def admit(self, usage: RequestUsage, now: int, tokens: int, *, has_lora: bool) -> Allocation:
        allocation = Allocation(usage, now, tokens - self.progress, has_lora)
        if self._windowed_share and tokens >= self._window:
            self._outgrow_window(allocation)
        return self._add(allocation, tokens)

    def park(self, usage: RequestUsage, now: int, tokens: int, why: str) -> Allocation:
        """It holds blocks without running, so its length stays as it is."""
        share = self._windowed_share
        length = (1 - share) * tokens + share * min(tokens, self._window)
        parked = Allocation(usage, now, length, slope=0.0, parked=why, has_slot=why == IDLE)
        return self._add(parked, tokens)

    def _add(self, allocation: Allocation, tokens: int) -> Allocation:
        self.current.add(allocation)
        self._count(allocation, 1)
        if tokens > self._longest:
            self._longest = tokens
        return allocation

    def start_decoding(self, allocation: Allocation, now: int) -> None:
        if allocation.decodes_from is None and allocation.end is None:
            allocation.decodes_from = now
            self._count_decoder(allocation, 1)

    def release(self, allocation: Allocation, now: int) -> None:
        past, allocation.end = self.past, max(now, allocation.start, self._last_end)
        self._last_end = allocation.end
        self.current.remove(allocation)
        self._count(allocation, -1)
        past.append(allocation)
        if len(past) > REMEMBERED:
            del past[: REMEMBERED // 16]

    def decoded(self, tokens: int, steps: int) -> None:
        """With speculation: a request has ended, and got this many tokens in its decode steps."""
        self._decoded_tokens = _ACCEPTANCE_DECAY * self._decoded_tokens + tokens
        self._decode_steps = _ACCEPTANCE_DECAY * self._decode_steps + steps

    def advance(self, now: int, in_batch: float) -> None:
        """A step has ended that held this share of the decoders."""
        tokens = in_batch * self._decoded_tokens / self._decode_steps
        self.progress, self._longest = self.progress + tokens, self._longest + tokens
        if self.progress <= self._reviewed_at + _REVIEW_EVERY:
            return
        self._reviewed_at = progress = self.progress
        for allocation in self.current if self._windowed_share else ():
            if allocation.slope == 1 and allocation.offset + progress >= self._window:
                self._count(allocation, -1)
                allocation.within_window = now, allocation.offset
                self._outgrow_window(allocation)
                self._count(allocation, 1)
        self._peaks.add(now, self._longest)
        self._longest = max([one.offset + one.slope * progress for one in self.current], default=0)

    def _outgrow_window(self, allocation: Allocation) -> None:
        share = self._windowed_share
        allocation.offset = (1 - share) * allocation.offset + share * self._window
        allocation.slope = 1 - share

    def _count(self, allocation: Allocation, sign: int) -> None:
        self._with_slot += sign * allocation.has_slot
        self._with_lora += sign * allocation.has_lora
        self._offsets += sign * allocation.offset
        self._slopes += sign * allocation.slope
        if allocation.decodes_from is not None:
            self._count_decoder(allocation, sign)

    def _count_decoder(self, allocation: Allocation, sign: int) -> None:
        self._decoders += sign
        self._decoder_offsets += sign * allocation.offset
        self._decoder_slopes += sign * allocation.slope
