"""What a client of `vllm serve` sees: three servers on 5 ms steps, loaded in turn."""

import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.cost import common
from benchmarks.cost.modes import OFF, OFF_AGAIN, OURS
from benchmarks.cost.sink import Sink
from tests.support.server import Server
from vllm_tracing import simulator

STREAMS, REQUESTS_EACH, TOKENS = 16, 3, 128


async def _stream(port: int, number: int, gaps: list[float]) -> None:
    """A bare client, which leaves the cores to the server."""
    prompt = [100 + number] * 128
    fields = {"model": simulator.MODEL, "prompt": prompt, "max_tokens": TOKENS, "stream": True}
    body = json.dumps(fields).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
    last = None
    while b"[DONE]" not in (data := await reader.read(65536)):
        common.require(bool(data) and b'"error"' not in data, f"a stream failed: {data!r}")
        if b"data: " in data:
            now = time.perf_counter()
            if last is not None:
                gaps.append(now - last)
            last = now
    if not data.endswith(b"0\r\n\r\n"):
        await reader.read(65536)
    writer.close()


async def _load(port: int) -> tuple[float, list[float]]:
    gaps: list[float] = []

    async def client(number: int) -> None:
        await asyncio.sleep(number * 0.04)  # Spread the arrivals over the steps.
        for _ in range(REQUESTS_EACH):
            await _stream(port, number, gaps)

    began = time.perf_counter()
    await asyncio.gather(*map(client, range(STREAMS)))
    return STREAMS * REQUESTS_EACH * TOKENS / (time.perf_counter() - began), sorted(gaps)


def main() -> None:
    rounds = common.rounds(18)
    common.heading(f"vllm serve, 5 ms steps, {STREAMS} streams of {TOKENS} tokens, {rounds} rounds")
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        sink = stack.enter_context(Sink())
        servers = {}
        for mode in (OFF, OFF_AGAIN, OURS):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            variables = {
                **simulator.environment(step_ms=5, token_us=0),
                "TRACE_VLLM_ENABLED": str(mode == OURS),
                "OTEL_EXPORTER_OTLP_ENDPOINT": sink.otlp,
                "OTEL_BSP_SCHEDULE_DELAY": "",
                "OTEL_METRIC_EXPORT_INTERVAL": "",
            }
            servers[mode] = stack.enter_context(Server(directory, env=variables))
            asyncio.run(_load(servers[mode].port))
        for turn in range(rounds):
            for mode in common.rotated(list(servers), turn):
                throughput, gaps = asyncio.run(_load(servers[mode].port))
                samples["throughput, tokens/s"][mode].append(throughput)
                samples["p99 gap, ms"][mode].append(gaps[int(len(gaps) * 0.99)] * 1e3)
        sink.expect(OURS, (rounds + 1) * STREAMS * REQUESTS_EACH)
    for name, by_mode in samples.items():
        base = statistics.median(by_mode[OFF])
        ours, margin = (value / base for value in common.paired(by_mode[OURS], by_mode[OFF]))
        offset, spread = (v / base for v in common.paired(by_mode[OFF_AGAIN], by_mode[OFF]))
        measured = f"off {base:.2f}, ours {ours:+.2%} ± {margin:.2%}"
        measured += f", off again {offset:+.2%} ± {spread:.2%}"
        within = abs(ours) <= max(0.01, abs(offset) + spread)
        common.target(f"{name} within 1% or the noise", measured, within)


if __name__ == "__main__":
    main()
