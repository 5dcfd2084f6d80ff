"""A step that is done, as the attribution needs to know it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.causes.usage import RequestUsage


@dataclass(slots=True)
class Prefill:
    """One request's chunks in a step."""

    usage: RequestUsage
    state: str | None  # The request's, at the time.
    sequences: int = 0
    tokens: int = 0
    attention: float = 0.0
    recomputes: bool = False

    def added_to(self, decoding: Work) -> Work:
        sequences, tokens = decoding.sequences + self.sequences, decoding.tokens + self.tokens
        return Work(sequences, tokens, self.attention, decoding.context, True)

    def taken_from(self, work: Work, *, is_only_one: bool) -> Work:
        sequences, tokens = work.sequences - self.sequences, work.tokens - self.tokens
        attention = max(work.attention - self.attention, 0.0)
        return Work(sequences, tokens, attention, work.context, not is_only_one)


class Batch(NamedTuple):
    """One rank's part in a step."""

    work: Work
    decoding: Work  # The same without its prefills.
    prefills: Sequence[Prefill]
    running: float  # The rank's running requests, as a mean over the step's time.


class Held(NamedTuple):
    """The engine requests that had room in an engine. Lengths are as `Holders` counts them."""

    holders: int
    tokens: float
    lora_holders: int
    decoders: int
    decoder_tokens: float
    progress: float


@dataclass(slots=True)
class FinishedStep:
    start: int  # The end of the step before, if requests were running in between.
    submitted: int  # When it was planned.
    planned: int  # The same, or the end of the step before if that is later.
    end: int
    batch: Batch
    held: Held
    waiting: float  # Requests in the queue, as a mean over the step's time.
    waiting_for_lora: int
    wait_reason: str
    deferral: str | None  # Why it left out the prefills that were under way.
    hidden_work: str | None
    next_prefill_batch: int  # See `ObservedStep`.
    lanes: int  # With decoders in them. In a pipeline, a decoder is in one step of that many.
    peers: Sequence[Batch] = ()  # Of the other ranks, in lock step.
    rotation: Sequence[Work] = ()  # The decoders of the batches before it in a pipeline.

    @property
    def overlaps(self) -> bool:
        """It was planned before the step before it had ended."""
        return self.submitted < self.planned
