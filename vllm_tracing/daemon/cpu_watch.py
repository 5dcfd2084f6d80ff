"""Watches, through /proc, for times when an engine's processes wanted a CPU and got none.

The kernel counts how long a thread was ready and not run, which covers both a busy host and a
container's CPU limit. A stopped process is not ready, so its state is sampled as well.

A core polls while its workers compute, and gives way to any other process. On a busy host it then
seems to wait all the time, so its wait counts only as far as no worker was running.
"""

import contextlib
import time
from collections import defaultdict
from functools import partial

from vllm_tracing.daemon.causes.series import RunningTotals
from vllm_tracing.transport import procfs

_INTERVAL = 80_000_000  # Nanoseconds: once in each round of the loop, unless that is in a hurry.
_FIND_WORKERS_EVERY = 50  # Samples.


class CpuWatch:
    """Follows one core process and its workers."""

    def __init__(self, pid: int) -> None:
        self._pid, self._pids = pid, [pid]
        # By worker, and under None for whichever process lost the most.
        series = partial(RunningTotals, 1, capacity=8192)
        self._lost: dict[int | None, RunningTotals] = defaultdict(series, {None: series()})
        self._counts: dict[int, tuple[int, int]] = {}  # Nanoseconds run, and waited.
        self._stopped: set[int] = set()
        self._sampled_at = time.monotonic_ns()
        self._samples = 0
        self._sample()

    def time_without_cpu(self, start: int, end: int, worker: int | None = None) -> float:
        """Seconds between these monotonic times: of one worker's pid, or of whichever lost most."""
        if self._sampled_at < end:
            self._sample()
        return self._lost[worker].between(start, end)[0]

    def tick(self, now: int) -> None:
        if now - self._sampled_at >= _INTERVAL:
            self._sample()

    def _sample(self) -> None:
        if self._samples % _FIND_WORKERS_EVERY == 0:
            self._pids = [self._pid, *procfs.workers_of(self._pid)]
        self._samples += 1
        counts, stopped = {}, set()
        for pid in self._pids:
            if procfs.state_of(pid) in procfs.STOPPED:
                stopped.add(pid)
            # It may have exited, and some kernels keep no such count.
            with contextlib.suppress(OSError, ValueError):
                ran, waited = map(int, procfs.read(pid, "schedstat").split()[:2])
                counts[pid] = ran, waited
        waits = _waits(self._pid, self._counts, counts)
        before, now = self._sampled_at, time.monotonic_ns()
        for pid in stopped | self._stopped:
            # A stop that only one of two samples saw is taken to have lasted half of the interval.
            samples = (pid in stopped) + (pid in self._stopped)
            waits[pid] = max(waits.get(pid, 0), (now - before) * samples // 2)
        for whose, lost in ((None, max(waits.values())), *waits.items()):
            if lost > 1_000_000 and whose != self._pid:
                # A wait is counted only when it ends, so it can reach back past the last sample.
                self._lost[whose].add(min(before, now - lost), now, [lost / 1e9])
        self._counts, self._stopped, self._sampled_at = counts, stopped, now


def _waits(
    core: int, before: dict[int, tuple[int, int]], now: dict[int, tuple[int, int]]
) -> dict[int, int]:
    ran = {pid: now[pid][0] - before[pid][0] for pid in now.keys() & before.keys() - {core}}
    waited = {pid: now[pid][1] - before[pid][1] for pid in now.keys() & before.keys()}
    waited[core] = max(waited.get(core, 0) - max(ran.values(), default=0), 0)
    return waited
