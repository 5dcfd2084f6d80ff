"""A traced `vllm serve` on loopback. vLLM is imported once, and each server is a fork of that."""

import contextlib
import functools
import importlib.metadata
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from vllm_tracing import simulator

TRACES, DEVICE_LOG, SERVER_LOG = "traces.jsonl", "device.jsonl", "server.log"
TENANT_HEADER = "x-tenant"
_START_SECONDS, _STOP_SECONDS = 600, 30
_REAL_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONDONTWRITEBYTECODE": "",
}


class Server(NamedTuple):
    url: str
    process: BaseProcess
    log: Path

    def ready(self) -> "Server":
        """Waits until it answers."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _START_SECONDS
        while self.process.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(OSError), direct.open(f"{self.url}/health", timeout=10):
                return self
            time.sleep(0.25)
        raise RuntimeError(f"vLLM did not start. See {self.log}.")

    @property
    def core_pid(self) -> int:
        import psutil  # vLLM depends on it.

        children = psutil.Process(self.process.pid).children()
        return next(child.pid for child in children if "EngineCor" in child.name())


@contextlib.contextmanager
def serving(
    directory: Path,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    *,
    real: bool = False,
    prepare: Callable[[], None] | None = None,
) -> Iterator[Server]:
    """Yields at once, so that several can start together. Its files go into `directory`.

    With `real`, the model runs in vLLM's CPU build; all servers of a process must agree on that.
    `prepare` is called in the server's process before it starts.
    """
    directory = directory.absolute()
    directory.mkdir(parents=True, exist_ok=True)
    for stale in (TRACES, DEVICE_LOG):
        (directory / stale).unlink(missing_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [*simulator.SERVE_ARGS, f"--port={port}", "--disable-uvicorn-access-log", *arguments]
    with tempfile.TemporaryDirectory(prefix="vt-", dir="/tmp") as runtime:
        variables = {
            simulator.LOG: str(directory / DEVICE_LOG),
            "TRACE_VLLM_ENABLED": "true",
            "TRACE_VLLM_FILE": str(directory / TRACES),
            "TRACE_VLLM_TENANT": f"header:{TENANT_HEADER}",
            "TRACE_VLLM_RUNTIME_DIR": runtime,
            **variables,
        }
        log = directory / SERVER_LOG
        process = _forks(real).Process(target=_serve, args=(words, variables, log, prepare))
        process.start()
        try:
            yield Server(f"http://127.0.0.1:{port}", process, log)
        finally:
            process.terminate()
            process.join(_STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@functools.cache
def _forks(real: bool) -> multiprocessing.context.ForkServerContext:
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="vllm_tracing"):
        sys.exit(f"vLLM would run untraced: install this package for {sys.executable}.")
    # The user's own collector, sampler and trace file have no part in this.
    foreign = ("OTEL_", "TRACE_VLLM_", "VLLM_")
    own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    own |= _REAL_CPU if real else simulator.environment(base=own)
    own["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # It starts sooner, and inherits `prepare`.
    commands = ("main", "serve", "benchmark.main", "launch", "openai", "run_batch")
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(
        [*(f"vllm.entrypoints.cli.{command}" for command in commands), "vllm.v1.engine.core"]
    )
    with mock.patch.dict(os.environ, own, clear=True):
        multiprocessing.forkserver.ensure_running()
    return forks


def _serve(
    words: list[str], variables: Mapping[str, str], log: Path, prepare: Callable[[], None] | None
) -> None:
    from vllm.entrypoints.cli.main import main

    os.setsid()
    os.environ.update(variables)
    with log.open("wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if prepare:
        prepare()
    sys.argv = ["vllm", "serve", simulator.MODEL, *words]
    main()
