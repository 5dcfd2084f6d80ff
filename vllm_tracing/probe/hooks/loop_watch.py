"""Notices when the API server's event loop stands still, and who made it.

While calls are open, a timer on the loop fires 50 times a second. If it is late, the loop was
blocked. A thread notes meanwhile which call's task the loop is running, as a profiler does,
or whose output vLLM's one output handler is processing.
Nothing is done for each callback of the loop, and the loop itself is not changed.
"""

import asyncio
import contextlib
import gc
import os
import sys
import threading
import time
from collections import deque
from contextvars import Context
from time import monotonic, monotonic_ns
from typing import Any

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.probe.extractors import routes
from vllm_tracing.probe.hooks.calls import CALL, Call
from vllm_tracing.probe.hooks.loop_blame import Reading, Sample, samples_of, share_out, split
from vllm_tracing.probe.hooks.owned import ATTRIBUTE
from vllm_tracing.schema.records import LoopBlocked
from vllm_tracing.transport.sender import sender

_MS = 1_000_000
PERIOD = 20 * _MS
SHORTEST_BLOCK = 50 * _MS
_SHORTEST_COLLECTION = 10 * _MS
# A request that came during a block needs a few turns of the loop to reach us.
_AFTERMATH = 250 * _MS
_SAMPLES_KEPT = 2000 * _MS
# Where threads have no clocks of their own, as on macOS, no block is anybody's fault.
clock_of_thread: Any = getattr(time, "pthread_getcpuclockid", lambda thread: None)


class RunningJob(Struct, gc=False):
    """What one of the renderer's threads is running."""

    call: Call
    clock: int
    cpu_at_start: int


