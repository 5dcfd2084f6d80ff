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
from collections.abc import Callable
from contextvars import Context
from time import monotonic_ns
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.probe.extractors import routes
from vllm_tracing.probe.hooks.calls import Call, current_call
from vllm_tracing.probe.hooks.loop_blame import Reading, Sample, samples_of, share_out, split
from vllm_tracing.schema.records import LoopBlocked
from vllm_tracing.transport.sender import sender

_MS = 1_000_000
PERIOD = 20 * _MS
SHORTEST_BLOCK = 50 * _MS
_SHORTEST_COLLECTION = 10 * _MS
# A request that came during a block needs a few turns of the loop to reach us.
_AFTERMATH = 250 * _MS
_SAMPLES_KEPT = 2000 * _MS
_HAS_THREAD_CLOCKS = hasattr(time, "pthread_getcpuclockid")


class _Job(Struct):
    call: Call
    clock: int
    cpu_at_start: int


class LoopWatch:
    def __init__(self) -> None:
        # From an OutputProcessor and an engine request's id to that request's call.
        self.call_of_output: Callable[[Any, Any], Call | None] = lambda processor, name: None
        self._reset()

    def _reset(self) -> None:
        # When the loop last did something for anyone. A task that runs now began after that.
        self.last_progress = 0
        self.last_lag = 0  # When the timer last fired a whole period late.
        self._open = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._last_block_end = self._collecting_since = 0
        self._clock: int | None = None
        self._baseline = Reading(0, 0)  # The latest reading from before the timer was due.
        self._readings: deque[Reading] = deque(maxlen=1024)
        self._collections: deque[tuple[int, int]] = deque(maxlen=32)
        self._samples: list[Sample] = []  # Of the latest blocks.
        self._loop_thread = 0
        self._jobs: dict[int, _Job] = {}
        self._thread: threading.Thread | None = None
        self._wanted = threading.Event()

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self._loop

    def stop(self) -> None:
        """Leave no thread and no callback behind. The timer lapses by itself."""
        wanted = self._wanted
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._thread = self._loop = None
        wanted.set()
        self._wanted = threading.Event()

    def after_fork(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._reset()

    def call_began(self, now: int) -> bool:
        """Returns whether a block has just ended, which may have kept this call unread."""
        self._open += 1
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # ASGI apps can run on other event loops than asyncio's.
            return False
        if loop is not self._loop:
            self._attach(loop)
        if self._open == 1 or self._timer is None:
            self._due, self._baseline = now + PERIOD, self._read()
            self._timer = self._timer or self._set_timer(loop)
            self._wanted.set()
        self._check(now)
        self.last_progress = now
        return now - self._last_block_end < _AFTERMATH

    def call_ending(self) -> None:
        """Reports a block that is under way, so that its record precedes the call's end."""
        now = monotonic_ns()
        try:
            self._check(now)
        finally:
            self._open -= 1
            self.last_progress = now

    def job_started(self, call: Call) -> None:
        if _HAS_THREAD_CLOCKS:
            thread = threading.get_ident()
            clock = time.pthread_getcpuclockid(thread)
            self._jobs[thread] = _Job(call, clock, time.thread_time_ns())

    def job_ended(self, now: int) -> None:
        if self._open and now > self._due:  # If it kept the GIL, nobody else could take a reading.
            self._readings.append(self._read())
        self._jobs.pop(threading.get_ident(), None)

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._timer, self._loop_thread = loop, None, threading.get_ident()
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)
        if _HAS_THREAD_CLOCKS:
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._watch, args=(self._wanted,), name="vllm-tracing-loop", daemon=True
                )
                self._thread.start()

    def _set_timer(self, loop: asyncio.AbstractEventLoop) -> asyncio.TimerHandle:
        # In an empty context, or the timer would keep the first call alive and pass for it.
        return loop.call_later(PERIOD / 1e9, self._tick, context=Context())

    def _tick(self) -> None:
        try:
            loop = asyncio.get_running_loop()
            if loop is not self._loop:
                return
            self._timer = None
            if self._open:
                now = monotonic_ns()
                if now - self._due > PERIOD:
                    self.last_lag = now
                self._check(now)
                self._due, self._timer = now + PERIOD, self._set_timer(loop)
            else:
                self._samples = []
            if self._readings:
                self._baseline = replace(self._readings[-1], call=None)
                self._readings.clear()
        except Exception as error:
            guard.failed("the event loop's timer", error)

    def _check(self, now: int) -> None:
        start = self._due
        if now - start < SHORTEST_BLOCK or self._loop is None:
            return
        self._due = self._last_block_end = now
        last = self._read()
        readings = sorted([self._baseline, *self._readings.copy(), last], key=lambda r: r.time)
        self._readings.clear()
        self._baseline = last
        collections = [pause for pause in self._collections.copy() if pause[1] > start]
        recent = [sample for sample in self._samples if sample.time > start - _SAMPLES_KEPT]
        self._samples = [*recent, *samples_of(readings)]
        for piece in share_out(split(start, now, readings, collections), self._samples):
            if (call := piece.call) is not None:
                call.name_as_blocker()
            request_key = call and call.start.request_key
            sender.note(LoopBlocked(piece.start, piece.end, piece.by, request_key))

    def _read(self, call: Call | None = None) -> Reading:
        since, now = self.last_progress, monotonic_ns()
        jobs = list(self._jobs.values())
        job = jobs[0] if len(jobs) == 1 else None
        try:
            cpu = 0 if self._clock is None else time.clock_gettime_ns(self._clock)
            job_cpu = time.clock_gettime_ns(job.clock) - job.cpu_at_start if job else 0
        except OSError:  # That thread has ended.
            return Reading(now, self._baseline.cpu)
        return Reading(now, cpu, call, since, job, job_cpu)

    def _sample(self, task: "asyncio.Task[Any] | None") -> Reading:
        reading = self._read(_call_of(task))
        reading.is_sample = True
        if task is not None and reading.call is None:
            frame = sys._current_frames().get(self._loop_thread)
            reading.output_for = self.call_of_output(*routes.output_in_progress(frame))
        return reading

    def _watch(self, wanted: threading.Event) -> None:
        while (wanted.is_set() or wanted.wait()) and wanted is self._wanted:
            time.sleep(PERIOD / 1e9)
            try:
                if not self._open:
                    self._baseline = Reading(self._baseline.time, self._baseline.cpu)
                    wanted.clear()
                    if self._open or wanted is not self._wanted:  # It changed in between.
                        wanted.set()
                elif monotonic_ns() <= self._due:
                    self._baseline = self._read()
                elif (loop := self._loop) is not None:
                    self._readings.append(self._sample(asyncio.current_task(loop)))
            except Exception as error:
                guard.failed("the event loop's watcher", error)

    def _on_collection(self, phase: str, info: Any) -> None:
        now = monotonic_ns()
        if phase == "start":
            self._collecting_since = now
        elif self._collecting_since and now - self._collecting_since >= _SHORTEST_COLLECTION:
            self._collections.append((self._collecting_since, now))


def _call_of(task: "asyncio.Task[Any] | None") -> Call | None:
    if task is None:
        return None
    if hasattr(task, "get_context"):
        contexts = [task.get_context()]
    else:  # Before Python 3.12, only the garbage collector shows a task's context.
        contexts = [held for held in gc.get_referents(task) if type(held) is Context]
    call: Call | None = contexts[0].get(current_call) if contexts else None
    # Long-lived tasks, such as vLLM's output handler, keep the context of the call that began them.
    if call is None or call.scope is None or _is_shared(task):
        return None
    return call


def _is_shared(task: "asyncio.Task[Any]") -> bool:
    return routes.serves_everyone(getattr(task.get_coro(), "__qualname__", ""))


loop_watch = LoopWatch()
os.register_at_fork(after_in_child=loop_watch.after_fork)
