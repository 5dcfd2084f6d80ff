"""What a step costs on the simulated device, before noise. Nothing here imports vLLM.

The named curves describe Llama-3.1-8B in bf16 on an RTX PRO 6000. Their figures derive from the
layer timings that casys-kaist/LLMServingSim (MIT) published for vLLM 0.19.
"""

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class Member(NamedTuple):
    """One request's part in a step."""

    position: int  # The tokens that were computed before this step.
    tokens: int
    is_prefill: bool


class Curve(Protocol):
    def seconds(self, members: Sequence[Member]) -> float: ...


class BatchSums(NamedTuple):
    """The sums over a step that every curve is a function of."""

    tokens: int
    attention: float  # c (p + c/2) for each prefill chunk of c tokens at position p.
    context: int  # The decoders' contexts.
    has_prefill: bool

    @classmethod
    def of(cls, members: Sequence[Member]) -> "BatchSums":
        total, attention, context = 0, 0.0, 0
        for position, tokens, is_prefill in members:
            total += tokens
            if is_prefill:
                attention += tokens * (position + tokens / 2)
            else:
                context += position
        return cls(total, attention, context, has_prefill=attention > 0)


@dataclasses.dataclass(frozen=True)
class Terms:
    """A sum of terms, which is the form that the tracer's step model has. All are in seconds."""

    constant: float = 0.0
    per_token: float = 0.0
    # Each is a number of tokens, and what every token beyond that number adds.
    knees: Sequence[tuple[float, float]] = ()
    per_attention: float = 0.0
    per_context: float = 0.0
    # Added to `per_context` in a step that holds a prefill, which takes a slower kernel.
    per_context_with_prefill: float = 0.0

    def seconds(self, members: Sequence[Member]) -> float:
        sums = BatchSums.of(members)
        return (
            self.constant
            + self.per_token * sums.tokens
            + sum(slope * max(0, sums.tokens - knee) for knee, slope in self.knees)
            + self.per_attention * sums.attention
            + (self.per_context + self.per_context_with_prefill * sums.has_prefill) * sums.context
        )


@dataclasses.dataclass(frozen=True)
class Stairs:
    """The batch is padded to a CUDA graph's size or to whole tiles, so its cost rises in jumps."""

    # Each is a padded size, and the seconds of all but attention at that size, in rising order.
    stairs: Sequence[tuple[float, float]]
    per_attention: float
    per_context: float
    per_context_with_prefill: float

    def seconds(self, members: Sequence[Member]) -> float:
        sums = BatchSums.of(members)
        largest, its_seconds = self.stairs[-1]
        whole = max(0, math.ceil(sums.tokens / largest) - 1)
        stair = bisect.bisect_left(self.stairs, sums.tokens - whole * largest, key=lambda s: s[0])
        return (
            whole * its_seconds
            + self.stairs[stair][1]
            + self.per_attention * sums.attention
            + (self.per_context + self.per_context_with_prefill * sums.has_prefill) * sums.context
        )


@dataclasses.dataclass(frozen=True)
class Roofline:
    """Reading memory and computing overlap, so a step takes as long as the slower of the two."""

    weights: float
    per_context: float
    per_token: float
    per_attention: float

    def seconds(self, members: Sequence[Member]) -> float:
        sums = BatchSums.of(members)
        return max(
            self.weights + self.per_context * sums.context,
            self.per_token * sums.tokens + self.per_attention * sums.attention,
        )


@dataclasses.dataclass(frozen=True)
class HalfWindowed:
    """Half of the layers attend only to a sliding window."""

    curve: Curve
    window: int

    def seconds(self, members: Sequence[Member]) -> float:
        clipped = [Member(min(m.position, self.window), m.tokens, m.is_prefill) for m in members]
        return (self.curve.seconds(members) + self.curve.seconds(clipped)) / 2


_STAIRS_MS = {
    **{16: 10.9, 32: 11.4, 64: 11.8, 128: 12.4, 192: 13.7, 256: 14.7, 384: 17.9, 512: 23.0},
    **{640: 25.4, 768: 32.2, 896: 36.0, 1024: 40.5, 1152: 45.8, 1280: 47.7, 1408: 54.2},
    **{1536: 62.4, 1664: 63.1, 1792: 67.5, 1920: 69.4, 2048: 77.5},
}
NAMED: dict[str, Curve] = {
    "fitted": Terms(
        constant=13.5e-3,
        knees=[(256, 36.8e-6)],
        per_attention=2.74e-9,
        per_context=8.2e-8,
        per_context_with_prefill=9.3e-8,
    ),
    "stairs": Stairs(
        stairs=[(size, ms / 1e3) for size, ms in _STAIRS_MS.items()],
        per_attention=2.74e-9,
        per_context=9.2e-8,
        per_context_with_prefill=5.5e-8,
    ),
    "roofline": Roofline(
        weights=11.2e-3, per_context=9.2e-8, per_token=37.8e-6, per_attention=2.74e-9
    ),
}


def load(curve: str | Mapping[str, Any]) -> Curve:
    """A curve by its name, or from the fields of `Terms`."""
    if isinstance(curve, str):
        if curve not in NAMED:
            raise ValueError(f"No curve is named {curve!r}. Choose from: {', '.join(NAMED)}")
        return NAMED[curve]
    known = [field.name for field in dataclasses.fields(Terms)]
    for name, value in curve.items():
        if name not in known:
            raise ValueError(f"A curve has no term {name!r}. Its terms are: {', '.join(known)}")
        if name == "knees" and not _are_pairs(value):
            raise ValueError(f"`knees` must be pairs of tokens and seconds, not {value!r}")
        if name != "knees" and not is_amount(value):
            raise ValueError(f"`{name}` must be a number of 0 or more, not {value!r}")
    return Terms(**curve)


def is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _are_pairs(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and all(map(is_amount, pair))
        for pair in value
    )
