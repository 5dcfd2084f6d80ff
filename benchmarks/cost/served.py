"""Instructions that each tracer adds to a streamed chat, in the API process and the core."""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection, Listener
from typing import Any

from benchmarks.cost import callgrind, common, modes
from benchmarks.cost.sink import Sink
from tests.support.server import free_port
from vllm_tracing import simulator

STREAMS = 64
# Work that follows the clock is charged as if each step took this long.
STEP_SECONDS = 0.02
_IDLE_SECONDS = 5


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
        self._port, self._api, self._core = port, api, core
        self._mode, self.sent = modes.OFF, Counter[str]()

    def both(self, *call: Any) -> list[Any]:
        for connection in (self._api, self._core):
            connection.send(call)
        return [self._api.recv(), self._core.recv()]

    def _in_core(self, *call: Any) -> None:
        self._core.send(call)
        self._core.recv()

    def switch_to(self, mode: str) -> None:
        self._mode = mode
        self.both("switch_to", mode)
        self.chat(8, 4)  # Switching modes empties Python's method caches.

    def chat(self, count: int, tokens: int, wait: float = 0) -> list[float]:
        """Each process's instructions for each request. `wait` holds back the first step."""
        self.both("zero")
        streams = [Stream(self._port, tokens) for _ in range(count)]
        self._in_core("wait_for_requests", count)
        time.sleep(wait)
        for _ in range(tokens):
            self._in_core("step")
            for stream in streams:
                stream.read_token()
        for stream in streams:
            stream.finish()
        time.sleep(1)  # The handlers end after their last bytes.
        self.sent[self._mode] += count
        return [instructions / count for instructions in self.both("read")]

    def idle_rate(self) -> float:
        """Instructions a second while a request is open and nothing happens."""
        short, long = (sum(self.chat(1, 1, wait)) for wait in (1, 1 + _IDLE_SECONDS))
        return (long - short) / _IDLE_SECONDS


@contextlib.contextmanager
def _serving(sink: Sink) -> Iterator[SteppedServer]:
    port = free_port()
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # So that the core is under callgrind too.
    with contextlib.ExitStack() as stack:
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        api, core = (stack.enter_context(Listener(f"{sockets}/{n}")) for n in ("api", "core"))
        arguments = *sys.argv[1:3], sockets, str(port), sink.otlp, sink.agent
        process = stack.enter_context(
            callgrind.running(f"{__package__}.stepped_server", *arguments)
        )
        while True:
            common.require(process.poll() is None, "the server did not start")
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(1)
        yield SteppedServer(port, api.accept(), core.accept())


def main() -> None:
    streams, by_process = common.rounds(STREAMS), {}
    with Sink() as sink, _serving(sink) as server:
        for mode in modes.TRACERS:
            server.switch_to(mode)
            server.chat(1, modes.WARM_STEPS if mode == modes.OURS else 4)
            server.chat(streams, 4)
        server.both("start")
        for tokens in (4, 128):
            by_process[tokens] = {}
            for mode in modes.COUNTED:
                server.switch_to(mode)
                by_process[tokens][mode] = server.chat(streams, tokens)
        server.both("run_timers", True)
        idle = {}
        for mode in (modes.OURS, modes.PAUSED):
            server.switch_to(mode)
            idle[mode] = server.idle_rate()
        common.require(all(server.both("stop_tracing")), "the error guard fired")
        server.switch_to(modes.OFF)
        untraced = server.idle_rate()
        for mode in modes.TRACERS:
            sink.expect(mode, server.sent[mode])
    common.heading("Our timers and threads, thousands of instructions a second")
    for mode, rate in idle.items():
        print(f"{mode:16} {(rate - untraced) / 1e3:+8,.0f}")
    for tokens, counts in by_process.items():
        common.heading(f"Served, thousands of instructions a request, {tokens} tokens out")
        by_mode = {mode: sum(both) for mode, both in counts.items()}
        for mode, rate in idle.items():
            by_mode[mode] += (rate - untraced) * tokens * STEP_SECONDS / streams
        modes.compare(by_mode, most=0.5)
        api, core = (counts[modes.OURS][n] - counts[modes.OFF][n] for n in (0, 1))
        print(f"Ours without timers: API process {api / 1e3:+,.0f}, core {core / 1e3:+,.0f}")
    share = by_mode[modes.OURS] / by_mode[modes.OFF] - 1
    common.target("under 2% of vLLM's own", f"{share:.2%}", share < 0.02)


if __name__ == "__main__":
    main()
