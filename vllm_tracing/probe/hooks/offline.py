"""Hooks on the ways in that have no HTTP: the `LLM` class and the rows of `run-batch`."""

import sys
from collections import deque
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe import context
from vllm_tracing.probe.extractors import refusals, routes, shape
from vllm_tracing.probe.extractors.fields import optional
from vllm_tracing.probe.hooks import engine
from vllm_tracing.probe.hooks.calls import Call, call_is_untraced, current_call, current_chats
from vllm_tracing.probe.hooks.frontend_state import FrontendState
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import CORE_SPAN_ID, CallStart
from vllm_tracing.transport.sender import sender

# In some releases one of LLM's methods calls another, and a refusal must be reported once.
_inside_llm: ContextVar[bool] = ContextVar("vllm_tracing.inside_llm", default=False)


def choose_for_llm(llm: Any, operation: str | None = None, chats: deque[Any] | None = None) -> Any:
    """vLLM refuses a whole call when it refuses one prompt, so one wrapper a call is enough."""
    if _inside_llm.get():
        return None
    arrival = monotonic_ns()

    def call(wrapped: Any, args: Any, kwargs: Any) -> Any:
        inside, conversations = _inside_llm.set(True), current_chats.set(chats)
        try:
            return wrapped(*args, **kwargs)
        except Exception as error:
            with guard.guarded("a refused request"):
                _note_refusal(
                    optional(llm, "LLM", "llm_engine"), error, arrival, operation=operation
                )
            raise
        finally:
            current_chats.reset(conversations)
            _inside_llm.reset(inside)

    return call


def choose_for_generate(llm: Any) -> Any:
    return choose_for_llm(llm, "text_completion")


def choose_for_chat(llm: Any, messages: Any) -> Any:
    """The template will flatten the roles, so the conversations are kept for content capture."""
    if not isinstance(messages, list | tuple):
        raise TypeError("messages is no list")
    several = messages and isinstance(messages[0], list)
    return choose_for_llm(llm, "chat", deque(messages if several else [messages]))


def request_refused(llm_engine: Any, arguments: Any, _: Any) -> None:
    """The span has no length, as reading the clock beforehand would cost every prompt."""
    if not _inside_llm.get() and isinstance(error := sys.exc_info()[1], Exception):
        _note_refusal(llm_engine, error, monotonic_ns(), request_id=str(arguments[0]))


def _note_refusal(llm_engine: Any, error: Exception, arrival: int, **facts: Any) -> None:
    state = engine.state_of(llm_engine)
    refusal = refusals.of_exception(error)
    # An error from a step has ended the open requests already, and was no refusal.
    if state and refusal.ending is Ending.VALIDATION_ERROR and state.last_failure < arrival:
        state.note_refusal(refusal, arrival, **facts)


def choose_for_batch_row(_: Any, row: Any) -> Any:
    """A row is traced as a call, so that a refused one has a span and each has its `custom_id`."""
    state = next((held for held in list(sender.trackers) if type(held) is FrontendState), None)
    if state is None:
        return None

    async def run(wrapped: Any, args: Any, kwargs: Any) -> Any:
        call = None
        call_is_untraced.set(sender.paused)  # Each row runs in a task of its own.
        with guard.guarded("a batch row"):
            call = None if sender.paused else _begin_row(state, row)
        if call is None:
            return await wrapped(*args, **kwargs)
        earlier = current_call.get()
        current_call.set(call)
        result = error_type = None
        try:
            result = await wrapped(*args, **kwargs)
            return result
        except BaseException as error:
            error_type = type(error)
            raise
        finally:
            current_call.set(earlier)
            with guard.guarded("a batch row"):
                _end_row(call, result, error_type)
            call.release()

    return run


def _begin_row(state: FrontendState, row: Any) -> Call:
    custom_id, url, body = shape.batch_row(row)
    caller = context.current_span()
    start = CallStart(
        request_key=state.policy.new_join_key(caller)[: CORE_SPAN_ID.start],
        parent=caller.parent if caller else None,
        time=monotonic_ns(),
        operation=routes.OPERATIONS.get(url or ""),
        model=state.model,
        request_id=custom_id,
        attributes={"custom_id": custom_id},
    )
    call = Call(start, {}, state.tenants, has_bodies=False)
    call.read_body(body)
    return call


def _end_row(call: Call, result: Any, error_type: type[BaseException] | None) -> None:
    if error_type is not None:
        call.end(None, refusals.of_escaped(error_type))
    else:
        call.end(None, call.refusal or refusals.of_response(*shape.batch_result(result)))
