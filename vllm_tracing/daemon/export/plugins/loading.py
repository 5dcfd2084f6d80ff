"""Finds a plug-in by its name, runs it on a thread of its own, and counts its failures."""

import glob
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from functools import partial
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


class Plugin:
    """`fallback` says what happens in its place, as a sentence without its full stop."""

    def __init__(self, kind: str, name: str, fallback: str) -> None:
        self.kind, self.name, self.fallback = kind, name, fallback
        self.failures = 0
        self.last_error: str | None = None
        # The standard executor would not let the process exit while a plug-in hangs.
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._loading = self._submit(self._load)
        self._latest: futures.Future[Any] = self._loading
        self._shutdown: futures.Future[None] | None = None
        self._shutdown_lock = threading.Lock()
        threading.Thread(target=self._run, name=f"vllm-tracing-{kind}", daemon=True).start()

    def create(self) -> Any:
        """Import and construct the third party's object. Runs on the plug-in's thread."""
        raise NotImplementedError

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
        job = self._submit(partial(function, self._loading.result()))
        self._latest = job
        try:
            return job.result(timeout)
        except futures.TimeoutError:
            raise PluginError(f"it did not return within {timeout:g} s") from None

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

    def start_shutdown(self) -> futures.Future[None]:
        """Safe to repeat, from any thread. A failure goes unreported: a sampler has no method."""
        with self._shutdown_lock:
            if self._shutdown is None:
                stopping = self._submit(lambda: self.stop(self._loading.result()))
                self._shutdown = self._latest = stopping
                self._jobs.put(None)
            return self._shutdown

    def _submit(self, function: Callable[[], T]) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()

        def job() -> None:
            try:
                future.set_result(function())
            except BaseException as error:  # Even `sys.exit` in a plug-in must not end the thread.
                future.set_exception(PluginError(describe(error)))

        self._jobs.put(job)
        return future

    def _load(self) -> Any:
        try:
            return self.create()
        except BaseException as error:
            self.failed(describe(error))
            raise

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
