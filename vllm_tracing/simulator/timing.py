"""When each step starts and ends. The caller supplies the time, so the clock may be virtual.

Nothing here imports vLLM.
"""

import dataclasses
import json
import math
import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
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
    graph_tokens: int = 512
    eager_ms: float = 0.0
    launch_ms: float = 0.0

    def __post_init__(self) -> None:
        curves.load(self.curve)
        for name in ("scale", "noise", "sliding_window", "graph_tokens", "eager_ms", "launch_ms"):
            if not curves.is_amount(value := getattr(self, name)):
                raise ValueError(f"`{name}` must be a number of 0 or more, not {value!r}")

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))


class Booking(NamedTuple):
    start: float
    end: float
    price: float  # What the step's work costs, with no noise and nothing staged.
    slowed: float  # The seconds that a slowdown added.
    launched: float  # Until then, launching it takes the caller's thread.


class Submission(NamedTuple):
    """What one rank brings to a step. All but `time` are seconds."""

    time: float
    work: float
    frozen: float
    launch: float


class Device:
    """Steps queue up behind each other, as kernels do on one stream.

    With several pipeline `stages`, each does an equal part of a step and then takes the next.
    A step needs the tokens of the one that many before it, so it waits for that one's end.
    For ranks in lock step, `meet` gives the largest of each figure that they submit.
    """

    def __init__(
        self,
        settings: DeviceSettings,
        *,
        stages: int = 1,
        meet: Callable[[Submission], Submission] | None = None,
    ) -> None:
        self.settings, self._meet = settings, meet
        self._curve = curves.load(settings.curve)
        if settings.sliding_window:
            self._curve = curves.HalfWindowed(self._curve, settings.sliding_window)
        self._random = random.Random(settings.seed)
        self._free_at = [-math.inf] * stages
        self._ends = deque(self._free_at, maxlen=stages)
        self._slow_factor, self._slow_until = 1.0, -math.inf

    def price(self, members: Sequence[curves.Member]) -> float:
        settings = self.settings
        price = settings.scale * self._curve.seconds(members)
        floor = max(settings.eager_ms, settings.launch_ms) / 1e3
        return max(price, floor) if floor and self._is_eager(members) else price

    def _is_eager(self, members: Sequence[curves.Member]) -> bool:
        """No CUDA graph is large enough for it, so its kernels are launched one by one."""
        return sum(member.tokens for member in members) > self.settings.graph_tokens

    def hold_until(self, moment: float) -> None:
        """It has waited for another rank until then."""
        self._free_at[0] = max(self._free_at[0], moment)

    def slow_down(self, factor: float, *, until: float) -> None:
        """Steps that start before `until` take `factor` times as long, as on a throttled card."""
        self._slow_factor, self._slow_until = factor, until

    def book(self, now: float, members: Sequence[curves.Member], frozen: float = 0.0) -> Booking:
        """Take a step on. It stands still for `frozen` seconds on top of its work."""
        work = price = self.price(members)
        if noise := self.settings.noise:
            work *= self._random.lognormvariate(-(noise**2) / 2, noise)  # Its mean is 1.
        is_slowed = max(now, self._free_at[0]) < self._slow_until
        slowed = work * (self._slow_factor - 1) if is_slowed else 0.0
        launch = self.settings.launch_ms / 1e3 if self._is_eager(members) else 0.0
        own = Submission(now, work + slowed, frozen, launch)
        step = self._meet(own) if self._meet else own
        start = max(step.time, self._free_at[0], self._ends[0])
        end = start + step.frozen
        for stage, free_at in enumerate(self._free_at):
            end = self._free_at[stage] = max(end, free_at) + step.work / len(self._free_at)
        self._ends.append(end)
        return Booking(start, end, price, slowed, step.time + step.launch)
