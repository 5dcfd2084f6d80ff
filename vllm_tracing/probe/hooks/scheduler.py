"""Hooks on the Scheduler.

A subclass's override and the base method are both wrapped. The outer wrapper acts, and the inner
one finds `state.inside` set and does nothing.
"""

import sys
from time import monotonic_ns
from typing import Any

from vllm_tracing.probe.extractors import scheduler as extract
from vllm_tracing.probe.hooks.owned import ATTRIBUTE
from vllm_tracing.probe.hooks.patching import patcher
from vllm_tracing.probe.hooks.scheduler_state import SchedulerState
from vllm_tracing.schema.records import CACHE_RESET, Interval
from vllm_tracing.transport.sender import sender

# The hooks that run for every request or step repeat this function's body, to save the call.
_state_of = SchedulerState.of


def built(scheduler: Any, *_: Any) -> None:
    _state_of(scheduler)
    patcher.follow_overrides(type(scheduler))


def adding(scheduler: Any, request: Any) -> None:
    state = getattr(scheduler, ATTRIBUTE, None) or SchedulerState(scheduler)
    if not state.is_silent:
        state.queue(scheduler, request)


def planning(scheduler: Any, throttled: Any) -> SchedulerState | None:
    state = getattr(scheduler, ATTRIBUTE, None) or SchedulerState(scheduler)
    if state.inside is not None:
        return None
    if not state.open and (sender.paused or state.is_silent) and not state.kept:
        state.skip_plan()
        return None
    state.begin_plan(scheduler, throttled)
    return state


def planned(scheduler: Any, state: SchedulerState | None, output: Any) -> None:
    if state is not None:
        try:
            state.end_plan(scheduler, output)
        finally:
            state.inside = None


def updating(scheduler: Any, output: Any) -> SchedulerState | None:
    state = getattr(scheduler, ATTRIBUTE, None) or SchedulerState(scheduler)
    if state.inside is not None or (
        state.skipped_a_plan and not (state.pending_steps or state.kept)
    ):
        return None
    state.begin_update(output)
    return state


def updated(scheduler: Any, state: SchedulerState | None, _: Any) -> None:
    if state is not None:
        try:
            state.end_update(scheduler)
        finally:
            state.inside = None


def interrupted(scheduler: Any, state: SchedulerState | None, _: Any) -> None:
    if state is not None:
        state.inside = None
        state.obstacles.admission.end()


def preempting(scheduler: Any, request: Any) -> None:
    _state_of(scheduler).preempt(request, still_counted=True)


def freed(scheduler: Any, arguments: tuple[Any], _: Any) -> None:
    state = getattr(scheduler, ATTRIBUTE, None) or SchedulerState(scheduler)
    if state.open:
        state.finish(scheduler, arguments[0])


def step_capped(cap: Any, _: Any, tokens: Any) -> None:
    state = getattr(extract.owner_of_cap(cap), ATTRIBUTE, None)
    if state is not None:
        state.obstacles.step.cap = int(tokens)


def pause_changed(scheduler: Any, *_: Any) -> None:
    if not (state := _state_of(scheduler)).is_silent:
        state.note_pause(scheduler)


def cache_reset(scheduler: Any, _: Any, succeeded: Any) -> None:
    if succeeded and not _state_of(scheduler).is_silent:
        now = monotonic_ns()
        sender.note(Interval(CACHE_RESET, now, now))


def shutting_down(scheduler: Any) -> None:
    """vLLM finishes no request here. A core that failed gets here from a `finally`."""
    kind = sys.exc_info()[0]
    failure = kind.__name__ if kind is not None and issubclass(kind, Exception) else None
    if not (state := _state_of(scheduler)).is_silent:
        state.end_all(scheduler, failure)
        state.note_gone()
        sender.drain()  # The core exits with no `atexit`, so nothing may stay in the backlog.
