"""Hooks on the ways in that have no HTTP: the `LLM` class and the rows of `run-batch`."""

import sys
from collections import deque
from time import monotonic_ns
from typing import Any

from vllm_tracing.probe.extractors import refusals, routes, shape
from vllm_tracing.probe.extractors.fields import optional
from vllm_tracing.probe.hooks import engine
from vllm_tracing.probe.hooks.calls import Call, call_is_untraced, enter_call
from vllm_tracing.probe.hooks.frontend import FrontendState
from vllm_tracing.probe.hooks.handoffs import current_chats
from vllm_tracing.probe.hooks.wrappers import Observing
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import MAX_ID_LENGTH
from vllm_tracing.transport.sender import sender


def llm_call(operation: str | None) -> Observing:
    """vLLM refuses a whole call when it refuses one prompt, so one wrapper a call is enough."""

    def began(llm: Any, messages: Any = ()) -> int | None:
        """The template will flatten a chat's roles, so content capture gets its messages."""
        if current_chats.get() is not None:
            return None  # One of LLM's methods has called another, and a refusal counts once.
        if not isinstance(messages, list | tuple):
            raise TypeError("messages is no list")
        is_one_chat = operation == "chat" and not (messages and isinstance(messages[0], list))
        current_chats.set(deque([messages] if is_one_chat else messages))
        return monotonic_ns()

    def ended(llm: Any, arrival: int | None, _: Any) -> None:
        if arrival is not None:
            current_chats.set(None)

    def failed(llm: Any, arrival: int | None, _: Any) -> None:
        if arrival is not None:
            current_chats.set(None)
            _note_refusal(optional(llm, "LLM", "llm_engine"), arrival, operation=operation)

    return Observing(began, ended, failed)


def request_refused(llm_engine: Any, arguments: Any, _: Any) -> None:
    """The span has no length, as reading the clock beforehand would cost every prompt."""
    if current_chats.get() is None:
        _note_refusal(llm_engine, monotonic_ns(), request_id=str(arguments[0])[:MAX_ID_LENGTH])


def _note_refusal(llm_engine: Any, arrival: int, **facts: Any) -> None:
    if isinstance(error := sys.exc_info()[1], Exception):
        state, refusal = engine.state_of(llm_engine), refusals.of_exception(error)
        # An error from a step has ended the open requests already, and was no refusal.
        if state and refusal.ending is Ending.VALIDATION_ERROR and state.last_failure < arrival:
            state.handoffs.note_refusal(refusal, arrival, **facts)


def row_began(_: Any, row: Any) -> Call | None:
    """A row is traced as a call, so that a refused one has a span and each has its `custom_id`."""
    state = next((held for held in list(sender.trackers) if type(held) is FrontendState), None)
    call_is_untraced.set(sender.paused)  # Each row runs in a task of its own.
    if state is None or sender.paused:
        return None
    name, url, body = shape.batch_row(row)
    facts = {"operation": routes.OPERATIONS.get(url or ""), "attributes": {"custom_id": name}}
    call = state.handoffs.new_call(monotonic_ns(), request_id=name, **facts)
    call.read_body(body)
    enter_call(call)
    return call


def row_ended(_: Any, call: Call | None, result: Any) -> None:
    if call is not None:
        _end_row(call, call.refusal or refusals.of_response(*shape.batch_result(result)))


def row_failed(_: Any, call: Call | None, error_type: type[BaseException]) -> None:
    if call is not None:
        _end_row(call, refusals.of_escaped(error_type))


def _end_row(call: Call, refusal: refusals.Refusal | None) -> None:
    call.end(None, refusal)
    call.scope = None
    enter_call(None)
    sender.send()
