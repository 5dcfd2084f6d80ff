"""Follows a worker through its steps, so that a rank that falls behind can be told from its peers.

A mark is the beginning or the end of an `execute_model` call. All ranks pass the same marks, and
one that is held up holds up the others within a step or two. So each reports its last few marks
only after a long gap between two of them.
"""

import atexit
import os
from collections import deque
from time import monotonic_ns
from typing import Any

from vllm_tracing.probe.extractors import worker as extract
from vllm_tracing.probe.hooks import stalls
from vllm_tracing.schema.records import WorkerInfo, WorkerMarks
from vllm_tracing.transport.sender import sender
from vllm_tracing.transport.trackers import Tracker

_LONG_GAP = 50_000_000  # Nanoseconds.
_MARKS_REPORTED = 8


class _WorkerTracker(Tracker):
    """This process's own. It has no introduction in the core's process, where it has no peer."""

    open = ()

    def __init__(self) -> None:
        self.introduction, self.marks = None, 0
        self.times = deque([0], maxlen=_MARKS_REPORTED)
        self.compiling: tuple[int, str] | None = None

    def retire(self) -> None:
        self.introduction = None


_worker = _WorkerTracker()


def starting(wrapper: Any) -> None:
    """Only a core's own children report: another host has no steps to join them to."""
    if sender.trackers or not sender.parent_sends():
        return
    if (place := extract.place_of(wrapper)) is not None:
        _worker.marks, _worker.introduction = 0, WorkerInfo(*place, os.getppid())
        sender.start(_worker)
        # A worker also exits when its core has crashed, so its exit must announce no stop.
        atexit.unregister(sender.stop)
        stalls.watch_collections()


def passed_mark(_: Any, __: Any = None, ___: Any = None) -> None:
    worker = _worker
    if worker.compiling is not None:
        (start, kernel), worker.compiling = worker.compiling, None
        stalls.note("compile", start, kernel, waits=True)
    if worker.introduction is not None:
        now, times = monotonic_ns(), worker.times
        worker.marks += 1
        times.append(now)
        if now - times[-2] > _LONG_GAP and not sender.paused:
            sender.send_now(WorkerMarks(worker.marks, list(times)))


def marks_passed() -> int:
    return _worker.marks


def compiling(_: Any, backend: Any, kernel: Any) -> None:
    """vLLM's monitor tells only when a compilation begins. It is over by the next mark.

    Triton's are told when they end, and have hooks of their own.
    """
    if backend != "Triton" and _worker.compiling is None:
        _worker.compiling = monotonic_ns(), str(kernel)
