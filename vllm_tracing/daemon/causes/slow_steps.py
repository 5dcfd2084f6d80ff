"""Splits a slow step's excess by the evidence, which is stalls and time without a CPU."""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from vllm_tracing.schema.causes import SLOW_STEPS

# Takes a window in nanoseconds, and gives the seconds in it that a process could not run.
CpuProbe = Callable[[int, int], float]

NO_CPU, LATE, UNEXPLAINED = "slow_step_cpu", "slow_step_rank", "slow_step_unexplained"
_MOST_STALLS, _MOST_MARKS = 8192, 256
_NOTICEABLY_LATE = 10_000_000  # Nanoseconds.
_MOST_HARMLESS, _HARMLESS_SECONDS = 0.8, 3.0  # It is a mean over about so long.


class Stall(NamedTuple):
    """A time in which a core, or the worker of some rank, was busy with one of `SLOW_STEPS`."""

    cause: str
    start: int
    end: int
    rank: int | None = None
    detail: str | None = None  # Such as a kernel's name.
    waits_for_device: bool = False  # So it may hold a step's ordinary time.


class Worker(NamedTuple):
    stage: int  # Of the pipeline.
    without_cpu: CpuProbe


class Clue(NamedTuple):
    """Where the most of a slow step's excess arose."""

    cause: str
    rank: int | None = None
    detail: str | None = None
    engine: int | None = None  # If it was another engine, in lock step with this one.


class Excess(tuple[float, ...]):
    """Seconds, for each of `SLOW_STEPS`."""

    clue: Clue | None = None

    @classmethod
    def of(cls, times: Mapping[str, float]) -> "Excess":
        return cls([times.get(cause, 0.0) for cause in SLOW_STEPS])

    def by_cause(self) -> dict[str, float]:
        return {cause: s for cause, s in zip(SLOW_STEPS, self, strict=True) if s}

    def scaled(self, factor: float) -> "Excess":
        return Excess([seconds * factor for seconds in self])

    @property
    def unexplained(self) -> float:
        return self[SLOW_STEPS.index(UNEXPLAINED)]


