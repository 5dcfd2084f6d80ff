"""The one error guard: a fault of ours becomes a rate-limited warning, never an exception.

Use `with guarded("site"):`. Hot paths spell the same thing without the cost of a context
manager: `except Exception as error: failed("site", error)`.
"""

import contextlib
import logging
import os
import select
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

REPEAT_AFTER_SECONDS = 60.0
DEBUG_VARIABLE = "TRACE_VLLM_DEBUG"
# Every guard warning contains this, so that operators and tests can search logs for it.
FAILURE_MARK = "tracing fault in"
_MAX_WAITING_LINES = 256
_T = TypeVar("_T")

failures: Counter[str] = Counter()
_last_logged: dict[str, float] = {}
_held_back: Counter[str] = Counter()


class _StderrHandler(logging.Handler):
    """Never blocks: while stderr is a full pipe, lines wait in memory for a thread to write them.

    It looks up stderr on each use, as vLLM replaces it to prefix the lines of each process.
    """

    def __init__(self) -> None:
        super().__init__()
        self.only_from_a_thread = False
        self.forget_lines()

    def forget_lines(self) -> None:
        self._lines: deque[str] = deque()
        self._left_out = 0
        self.writer: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        # A closed stderr, or no room for a thread, is no reason to disturb the engine.
        with contextlib.suppress(Exception):
            line = f"{record.levelname} [vllm-tracing] {record.getMessage()}\n"
            if self.writer is None and not self.only_from_a_thread and _stderr_has_room(0):
                _write(line)
            elif len(self._lines) >= _MAX_WAITING_LINES:
                self._left_out += 1
            else:
                self._lines.append(line)
                if self.writer is None:
                    writer = threading.Thread(target=self._write_lines, daemon=True)
                    writer.start()
                    self.writer = writer

    def _write_lines(self) -> None:
        while True:
            # Waiting in a write would hold stderr's lock, which aborts an interpreter that exits.
            _stderr_has_room(None)
            with self.lock:  # type: ignore[union-attr]
                if self._lines:
                    line = self._lines.popleft()
                elif self._left_out:
                    line = f"WARNING [vllm-tracing] {self._left_out} lines did not fit the log.\n"
                    self._left_out = 0
                else:
                    self.writer = None
                    return
            with contextlib.suppress(Exception):
                _write(line)


def _stderr_has_room(timeout_ms: int | None) -> bool:
    try:
        poller = select.poll()
        poller.register(sys.stderr.fileno(), select.POLLOUT)
    except (AttributeError, OSError, TypeError, ValueError):
        return True  # It is no file, so it cannot be full.
    return bool(poller.poll(timeout_ms))


def _write(line: str) -> None:
    sys.stderr.write(line)
    sys.stderr.flush()


# Outside the logging hierarchy: vLLM's logging set-up would raise its level or disable it.
log = logging.Logger("vllm_tracing", logging.INFO)
_handler = _StderrHandler()
log.addHandler(_handler)
os.register_at_fork(after_in_child=_handler.forget_lines)


def log_only_from_a_thread() -> None:
    """For a process that writes so much to stderr that it can fill between a check and a write."""
    _handler.only_from_a_thread = True


def wait_for_log(timeout: float) -> None:
    """For a process that is about to exit."""
    if (writer := _handler.writer) is not None:
        writer.join(timeout)


def warn(key: str, message: str, *, every: float = REPEAT_AFTER_SECONDS) -> None:
    """Log `message`, at most once in `every` seconds for one `key`. Keys must be few."""
    now = time.monotonic()
    if key in _last_logged and now - _last_logged[key] < every:
        _held_back[key] += 1
        return
    _last_logged[key] = now
    held = _held_back.pop(key, 0)
    log.warning(f"{message} ({held} more since the last warning)" if held else message)


def warn_once(key: str, message: str) -> None:
    warn(key, message, every=float("inf"))


def failed(site: str, cause: BaseException | str) -> None:
    """Count and report a fault. An exception is not kept: its frames would pin the engine."""
    failures[site] += 1
    warn(
        site,
        f"{FAILURE_MARK} {site}: {cause if isinstance(cause, str) else describe(cause)}. "
        "Serving goes on; traces may lack what this part adds.",
    )


def describe(error: BaseException) -> str:
    """The type and place only, unless debugging: a message can echo the prompt."""
    try:
        if log.isEnabledFor(logging.DEBUG):
            return "".join(traceback.format_exception(error)).rstrip()
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        place = f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        return f"{type(error).__name__} at {place} ({DEBUG_VARIABLE}=true shows more)"
    except Exception:
        return type(error).__name__


def each(site: str, function: Callable[[Any], _T], items: Iterable[Any]) -> list[_T]:
    """The results for all items, but for those on which `function` fails."""
    results = []
    for item in items:
        try:
            results.append(function(item))
        except Exception as error:
            failed(site, error)
    return results


class guarded:
    """Swallows and reports `Exception` only, so cancellation and `SystemExit` get through."""

    __slots__ = ("_site",)

    def __init__(self, site: str) -> None:
        self._site = site

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        failed(self._site, error)
        return True
