"""Starts the replay process, so that vLLM's imports, logs and faults stay out of the command."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vllm_tracing import simulator
from vllm_tracing.replay.jobs import CannotReplay, Job, Result
from vllm_tracing.schema import settings
from vllm_tracing.schema.versions import version_of

TESTED_RELEASES = "0.19.1 and 0.36.0"
# It gets the share that is done, or None while vLLM is imported.
OnProgress = Callable[[float | None], None]
RunJobs = Callable[[Sequence[Job], OnProgress], list[Result]]


def installed_release() -> str:
    """Raises CannotReplay if there is no vLLM."""
    if release := version_of("vllm"):
        return release
    raise CannotReplay(
        f"A replay runs vLLM's own scheduler, and {sys.executable} has no vLLM. Run this where "
        "vLLM is installed, best the release that made the file. It needs no GPU and no model."
    )


@contextlib.contextmanager
def replayer() -> Iterator[RunJobs]:
    """The first call starts the process, and the others share it. They raise CannotReplay."""
    with contextlib.ExitStack() as stack:
        started = functools.cache(lambda: _ReplayProcess(stack))
        yield lambda jobs, on_progress: started().run(jobs, on_progress)


class _ReplayProcess:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._release, self._is_importing = installed_release(), True
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="vllm-tracing-"))
        self._log = Path(directory, "log")
        ours, theirs = multiprocessing.Pipe()
        self._pipe = stack.enter_context(ours)
        with theirs, self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "vllm_tracing.replay", str(theirs.fileno())],
                env=_environment(directory),
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        stack.callback(self._stop)

    def run(self, jobs: Sequence[Job], on_progress: OnProgress) -> list[Result]:
        try:
            self._pipe.send(list(jobs))
            while self._is_importing and not self._pipe.poll(0.1):
                on_progress(None)
            self._is_importing = False
            while isinstance(answer := self._pipe.recv(), float):
                on_progress(answer)
        except (EOFError, ConnectionError):
            answer = f"its process ended with status {self._stop()}"
        if isinstance(answer, list):
            return answer
        with tempfile.NamedTemporaryFile(prefix="whatif-", suffix=".log", delete=False) as kept:
            kept.write(self._log.read_bytes())
        raise CannotReplay(
            f"The replay cannot run on this vLLM, {self._release} ({answer}). It is tested on "
            f"{TESTED_RELEASES}: run it where one of those is installed. The log is {kept.name}."
        )

    def _stop(self) -> int:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        return self._child.wait()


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