class Evidence:
    """What is known of the stoppages of one core's process and of its workers."""

    def __init__(self, time_without_cpu: CpuProbe | None = None) -> None:
        self._waited = time_without_cpu or (lambda start, end: 0.0)  # Of any of them.
        self._harmless = 0.0  # The share of the time that they wait while steps are on time.
        self.workers: dict[int, Worker] = {}  # By rank.
        self.peers: Mapping[int, Evidence] = {}  # Of the engines that it runs in lock step with.
        self._stalls: list[Stall] = []  # In the order of their ends.
        self._longest = 0
        # When each rank passed a mark, by stage and mark.
        self._marks: dict[tuple[int, int], dict[int, int]] = {}

    def add(self, stall: Stall) -> None:
        insort(self._stalls, stall, key=lambda stall: stall.end)
        self._longest = max(self._longest, stall.end - stall.start)
        if len(self._stalls) > _MOST_STALLS:
            del self._stalls[: _MOST_STALLS // 2]
            self._longest = max(stall.end - stall.start for stall in self._stalls)

    def passed(self, rank: int, latest: int, times: Sequence[int]) -> None:
        """A rank is late while it is the only one of its stage that has not passed some mark."""
        stage = self.workers[rank].stage
        in_stage = sum([worker.stage == stage for worker in self.workers.values()])
        for mark, time in enumerate(times, latest + 1 - len(times)):
            ranks = self._marks.setdefault((stage, mark), {})
            if rank not in ranks:
                ranks[rank] = time
                if len(ranks) == in_stage > 1:
                    *_, (before, _), (last, late) = sorted((t, r) for r, t in ranks.items())
                    if last - before > _NOTICEABLY_LATE:
                        self.add(Stall(LATE, before, last, late))
        while len(self._marks) > _MOST_MARKS:
            del self._marks[next(iter(self._marks))]

    def within(self, start: int, end: int) -> list[Stall]:
        """Each is cut to the window."""
        first, last = (
            bisect_right(self._stalls, time, key=lambda stall: stall.end)
            for time in (start, end + self._longest)
        )
        return [
            stall._replace(start=max(stall.start, start), end=min(stall.end, end))
            for stall in self._stalls[first:last]
            if stall.start < end
        ]

    def was_on_time(self, start: int, end: int) -> None:
        """The device was kept busy. A process that polls for it can lack a CPU all the while."""
        seconds = max(end - start, 1) / 1e9
        share = min(self._waited(start, end) / seconds, _MOST_HARMLESS)
        self._harmless += (share - self._harmless) * min(seconds / _HARMLESS_SECONDS, 1.0)

    def _without_cpu(self, start: int, end: int) -> float:
        """waited = lost + harmless * (the window - lost)"""
        usual = self._harmless * (end - start) / 1e9
        return max(self._waited(start, end) - usual, 0.0) / (1 - self._harmless)

    def stoppage(self, start: int, end: int) -> float:
        """The time that was surely no part of a step's work."""
        if not self._stalls or self._stalls[-1].end <= start:
            return self._without_cpu(start, end)
        stalls = [s for s in self.within(start, end) if s.cause != LATE and not s.waits_for_device]
        return covered(stalls) + self._without_cpu(start, end)

    def waited_for_device(self, start: int, end: int) -> set[str]:
        """The causes of the calls that took most of this step, which was on time all the same."""
        over = [one for one in self.within(start, end) if one.waits_for_device and one.end < end]
        return {one.cause for one in over if one.end - one.start > (end - start) / 2}

    def explain(self, start: int, end: int, excess: float, doubted: Container[str] = ()) -> Excess:
        """A stall with a `doubted` cause may only have waited for a slow device."""
        found = self._explain(start, end, excess, doubted)
        for engine, peer in self.peers.items() if found.unexplained > excess / 2 else ():
            theirs = peer._explain(start, end, excess, doubted)
            if theirs.clue and theirs.unexplained < found.unexplained / 2:
                found, theirs.clue = theirs, theirs.clue._replace(engine=engine)
        return found

    def _explain(self, start: int, end: int, excess: float, doubted: Container[str]) -> Excess:
        stalls = self.within(start, end)
        lateness = _by_rank([stall for stall in stalls if stall.cause == LATE])
        late = _standing_out(lateness, excess)
        stalls = [stall for stall in stalls if stall.cause != LATE]
        if late is not None:
            # Whatever the other ranks did meanwhile, they would have waited for this one.
            stalls = [stall for stall in stalls if stall.rank in (late, None)]
        else:
            stalls = [one for one in stalls if not (one.waits_for_device and one.cause in doubted)]
        times, known = by_cause(stalls, excess), min(covered(stalls), excess)
        if late is None:
            times[NO_CPU] = min(self._without_cpu(start, end), excess - known)
        elif known < 0.7 * lateness[late]:
            # A stop is only sampled, so its measure can fall well short.
            rest = min(lateness[late], excess) - known
            times[NO_CPU if self.workers[late].without_cpu(start, end) > rest / 3 else LATE] = rest
        known = sum(times.values())
        if known < 0.1 * excess or not known:
            return Excess.of({UNEXPLAINED: excess})
        # Evidence for most of the excess takes all of it, as neither figure is exact.
        if known >= 0.7 * excess:
            found = Excess.of(times).scaled(excess / known)
        else:
            found = Excess.of({**times, UNEXPLAINED: excess - known})
        cause = max(times, key=times.__getitem__)
        stalls = [stall for stall in stalls if stall.cause == cause]
        by_rank = _by_rank(stalls)
        if cause in (NO_CPU, LATE) and late is not None:
            by_rank = {late: times[cause]}
        elif cause == NO_CPU:
            by_rank = {rank: each.without_cpu(start, end) for rank, each in self.workers.items()}
        found.clue = Clue(cause, _standing_out(by_rank, times[cause]), main_detail(stalls))
        return found


def covered(stalls: Iterable[Stall]) -> float:
    """For how many seconds any of them lasted."""
    total = reached = 0
    for start, end in sorted([(stall.start, stall.end) for stall in stalls]):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total / 1e9


def main_detail(stalls: Sequence[Stall]) -> str | None:
    """The one that goes with a fair part of their time."""
    seconds: Counter[str] = Counter()
    for stall in stalls:
        if stall.detail:
            seconds[stall.detail] += stall.end - stall.start
    return next(
        (name for name, ns in seconds.most_common(1) if ns / 1e9 > covered(stalls) / 4), None
    )


def by_cause(stalls: Sequence[Stall], most: float) -> dict[str, float]:
    """Time in two stalls at once goes to the cause that comes first in the table."""
    times: dict[str, float] = {}
    so_far: list[Stall] = []
    for cause in sorted({stall.cause for stall in stalls}, key=SLOW_STEPS.index):
        so_far += [stall for stall in stalls if stall.cause == cause]
        times[cause] = max(min(covered(so_far), most) - sum(times.values()), 0.0)
    return times


def _by_rank(stalls: Sequence[Stall]) -> dict[int, float]:
    ranks = {stall.rank for stall in stalls if stall.rank is not None}
    return {rank: covered([stall for stall in stalls if stall.rank == rank]) for rank in ranks}


def _standing_out(seconds: Mapping[int, float], whole: float) -> int | None:
    """The rank that has half of the whole, and twice as much as any other."""
    *others, (most, rank) = sorted([(0.0, -1), *((s, rank) for rank, s in seconds.items())])
    return rank if others and most >= whole / 2 and most > 2 * others[-1][0] else None
