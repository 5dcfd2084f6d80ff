"""Hooks on the engines themselves: their start, their end, and the requests that they refuse."""

import os
import sys
import weakref
from collections.abc import Mapping
from time import monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import config, refusals
from vllm_tracing.probe.extractors import frontend as extract
from vllm_tracing.probe.extractors.fields import optional, read
from vllm_tracing.probe.hooks import liveness
from vllm_tracing.probe.hooks.calls import current_call
from vllm_tracing.probe.hooks.frontend import FrontendState
from vllm_tracing.probe.hooks.handoffs import Adding, current_add
from vllm_tracing.probe.hooks.owned import ATTRIBUTE
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import MAX_ID_LENGTH, ApiInfo, Stopping
from vllm_tracing.transport import address
from vllm_tracing.transport.sender import sender

_SETTINGS = ("TRACE_VLLM_", "DD_TRACE_VLLM_", "OTEL_")


def starting(engine: Any, vllm_config: Any) -> ApiInfo | bool:
    """Starts the export process, so that it is up before the core. False: trace nothing here."""
    if config.repeats_another_rank(vllm_config):
        return False
    address.adopt_builtin_endpoint(config.builtin_endpoint(vllm_config))
    sender.start()
    return ApiInfo(config.served_model(vllm_config), config.cores_may_be_remote(vllm_config))


def started(engine: Any, introduction: ApiInfo | bool | None, _: Any) -> None:
    processor = extract.processor_of(engine)
    if processor is not None and introduction is False:
        FrontendState(processor, is_traced=False)
    elif processor is not None:
        state = FrontendState.of(processor)
        weakref.finalize(engine, _freed, state, os.getpid())
        if isinstance(introduction, ApiInfo):
            state.introduce(introduction)


def _freed(state: FrontendState, pid: int) -> None:
    """An offline engine has no `shutdown`: dropping it is what stops its core."""
    with guard.guarded("the end of an engine"):
        if state.open and os.getpid() == pid:
            sender.note(Stopping(monotonic_ns(), leaving=False))
            state.end_all(Ending.SHUTDOWN, None)


def state_of(engine: Any) -> FrontendState | None:
    state = getattr(optional(engine, "engine", "output_processor"), ATTRIBUTE, None)
    return state if state and state.is_traced else None


def stopping(engine: Any) -> FrontendState | None:
    """vLLM calls this after a failure too, and again from `__del__`."""
    state = state_of(engine)
    if state is None or state.stopping or state.failed:
        return None
    if not read(engine, "AsyncLLM", "errored", bool):
        state.stopping = True
        sender.send_now(Stopping(monotonic_ns(), leaving=False))
    return state


def stopped(engine: Any, state: FrontendState | None, _: Any) -> None:
    if state is not None:
        state.end_all(Ending.ENGINE_ERROR, "EngineDeadError")


def step_failed(engine: Any, _: Any, error_type: type[BaseException]) -> None:
    liveness.note_failure_of_core()
    # After Ctrl-C the caller may step on; if it exits instead, that is a shutdown.
    if issubclass(error_type, Exception) and (state := state_of(engine)):
        state.end_all(Ending.ENGINE_ERROR, error_type.__name__)


def supervising(manager: Any, arguments: Any) -> None:
    """This process outlives the API servers that it kills, so it waits for their last spans."""
    address.adopt_builtin_endpoint(config.builtin_endpoint_in(arguments))
    sender.start()


def launching_cores(manager: Any, vllm_config: Any) -> None:
    """Headless, or behind the Rust frontend, their parent has no engine, yet it knows their end."""
    if not sender.is_started:
        address.adopt_builtin_endpoint(config.builtin_endpoint(vllm_config))
        sender.start()


def stopping_api_servers(manager: Any) -> None:
    if not isinstance(sys.exc_info()[1], Exception):
        sender.send_now(Stopping(monotonic_ns(), leaving=False))


def add_our_settings(_: Any, __: Any, copied_to_ray: set[str]) -> None:
    """vLLM has a variable for this too, but only from 0.19, and it is in the compile cache key."""
    copied_to_ray.update(name for name in os.environ if name.startswith(_SETTINGS))


def notice_v0(engine: Any) -> None:
    guard.warn_once("V0", "On the V0 engine only HTTP requests are traced, with no llm_core.")


def adding(engine: Any, request_id: Any, trace_headers: Any) -> Adding:
    """vLLM drops the caller's headers unless its own tracing is on, so carry them past that."""
    if not (trace_headers is None or isinstance(trace_headers, Mapping)):
        raise TypeError("trace_headers is no mapping")
    add = Adding(request_id, trace_headers, monotonic_ns(), sender.paused, current_add.get())
    current_add.set(add)
    return add


def added(engine: Any, add: Adding | None, _: Any) -> None:
    if add is not None:
        add.under_way = False
        current_add.set(add.earlier)
        add.earlier = None


def refused(engine: Any, add: Adding | None, _: Any) -> None:
    added(engine, add, None)
    error, processor = sys.exc_info()[1], extract.processor_of(engine)
    if add is None or processor is None or not isinstance(error, Exception):
        return
    if not (state := FrontendState.of(processor)).is_traced:
        return
    refusal = refusals.of_exception(error)
    state.refused(add.opened, refusal)
    if (call := current_call()) is not None:
        call.refuse(refusal)
    elif not add.opened:
        name = str(add.request_id)[:MAX_ID_LENGTH]
        state.handoffs.note_refusal(refusal, add.arrival, add.headers, request_id=name)
    sender.send()


def overloaded(error: Any) -> None:
    """Handlers check the queue's limits before they render, and answer with a bare 503."""
    if (call := current_call()) is not None:
        call.refuse(refusals.of_type(type(error)))
