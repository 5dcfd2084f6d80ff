"""A step that is done, as the attribution needs to know it."""

from collections.abc import Sequence

from msgspec import Struct

from vllm_tracing.daemon.causes.holders import Held
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.causes.usage import RequestUsage


class Prefill(Struct, gc=False):
    """One request's chunks in a step."""

    usage: RequestUsage
    state: str | None  # The request's, at the time.
    sequences: int = 0
    tokens: int = 0
    attention: float = 0.0
    recomputes: bool = False


class RankBatch(Struct, gc=False):
    """One rank's part in a step."""

    work: Work
    decoding: Work  # The same without its prefills.
    prefills: Sequence[Prefill]
    running: float  # The rank's running requests, as a mean over the step's time.


class FinishedStep(Struct, gc=False):
    start: int  # The end of the step before, if requests were running in between.
    submitted: int  # When it was planned.
    planned: int  # The same, or the end of the step before if that is later.
    end: int
    batch: RankBatch
    held: Held
    waiting: float  # Requests in the queue, as a mean over the step's time.
    waiting_for_lora: int
    wait_reason: str
    deferral: str | None  # Why it left out the prefills that were under way.
    hidden_work: str | None
    next_prefill_batch: int  # See `ObservedStep`.
    lanes: int  # With decoders in them. In a pipeline, a decoder is in one step of that many.
    peers: Sequence[RankBatch] = ()  # Of the other ranks, in lock step.
    rotation: Sequence[Work] = ()  # The decoders of the batches before it in a pipeline.

    @property
    def overlaps(self) -> bool:
        """It was planned before the step before it had ended."""
        return self.submitted < self.planned
