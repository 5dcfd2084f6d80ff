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
from types import FrameType
from typing import Any

from msgspec import Struct

from vllm_tracing import guard
from vllm_tracing.probe.extractors import routes
from vllm_tracing.probe.hooks.calls import Call, current_call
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


class _Job(Struct):
    call: Call
    clock: int
    cpu_at_start: int


class _ThisThread(threading.local):
    def __init__(self) -> None:
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self.cpu_clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clock else None


_this_thread = _ThisThread()


class LoopWatch:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        # These two are in seconds. A task that runs now began after the loop's last progress.
        self.last_progress = 0.0
        self.last_lag = 0.0  # When the timer last fired a whole period late.
        self.loop: asyncio.AbstractEventLoop | None = None
        self._open = 0
        self._is_ticking = False
        # Empty, or the timer would keep the first call alive and pass for it.
        self._context = Context()
        self._due = self._last_block_end = self._collecting_since = 0
        self._clock: int | None = None
        self._baseline = Reading(0, 0)  # From when the timer was set.
        self._readings: deque[Reading] = deque(maxlen=1024)
        self._collections: deque[tuple[int, int]] = deque(maxlen=32)
        self._samples: list[Sample] = []  # Of the latest blocks.
        self._loop_thread = 0
        self._jobs: dict[int, _Job] = {}
        self._thread: threading.Thread | None = None
        self._wanted = threading.Event()

    def stop(self) -> None:
        """Leave no thread and no callback behind. The timer lapses by itself."""
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)
        self._thread = self.loop = None
        wanted, self._wanted = self._wanted, threading.Event()
        wanted.set()

    def after_fork(self) -> None:
        self._wanted = threading.Event()  # A thread that is gone may hold the old one's lock.
        self.stop()
        self._reset()

    def call_began(self, now: int) -> bool:
        """Returns whether a block has just ended, which may have kept this call unread."""
        self._open += 1
        if self._open == 1 or self.loop is None:
            self._start(now)
        elif now - self._due >= SHORTEST_BLOCK:
            self._report(now)
        self.last_progress = monotonic()
        return now - self._last_block_end < _AFTERMATH

    def call_ending(self) -> None:
        """Reports a block that is under way, so that its record precedes the call's end."""
        try:
            if (now := monotonic_ns()) - self._due >= SHORTEST_BLOCK:
                self._report(now)
        finally:
            self._open -= 1
            self.last_progress = monotonic()

    def job_started(self, call: Call) -> None:
        if (clock := _this_thread.cpu_clock) is not None:
            self._jobs[threading.get_ident()] = _Job(call, clock, time.thread_time_ns())

    def job_ended(self, now: int) -> None:
        if self._open and now > self._due:  # If it kept the GIL, nobody else could take a reading.
            self._readings.append(self._read())
        self._jobs.pop(threading.get_ident(), None)

    def _start(self, now: int) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # ASGI apps can run on other event loops than asyncio's.
            return
        if loop is not self.loop:
            self._attach(loop)
        self._due, self._baseline = now + PERIOD, self._read()
        if not self._is_ticking:
            self._is_ticking = True
            loop.call_later(PERIOD / 1e9, self._tick, self._context, context=self._context)
        if not self._wanted.is_set():
            self._wanted.set()

    def _attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._loop_thread = loop, threading.get_ident()
        self._context, self._is_ticking = Context(), False
        self._clock = _this_thread.cpu_clock
        if self._on_collection not in gc.callbacks:
            gc.callbacks.append(self._on_collection)
        if self._clock is not None and self._thread is None:
            self._thread = threading.Thread(
                target=self._watch, args=(self._wanted,), name="vllm-tracing-loop", daemon=True
            )
            self._thread.start()

    def _tick(self, context: Context) -> None:
        if (loop := self.loop) is None or context is not self._context:
            return  # The watch that set this timer was stopped.
        try:
            if not self._open:
                self._is_ticking, self._samples = False, []
                self._baseline = Reading(0, 0)  # It may hold a call.
            else:
                loop.call_later(PERIOD / 1e9, self._tick, context, context=context)
                now = monotonic_ns()
                if (late := now - self._due) > PERIOD:
                    self.last_lag = monotonic()
                    if late >= SHORTEST_BLOCK:
                        self._report(now)
                self._due = now + PERIOD
                if self._jobs or self._clock is None:
                    self._baseline = self._read()
                else:
                    self._baseline = Reading(now, time.thread_time_ns())
            self._readings.clear()
        except Exception as error:
            guard.failed("the event loop's timer", error)

    def _report(self, now: int) -> None:
        if self.loop is None:
            return
        start = self._due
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
        since, now = int(self.last_progress * 1e9), monotonic_ns()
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
            reading.output_for = _call_of_output(sys._current_frames().get(self._loop_thread))
        return reading

    def _watch(self, wanted: threading.Event) -> None:
        while wanted is self._wanted:
            time.sleep(PERIOD / 1e9)
            try:
                if not self._open:
                    wanted.clear()
                    if not self._open and wanted is self._wanted:  # Either can change in between.
                        wanted.wait()
                elif monotonic_ns() > self._due and (loop := self.loop) is not None:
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
    if call is None or call.scope is None or routes.serves_everyone(task):
        return None
    return call


def _call_of_output(frame: FrameType | None) -> Call | None:
    processor, request_id = routes.output_in_progress(frame)
    state = getattr(processor, ATTRIBUTE, None)
    call: Call | None = state and state.call_of(request_id)
    return call if call is not None and call.scope is not None else None


loop_watch = LoopWatch()
os.register_at_fork(after_in_child=loop_watch.after_fork)
