"""Hooks on the OutputProcessor, where the API side meets each engine request."""

import sys
from asyncio import CancelledError
from time import monotonic, monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import frontend as extract
from vllm_tracing.probe.extractors import refusals
from vllm_tracing.probe.hooks.calls import current_add
from vllm_tracing.probe.hooks.frontend_state import FrontendState
from vllm_tracing.probe.hooks.loop_watch import loop_watch
from vllm_tracing.probe.hooks.owned import ATTRIBUTE
from vllm_tracing.schema.endings import Ending
from vllm_tracing.transport.sender import sender

# Marks an OutputProcessor whose requests another process reports.
REPEATS_ANOTHER_RANK = ATTRIBUTE + "_repeats"
_read_finished = extract.FINISHED.of


def state_if_any(processor: Any) -> FrontendState | None:
    state: FrontendState | None = getattr(processor, ATTRIBUTE, None)
    return state


def added(processor: Any, arguments: Any, _: Any) -> None:
    state = getattr(processor, ATTRIBUTE, None)
    if state is None:
        if hasattr(processor, REPEATS_ANOTHER_RANK):
            return
        state = FrontendState(processor)
    state.begin(arguments[0], extract.states(processor))


def outputs_arriving(processor: Any, outputs: Any) -> Any:
    """Looks at outputs only while some request still awaits its first."""
    state = getattr(processor, ATTRIBUTE, None)
    if state is not None and (waiting := state.without_output):
        now = monotonic_ns()
        for output in extract.outputs_for(outputs, waiting):
            first = extract.first_output(output)
            if first is not None and (request := waiting.pop(output.request_id, None)):
                request.first_output = now
                request.cached, request.dimensions = first
    return outputs


def outputs_handled(processor: Any, outputs: Any, _: Any) -> None:
    state = getattr(processor, ATTRIBUTE, None)
    if state is None:
        return
    loop_watch.last_progress = monotonic()
    if state.open and (states := extract.states(processor)) is not None:
        # Requests from a pause in tracing are in `states` only, and would hide a departure.
        if len(state.open) + len(state.stranded) != len(states):
            # An output that carries an error ends its request without the hook for finishes.
            with guard.guarded("the end of a request"):
                for output in extract.outputs_for(outputs, state.open):
                    if output.request_id not in states:
                        state.end(output.request_id, *extract.ending_of(output))
            state.end_departed(states, None)
    if state.has_news:
        state.has_news = False
        sender.send()


def finished(processor: Any, request_state: Any, finish_reason: Any) -> None:
    state = getattr(processor, ATTRIBUTE, None)
    if state is None:
        return
    request_id, cached_remotely = _read_finished(request_state)
    request = state.open.get(request_id)
    if request is not None:
        if request.first_output is not None:
            if cached_remotely is not None:
                request.cached = cached_remotely
            elif request.cached is None:
                request.cached = extract.cached_tokens(request_state)
        state.end(request_id, extract.ending(finish_reason))


def aborting(processor: Any) -> Ending:
    """vLLM aborts while it handles a cancellation or a refusal; nothing else tells them apart."""
    handled, adding = sys.exc_info()[1], current_add.get()
    if isinstance(handled, CancelledError | GeneratorExit):
        return Ending.CLIENT_DISCONNECT
    if isinstance(handled, Exception) and adding is not None and adding.under_way:
        return refusals.of_type(type(handled)).ending
    return Ending.ABORT


def aborted(processor: Any, ending: Ending | None, removed: Any) -> None:
    """Runs when vLLM raises too, as 0.10 does for a pooling request."""
    state = state_if_any(processor)
    if state is None:
        return
    for request_id in removed if isinstance(removed, list) else ():
        state.end(request_id, ending)
        state.stranded.discard(request_id)
    state.end_departed(extract.states(processor), ending)
    sender.send()


def engine_failed(processor: Any, error: Any) -> None:
    if (state := state_if_any(processor)) is not None:
        state.failed = not state.stopping
        kind = type(error).__name__ if isinstance(error, BaseException) else None
        if kind is None:
            guard.failed("the engine's error", f"this vLLM uses a {type(error).__name__} for it")
        state.end_all(Ending.ENGINE_ERROR, kind)


def replace_builtin_span(processor: Any) -> Any:
    """The one call that we keep from vLLM, so that back ends count no request twice."""
    return None if state_if_any(processor) is None else _do_nothing


def _do_nothing(wrapped: Any, args: Any, kwargs: Any) -> None:
    return None
