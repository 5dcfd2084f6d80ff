"""The traced `vllm serve` of a run, whose records are saved."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.blame import recording, tee
from vllm_tracing import simulator

ROOT = Path(__file__).resolve().parents[2]
TENANT_HEADER = "x-tenant"
MAX_MODEL_LEN = 32768
START_TIMEOUT = 600


class Server(NamedTuple):
    url: str
    core_pid: int


def serving(
    directory: Path, setup: recording.Setup, seed: int
) -> contextlib.AbstractContextManager[Server]:
    log = str(directory / recording.DEVICE_LOG)
    variables = simulator.environment(log=log, base=_own_variables())
    variables |= simulator.device(**msgspec.structs.asdict(setup.device(seed)))
    # A forked core starts sooner, and inherits the tee.
    variables["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    return started(directory, _arguments(setup), variables)


@contextlib.contextmanager
def started(directory: Path, arguments: list[str], variables: dict[str, str]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = directory / recording.SERVER_LOG
    with tempfile.TemporaryDirectory(prefix="vt-", dir="/tmp") as runtime, log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", tee.__name__, "serve", *arguments, f"--port={port}"],
            env={**_own_variables(), **variables, **_tracing(directory, runtime)},
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            url = f"http://127.0.0.1:{port}"
            _wait_until_ready(process, url, log)
            yield Server(url, _core_of(process.pid))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _arguments(setup: recording.Setup) -> list[str]:
    overrides = {"max_position_embeddings": MAX_MODEL_LEN}
    overrides |= simulator.EXPERTS if setup.ranks > 1 else {}
    ngram = {"method": "ngram", "num_speculative_tokens": setup.drafts, "prompt_lookup_max": 4}
    return [
        simulator.MODEL,
        *simulator.SERVE_ARGS,
        f"--served-model-name={simulator.MODEL}",  # Offline, vLLM would take its directory's.
        f"--max-model-len={MAX_MODEL_LEN}",
        f"--hf-overrides={json.dumps(overrides)}",
        f"--max-num-seqs={setup.slots}",
        f"--max-num-batched-tokens={setup.token_budget}",
        f"--num-gpu-blocks-override={setup.kv_tokens // recording.BLOCK_SIZE}",
        f"--pipeline-parallel-size={setup.stages}",
        *([f"--data-parallel-size={setup.ranks}", "--api-server-count=1"] * (setup.ranks > 1)),
        f"--scheduling-policy={'priority' if setup.priorities else 'fcfs'}",
        *([] if setup.overlapped else ["--no-async-scheduling"]),
        *([f"--speculative-config={json.dumps(ngram)}"] if setup.drafts else []),
        "--disable-uvicorn-access-log",
    ]


def _own_variables() -> dict[str, str]:
    """The user's own collector, sampler and trace file have no part in this."""
    foreign = ("OTEL_", "TRACE_VLLM_", "VLLM_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)}


def _tracing(directory: Path, runtime: str) -> dict[str, str]:
    return {
        tee.FILE: str(directory.absolute() / recording.RECORDS),
        "TRACE_VLLM_ENABLED": "true",
        "TRACE_VLLM_FILE": str(directory.absolute() / recording.SPANS),
        "TRACE_VLLM_TENANT": f"header:{TENANT_HEADER}",
        "TRACE_VLLM_RUNTIME_DIR": runtime,
    }


def _wait_until_ready(process: subprocess.Popen[bytes], url: str, log: Path) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=10):
            return
        time.sleep(0.25)
    raise RuntimeError(f"vLLM did not start. See {log}.")


def _core_of(server_pid: int) -> int:
    import psutil  # vLLM depends on it.

    core, *_ = (p for p in psutil.Process(server_pid).children() if "EngineCor" in p.name())
    return core.pid
