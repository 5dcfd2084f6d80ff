"""Who waits for the renderer's threads, and whose jobs hold them."""

import weakref
from time import monotonic_ns
from typing import Any

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.hooks.calls import Call, current_call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.schema.records import RendererJob
from vllm_tracing.transport.sender import sender

# A shorter job is an ordinary request's, and is not recorded.
_LONG_JOB = 10_000_000
_SITE = "a renderer's job"


class TimedSubmit:
    """Wraps `submit` on one of the renderer's pools, and on no other pool."""

    def __init__(self, pool: Any, wait: str, threads: int) -> None:
        self._wait, self._threads = wait, threads
        self._queued: set[int] = set()  # The ids of the calls with a job to begin.
        self._last_job_end = 0
        # The class's function is wrapped, as the bound method would keep the pool alive.
        self._pool = weakref.ref(pool)
        self._wrapper = wrapt.FunctionWrapper(type(pool).submit, self._submit)
        wrapt.apply_patch(pool, "submit", self._wrapper)

    def remove(self) -> None:
        pool = self._pool()
        if pool is not None and vars(pool).get("submit") is self._wrapper:
            del pool.submit

    def _submit(self, submit: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = current_call.get()
        # Up to 0.19 one task tokenizes for everyone, in the context of the call that began it.
        if call is None or call.scope is None or (call.handed_off and not call.timer.current):
            return submit(self._pool(), self._run, None, *args, **kwargs)
        self._queued.add(key := id(call))
        try:
            call.timer.job_submitted(self._wait)
        except Exception as error:
            guard.failed(_SITE, error)
        try:
            future = submit(self._pool(), self._run, call, *args, **kwargs)
        except BaseException:
            self._queued.discard(key)
            raise
        try:  # A job that is cancelled never begins.
            future.add_done_callback(
                lambda job: self._queued.discard(key) if job.cancelled() else 0
            )
        except Exception as error:
            guard.failed(_SITE, error)
        return future

    def _run(self, call: Call | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._queued.discard(id(call))
        start, queued = monotonic_ns(), len(self._queued)
        if call is not None:
            try:
                # Once a thread is free, the time that it takes to wake is no wait for others.
                call.timer.job_started(self._last_job_end)
                loop_watch.job_started(call)
            except Exception as error:
                guard.failed(_SITE, error)
        try:
            return function(*args, **kwargs)
        finally:
            self._last_job_end = end = monotonic_ns()
            if call is not None:
                try:
                    self._ended(call, start, end, queued)
                except Exception as error:
                    guard.failed(_SITE, error)

    def _ended(self, call: Call, start: int, end: int, queued_at_start: int) -> None:
        loop_watch.job_ended(end)
        call.timer.job_ended()
        if end - start >= _LONG_JOB and (others := len(self._queued) - (id(call) in self._queued)):
            call.name_as_blocker()
            key, queued = call.start.request_key, (queued_at_start + others) / 2
            sender.note(RendererJob(start, end, self._wait, self._threads, key, queued))
