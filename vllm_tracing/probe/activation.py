"""The ways in: the plugin entry point, the launcher, `patch()` and the instrumentor."""

import logging
import os
import sys
from collections.abc import MutableMapping
from typing import Any

from vllm_tracing import guard
from vllm_tracing.schema import settings

PLUGIN_NAME = "vllm_tracing"


def load_plugin() -> None:
    """vLLM calls this in each of its processes, and would not survive an exception from it."""
    with guard.guarded("start-up"):
        wanted = settings.ENABLED.get() or os.environ.get(settings.ACTIVATED)
        if wanted and not settings.switched_off_by():
            patch()
        elif os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip().lower() == "auto":
            _leave_the_choice_of_frontend()


def _leave_the_choice_of_frontend() -> None:
    """vLLM keeps to its Python frontend for any plug-in that is not on this list, even one off."""
    selection: Any = sys.modules.get("vllm.entrypoints.launchers.frontend_selection")
    if hasattr(selection, "_FRONTEND_NEUTRAL_GENERAL_PLUGINS"):
        selection._FRONTEND_NEUTRAL_GENERAL_PLUGINS |= {("vllm-tracing", PLUGIN_NAME)}


def patch() -> None:
    with guard.guarded("start-up"):
        if settings.switched_off_by():
            return
        if settings.DEBUG.get():
            guard.log.setLevel(logging.DEBUG)
        _pass_on(os.environ)
        if settings.RESOURCE_DETECTORS.get():
            process = f"{os.getpid()} {os.getppid()} {sys.argv[0] if sys.argv else ''}"
            os.environ.setdefault(settings.SERVER_PROCESS, process)
        from vllm_tracing.probe.hooks import install

        install()


def unpatch() -> None:
    with guard.guarded("unpatch"):
        os.environ.pop(settings.ACTIVATED, None)
        if "vllm_tracing.probe.hooks" in sys.modules:
            from vllm_tracing.probe.hooks import remove
            from vllm_tracing.transport.sender import sender

            remove()
            sender.stop()


def flush(timeout: float) -> bool:
    if "vllm_tracing.transport.sender" not in sys.modules:
        return True
    with guard.guarded("flush"):
        from vllm_tracing.transport.sender import sender

        return sender.wait_for_delivery(timeout)
    return False


def launcher_environment() -> dict[str, str]:
    """The environment for a command that is a server of its own, whatever started us."""
    for name in [name for name in os.environ if name.startswith(settings.INTERNAL_PREFIX)]:
        del os.environ[name]
    switched_off = settings.switched_off_by()
    environment = dict(os.environ)
    if not switched_off:
        _pass_on(environment)
        # The command may be a script that starts several servers. Each must make its own id.
        del environment[settings.SERVER_ID]
    return environment


def _pass_on(environment: MutableMapping[str, str]) -> None:
    """Set what makes vLLM's other processes join in."""
    environment[settings.ACTIVATED] = "1"
    environment.setdefault(settings.SERVER_ID, os.urandom(6).hex())
    for path in (settings.FILE, settings.RUNTIME_DIR, settings.DUMP_DIR):
        if absolute := path.get():
            environment[path.variable] = absolute
    if "VLLM_PLUGINS" in environment:
        allowed = filter(None, [*environment["VLLM_PLUGINS"].split(","), PLUGIN_NAME])
        environment["VLLM_PLUGINS"] = ",".join(dict.fromkeys(allowed))


class Instrumentor:
    """What `opentelemetry-instrument` expects of an entry point, without importing it."""

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ("vllm >= 0.10.2",)

    def instrument(self, **options: Any) -> None:
        given = [name for name in ("tracer_provider", "meter_provider") if options.get(name)]
        if given:
            guard.warn_once(
                "providers",
                f"instrument() cannot use {' or '.join(given)}, as spans and metrics are made in a "
                "separate process. Name the exporter in OTEL_TRACES_EXPORTER, the sampler in "
                f"{settings.SAMPLER.variable} and the span processor in "
                f"{settings.SPAN_PROCESSOR.variable}.",
            )
        patch()

    def uninstrument(self, **options: Any) -> None:
        unpatch()
