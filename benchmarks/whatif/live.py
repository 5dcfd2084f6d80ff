"""Makes the runs: a traced `vllm serve` in real time, and a client that notes its own times.

vLLM is imported once, and each server is a fork of this process.
"""

import asyncio
import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.whatif import cases
from vllm_tracing import simulator

TRACES, CLIENT_LOG, DEVICE_LOG = "traces.jsonl", "client.json", "device.jsonl"
_REAL_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def _words_of(flags: dict[str, Any]) -> list[str]:
    spelled = {"True": "--{0}", "False": "--no-{0}"}
    return [spelled.get(str(v), "--{0}={1}").format(name, v) for name, v in flags.items()]


def import_vllm(*, real: bool) -> None:
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACE_VLLM_"))]:
        del os.environ[name]
    if real:
        os.environ.update(_REAL_CPU)
    else:
        os.environ.update(simulator.environment())
        sys.path.append(str(simulator.PLUGIN_DIRECTORY))
    for module in ("entrypoints.cli.main", "entrypoints.cli.serve", "v1.engine.core"):
        importlib.import_module(f"vllm.{module}")


def record(suite: cases.Suite, names: Sequence[str], directory: Path, seed: int) -> None:
    def serving_run(name: str) -> contextlib.AbstractContextManager[tuple[str, Any]]:
        flags = suite.flags_of(name) | ({"dtype": "float32"} if suite is cases.REAL else {})
        device = {**cases.DEVICE, "seed": list(suite.runs).index(name)}
        return serving(directory / name, flags, device)

    import_vllm(real=suite is cases.REAL)
    for first in range(0, len(names), suite.at_a_time):
        with contextlib.ExitStack() as stack:
            servers = {
                name: stack.enter_context(serving_run(name))
                for name in names[first : first + suite.at_a_time]
            }
            print("Running", ", ".join(servers), flush=True)
            logs = asyncio.run(_play_all(suite, servers, seed))
        for name, log in zip(servers, logs, strict=True):
            (directory / name / CLIENT_LOG).write_text(json.dumps(log))


@contextlib.contextmanager
def serving(
    directory: Path, flags: dict[str, Any], device: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Gives the server's URL and its process at once. Call `import_vllm` first."""
    directory.mkdir(parents=True, exist_ok=True)
    for stale in (TRACES, CLIENT_LOG, DEVICE_LOG):
        (directory / stale).unlink(missing_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [*simulator.SERVE_ARGS, f"--port={port}", "--disable-uvicorn-access-log"]
    words += _words_of(flags)
    with tempfile.TemporaryDirectory(prefix="vt-", dir="/tmp") as runtime:
        variables = {
            **simulator.device(**device),
            simulator.LOG: str(directory.absolute() / DEVICE_LOG),
            "TRACE_VLLM_ENABLED": "true",
            "TRACE_VLLM_FILE": str(directory.absolute() / TRACES),
            "OTEL_TRACES_SAMPLER": "traceidratio",  # As a fleet would run it.
            "OTEL_TRACES_SAMPLER_ARG": "0.05",
            "TRACE_VLLM_TENANT": "header:x-tenant",
            "TRACE_VLLM_RUNTIME_DIR": runtime,
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        }
        process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(words, variables, directory / "server.log")
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()
            process.join(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _serve(words: list[str], variables: dict[str, str], log: Path) -> None:
    from vllm.entrypoints.cli.main import main

    os.setsid()
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(variables)
    sys.argv = ["vllm", "serve", simulator.MODEL, *words]
    main()


@contextlib.asynccontextmanager
async def connected(servers: dict[str, tuple[str, Any]]) -> AsyncIterator[Any]:
    """An HTTP session, once every server answers."""
    import aiohttp  # vLLM depends on it.

    deadline = time.time() + 240
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        for name, (url, process) in servers.items():
            while True:
                if not process.is_alive() or time.time() > deadline:
                    raise RuntimeError(f"The server of {name} did not start. See its server.log.")
                with contextlib.suppress(aiohttp.ClientError):
                    async with http.get(f"{url}/health"):
                        break
                await asyncio.sleep(0.5)
            # A server's first request loads code, which is no part of what is predicted.
            await _send(http, url, cases.Sent("warm", 0, "warm", [7] * 8, 4, None), time.time())
        yield http


async def _play_all(suite: cases.Suite, servers: dict[str, tuple[str, Any]], seed: int) -> Any:
    async with connected(servers) as http:
        plans = {name: cases.traffic(suite, suite.runs[name], seed) for name in servers}
        # The servers get the same bursts, so they start apart.
        starts = {name: time.time() + 1.3 * index for index, name in enumerate(servers)}
        return await asyncio.gather(
            *(
                asyncio.gather(*(_send(http, url, each, starts[name]) for each in plans[name]))
                for name, (url, _) in servers.items()
            )
        )


async def _send(http: Any, url: str, request: cases.Sent, start: float) -> dict[str, Any]:
    async def post() -> None:
        headers = {"X-Request-Id": request.name, "x-tenant": request.tenant}
        body = {"prompt": request.prompt, "max_tokens": request.output_tokens, "ignore_eos": True}
        async with http.post(f"{url}/v1/completions", json=body, headers=headers) as response:
            if response.status != 200:
                raise RuntimeError(f"{request.name}: {await response.text()}")
            await response.read()

    await asyncio.sleep(start + request.time - time.time())
    sent, ended = time.time(), None
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(post(), request.hang_up_after)
        ended = time.time()
    return {"name": request.name, "tenant": request.tenant, "sent": sent, "ended": ended}
