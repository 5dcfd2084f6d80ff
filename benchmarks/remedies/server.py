"""Many short-lived `vllm serve` on the simulated device, forked from one import of vLLM."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_tracing import simulator

TRACES, LOG = "traces.jsonl", "server.log"
_START_TIMEOUT = 600
_forks = multiprocessing.get_context("forkserver")


def prepare() -> None:
    # The user's own collector, sampler and trace file have no part in this.
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACE_VLLM_", "VLLM_"))]:
        del os.environ[name]
    os.environ.update(simulator.environment(), VLLM_WORKER_MULTIPROC_METHOD="fork")
    commands = ("serve", "benchmark.main", "launch", "openai", "run_batch")
    modules = [f"vllm.entrypoints.cli.{command}" for command in commands]
    _forks.set_forkserver_preload(
        [*modules, "vllm.v1.engine.core", "vllm_tracing.simulator.worker"]
    )


@contextlib.contextmanager
def serving(directory: Path, arguments: list[str], device: Mapping[str, str]) -> Iterator[str]:
    """Yields its URL. Its trace file is complete once the block has ended."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    directory.mkdir(parents=True)
    arguments = [simulator.MODEL, *simulator.SERVE_ARGS, f"--port={port}", *arguments]
    with tempfile.TemporaryDirectory(prefix="vt-", dir="/tmp") as runtime:
        env = {**device, "TRACE_VLLM_ENABLED": "true", "TRACE_VLLM_RUNTIME_DIR": runtime}
        env["TRACE_VLLM_FILE"] = str(directory / TRACES)
        process = _forks.Process(target=_serve, args=(arguments, env, directory / LOG))
        process.start()
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT
            while not _is_ready(url):
                if not process.is_alive() or time.monotonic() > deadline:
                    raise RuntimeError(f"vLLM did not start. See {directory / LOG}.")
                time.sleep(0.25)
            yield url
        finally:
            process.terminate()
            process.join(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _serve(arguments: list[str], env: Mapping[str, str], log: Path) -> None:
    from vllm.entrypoints.cli.main import main

    os.setsid()
    os.environ.update(env)
    with log.open("wb") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["vllm", "serve", *arguments]
    main()


def _is_ready(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=10):
        return True
    return False
