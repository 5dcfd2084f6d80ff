"""Hooks between a call's arrival and the engine: its handler and the renderer."""

from time import monotonic_ns
from typing import Any

from vllm_tracing.probe.extractors import routes
from vllm_tracing.probe.hooks.calls import Call, current_call


def handler_starting(_: Any, arguments: Any) -> None:
    """FastAPI has read, parsed and validated the body, so we need not parse it again."""
    call = current_call()
    if call is None or call.wire is None:
        return
    call.add_part("read", call.start.time, monotonic_ns())
    call.read_body(arguments.get("request"))
    if call.wire.capture is not None and (document := routes.parsed_json(arguments)) is not None:
        call.wire.capture.request_document(document)


def rendering(renderer: Any) -> Call | None:
    """vLLM renders all of a call's prompts, then tokenizes them, then processes their media."""
    if call := current_call():
        call.switch_part("render")
    return call


def rendered(renderer: Any, call: Call | None, _: Any) -> None:
    if call is not None:
        if call.part == "render":
            call.part = None  # This release tokenized it where we have no hook.
        call.switch_part(None)


def rendering_failed(renderer: Any, call: Call | None, _: Any) -> None:
    if call is not None:
        call.switch_part(None)


def tokenizing(renderer: Any) -> str | None:
    """Returns the part that follows."""
    if (call := current_call()) is None:
        return None
    following = "media" if call.part == "render" else None
    call.switch_part("tokenize")
    return following


def tokenized(renderer: Any, following: str | None, _: Any) -> None:
    if call := current_call():
        call.switch_part(following)


def fetching(connector: Any) -> Call | None:
    call = current_call()
    if call is None or call.part != "render":
        return None
    if not call.fetches:
        call.fetching_since = monotonic_ns()
    call.fetches += 1
    return call


def fetched(connector: Any, call: Call | None, _: Any) -> None:
    if call is not None:
        call.fetches -= 1
        if not call.fetches:
            call.add_part("fetch", call.fetching_since, monotonic_ns())
