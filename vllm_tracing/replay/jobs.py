"""What the replay process is given, and what it gives back. Times are seconds on its clock."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_tracing.analysis.errors import Refused
from vllm_tracing.daemon.causes.step_curve import Fit, Work
from vllm_tracing.schema.slo import Slo


class CannotReplay(Refused):
    pass


class Segment(NamedTuple):
    """A run of a prompt's tokens, up to `end`. Equal sources at one position are equal prefixes."""

    source: int
    end: int


def head_of(segments: Sequence[Segment], tokens: int) -> tuple[Segment, ...]:
    whole = [segment for segment in segments if segment.end < tokens]
    return (*whole, Segment(segments[len(whole)].source, tokens)) if tokens else ()


class Arrival(NamedTuple):
    """One engine request."""

    time: float
    prompt: Sequence[Segment]
    output_tokens: int
    answer_source: int  # The next turn of a chat holds this answer, under the same source.
    priority: int = 0
    hang_up_after: float | None = None
    is_counted: bool = True  # The others only keep the engine as busy as it was.
    rank: int = 0
    adapter: int = 0  # 0 is the base model.
    # With speculation, the mean number of tokens in each of its decode steps.
    drafted: float = 0.0
    accepted: float = 0.0
    cached_before: int = 0  # So many tokens of its prompt are in the prefix cache from the start.
    loaded_tokens: int = 0  # A KV connector has brought it this far when it arrives.

    @property
    def prompt_tokens(self) -> int:
        return self.prompt[-1].end


class Job(NamedTuple):
    """The traffic of one engine, or of several ranks in lock step, under one set of settings."""

    settings: Mapping[str, Any]
    fit: Fit
    arrivals: Sequence[Arrival]  # In order of time.
    pace: float = 1.0  # Every step takes this many times what `fit` says.
    slo: Slo = Slo()
    most_misses: float = math.inf  # With more, the job is given up.
    coasts: bool = True  # See `rank`.


def can_coast(settings: Mapping[str, Any]) -> bool:
    """Whether a decoder gets one token in each step, and the scheduler need not know more."""
    return not (
        settings.get("num_speculative_tokens")
        or settings.get("pipeline_parallel_size", 1) > 1
        or settings.get("prefill_schedule_interval", 1) > 1
        or settings.get("long_prefill_token_threshold_adaptive")
        or settings.get("max_loras")  # Some releases count only the scheduled requests' adapters.
    )


@dataclass(slots=True)
class Served:
    """What became of one arrival. `end` stays None if its client hung up first."""

    scheduled: float | None = None
    first_token: float | None = None
    end: float | None = None
    longest_gap: float = 0.0
    output_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    # Its ledger up to the first token, and from there on.
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)


@dataclass
class Result:
    served: list[Served] = field(default_factory=list)  # Parallel to the job's arrivals.
    token_gaps: Counter[float] = field(default_factory=Counter)  # Of the counted arrivals.
    steps: Counter[Work] = field(default_factory=Counter)  # Their work is rounded.
    refusal: str | None = None  # Why the settings cannot serve this traffic.
    gave_up: bool = False
