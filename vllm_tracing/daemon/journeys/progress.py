"""One engine request's phases, the reasons for its waits, and when it got its tokens."""

from msgspec import Struct

from vllm_tracing.daemon.journeys.engine import EngineLog, Lane

WAITING = ("queue", "preempted")
# A session or a thrashing request could otherwise grow without end.
MAX_PHASES = 8192


def clamp(time: int, earliest: int, latest: int) -> int:
    """`earliest` wins. This takes a quarter of the time of `max` and `min`."""
    if time > latest:
        time = latest
    return time if time > earliest else earliest


class TimedPhase(Struct, gc=False):
    """It lasts until the next begins. `waits` is nanoseconds by reason."""

    name: str
    start: int
    waits: dict[str, int] | None = None
    # More than 1 for the sum of several, whose length is right and whose place in time is not.
    merged: int = 1
    # After an admission: when its first step began. Async scheduling plans that one step ahead.
    first_step: int | None = None
    end: int = 0  # Set once the request has ended.
    after_failed_load: bool = False  # It computes what a KV connector was to load.


class Phases(Struct):
    all: list[TimedPhase]
    _engine: EngineLog
    _wait_since: int
    _wait_clock: dict[str, int]
    own_reason: str | None = None

    def enter(self, name: str, time: int) -> TimedPhase:
        last = self.all[-1]
        phase = TimedPhase(name, time if time > last.start else last.start)
        if last.waits is not None:
            self.record_wait(phase.start)
        if name in WAITING:
            phase.waits, self._wait_since = {}, phase.start
            self._wait_clock = self._engine.wait_clock(phase.start)
        self.all.append(phase)
        if len(self.all) > MAX_PHASES:
            self._sum_up_the_middle()
        return phase

    def record_wait(self, now: int) -> None:
        waits = self.all[-1].waits
        if waits is None or now <= self._wait_since:
            return
        clock = self._engine.wait_clock(now)
        if self.own_reason:
            waits[self.own_reason] = waits.get(self.own_reason, 0) + now - self._wait_since
        else:
            for reason, total in clock.items():
                if waited := total - self._wait_clock.get(reason, 0):
                    waits[reason] = waits.get(reason, 0) + waited
        self._wait_since, self._wait_clock = now, clock

    def closed(self, start: int, end: int, busy: tuple[int, int]) -> list[TimedPhase]:
        """From the hand-off on. The core reads its input only between steps, so `busy` delays."""
        queue = self.all[0]
        if queue.waits is not None and start < queue.start:
            since = clamp(busy[0], start, queue.start)
            if behind_step := clamp(busy[1], since, queue.start) - since:
                queue.waits["running_step"] = queue.waits.get("running_step", 0) + behind_step
            if rest := queue.start - start - behind_step:
                queue.waits["unknown"] = queue.waits.get("unknown", 0) + rest
        queue.start = start
        for phase in reversed(self.all):
            phase.end, end = end, phase.start
        return self.all

    def _sum_up_the_middle(self) -> None:
        """Replaces all but the first half and the last phase by one phase for each name."""
        first = MAX_PHASES // 2
        sums: dict[str, TimedPhase] = {}
        lengths: dict[str, int] = {}
        for phase, following in zip(self.all[first:-1], self.all[first + 1 :], strict=True):
            empty = TimedPhase(phase.name, 0, None if phase.waits is None else {}, merged=0)
            total = sums.setdefault(phase.name, empty)
            total.merged += phase.merged
            lengths[phase.name] = lengths.get(phase.name, 0) + following.start - phase.start
            if total.waits is not None and phase.waits:
                for reason, waited in phase.waits.items():
                    total.waits[reason] = total.waits.get(reason, 0) + waited
        start = self.all[first].start
        for name, total in sums.items():
            total.start, start = start, start + lengths[name]
        self.all[first:-1] = sums.values()


class TokenTimes(Struct, gc=False):
    """While it is in a lane, it gets a token as each of that lane's steps ends."""

    longest_gap: int | None = None
    last_token: int | None = None
    decode_steps: int = 0
    uneven_steps: int = 0
    lane: Lane | None = None
    _steps_before: int = 0
    _uneven_before: int = 0

    def join(self, lane: Lane, *, decoded: bool) -> None:
        """It got a token in the step of this lane that has just ended."""
        self.leave()
        if self.last_token is not None:
            self.longest_gap = max(self.longest_gap or 0, lane.last_end - self.last_token)
        self.lane, self._steps_before = lane, lane.steps
        self._uneven_before = lane.uneven_steps
        self.decode_steps += decoded
        lane.members += 1

    def leave(self) -> None:
        if (lane := self.lane) is None:
            return
        if (gap := lane.gaps.after(self._steps_before)) is not None:
            if gap >= (self.longest_gap or 0):
                self.longest_gap = int(gap)
        self.decode_steps += lane.steps - self._steps_before
        self.uneven_steps += lane.uneven_steps - self._uneven_before
        self.lane, self.last_token = None, lane.last_end
        lane.members -= 1