class LoopWatch:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        # These two are in seconds. A task that runs now began after the loop's last progress.
        self.last_progress = 0.0
        self.last_lag = 0.0  # When the timer last fired a whole period late.
        self.jobs: dict[int, RunningJob] = {}  # By thread.
        self._open = self._due = self._last_block_end = self._collecting_since = 0
        self._clock: int | None = None
        self._readings: deque[Reading] = deque(maxlen=1024)  # Since the timer was set.
        self._collections: deque[tuple[int, int]] = deque(maxlen=32)
        self._samples: list[Sample] = []  # Of the latest blocks.
        self._ticking = threading.Event()  # Each loop's timer and thread have one of their own.

    def stop(self) -> None:
        """Leave no thread and no callback behind. The timer lapses by itself."""
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        ticking, self._ticking, self.loop = self._ticking, threading.Event(), None
        ticking.set()

    def call_began(self, now: int) -> bool:
        """Returns whether a block has just ended, which may have kept this call unread."""
        self._open += 1
        # A loop that was stopped may have left calls open for good.
        if self._open == 1 or self.loop is None or not self.loop.is_running():
            self._start()
        elif now - self._due >= SHORTEST_BLOCK:
            self._report(now)
        self.last_progress = monotonic()
        return now - self._last_block_end < _AFTERMATH

    def call_ending(self) -> None:
        """Reports a block that is under way, so that its record precedes the call's end."""
        self._open -= 1
        now = monotonic_ns()
        if now - self._due >= SHORTEST_BLOCK and self.loop is not None and self.loop.is_running():
            self._report(now)
        self.last_progress = monotonic()

    def read_if_late(self) -> None:
        if self._open and monotonic_ns() > self._due:
            self._readings.append(self._read())

    def _start(self) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # ASGI apps can run on other event loops than asyncio's.
            return
        if loop is not self.loop:
            self.stop()
            self.loop, self._clock = loop, clock_of_thread(thread := threading.get_ident())
            gc.callbacks.append(self._on_collection)
            arguments = loop, thread, self._ticking
            threading.Thread(None, self._watch, "vllm-tracing-loop", arguments, daemon=True).start()
        self._due = monotonic_ns() + PERIOD
        self._begin_readings()
        if not self._ticking.is_set():
            self._ticking.set()
            # In an empty context, or the timer would keep the first call alive and pass for it.
            loop.call_later(PERIOD / 1e9, self._tick, loop, self._ticking, context=Context())

    def _tick(self, loop: asyncio.AbstractEventLoop, ticking: threading.Event) -> None:
        if ticking is not self._ticking:
            return  # The watch that set this timer was stopped.
        if not self._open:
            ticking.clear()
            self._readings.clear()  # These two hold calls.
            self._samples.clear()
            return
        try:
            loop.call_later(PERIOD / 1e9, self._tick, loop, ticking)
            now = monotonic_ns()
            if (late := now - self._due) > PERIOD:
                self.last_lag = monotonic()
                if late >= SHORTEST_BLOCK:
                    self._report(now)
            self._due = now + PERIOD
            self._begin_readings()
        except Exception as error:
            guard.failed("the event loop's timer", error)

    def _begin_readings(self) -> None:
        self._readings.clear()
        if self.jobs or self._clock is None:
            self._readings.append(self._read())
        else:
            self._readings.append(Reading(monotonic_ns(), time.thread_time_ns()))

    def _report(self, now: int) -> None:
        start = self._due
        self._due = self._last_block_end = now
        readings = sorted([*self._readings.copy(), self._read()], key=lambda each: each.time)
        self._begin_readings()
        collections = [pause for pause in self._collections.copy() if pause[1] > start]
        recent = [sample for sample in self._samples if sample.time > start - _SAMPLES_KEPT]
        self._samples = [*recent, *samples_of(readings)]
        for piece in share_out(split(start, now, readings, collections), self._samples):
            if (call := piece.call) is not None:
                call.name_as_blocker()
            request_key = call and call.start.request_key
            sender.note(LoopBlocked(piece.start, piece.end, piece.by, request_key))

    def _read(self, call: Call | None = None) -> Reading:
        since, now = int(self.last_progress * 1e9), monotonic_ns()
        reading = Reading(now, 0, call, since)
        if self._clock is not None:
            try:
                reading.cpu = time.clock_gettime_ns(self._clock)
                if len(jobs := list(self.jobs.values())) == 1:
                    reading.job_cpu = time.clock_gettime_ns(jobs[0].clock) - jobs[0].cpu_at_start
                    reading.job = jobs[0]
            except OSError:
                pass  # That thread has ended.
        return reading

    def _watch(self, loop: Any, thread: int, ticking: threading.Event) -> None:
        while ticking is self._ticking and (ticking.is_set() or ticking.wait()):
            # Each waking takes the GIL from the loop, so it sleeps through two timely ticks.
            time.sleep(max(self._due + PERIOD * 1.25 - monotonic_ns(), PERIOD) / 1e9)
            if self._open and monotonic_ns() > self._due and ticking is self._ticking:
                with guard.guarded("the event loop's watcher"):
                    self._sample(asyncio.current_task(loop), thread)

    def _sample(self, task: "asyncio.Task[Any] | None", thread: int) -> None:
        reading = self._read(_call_of(task) if task else None)
        reading.is_sample = True
        if task is not None and reading.call is None:
            processor, request_id = routes.output_in_progress(sys._current_frames().get(thread))
            state = getattr(processor, ATTRIBUTE, None)
            request = state and state.open.get(request_id)
            if request and request.call and request.call.scope is not None:
                reading.output_for = request.call
        self._readings.append(reading)

    def _on_collection(self, phase: str, info: Any) -> None:
        now = monotonic_ns()
        if phase == "start":
            self._collecting_since = now
        elif self._collecting_since and now - self._collecting_since >= _SHORTEST_COLLECTION:
            self._collections.append((self._collecting_since, now))


def _call_of(task: "asyncio.Task[Any]") -> Call | None:
    if hasattr(task, "get_context"):
        contexts = [task.get_context()]
    else:  # Before Python 3.12, only the garbage collector shows a task's context.
        contexts = [held for held in gc.get_referents(task) if type(held) is Context]
    call: Call | None = contexts[0].get(CALL) if contexts else None
    # Long-lived tasks, such as vLLM's output handler, keep the context of the call that began them.
    if call is None or call.scope is None or routes.serves_everyone(task):
        return None
    return call


loop_watch = LoopWatch()
os.register_at_fork(after_in_child=loop_watch.__init__)  # type: ignore[misc]
