"""Notes what holds up a core or a worker, as the evidence for slow steps.

A stall named `lora` is evidence for the cause `slow_step_lora`.
"""

import gc
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from vllm_tracing import guard
from vllm_tracing.probe.extractors import worker as extract
from vllm_tracing.probe.hooks.patching import patcher
from vllm_tracing.probe.hooks.wrappers import Observing
from vllm_tracing.schema.records import GARBAGE_COLLECTION, MAX_ID_LENGTH, Interval
from vllm_tracing.transport.sender import sender

_WORTH_NOTING = 2_000_000  # Nanoseconds.
# A step is judged as soon as one of its requests ends, so the evidence must be there first.
_WORTH_SENDING = 30_000_000
_collecting_since = 0


def note(name: str, start: int, detail: str | None = None, *, waits: bool = False) -> None:
    """`waits`: it may have waited for the device, so its time is not all added to the step."""
    end = monotonic_ns()
    # A process with no tracker has no one to send its notes.
    if end - start > _WORTH_NOTING and sender.trackers and not sender.paused:
        attributes = {"detail": detail and detail[:MAX_ID_LENGTH], "waits_for_device": waits}
        sender.note(Interval(name, start, end, attributes))
        if end - start > _WORTH_SENDING:
            sender.send()


def timed(
    name: str, detail_of: Callable[..., str | None] | None = None, *, waits: bool = False
) -> Observing:
    """A whole call is a stall. `detail_of` gets the instance and the hook's arguments."""

    def began(*arguments: Any) -> tuple[int, Any]:
        return monotonic_ns(), arguments

    def ended(_: Any, noted: tuple[int, Any] | None, __: Any) -> None:
        if noted and monotonic_ns() - noted[0] > _WORTH_NOTING:
            note(name, noted[0], detail_of(*noted[1]) if detail_of else None, waits=waits)

    return Observing(began, ended, ended)


def handling(core: Any, kind: Any, request: Any) -> tuple[int, str] | None:
    """The core serves calls such as `/v1/load_lora_adapter` between two steps."""
    method = extract.called_method(kind, request)
    return (monotonic_ns(), method) if method else None


def handled(core: Any, noted: tuple[int, str] | None, _: Any) -> None:
    if noted is not None:
        start, method = noted
        if "lora" in method:
            note("lora", start)
        else:
            note("call", start, method)


def connector_built(connector: Any, *_: Any) -> None:
    patcher.follow_overrides(type(connector))


def _on_collection(phase: str, _: Any) -> None:
    global _collecting_since
    if phase == "start":
        _collecting_since = monotonic_ns()
    elif _collecting_since:
        try:
            note(GARBAGE_COLLECTION, _collecting_since)
        except Exception as error:
            guard.failed("a garbage collection", error)


def watch_collections() -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def stop_watching_collections() -> None:
    if _on_collection in gc.callbacks:
        gc.callbacks.remove(_on_collection)
