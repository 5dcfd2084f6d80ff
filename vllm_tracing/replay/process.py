"""Starts the replay process, so that vLLM's imports, logs and faults stay out of the command."""

import contextlib
import importlib.metadata
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm_tracing import simulator
from vllm_tracing.replay.jobs import CannotReplay, Job, Result
from vllm_tracing.schema import settings

TESTED_RELEASES = "0.19.1 and 0.36.0"
# It gets the share that is done, or None while vLLM is imported.
OnProgress = Callable[[float | None], None]
RunJobs = Callable[[Sequence[Job], OnProgress], list[Result]]


def installed_release() -> str:
    """Raises CannotReplay if there is no vLLM."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("vllm")
    raise CannotReplay(
        f"A replay runs vLLM's own scheduler, and {sys.executable} has no vLLM. Run this where "
        "vLLM is installed, best the release that made the file. It needs no GPU and no model."
    )


@contextlib.contextmanager
def replayer() -> Iterator[RunJobs]:
    """Starts the process once, for any number of calls. They raise CannotReplay."""
    release = installed_release()
    (ours, theirs), is_ready = multiprocessing.Pipe(), False

    def reply(on_progress: OnProgress, share: float | None) -> Any:
        try:
            while not ours.poll(0.1):
                on_progress(share)
            if not isinstance(message := ours.recv(), str):
                return message
        except (EOFError, ConnectionError):
            message = f"its process ended with status {process.wait()}"
        log.seek(0)
        with tempfile.NamedTemporaryFile(prefix="whatif-", suffix=".log", delete=False) as kept:
            kept.write(log.read())
        raise CannotReplay(
            f"The replay cannot run on this vLLM, {release} ({message}). It is tested on "
            f"{TESTED_RELEASES}: run it where one of those is installed. The log is {kept.name}."
        )

    def run(jobs: Sequence[Job], on_progress: OnProgress) -> list[Result]:
        nonlocal is_ready
        if not is_ready:
            reply(on_progress, None)
            is_ready = True
        with contextlib.suppress(ConnectionError):  # The reply then says why.
            ours.send(list(jobs))
        answer: Any = 0.0
        while isinstance(answer := reply(on_progress, answer), float):
            on_progress(answer)
        return list(answer)

    with (
        tempfile.TemporaryDirectory(prefix="vllm-tracing-") as directory,
        tempfile.TemporaryFile() as log,
        ours,
    ):
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "vllm_tracing.replay", str(theirs.fileno())],
                env=_environment(directory),
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _environment(directory: str) -> dict[str, str]:
    # Nothing that configures a server or its tracing applies here, and no other plugin is loaded.
    foreign = ("OTEL_", "TRACE_VLLM_", "VLLM_", settings.INTERNAL_PREFIX)
    base = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    paths = base.get("PYTHONPATH", "").split(os.pathsep)
    base |= {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in paths if path),
        "PYTHONHASHSEED": "0",
        "VLLM_PLUGINS": "",
        "VLLM_CACHE_ROOT": directory,
        "TMPDIR": directory,
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    # With a window, the simulated platform allows a hybrid cache. The job says what it holds.
    return base | simulator.environment(base=base) | simulator.device(sliding_window=1)
