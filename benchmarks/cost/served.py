"""Instructions that each tracer adds to a streamed chat, in the API process and the core."""

import contextlib
import json
import multiprocessing
import os
import socket
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.cost import callgrind, common, modes, stepped_server
from benchmarks.cost.sink import Sink
from tests.support.server import free_port
from vllm_tracing import simulator

STREAMS = 64
_MOST = {4: 0.6, 128: 0.5}


class Stream:
    def __init__(self, port: int, tokens: int) -> None:
        messages = [{"role": "user", "content": "one " * (modes.PROMPT - 32)}]
        fields = {"model": simulator.MODEL, "messages": messages, "stream": True}
        body = json.dumps({**fields, "max_tokens": tokens}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n"
        head += b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=600)
        self._socket.sendall(head + body)
        self._lines = self._socket.makefile("rb")
        status = self._lines.readline()
        common.require(b" 200 " in status, f"a request failed: {status!r}")

    def read_token(self) -> None:
        while b'"content":"' not in (line := self._lines.readline()) or b'"role"' in line:
            common.require(bool(line) and b"[DONE]" not in line, "a stream ended early")

    def finish(self) -> None:
        while self._lines.readline() not in (b"0\r\n", b""):
            pass
        self._lines.close()
        self._socket.close()


class SteppedServer:
    def __init__(self, port: int, api: Connection, core: Connection) -> None:
        self._port, self._api, self._core, self.sent = port, api, core, 0

    def both(self, *call: Any) -> list[Any]:
        return [modes.ask(connection, *call) for connection in (self._api, self._core)]

    def chat(self, count: int, tokens: int, wait: float = 0) -> list[float]:
        """Each process's instructions for each request. `wait` holds back the first step."""
        self.both("zero")
        streams = [Stream(self._port, tokens) for _ in range(count)]
        modes.ask(self._core, "wait_for_requests", count)
        time.sleep(wait)
        for _ in range(tokens):
            modes.ask(self._core, "step")
            for stream in streams:
                stream.read_token()
        for stream in streams:
            stream.finish()
        modes.ask(self._api, "wait_for_handlers")
        self.sent += count
        return [instructions / count for instructions in self.both("read")]

    def idle_rate(self) -> float:
        """Instructions a second while a request is open and nothing happens."""
        self.chat(1, 1)  # What was held back meanwhile comes first.
        short, long = (sum(self.chat(1, 1, wait)) for wait in (1, 1 + modes.IDLE_SECONDS))
        return (long - short) / modes.IDLE_SECONDS


@contextlib.contextmanager
def _serving(mode: str, sink: Sink) -> Iterator[SteppedServer]:
    port = free_port()
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # So that the core is under callgrind too.
    (api, to_api), (core, to_core) = multiprocessing.Pipe(), multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=stepped_server.serve, args=(mode, sink, port, to_api, to_core)
    )
    process.start()
    try:
        while True:
            common.require(process.is_alive(), "the server did not start")
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(1)
        yield SteppedServer(port, api, core)
    finally:
        process.terminate()
        process.join()


class Counts(NamedTuple):
    by_length: dict[int, list[float]]  # For each request, in the API process and in the core.
    idle_rate: float


def _count(mode: str, sink: Sink, streams: int) -> dict[str, Counts]:
    def measure() -> Counts:
        server.both("run_timers", False)
        by_length = {tokens: server.chat(streams, tokens) for tokens in modes.LENGTHS}
        server.both("run_timers", True)
        return Counts(by_length, server.idle_rate() if mode in (modes.OFF, modes.OURS) else 0)

    with _serving(mode, sink) as server:
        server.chat(1, modes.WARM_STEPS)
        server.chat(streams, 4)
        server.both("start")
        server.chat(8, 4)  # The collection before counting empties Python's free lists.
        counts, traced = {mode: measure()}, server.sent
        if mode == modes.OURS:
            server.both("pause", True)
            counts[modes.PAUSED] = measure()
        common.require(all(server.both("stop")), "the error guard fired")
        if mode in modes.TRACERS:
            sink.expect(mode, traced)
    return counts


def main() -> None:
    callgrind.enter()
    streams, counts = common.rounds(STREAMS), {}
    with Sink() as sink:
        modes.prepare(sink, "vllm.entrypoints.cli.serve")
        for mode in modes.ALL:
            counts |= _count(mode, sink, streams)
    off, ours = counts[modes.OFF], counts[modes.OURS]
    timers = {mode: counts[mode].idle_rate - off.idle_rate for mode in (modes.OURS, modes.PAUSED)}
    common.heading("Our timers and threads, thousands of instructions a second")
    for mode, rate in timers.items():
        print(f"{mode:16} {rate / 1e3:+8,.0f}")
    for tokens, most in _MOST.items():
        common.heading(f"Served, thousands of instructions a request, {tokens} tokens out")
        by_mode = {mode: sum(each.by_length[tokens]) for mode, each in counts.items()}
        for mode, rate in timers.items():
            by_mode[mode] += rate * tokens * modes.STEP_SECONDS / streams
        modes.compare(by_mode, most)
        api, core = (ours.by_length[tokens][n] - off.by_length[tokens][n] for n in (0, 1))
        print(f"Ours without timers: API process {api / 1e3:+,.0f}, core {core / 1e3:+,.0f}")
    share = by_mode[modes.OURS] / by_mode[modes.OFF] - 1
    common.target("under 2% of vLLM's own", f"{share:.2%}", share < 0.02)


if __name__ == "__main__":
    main()
