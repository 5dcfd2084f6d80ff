"""Starts the replay process, so that vLLM's imports, logs and faults stay out of the command."""

import contextlib
import importlib.metadata
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence

from vllm_tracing import simulator
from vllm_tracing.replay.jobs import CannotReplay, Job, Result
from vllm_tracing.schema import settings

TESTED_RELEASES = "0.19.1 and 0.35.0"


def installed_release() -> str:
    """Raises CannotReplay if there is no vLLM."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("vllm")
    raise CannotReplay(
        f"A replay runs vLLM's own scheduler, and {sys.executable} has no vLLM. Run this where "
        "vLLM is installed, best the release that made the file. It needs no GPU and no model."
    )


def run_jobs(jobs: Sequence[Job], on_progress: Callable[[float | None], None]) -> list[Result]:
    """`on_progress` gets the share that is done, or None while vLLM is imported."""
    release = installed_release()
    with (
        tempfile.TemporaryDirectory(prefix="vllm-tracing-") as directory,
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as log,
    ):
        pickle.dump(list(jobs), given)
        given.seek(0)
        reading, writing = os.pipe()
        process = subprocess.Popen(
            [sys.executable, "-m", "vllm_tracing.replay", str(writing)],
            env=_environment(directory),
            cwd=directory,
            stdin=given,
            stdout=log,
            stderr=log,
            pass_fds=[writing],
            start_new_session=True,
        )
        os.close(writing)
        try:
            with os.fdopen(reading, "rb") as replies:
                while not select.select([replies], [], [], 0.1)[0]:
                    on_progress(None)
                while isinstance(reply := pickle.load(replies), float):
                    on_progress(reply)
        except (EOFError, pickle.UnpicklingError):
            reply = f"its process ended with status {process.wait()}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if isinstance(reply, list):
            return reply
        log.seek(0)
        with tempfile.NamedTemporaryFile(prefix="whatif-", suffix=".log", delete=False) as kept:
            kept.write(log.read())
    raise CannotReplay(
        f"The replay cannot run on this vLLM, {release} ({reply}). It is tested on "
        f"{TESTED_RELEASES}: run it in an environment with one of those. The log is {kept.name}."
    )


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
    return base | simulator.environment(base=base)
