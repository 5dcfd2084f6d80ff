"""The time of a step as a function of the work in it."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from msgspec import Struct

# Each is a number of tokens, and an amount that applies to a batch with more than that.
Thresholds = tuple[tuple[int, float], ...]


class Work(NamedTuple):
    """What one step computes."""

    sequences: int
    tokens: int
    attention: float  # The sum of c (p + c/2) over its prefill chunks: c tokens from position p.
    context: float  # The sum of the decoding requests' lengths.
    has_prefill: bool


def attention_of(position: float, tokens: float) -> float:
    return tokens * (position + tokens / 2)


def sum_past(thresholds: Thresholds, tokens: int) -> float:
    return sum([amount for size, amount in thresholds if tokens > size]) if tokens else 0.0


@dataclass(frozen=True, slots=True)
class StepCurve:
    """Coefficients in seconds. More work never takes less time."""

    constant: float = 0.0
    per_sequence: float = 0.0
    per_token: float = 0.0
    per_attention: float = 0.0
    per_context: float = 0.0
    per_context_with_prefill: float = 0.0
    with_prefill: float = 0.0  # Such a step runs in many small CUDA graphs instead of one.
    knees: Thresholds = ()  # Further seconds, or fewer, for each token past these.
    jumps: Thresholds = ()  # Past the largest graph, the host launches each kernel by itself.
    tile: int = 1  # A batch of over two tiles costs as much as whole ones.

    def seconds(self, work: Work) -> float:
        sequences, tokens, attention, context, has_prefill = work
        return self.time(sequences, tokens, attention, context, has_prefill)

    def time(
        self, sequences: int, tokens: int, attention: float, context: float, has_prefill: bool
    ) -> float:
        padded = tokens + -tokens % self.tile if tokens > 2 * self.tile else tokens
        total = self.constant + self.per_sequence * sequences + self.per_token * padded
        total += self.per_attention * attention + self.per_context * context
        if has_prefill:
            total += self.with_prefill + self.per_context_with_prefill * context
        for knee, slope in self.knees:
            if padded > knee:
                total += slope * (padded - knee)
        for size, jump in self.jumps:
            if tokens > size:
                total += jump
        return total

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, terms: dict[str, Any]) -> "StepCurve":
        """Raises ValueError or TypeError for what `as_dict` cannot have made."""
        fields: dict[str, Any] = {
            name: tuple((int(tokens), float(amount)) for tokens, amount in value)
            if name in ("knees", "jumps")
            else float(value)
            for name, value in terms.items()
        }
        return cls(**{**fields, "tile": max(int(terms.get("tile", 1)), 1)})


class Observation(Struct, eq=False, gc=False):
    """On one card, the core launches the next batch before it reports a step.

    So `seconds` can hold the launch of the next batch, and lack the step's own. Each is given by
    that batch's tokens, or 0 if there is none to correct for.
    """

    work: Work
    seconds: float
    lacks_launch_of: int = 0
    holds_launch_of: int = 0
    continues_prefill: bool = False  # Both this step and the one right before it held a prefill.
    is_disturbed: bool = False  # The host held the engine up, so `seconds` is a rough guess.


class Fit(NamedTuple):
    curve: StepCurve = StepCurve()
    launch: Thresholds = ()  # Seconds by which a batch delays the report of a prefill before it.
    # What a prefill takes longer right after another, as nothing hides the host's part of it then.
    continued: float = 0.0

    def own_seconds(self, seen: Observation) -> float:
        """What it would have taken without its neighbours."""
        if not seen.work.has_prefill:
            return seen.seconds
        held = min(sum_past(self.launch, seen.holds_launch_of), seen.seconds)
        lacking = sum_past(self.launch, seen.lacks_launch_of)
        return seen.seconds - held + lacking - self.continued * seen.continues_prefill
