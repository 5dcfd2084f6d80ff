"""Who waits for the renderer's threads, and whose jobs hold them."""

from time import monotonic_ns
from types import MethodType
from typing import Any

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.hooks.calls import Call, current_call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.part_timer import PartTimer
from vllm_tracing.schema.records import RendererJob
from vllm_tracing.transport.sender import sender

# A shorter job is an ordinary request's, and is not recorded.
_LONG_JOB = 10_000_000
_SITE = "a renderer's job"


class TimedSubmit:
    """Wraps `submit` on one of the renderer's pools, and on no other pool."""

    def __init__(self, pool: Any, wait: str, threads: int) -> None:
        self._wait, self._threads = wait, threads
        self._queued: set[PartTimer] = set()  # Those of the calls with a job to begin.
        self._last_job_end = 0
        self._pool = pool
        # The class's method, so that a second app on this engine does not time each job twice.
        self._wrapper = wrapt.FunctionWrapper(MethodType(type(pool).submit, pool), self._submit)
        wrapt.apply_patch(pool, "submit", self._wrapper)

    def remove(self) -> None:
        if self._pool.submit is self._wrapper:
            del self._pool.submit

    def _submit(self, submit: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = current_call.get()
        try:
            # Up to 0.19 one task tokenizes for everyone, in the context of the call that began it.
            if call is None or call.scope is None or (call.handed_off and not call.timer.current):
                call = None
            else:
                call.timer.job_submitted(self._wait, self._queued)
        except Exception as error:
            guard.failed(_SITE, error)
        return submit(self._run, call, args[0], args[1:], kwargs)

    def _run(self, call: Call | None, function: Any, args: Any, kwargs: Any) -> Any:
        if call is None:
            try:
                return function(*args, **kwargs)
            finally:
                self._last_job_end = monotonic_ns()
        self._queued.discard(call.timer)
        start, queued = monotonic_ns(), len(self._queued)
        try:
            call.timer.job_started(self._last_job_end)
            loop_watch.job_started(call)
        except Exception as error:
            guard.failed(_SITE, error)
        try:
            return function(*args, **kwargs)
        finally:
            self._last_job_end = end = monotonic_ns()
            try:
                loop_watch.job_ended(end)
                call.timer.job_ended(end)
                if end - start >= _LONG_JOB:
                    self._note_long_job(call, start, end, queued)
            except Exception as error:
                guard.failed(_SITE, error)

    def _note_long_job(self, call: Call, start: int, end: int, queued_at_start: int) -> None:
        if others := len(self._queued) - (call.timer in self._queued):
            call.name_as_blocker()
            key, queued = call.start.request_key, (queued_at_start + others) / 2
            sender.note(RendererJob(start, end, self._wait, self._threads, key, queued))
