"""What the replay process is given, and what it gives back. Times are seconds on its clock."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_tracing.daemon.causes.step_curve import StepCurve, Work


class CannotReplay(Exception):
    """The message says why, in words for the user."""


class Segment(NamedTuple):
    """A run of a prompt's tokens, up to `end`. Equal sources at one position are equal prefixes."""

    source: int
    end: int


class Arrival(NamedTuple):
    """One engine request."""

    time: float
    prompt: Sequence[Segment]
    output_tokens: int
    answer_source: int  # The next turn of a chat holds this answer, under the same source.
    priority: int = 0
    hang_up_after: float | None = None
    is_chosen: bool = True  # The others only keep the engine as busy as it was.

    @property
    def prompt_tokens(self) -> int:
        return self.prompt[-1].end


@dataclass(frozen=True)
class Job:
    """One engine's traffic under one set of settings."""

    settings: Mapping[str, Any]
    curve: StepCurve
    arrivals: Sequence[Arrival]  # In order of time.
    cached_prompts: Sequence[Sequence[Segment]] = ()  # In the prefix cache from the start.
    period: tuple[float, float] = (0.0, math.inf)  # When the gaps between tokens are counted.


@dataclass(slots=True)
class Served:
    """What became of one arrival. `end` stays None if its client hung up first."""

    scheduled: float | None = None
    first_token: float | None = None
    last_token: float = 0.0
    end: float | None = None
    longest_gap: float = 0.0
    output_tokens: int = 0
    preemptions: int = 0


@dataclass
class Result:
    served: list[Served] = field(default_factory=list)  # Parallel to the job's arrivals.
    token_gaps: Counter[float] = field(default_factory=Counter)  # Of the chosen arrivals.
    steps: Counter[Work] = field(default_factory=Counter)  # Their work is rounded.
    refusal: str | None = None  # Why the settings cannot serve this traffic.
