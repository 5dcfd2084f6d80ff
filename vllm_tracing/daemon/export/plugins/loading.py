"""Finds a plug-in by its name, runs it on a thread of its own, and counts its failures."""

import contextlib
import glob
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from vllm_tracing import guard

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


class _Job:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.result: Any = None
        self.error: str | None = None
        self.finished = threading.Event()


class Plugin:
    """`fallback` says what happens in its place, as a sentence without its full stop."""

    def __init__(self, kind: str, name: str, fallback: str) -> None:
        self.kind, self.name, self.fallback = kind, name, fallback
        self.failures = 0
        self.last_error: str | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._loaded: Any = None
        self._shutdown: _Job | None = None
        self._loading = self._latest = self._submit(self._load)
        threading.Thread(target=self._run, name=f"vllm-tracing-{kind}", daemon=True).start()

    def create(self) -> Any:
        """Import and construct the third party's object. Runs on the plug-in's thread."""
        raise NotImplementedError

    def close(self, loaded: Any) -> None:
        loaded.shutdown()

    def wait_until_loaded(self, timeout: float = LOAD_SECONDS) -> None:
        self._loading.finished.wait(timeout)

    def call(self, function: Callable[[Any], T], timeout: float | None) -> T:
        """Give `function` the loaded object. Raises PluginError, at once if the plug-in hangs."""
        if not self._latest.finished.is_set():
            loading = self._latest is self._loading
            raise PluginError("it is still loading" if loading else "an earlier call still hangs")
        if self._loading.error:
            raise PluginError(self._loading.error)
        job = self._latest = self._submit(lambda: function(self._loaded))
        if not job.finished.wait(timeout):
            raise PluginError(f"it did not return within {timeout:g} s")
        if job.error:
            raise PluginError(job.error)
        result: T = job.result
        return result

    def failed(self, cause: str, *, log: bool = True) -> None:
        self.failures += 1
        self.last_error = cause
        if log:
            message = f"The {self.kind} {self.name} failed: {cause}. {self.fallback}."
            guard.warn(f"{self.kind} {self.name}", message)

    def health(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "name": self.name,
            "failures": self.failures,
            "last_error": self.last_error,
            "fallback": self.fallback,
        }

    def start_shutdown(self) -> threading.Event:
        """Safe to repeat. The event is set once the plug-in has shut down."""
        if self._shutdown is None:
            self._shutdown = self._latest = self._submit(self._close_if_loaded)
            self._jobs.put(None)
        return self._shutdown.finished

    def _submit(self, function: Callable[[], Any]) -> _Job:
        job = _Job(function)
        self._jobs.put(job)
        return job

    def _load(self) -> None:
        self._loaded = self.create()

    def _close_if_loaded(self) -> None:
        with contextlib.suppress(AttributeError):  # Samplers need have no `shutdown`.
            self.close(self._loaded)

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job.result = job.function()
            except BaseException as error:  # Even `sys.exit` in a plug-in must not end the thread.
                job.error = describe(error)
                if job is self._loading:
                    self.failed(job.error)
            job.finished.set()
