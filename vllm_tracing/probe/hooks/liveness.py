"""Answers the export process's probes, and notes why a core ends."""

import asyncio
import contextlib
import os
import select
import sys
from contextvars import Context
from time import monotonic_ns
from typing import Any

from vllm_tracing.probe.hooks import stacks, worker
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.schema.records import MAX_ID_LENGTH, CoresEnding, Failure, Pulse
from vllm_tracing.transport import procfs
from vllm_tracing.transport.commands import Probe
from vllm_tracing.transport.sender import sender


class LoopProbe:
    """Puts a callback on the event loop from the sender's thread, and sees if it runs."""

    def __init__(self) -> None:
        self._loop_id = 0
        self._asked_at: int | None = None
        self._ran_at: int | None = None

    def answer(self, probe: Probe) -> None:
        loop, now = loop_watch.loop, monotonic_ns()
        serves_http = loop is not None and loop.is_running()
        if not serves_http or id(loop) != self._loop_id:
            self._loop_id, self._asked_at = id(loop), None
        threads = stacks.of_threads() if probe.stacks else ()
        marks = worker.marks_passed()
        sender.note(Pulse(now, serves_http, self._asked_at, self._ran_at, threads, marks))
        if loop is not None and serves_http and self._asked_at is None:
            self._ask(loop, now)

    def _ask(self, loop: asyncio.AbstractEventLoop, now: int) -> None:
        self._asked_at = now
        with contextlib.suppress(RuntimeError):  # It has just been closed.
            loop.call_soon_threadsafe(self._ran, context=Context())

    def _ran(self) -> None:
        self._ran_at, self._asked_at = monotonic_ns(), None


sender.handlers[Probe] = LoopProbe().answer


def note_failure(*, in_startup: bool) -> bool:
    """Sends the exception that is being handled, if any. A core is killed soon after it fails."""
    kind, _, trace = sys.exc_info()
    if kind is None or not (in_startup or issubclass(kind, Exception)):
        return False
    name = kind.__name__[:MAX_ID_LENGTH]
    sender.send_now(Failure(monotonic_ns(), name, stacks.of_traceback(trace), in_startup))
    return True


def core_failed(_: Any) -> None:
    if sender.trackers:
        note_failure(in_startup=False)


def note_failure_of_core() -> bool:
    """For a core in its caller's process, which may be handling an exception of its own."""
    came_from_the_core = stacks.passes_through(sys.exc_info()[2], "vllm.v1.engine.core")
    return bool(sender.trackers) and came_from_the_core and note_failure(in_startup=False)


def core_shutting_down(core: Any) -> None:
    """A core that failed gets here from a `finally`. Its workers can take long to stop."""
    if sender.trackers and not note_failure_of_core():
        sender.send_now(CoresEnding(alive=[os.getpid()]))


def stopping_cores(_: Any, processes: Any) -> None:
    """Only their parent knows which cores are stopped on purpose, and what ended the others."""
    alive, exits = [], []
    for process in processes:
        if process.pid is None:
            continue
        poller = select.poll()
        poller.register(process.sentinel, select.POLLIN)
        if not poller.poll(0):
            alive.append(process.pid)
        elif (code := _exit_code(process)) is not None:
            exits.append((process.pid, code))
    sender.send_now(CoresEnding(alive, exits))


def _exit_code(process: Any) -> int | None:
    """Without reaping the process, which is vLLM's to do."""
    try:
        found = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        code: int | None = process.exitcode
        return code
    if found is None:
        return procfs.exit_code_of_dying(process.pid)
    return found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
