"""Times the stages of an engine's start: ours around the executor, and vLLM's own marks."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from msgspec.structs import replace

from vllm_tracing import guard
from vllm_tracing.probe.extractors import config, engine_settings, startup_marks
from vllm_tracing.probe.hooks import liveness
from vllm_tracing.probe.hooks.wrappers import Observing
from vllm_tracing.schema.records import NO_ORIGIN, Building, StartupStage
from vllm_tracing.transport import address, procfs
from vllm_tracing.transport.sender import sender
from vllm_tracing.transport.trackers import Tracker

_MOST_STAGES = 64
_FIRST_STAGE, _LAST_STAGE = "workers", "prepare_model"
_SERVER_COMMAND = re.compile(r"(^|/)(vllm|api_server\.py)$")


class _Build(Tracker):
    """The core that this process is building."""

    open = ()

    def __init__(self) -> None:
        self.pid = os.getpid()  # A forked worker inherits this object, and has no sender.
        self.open_stages: set[str] = set()
        self.stages = 0

    def retire(self) -> None:
        global _build
        _build = None


_build: _Build | None = None
_has_configured = False


def configuring(arguments: Any) -> int:
    return monotonic_ns()


def configured(arguments: Any, start: int | None, made: Any, error_type: str | None = None) -> None:
    """These records wait in the sender until an engine starts it."""
    global _has_configured
    if made is not None:
        engine_settings.pass_on_data_parallel_size(made)
    if start is None or (_has_configured and error_type is None):
        return
    # A script may have done anything before it came here.
    if not _has_configured and _SERVER_COMMAND.search(sys.argv[0] if sys.argv else ""):
        if (age := procfs.age_of(os.getpid())) and (began := monotonic_ns() - age) < start:
            sender.note(StartupStage("imports", began, start))
    _has_configured = True
    sender.note(StartupStage("configure", start, monotonic_ns(), error_type))


def configuring_failed(arguments: Any, start: int | None, kind: type[BaseException]) -> None:
    configured(arguments, start, None, kind.__name__)
    address.adopt_builtin_endpoint(config.builtin_endpoint_in(arguments))
    sender.start()
    liveness.note_failure(in_startup=True)


def failed(_: Any, noted: Any, __: type[BaseException]) -> None:
    """For an engine's constructor. `noted` is False on a rank that traces nothing."""
    if noted is not False and sender.origin != NO_ORIGIN:
        liveness.note_failure(in_startup=True)
        sender.drain()  # A core exits with no `atexit`.


def building(executor: Any, vllm_config: Any) -> StartupStage | None:
    """A spawned core loads plug-ins inside its constructor, so this is the first that we see."""
    global _build
    if _build is not None and _FIRST_STAGE in _build.open_stages:
        return None
    _build = None
    if config.repeats_another_rank(vllm_config):
        return None
    address.adopt_builtin_endpoint(config.builtin_endpoint(vllm_config))
    _build = _Build()
    sender.start(_build)
    rank, model = config.data_parallel_rank(vllm_config), config.served_model(vllm_config)
    sender.note(Building(monotonic_ns(), rank, model, engine_settings.of_config(vllm_config)))
    return _begin(_FIRST_STAGE)


def stage(name: str) -> Observing:
    return Observing(lambda _: _begin(name), stage_ended, stage_failed)


def stage_ended(_: Any, begun: StartupStage | None, __: Any) -> None:
    _end(begun, None)


def stage_failed(_: Any, begun: StartupStage | None, kind: type[BaseException]) -> None:
    _end(begun, kind.__name__)


def choose_for_mark(_: Any) -> Any:
    """vLLM enters this context around each of its marks, whether or not it has a tracer."""
    if _build is None or (name := startup_marks.current_stage()) is None:
        return None

    @contextlib.contextmanager
    def timed(wrapped: Any, args: Any, kwargs: Any) -> Iterator[Any]:
        begun, error_type = None, None
        with guard.guarded("a stage of the start-up"):
            begun = _begin(name)
        try:
            with wrapped(*args, **kwargs) as entered:
                yield entered
        except BaseException as error:
            error_type = type(error).__name__
            raise
        finally:
            with guard.guarded("a stage of the start-up"):
                _end(begun, error_type)

    return timed


def _begin(name: str) -> StartupStage | None:
    """None if the stage is not followed, as when a hook and a mark both time it."""
    build = _build
    if build is None or build.pid != os.getpid() or name in build.open_stages:
        return None
    if build.stages >= _MOST_STAGES and name != _LAST_STAGE:
        return None
    build.open_stages.add(name)
    build.stages += 1
    # The process may be killed in this stage, as for lack of memory.
    sender.send_now(begun := StartupStage(name, monotonic_ns()))
    return begun


def _end(begun: StartupStage | None, error_type: str | None) -> None:
    if begun is None or (build := _build) is None:
        return
    build.open_stages.discard(begun.name)
    sender.note(replace(begun, end=monotonic_ns(), error_type=error_type))
    # vLLM may recover from an error in an inner stage.
    has_failed = error_type is not None and begun.name in (_FIRST_STAGE, _LAST_STAGE)
    if has_failed:
        liveness.note_failure(in_startup=True)
        sender.drain()
    if has_failed or begun.name == _LAST_STAGE:
        sender.trackers.pop(build, None)
        build.retire()
