"""Makes the runs: a traced `vllm serve` in real time, and a client that notes its own times."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.serving import TENANT_HEADER, Server, serving
from benchmarks.whatif import cases
from vllm_tracing import simulator

CLIENT_LOG = "client.json"
_AS_IN_A_FLEET = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.05"}


def sampled_server(
    directory: Path, flags: dict[str, Any], device: dict[str, Any], *, real: bool
) -> contextlib.AbstractContextManager[Server]:
    spelled = {"True": "--{0}", "False": "--no-{0}"}
    words = [spelled.get(str(v), "--{0}={1}").format(name, v) for name, v in flags.items()]
    return serving(directory, words, simulator.device(**device) | _AS_IN_A_FLEET, real=real)


def record(suite: cases.Suite, names: Sequence[str], directory: Path, seed: int) -> None:
    def serving_run(name: str) -> contextlib.AbstractContextManager[Server]:
        flags = suite.flags_of(name) | ({"dtype": "float32"} if suite is cases.REAL else {})
        device = {**cases.DEVICE, "seed": list(suite.runs).index(name)}
        return sampled_server(directory / name, flags, device, real=suite is cases.REAL)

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


@contextlib.asynccontextmanager
async def connected(servers: Iterable[Server]) -> AsyncIterator[Any]:
    """An HTTP session, once every server answers."""
    import aiohttp  # vLLM depends on it.

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        for url in [server.ready().url for server in servers]:
            # A server's first request loads code, which is no part of what is predicted.
            await _send(http, url, cases.Sent("warm", 0, "warm", [7] * 8, 4, None), time.time())
        yield http


async def _play_all(suite: cases.Suite, servers: dict[str, Server], seed: int) -> Any:
    async with connected(servers.values()) as http:
        plans = {name: cases.traffic(suite, suite.runs[name], seed) for name in servers}
        # The servers get the same bursts, so they start apart.
        starts = {name: time.time() + 1.3 * index for index, name in enumerate(servers)}
        return await asyncio.gather(
            *(
                asyncio.gather(*(_send(http, url, each, starts[name]) for each in plans[name]))
                for name, (url, *_) in servers.items()
            )
        )


async def _send(http: Any, url: str, request: cases.Sent, start: float) -> dict[str, Any]:
    async def post() -> None:
        headers = {"X-Request-Id": request.name, TENANT_HEADER: request.tenant}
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
