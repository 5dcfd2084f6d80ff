"""Hooks between a call's arrival and the engine: its handler and the renderer."""

from time import monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import routes
from vllm_tracing.probe.hooks.calls import current_call
from vllm_tracing.probe.hooks.part_timer import NO_PART, PartTimer


def handler_starting(_: Any, arguments: Any) -> None:
    """FastAPI has read, parsed and validated the body, so we need not parse it again."""
    call = current_call.get()
    if call is None or call.scope is None:
        return
    call.timer.add("read", call.start.time, monotonic_ns())
    call.read_body(arguments.get("request"))
    if call.capture is not None and (document := routes.parsed_json(arguments)) is not None:
        with guard.guarded("content capture"):
            call.capture.request_document(document)


def rendering(renderer: Any) -> PartTimer | None:
    """vLLM renders all of a call's prompts, then tokenizes them, then processes their media."""
    if (call := current_call.get()) is None:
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
    if (call := current_call.get()) is None:
        return None
    timer = call.timer
    following = "media" if timer.current == "render" else NO_PART
    timer.switch("tokenize")
    return timer, following


def tokenized(renderer: Any, noted: tuple[PartTimer, str] | None, _: Any) -> None:
    if noted is not None:
        timer, following = noted
        timer.switch(following)


def fetching(connector: Any) -> PartTimer | None:
    call = current_call.get()
    if call is None or call.timer.current != "render":
        return None
    call.timer.fetch_began()
    return call.timer


def fetched(connector: Any, timer: PartTimer | None, _: Any) -> None:
    if timer is not None:
        timer.fetch_ended()
