"""Hooks between a call's arrival and the engine: its handler, the renderer and its threads."""

import weakref
from time import monotonic_ns
from typing import Any

import wrapt

from vllm_tracing import guard
from vllm_tracing.probe.extractors import routes
from vllm_tracing.probe.hooks.calls import Call, current_call
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.part_timer import NO_PART, PartTimer


def handler_starting(_: Any, arguments: Any) -> None:
    """FastAPI has read, parsed and validated the body, so we need not parse it again."""
    call = current_call.get()
    if call is None or call.scope is None:
        return
    call.timer.first_part("read", call.start.time)
    call.read_body(routes.parsed_body(arguments))
    if call.capture is not None and (document := routes.parsed_json(arguments)) is not None:
        with guard.guarded("content capture"):
            call.capture.request_document(document)


def rendering(renderer: Any) -> PartTimer | None:
    """vLLM renders all of a call's prompts, then tokenizes them, then processes their media."""
    call = current_call.get()
    if call is None or call.scope is None:
        return None
    call.timer.switch("render")
    return call.timer


def rendered(renderer: Any, timer: PartTimer | None, _: Any) -> None:
    if timer is not None:
        if timer.current == "render":
            timer.current = NO_PART  # This release tokenized it where we have no hook.
        timer.switch(NO_PART)


def rendering_failed(renderer: Any, timer: PartTimer | None, _: Any) -> None:
    if timer is not None:
        timer.switch(NO_PART)


def tokenizing(renderer: Any) -> tuple[PartTimer, str] | None:
    """Returns the timer, and the part that follows."""
    call = current_call.get()
    if call is None or call.scope is None:
        return None
    timer = call.timer
    following = "media" if timer.current == "render" else NO_PART
    timer.switch("tokenize")
    return timer, following


def tokenized(renderer: Any, noted: tuple[PartTimer, str] | None, _: Any) -> None:
    if noted is not None:
        timer, following = noted
        timer.switch(following)


def fetching(tracker: Any) -> PartTimer | None:
    call = current_call.get()
    if call is None or call.scope is None or not routes.has_media(tracker):
        return None
    call.timer.fetch_began()
    return call.timer


def fetched(tracker: Any, timer: PartTimer | None, _: Any) -> None:
    if timer is not None:
        timer.fetch_ended()


class TimedSubmit:
    """Wraps `submit` on one of the renderer's pools, and on no other pool."""

    def __init__(self, pool: Any) -> None:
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
            return submit(self._pool(), *args, **kwargs)
        return submit(self._pool(), _run_job, call, monotonic_ns(), *args, **kwargs)


def _run_job(call: Call, submitted: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        call.timer.job_started(submitted)
        loop_watch.job_started(call)
    except Exception as error:
        guard.failed("a renderer's job", error)
    try:
        return function(*args, **kwargs)
    finally:
        try:
            now = monotonic_ns()
            loop_watch.job_ended(now)
            call.timer.job_ended(now)
        except Exception as error:
            guard.failed("a renderer's job", error)
