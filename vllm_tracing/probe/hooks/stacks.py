"""Stacks as text: a file within its package, a line and a function for each frame. No values."""

import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType, TracebackType

_OUTERMOST_FRAMES, _INNERMOST_FRAMES, _MOST_THREADS = 24, 32, 32
_OUR_THREADS = "vllm-tracing"


def of_threads() -> list[str]:
    """The main thread comes first. Threads that stand at the same place are listed once."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    by_stack: dict[str, list[str]] = {}
    for ident, frame in sorted(sys._current_frames().items(), key=lambda item: item[0] != main):
        name = names.get(ident, "unnamed")
        if not name.startswith(_OUR_THREADS):
            frames = reversed(list(traceback.walk_stack(frame)))
            by_stack.setdefault(_text(frames), []).append(name)
    return [
        first[:64] + (f" and {len(others)} more" if others else "") + "\n" + stack
        for stack, (first, *others) in list(by_stack.items())[:_MOST_THREADS]
    ]


def of_traceback(trace: TracebackType | None) -> str:
    return _text(traceback.walk_tb(trace))


def passes_through(trace: TracebackType | None, module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_tb(trace))


def _text(frames: Iterable[tuple[FrameType, int]]) -> str:
    lines = [
        f"{_file_of(frame)}:{line} {frame.f_code.co_name}"
        for frame, line in frames
        if not str(frame.f_globals.get("__name__")).startswith("vllm_tracing.probe.hooks.")
    ]
    if len(lines) > _OUTERMOST_FRAMES + _INNERMOST_FRAMES:
        lines[_OUTERMOST_FRAMES:-_INNERMOST_FRAMES] = ["..."]
    return "\n".join(lines)


def _file_of(frame: FrameType) -> str:
    """The directories above the package can hold a user's name, so they are left out."""
    package = frame.f_globals.get("__package__")
    name = os.path.basename(frame.f_code.co_filename)
    return f"{package.replace('.', '/')}/{name}" if package and isinstance(package, str) else name
