"""When each step starts and ends. The caller supplies the time, so the clock may be virtual.

Nothing here imports vLLM.
"""

import dataclasses
import json
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vllm_tracing.simulator import curves


@dataclasses.dataclass(frozen=True)
class DeviceSettings:
    """`simulator.device` explains the fields."""

    curve: str | Mapping[str, Any]
    scale: float = 1.0
    noise: float = 0.0
    seed: int = 0
    sliding_window: int = 0

    def __post_init__(self) -> None:
        curves.load(self.curve)
        for name in ("scale", "noise", "sliding_window"):
            if not curves.is_amount(value := getattr(self, name)):
                raise ValueError(f"`{name}` must be a number of 0 or more, not {value!r}")

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))


class Booking(NamedTuple):
    start: float
    end: float
    price: float  # What the step's work costs, with no noise and nothing staged.
    slowed: float  # The seconds that a slowdown added.


class Device:
    """Steps queue up behind each other, as kernels do on one stream.

    With several pipeline `stages`, each does an equal part of a step and then takes the next.
    """

    def __init__(self, settings: DeviceSettings, *, stages: int = 1) -> None:
        self.settings = settings
        self._curve = curves.load(settings.curve)
        if settings.sliding_window:
            self._curve = curves.HalfWindowed(self._curve, settings.sliding_window)
        self._random = random.Random(settings.seed)
        self._free_at = [-math.inf] * stages
        self._slow_factor, self._slow_until = 1.0, -math.inf

    def price(self, members: Sequence[curves.Member]) -> float:
        return self.settings.scale * self._curve.seconds(members)

    def slow_down(self, factor: float, *, until: float) -> None:
        """Steps that start before `until` take `factor` times as long, as on a throttled card."""
        self._slow_factor, self._slow_until = factor, until

    def book(self, now: float, members: Sequence[curves.Member], frozen: float = 0.0) -> Booking:
        """Take a step on. It stands still for `frozen` seconds on top of its work."""
        start = max(now, self._free_at[0])
        work = price = self.price(members)
        if noise := self.settings.noise:
            work *= self._random.lognormvariate(-(noise**2) / 2, noise)  # Its mean is 1.
        slowed = work * (self._slow_factor - 1) if start < self._slow_until else 0.0
        in_each_stage = (work + slowed) / len(self._free_at)
        end = start + frozen
        for stage, free_at in enumerate(self._free_at):
            end = self._free_at[stage] = max(end, free_at) + in_each_stage
        return Booking(start, end, price, slowed)
