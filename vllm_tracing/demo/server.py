"""The demo's `vllm serve`: started under the launcher on the simulated device, always stopped."""

import contextlib
import ctypes
import fcntl
import importlib.util
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from vllm_tracing import simulator
from vllm_tracing.analysis.errors import Refused
from vllm_tracing.demo import output, traffic
from vllm_tracing.demo.client import TENANT_HEADER, fetch
from vllm_tracing.schema import settings

_STOP_SECONDS = 20.0
# The export process leaves within 5 s of the server.
_EXPORT_SECONDS = 8
_PR_SET_PDEATHSIG = 1

# What the log says as each stage of the start begins.
_STAGES = {
    "": "importing vLLM",
    "non-default args": "fetching the model's configuration and tokenizer",
    "Resolved architecture": "starting the engine core",
    "Initializing a V1 LLM engine": "setting up the engine",
    "Supported tasks": "starting the HTTP server",
}
# Ours, apart from those that the demo brings about itself.
_WARNING = re.compile(rf"WARNING \[vllm-tracing\] (?!{re.escape(simulator.NOTICE)}|Engine 0 )(.*)")
_DOWNLOAD_FAILED = re.compile(
    "LocalEntryNotFoundError|OfflineModeIsEnabled|RepositoryNotFoundError|HfHubHTTPError"
    "|couldn't connect to|Invalid repository ID|Can't load the config|Can't load tokenizer"
)


def check_set_up() -> None:
    if variable := settings.switched_off_by():
        raise Refused(f"{variable} switches tracing off. Unset it to run the demo.")
    if importlib.util.find_spec("vllm") is None:
        raise Refused(
            "The demo runs a real vLLM server, which needs no GPU, and vLLM is not installed. "
            f"Run: {shlex.quote(sys.executable)} -m pip install vllm"
        )


def _environment(directory: Path) -> dict[str, str]:
    environment = {
        # At the usual 60 s a dashboard would get a single point.
        "OTEL_METRIC_EXPORT_INTERVAL": "2000",
        settings.SLO.variable: traffic.SLO,
        **os.environ,
        **simulator.environment(step_ms=traffic.STEP_MS, token_us=traffic.TOKEN_US),
        settings.FILE.variable: str(directory / output.TRACES),
        settings.DUMP_DIR.variable: str(directory / output.DUMPS),
        "TRACE_VLLM_TENANT": f"header:{TENANT_HEADER}",
        "PYTHONUNBUFFERED": "1",
    }
    # The user may have set these for a real server, and each would spoil the demo.
    for name in (settings.FILE_MAX_SIZE.variable, "VLLM_API_KEY", "VLLM_USE_RUST_FRONTEND"):
        environment.pop(name, None)
    return environment


def _command(port: int) -> list[str]:
    script = Path(sys.executable).with_name("vllm")
    vllm = [str(script)] if script.exists() else [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    launcher = [sys.executable, "-m", "vllm_tracing.cli.launcher"]
    options = [*simulator.SERVE_ARGS, "--port", str(port), *traffic.SERVE_ARGS]
    return [*launcher, *vllm, "serve", simulator.MODEL, *options]


class DemoServer:
    def __init__(self, directory: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url, self._log_file = f"http://127.0.0.1:{port}", directory / output.LOG
        prctl = getattr(ctypes.CDLL(None), "prctl", None)
        with self._log_file.open("ab") as log:
            # The lock lasts until the last process that writes to this log has ended.
            fcntl.flock(log, fcntl.LOCK_EX)
            self._process = subprocess.Popen(
                _command(port),
                env=_environment(directory.absolute()),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # A session of its own lets us signal all its processes at once. The kernel signals
                # it for us if the demo is killed.
                start_new_session=True,
                preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
            )

    @property
    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(_WARNING.findall(self.log)))

    def wait_until_ready(self, timeout: float, on_stage: Callable[[str], None]) -> None:
        deadline, stage = time.monotonic() + timeout, None
        while fetch(f"{self.url}/health") is None:
            code, log = self._process.poll(), self.log
            *_, latest = (stage for sign, stage in _STAGES.items() if sign in log)
            if latest != stage:
                on_stage(stage := latest)
            if code is not None and _DOWNLOAD_FAILED.search(log):
                raise Refused(
                    f"vLLM could not download the configuration and tokenizer of {simulator.MODEL} "
                    "(no weights are needed). Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
                )
            if code is not None:
                raise Refused(f"vLLM exited with code {code} while {stage}.")
            if time.monotonic() > deadline:
                raise Refused(
                    f"vLLM was not ready after {timeout:g} s, while {stage}. "
                    "--start-timeout gives it longer."
                )
            time.sleep(0.25)

    def stop(self) -> None:
        """Also waits for the export process, which holds the log open until its last span."""
        try:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        with self._log_file.open() as log:
            for _ in range(10 * _EXPORT_SECONDS):
                with contextlib.suppress(BlockingIOError):
                    return fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                time.sleep(0.1)
