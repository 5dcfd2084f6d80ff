"""Finds a plug-in by its name, runs it on a thread of its own, and counts its failures."""

import glob
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from functools import cached_property, partial
from typing import Any, TypeVar

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.model import Attributes

T = TypeVar("T")

# How long the export process waits at its start for a sampler or a processor to be imported.
LOAD_SECONDS = 10.0


class PluginError(Exception):
    """Its message is fit for the log: it holds no span data and no secret."""


def find(name: str, group: str) -> Any:
    """The object behind an entry point of `group`, or behind `module:attribute`."""
    from importlib.metadata import EntryPoint, entry_points

    if ":" in name:
        point = EntryPoint(name, name, group)
    else:
        installed = {point.name.lower(): point for point in entry_points(group=group)}
        if name.lower() not in installed:
            offered = f"installed: {', '.join(sorted(installed))}" if installed else "none is"
            raise PluginError(f"no installed package offers it as {group} ({offered})")
        point = installed[name.lower()]
    try:
        try:
            return point.load()
        except ImportError:
            _add_import_hooks()
            return point.load()
    except (ImportError, AttributeError) as error:
        raise PluginError(f"it cannot be imported: {error}") from None


def _add_import_hooks() -> None:
    """The export process starts with `-S`, so editable installs and old namespaces are missing.

    Only their `.pth` files are run. Others may start a tracer, which would trace our exports.
    """
    if sys.flags.no_site:
        import site

        for directory in list(sys.path):
            for pattern in ("*editable*.pth", "*-nspkg.pth"):
                for path in glob.glob(os.path.join(glob.escape(directory), pattern)):
                    site.addpackage(directory, os.path.basename(path), None)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, PluginError) else f"it raised {guard.describe(error)}"


class Plugin:
    """`load` imports and constructs the third party's object, on the plug-in's thread."""

    kind: str
    fallback: str  # What happens in its place, as a sentence without its full stop.

    def __init__(self, name: str, resource: Attributes, load: Callable[[], Any]) -> None:
        from vllm_tracing.daemon.export.plugins.sdk_spans import Converter

        self.name, self.sdk, self._failures = name, Converter(resource), 0
        self._last_error: str | None = None
        # The standard executor would not let the process exit while a plug-in hangs.
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._loading = self._latest = self._submit(partial(self._load, load))
        threading.Thread(target=self._run, name=f"vllm-tracing-{self.kind}", daemon=True).start()

    def stop(self, loaded: Any) -> None:
        loaded.shutdown()

    def wait_until_loaded(self, timeout: float | None = LOAD_SECONDS) -> None:
        futures.wait([self._loading], timeout)

    def call(self, function: Callable[[Any], T], timeout: float | None) -> T:
        """Give `function` the loaded object. Raises PluginError, at once if the plug-in hangs."""
        if not self._latest.done():
            loading = self._latest is self._loading
            raise PluginError("it is still loading" if loading else "an earlier call still hangs")
        if error := self._loading.exception():
            raise PluginError(str(error))  # The same one would grow a traceback at each call.
        self._latest = job = self._submit(partial(function, self._loading.result()))
        try:
            return job.result(timeout)
        except futures.TimeoutError:
            raise PluginError(f"it did not return within {timeout:g} s") from None

    def failed(self, error: BaseException, *, log: bool = True) -> None:
        self._failures, self._last_error = self._failures + 1, describe(error)
        if log:
            message = f"The {self.kind} {self.name} failed: {self._last_error}. {self.fallback}."
            guard.warn(f"{self.kind} {self.name}", message)

    def status(self) -> dict[str, Any]:
        about = {"kind": self.kind, "name": self.name, "fallback": self.fallback}
        return {**about, "failures": self._failures, "last_error": self._last_error}

    @cached_property
    def stopping(self) -> futures.Future[None]:
        """Begins the shutdown. A failure goes unreported: a sampler has no method for it."""
        self._latest = job = self._submit(lambda: self.stop(self._loading.result()))
        self._jobs.put(None)
        return job

    def _submit(self, function: Callable[[], T]) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()

        def job() -> None:
            try:
                future.set_result(function())
            except BaseException as error:  # Even `sys.exit` in a plug-in must not end the thread.
                future.set_exception(PluginError(describe(error)))

        self._jobs.put(job)
        return future

    def _load(self, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except BaseException as error:
            self.failed(error)
            raise

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
