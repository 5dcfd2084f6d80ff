"""What a step costs on the simulated device, before noise. Nothing here imports vLLM.

The named curves describe Llama-3.1-8B in bf16 on an RTX PRO 6000. Their figures derive from the
layer timings that casys-kaist/LLMServingSim (MIT) published for vLLM 0.19.
"""

import bisect
import math
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

Amount = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


class Member(NamedTuple):
    """One request's part in a step."""

    position: int  # The tokens that were computed before this step.
    tokens: int
    is_prefill: bool


class Curve(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A sum of terms, in seconds. The first six are the form that the tracer's step model has."""

    constant: Amount = 0.0
    per_token: Amount = 0.0
    # Each is a number of tokens, and what every token beyond that number adds.
    knees: Sequence[tuple[Amount, Amount]] = ()
    per_attention: Amount = 0.0  # A prefill chunk of c tokens at position p has c (p + c/2).
    per_context: Amount = 0.0  # For each token in the decoders' contexts.
    # Added to `per_context` in a step that holds a prefill, which takes a slower kernel.
    per_context_with_prefill: Amount = 0.0
    # A batch is padded to a CUDA graph's size or to whole tiles, so its cost rises in jumps. Each
    # is a padded size and its seconds, in rising order.
    stairs: Sequence[tuple[Annotated[int, msgspec.Meta(ge=1)], Amount]] = ()
    # Reading memory and computing overlap, so a step takes as long as the slower of the two.
    is_roofline: bool = False
    window: int = 0  # Half of the layers attend only to this many tokens.

    def seconds(self, members: Sequence[Member]) -> float:
        if not self.window:
            return self._seconds(members)
        clipped = [each._replace(position=min(each.position, self.window)) for each in members]
        return (self._seconds(members) + self._seconds(clipped)) / 2

    def _seconds(self, members: Sequence[Member]) -> float:
        tokens = sum(each.tokens for each in members)
        attention = sum(m.tokens * (m.position + m.tokens / 2) for m in members if m.is_prefill)
        context = sum(each.position for each in members if not each.is_prefill)
        per_context = self.per_context + self.per_context_with_prefill * (attention > 0)
        reading = self.constant + per_context * context
        computing = self.per_token * tokens + self.per_attention * attention
        computing += sum(slope * max(0, tokens - knee) for knee, slope in self.knees)
        computing += self._padded(tokens) if self.stairs else 0.0
        return max(reading, computing) if self.is_roofline else reading + computing

    def _padded(self, tokens: int) -> float:
        largest, its_seconds = self.stairs[-1]
        whole = max(0, math.ceil(tokens / largest) - 1)
        stair = bisect.bisect_left(self.stairs, tokens - whole * largest, key=lambda s: s[0])
        return whole * its_seconds + self.stairs[stair][1]


_STAIRS_MS = {
    **{16: 10.9, 32: 11.4, 64: 11.8, 128: 12.4, 192: 13.7, 256: 14.7, 384: 17.9, 512: 23.0},
    **{640: 25.4, 768: 32.2, 896: 36.0, 1024: 40.5, 1152: 45.8, 1280: 47.7, 1408: 54.2},
    **{1536: 62.4, 1664: 63.1, 1792: 67.5, 1920: 69.4, 2048: 77.5},
}
NAMED = {
    "fitted": Curve(
        constant=13.5e-3,
        knees=[(256, 36.8e-6)],
        per_attention=2.74e-9,
        per_context=8.2e-8,
        per_context_with_prefill=9.3e-8,
    ),
    "stairs": Curve(
        stairs=[(size, ms / 1e3) for size, ms in _STAIRS_MS.items()],
        per_attention=2.74e-9,
        per_context=9.2e-8,
        per_context_with_prefill=5.5e-8,
    ),
    "roofline": Curve(
        is_roofline=True,
        constant=11.2e-3,
        per_context=9.2e-8,
        per_token=37.8e-6,
        per_attention=2.74e-9,
    ),
}
