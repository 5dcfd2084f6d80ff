"""Hooks between a call's arrival and the engine: its handler, the renderer and its threads."""

import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.extractors import routes
from vllm_tracing.hooks.calls import Call, current_call
from vllm_tracing.hooks.loop_watch import loop_watch
from vllm_tracing.hooks.part_timer import NO_PART
from vllm_tracing.records import PreprocessPart


def _open_call() -> Call | None:
    call = current_call.get()
    return None if call is None or call.scope is None else call


def handler_starting(_: Any, arguments: Any) -> None:
    """FastAPI has read, parsed and validated the body, so we need not parse it again."""
    if (call := _open_call()) is None:
        return
    body, document = routes.parsed_body(arguments)
    call.timer.switch("read", call.start.time)
    call.timer.switch(NO_PART, monotonic_ns())
    call.read_body(body)
    if call.capture is not None and document is not None:
        with guard.guarded("content capture"):
            call.capture.request_document(document)


def choose_for_render(renderer: Any) -> Any:
    """vLLM renders all of a call's prompts, then tokenizes them, then processes their media."""
    if (call := _open_call()) is None:
        return None
    timer = call.timer

    async def render(wrapped: Any, args: Any, kwargs: Any) -> Any:
        timer.switch("render", monotonic_ns())
        try:
            result = await wrapped(*args, **kwargs)
            if timer.current == "render":
                timer.current = NO_PART  # This release tokenized it where we have no hook.
            return result
        finally:
            timer.switch(NO_PART, monotonic_ns())

    return render


def choose_for_tokenize(renderer: Any) -> Any:
    if (call := _open_call()) is None:
        return None
    timer = call.timer

    async def tokenize(wrapped: Any, args: Any, kwargs: Any) -> Any:
        following = "media" if timer.current == "render" else NO_PART
        timer.switch("tokenize", monotonic_ns())
        try:
            return await wrapped(*args, **kwargs)
        finally:
            timer.switch(following, monotonic_ns())

    return tokenize


def choose_for_fetch(tracker: Any) -> Any:
    if (call := _open_call()) is None or not routes.has_media(tracker):
        return None
    timer = call.timer

    async def fetch(wrapped: Any, args: Any, kwargs: Any) -> Any:
        if not timer.fetches:
            timer.fetching_since = monotonic_ns()
        timer.fetches += 1
        try:
            return await wrapped(*args, **kwargs)
        finally:
            timer.fetches -= 1
            if not timer.fetches:
                timer.add(PreprocessPart("fetch", timer.fetching_since, monotonic_ns()))

    return fetch


class TimedSubmit:
    """Stands in for `submit` on one of the renderer's pools, and on no other pool."""

    def __init__(self, pool: Any) -> None:
        self._pool = weakref.ref(pool)
        pool.submit = self

    def remove(self) -> None:
        pool = self._pool()
        if pool is not None and vars(pool).get("submit") is self:
            del pool.submit

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        pool: Any = self._pool()
        call = _open_call()
        # Up to 0.19 one task tokenizes for everyone, in the context of the call that began it.
        if call is None or (call.handed_off and not call.timer.current):
            return type(pool).submit(pool, function, *args, **kwargs)
        return type(pool).submit(pool, _run_job, call, monotonic_ns(), function, args, kwargs)


def _run_job(call: Call, submitted: int, function: Any, args: Any, kwargs: Any) -> Any:
    try:
        call.timer.job_started(submitted, monotonic_ns())
        loop_watch.job_started(call)
    except Exception as error:
        guard.failed("a renderer's job", error)
    try:
        return function(*args, **kwargs)
    finally:
        try:
            loop_watch.job_ended()
            call.timer.job_ended(monotonic_ns())
        except Exception as error:
            guard.failed("a renderer's job", error)
