"""Notes a core process's long garbage collections, which slow a step through nobody's fault."""

import gc
from time import monotonic_ns
from typing import Any

from vllm_tracing.schema.records import GARBAGE_COLLECTION, Interval
from vllm_tracing.transport.sender import sender

_WORTH_NOTING = 2_000_000  # Nanoseconds.
_began = 0


def _on_collection(phase: str, _: Any) -> None:
    global _began
    if phase == "start":
        _began = monotonic_ns()
    elif _began and (now := monotonic_ns()) - _began > _WORTH_NOTING and not sender.paused:
        sender.note(Interval(GARBAGE_COLLECTION, _began, now))


def watch() -> None:
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def stop_watching() -> None:
    if _on_collection in gc.callbacks:
        gc.callbacks.remove(_on_collection)
