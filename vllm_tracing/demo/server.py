"""The demo's `vllm serve`: started under the launcher on the simulated device, always stopped."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from vllm_tracing import simulator
from vllm_tracing.demo import traffic as demo_traffic
from vllm_tracing.demo.client import HOST, TENANT_HEADER, DemoError, fetch
from vllm_tracing.demo.output import DUMPS
from vllm_tracing.schema import settings

_STOP_SECONDS = 20.0
# The export process leaves within 5 s of the server.
_EXPORT_SECONDS = 8.0
_PR_SET_PDEATHSIG = 1

# What the log says as each stage of the start begins.
_STAGES = (
    ("non-default args", "fetching the model's configuration and tokenizer"),
    ("Resolved architecture", "starting the engine core"),
    ("Initializing a V1 LLM engine", "setting up the engine"),
    ("Supported tasks", "starting the HTTP server"),
)
# The warnings that the demo brings about itself.
_EXPECTED = re.compile(f"{re.escape(simulator.NOTICE)}|Engine 0 ")
_DOWNLOAD_FAILED = re.compile(
    "LocalEntryNotFoundError|OfflineModeIsEnabled|RepositoryNotFoundError|HfHubHTTPError"
    "|couldn't connect to|Invalid repository ID|Can't load the config|Can't load tokenizer"
)


def _environment(trace_file: Path) -> dict[str, str]:
    environment = {
        # At the usual 60 s a dashboard would get a single point.
        "OTEL_METRIC_EXPORT_INTERVAL": "2000",
        settings.SLO.variable: demo_traffic.SLO,
        **os.environ,
        **simulator.environment(step_ms=demo_traffic.STEP_MS, token_us=demo_traffic.TOKEN_US),
        settings.FILE.variable: str(trace_file),
        settings.DUMP_DIR.variable: str(trace_file.with_name(DUMPS)),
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
    options = [*simulator.SERVE_ARGS, "--port", str(port), *demo_traffic.SERVE_ARGS]
    return [*launcher, *vllm, "serve", simulator.MODEL, *options]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class Server:
    def __init__(self, trace_file: Path, log_file: Path) -> None:
        self.port = _free_port()
        self.warnings: list[str] = []
        self._stage = "importing vLLM"
        self._log_file = log_file
        self._tail: deque[str] = deque(maxlen=15)
        self._download_failed = False
        prctl = getattr(ctypes.CDLL(None), "prctl", None)
        self._process = subprocess.Popen(
            _command(self.port),
            env=_environment(trace_file),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A session of its own lets us signal all its processes at once. The kernel signals it
            # for us if the demo is killed.
            start_new_session=True,
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def wait_until_ready(self, timeout: float, show: Callable[[str], None]) -> None:
        deadline = time.monotonic() + timeout
        while self._process.poll() is None:
            show(self._stage)
            with contextlib.suppress(OSError):
                fetch(self.port, "/health")
                return
            if time.monotonic() > deadline:
                raise DemoError(
                    f"vLLM was not ready after {timeout:g} s, while {self._stage}. "
                    "--start-timeout gives it longer."
                )
            time.sleep(0.25)
        self._reader.join(_EXPORT_SECONDS)
        if self._download_failed:
            raise DemoError(
                f"vLLM could not download the configuration and tokenizer of {simulator.MODEL} "
                "(no weights are needed). Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
            )
        raise DemoError(f"vLLM exited with code {self._process.returncode} while {self._stage}.")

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
        self._reader.join(_EXPORT_SECONDS)

    def log_tail(self) -> str:
        lines = "".join(f"\n  {line[:300]}" for line in list(self._tail))
        return f"\nThe end of {self._log_file}:{lines}" if lines else ""

    def _read_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output, self._log_file.open("wb", buffering=0) as log:
            for data in output:
                with contextlib.suppress(OSError):  # A full disk must not block the server.
                    log.write(data)
                line = data.decode(errors="replace").rstrip()
                self._tail.append(line)
                self._stage = next((stage for sign, stage in _STAGES if sign in line), self._stage)
                self._download_failed |= bool(_DOWNLOAD_FAILED.search(line))
                _, ours, warning = line.partition("WARNING [vllm-tracing] ")
                if ours and not _EXPECTED.match(warning) and warning not in self.warnings:
                    self.warnings.append(warning)
