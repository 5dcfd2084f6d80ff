"""Who waits for the renderer's threads, and whose jobs hold them."""

import weakref
from threading import get_ident
from time import monotonic_ns, thread_time_ns
from typing import Any

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.hooks.calls import Call, current_call
from vllm_tracing.probe.hooks.loop_watch import RunningJob, clock_of_thread, loop_watch
from vllm_tracing.probe.hooks.patching import HookedFunction
from vllm_tracing.schema.records import RendererJob
from vllm_tracing.transport.sender import sender

# A shorter job is an ordinary request's, and is not recorded.
LONG_JOB = 10_000_000


class TimedSubmit:
    """Wraps `submit` on one of the renderer's pools, and on no other pool."""

    def __init__(self, pool: Any, wait: str, threads: int) -> None:
        self._wait, self._threads = wait, threads
        self.queued: dict[Call, int] = {}  # The calls with a job to begin, and since when.
        self._last_job_end = 0
        # The class's function is wrapped, as the bound method would keep the pool alive.
        self._pool = weakref.ref(pool)
        self._wrapper = HookedFunction(type(pool).submit, self._submit, None, type(pool))
        wrapt.apply_patch(pool, "submit", self._wrapper)

    def remove(self) -> None:
        if (pool := self._pool()) is not None and pool.submit is self._wrapper:
            del pool.submit

    def _submit(self, submit: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call, now = current_call(), monotonic_ns()
        # Up to 0.19 one task tokenizes for everyone, in the context of the call that began it.
        if call is None or call.scope is None or (call.handed_off and not call.part):
            return submit(self._pool(), self._run_for_no_call, args, kwargs)
        self.queued.setdefault(call, now)
        return submit(self._pool(), self._run, call, now, args, kwargs)

    def _run_for_no_call(self, args: Any, kwargs: Any) -> Any:
        try:
            return args[0](*args[1:], **kwargs)
        finally:
            self._last_job_end = monotonic_ns()

    def _run(self, call: Call, submitted: int, args: Any, kwargs: Any) -> Any:
        self.queued.pop(call, None)
        start, queued, thread = monotonic_ns(), len(self.queued), get_ident()
        try:
            # Once a thread is free, the time that it takes to wake is no wait for others.
            if self._last_job_end > submitted:
                self.note_wait(call, submitted, self._last_job_end)
            loop_watch.jobs[thread] = RunningJob(call, clock_of_thread(thread), thread_time_ns())
        except Exception as error:
            guard.failed("a renderer's job", error)
        try:
            return args[0](*args[1:], **kwargs)
        finally:
            self._last_job_end = call.last_job_end = end = monotonic_ns()
            if end - start >= LONG_JOB:
                with guard.guarded("a renderer's job"):
                    self._note_long_job(call, start, end, queued)
            loop_watch.jobs.pop(thread, None)

    def note_wait(self, call: Call, start: int, end: int) -> None:
        """Queueing behind or beside its own jobs is no wait."""
        start = max(start, call.last_job_end)
        if start < end and not any(job.call is call for job in list(loop_watch.jobs.values())):
            call.add_part(self._wait, start, end)

    def _note_long_job(self, call: Call, start: int, end: int, queued_at_start: int) -> None:
        loop_watch.read_if_late()  # If the job kept the GIL, nobody else could.
        if others := len(self.queued) - (call in self.queued):
            call.name_as_blocker()
            key, queued = call.start.request_key, (queued_at_start + others) / 2
            sender.note(RendererJob(start, end, self._wait, self._threads, key, queued))
