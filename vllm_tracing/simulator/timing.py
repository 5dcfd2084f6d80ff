"""When each step starts and ends. The caller supplies the time, so the clock may be virtual.

Nothing here imports vLLM.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from vllm_tracing.simulator.curves import NAMED, Amount, Curve, Member

_Tokens = Annotated[int, msgspec.Meta(ge=0)]


class DeviceSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    curve: str | dict[str, Any]  # A name in `NAMED`, or the fields of a `Curve`.
    scale: Amount = 1.0  # Every step takes this many times what the curve says.
    noise: Amount = 0.0  # The relative standard deviation of a step's time.
    seed: int = 0
    sliding_window: _Tokens = 0  # Half of the layers have it, which makes the KV cache hybrid.
    # A batch of more than `graph_tokens` fits no CUDA graph. Its step takes at least `eager_ms`,
    # and launching it takes the worker's thread for `launch_ms`.
    graph_tokens: _Tokens = 512
    eager_ms: Amount = 0.0
    launch_ms: Amount = 0.0

    def load_curve(self) -> Curve:
        curve = NAMED.get(self.curve) if isinstance(self.curve, str) else self.curve
        if curve is None:
            raise ValueError(f"No curve is named {self.curve!r}. Choose from: {', '.join(NAMED)}")
        return msgspec.structs.replace(msgspec.convert(curve, Curve), window=self.sliding_window)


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


class Stages:
    """Steps queue up behind each other, as kernels do on one stream.

    In a pipeline, each stage does an equal part of a step and then takes the next. A step needs
    the tokens of the one that is as many before it as there are stages, so it waits for its end.
    """

    def __init__(self, count: int) -> None:
        self.free_at = [-math.inf] * count
        self._ends = deque(self.free_at, maxlen=count)

    def run(self, now: float, seconds: float, frozen: float = 0.0) -> tuple[float, float]:
        """When the step starts and ends. It stands still for `frozen` seconds first."""
        start = max(now, self.free_at[0], self._ends[0])
        end = start + frozen
        for stage, free_at in enumerate(self.free_at):
            end = self.free_at[stage] = max(end, free_at) + seconds / len(self.free_at)
        self._ends.append(end)
        return start, end


class Device:
    """For ranks in lock step, `meet` gives the largest of each figure that they submit."""

    def __init__(
        self,
        settings: DeviceSettings,
        *,
        stages: int = 1,
        meet: Callable[[Submission], Submission] | None = None,
    ) -> None:
        self.settings, self._meet = settings, meet
        self._curve, self._stages = settings.load_curve(), Stages(stages)
        self._random = random.Random(settings.seed)
        self._slow_factor, self._slow_until = 1.0, -math.inf

    def price(self, members: Sequence[Member]) -> float:
        settings = self.settings
        price = settings.scale * self._curve.seconds(members)
        floor = max(settings.eager_ms, settings.launch_ms) / 1e3
        return max(price, floor) if floor and self._is_eager(members) else price

    def _is_eager(self, members: Sequence[Member]) -> bool:
        """No CUDA graph is large enough for it, so its kernels are launched one by one."""
        return sum(member.tokens for member in members) > self.settings.graph_tokens

    def hold_until(self, moment: float) -> None:
        """It has waited for another rank until then."""
        self._stages.free_at[0] = max(self._stages.free_at[0], moment)

    def slow_down(self, factor: float, *, until: float) -> None:
        """Steps that start before `until` take `factor` times as long, as on a throttled card."""
        self._slow_factor, self._slow_until = factor, until

    def book(self, now: float, members: Sequence[Member], frozen: float = 0.0) -> Booking:
        """Take a step on. It stands still for `frozen` seconds on top of its work."""
        work = price = self.price(members)
        if noise := self.settings.noise:
            work *= self._random.lognormvariate(-(noise**2) / 2, noise)  # Its mean is 1.
        is_slowed = max(now, self._stages.free_at[0]) < self._slow_until
        slowed = work * (self._slow_factor - 1) if is_slowed else 0.0
        launch = self.settings.launch_ms / 1e3 if self._is_eager(members) else 0.0
        own = Submission(now, work + slowed, frozen, launch)
        step = self._meet(own) if self._meet else own
        start, end = self._stages.run(step.time, step.work, step.frozen)
        return Booking(start, end, price, slowed, step.time + step.launch)
