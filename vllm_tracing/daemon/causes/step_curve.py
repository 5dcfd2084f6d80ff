"""The time of a step as a function of the work in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_tracing.daemon.causes.least_squares import fit_non_negative

# A GPU takes a step's first few hundred tokens almost for free. Past each knee they cost more.
KNEES = (64, 128, 256, 512, 1024)
_USUAL_KNEE = 256


class Work(NamedTuple):
    """What one step computes."""

    sequences: int
    tokens: int
    attention: float  # The sum of c (p + c/2) over its prefill chunks: c tokens from position p.
    context: float  # The sum of the decoding requests' lengths.
    has_prefill: bool


def attention_of(position: int, tokens: int) -> float:
    return tokens * (position + tokens / 2)


@dataclass(frozen=True, slots=True)
class StepCurve:
    """Coefficients in seconds, none negative."""

    constant: float = 0.0
    per_sequence: float = 0.0
    per_token: float = 0.0
    per_attention: float = 0.0
    per_context: float = 0.0
    per_context_with_prefill: float = 0.0
    with_prefill: float = 0.0  # Such a step runs without a CUDA graph, for one.
    knees: tuple[tuple[int, float], ...] = ()  # (tokens, further seconds for each token past them)

    def seconds(self, work: Work) -> float:
        sequences, tokens, attention, context, has_prefill = work
        total = self.constant + self.per_sequence * sequences + self.per_token * tokens
        total += self.per_attention * attention + self.per_context * context
        if has_prefill:
            total += self.with_prefill + self.per_context_with_prefill * context
        for knee, slope in self.knees:
            if tokens > knee:
                total += slope * (tokens - knee)
        return total

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


class Observation(NamedTuple):
    work: Work
    seconds: float
    weight: float


def fit_curve(observations: Sequence[Observation]) -> StepCurve:
    """Minimises relative errors, so that short steps count as much as long ones."""
    # If every step so far held a prefill, its fixed costs cannot be told from those of decoding.
    # They then go to decoding, since too little blame is better than too much.
    can_compare = not all(seen.work.has_prefill for seen in observations)
    fewest_tokens = min(seen.work.tokens for seen in observations)
    # Likewise, small steps that were never seen are taken to cost what the usual knee says.
    lowest_knee = _USUAL_KNEE if fewest_tokens > _USUAL_KNEE else 0
    rows, targets = [], []
    for (sequences, tokens, attention, context, has_prefill), seconds, weight in observations:
        mixed = has_prefill and can_compare
        terms = [1, sequences, 0 if lowest_knee else tokens, attention, context]
        terms += [context * mixed, mixed]
        terms += [max(tokens - knee, 0) if knee >= lowest_knee else 0 for knee in KNEES]
        rows.append([term * weight / seconds for term in terms])
        targets.append(weight)
    reluctance = [0, 1e-4, 1e-5, 1e-4, 1e-6, 1e-3, 1e-3]
    reluctance += [1e-5 if knee == _USUAL_KNEE else 1e-4 for knee in KNEES]
    found = fit_non_negative(list(zip(*rows, strict=True)), targets, reluctance)
    slopes = zip(KNEES, found[-len(KNEES) :], strict=True)
    return StepCurve(
        constant=found[0],
        per_sequence=found[1],
        per_token=found[2],
        per_attention=found[3],
        per_context=found[4],
        per_context_with_prefill=found[5],
        with_prefill=found[6],
        knees=tuple((knee, slope) for knee, slope in slopes if slope),
    )
