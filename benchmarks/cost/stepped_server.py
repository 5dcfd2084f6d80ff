"""`vllm serve` under callgrind, which takes a step only when `served.py` says so.

Left alone it would form other batches in each run, and merge chunks whenever it fell behind.
"""

import asyncio
import sys
import threading
import time
from multiprocessing.connection import Client
from typing import Any

import vllm_tracing
from benchmarks.cost import callgrind, modes
from vllm_tracing import simulator

_NEVER = 10**15
_SOCKETS, _PORT, _OTLP, _AGENT = sys.argv[3:7]


class Controls:
    """Its methods are called over a socket. There is one in each of the two processes."""

    def __init__(self, name: str, engine: Any) -> None:
        from vllm_tracing.probe.hooks import loop_watch
        from vllm_tracing.transport.link import Link

        self._timers_run, listen = threading.Event(), Link.listen
        Link.listen = lambda link: self._timers_run.wait() and listen(link)
        self._engine, self._loop_watch, self._period = engine, loop_watch, loop_watch.PERIOD
        self._switch = modes.Switch(getattr(engine, "output_processor", None))
        self._counter = callgrind.Counter()
        self.start, self.zero, self.switch_to = (
            self._counter.start,
            self._counter.zero,
            self._switch.to,
        )
        self.permits = threading.Semaphore(0)
        self.step = self.permits.release
        # Callgrind makes everything so slow that the loop would always seem to be blocked.
        loop_watch.SHORTEST_BLOCK = _NEVER
        self.run_timers(False)
        threading.Thread(target=self._obey, args=(name,), daemon=True).start()

    def _obey(self, name: str) -> None:
        with Client(f"{_SOCKETS}/{name}") as connection:
            while True:
                try:
                    method, *arguments = connection.recv()
                except EOFError:
                    return
                connection.send(getattr(self, method)(*arguments))

    def run_timers(self, on: bool) -> None:
        """Work that follows the clock is counted apart, as callgrind stretches the time.

        Meanwhile our sender answers no probe, so the export process logs a freeze.
        """
        self._loop_watch.loop_watch.stop()
        self._loop_watch.PERIOD = self._period if on else _NEVER
        (self._timers_run.set if on else self._timers_run.clear)()

    def wait_for_requests(self, count: int) -> None:
        core = self._engine
        while len(core.scheduler.requests) + core.input_queue.qsize() < count:
            time.sleep(0.25)

    def read(self) -> int:
        self._switch.flush()
        return self._counter.read()

    def stop_tracing(self) -> bool:
        """Returns whether all went well."""
        self._switch.to(modes.OFF)
        vllm_tracing.flush(60)
        vllm_tracing.unpatch()
        return not vllm_tracing.guard.failures


def _take_control() -> None:
    from uvicorn import Server
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCoreProc

    build, run, take_in = (
        AsyncLLM.from_vllm_config,
        EngineCoreProc.run_busy_loop,
        EngineCoreProc._process_input_queue,
    )

    def built(*args: Any, **kwargs: Any) -> Any:
        Controls("api", engine := build(*args, **kwargs))
        return engine

    def running(core: Any) -> None:
        core.controls = Controls("core", core)
        run(core)

    def taking_in(core: Any) -> None:
        take_in(core)
        if core.scheduler.has_unfinished_requests():
            core.controls.permits.acquire()
            take_in(core)

    async def on_tick(server: Any, _: int) -> bool:
        await asyncio.sleep(10)  # Ten ticks a second would be noise, as runs differ in length.
        return server.should_exit

    Server.on_tick, AsyncLLM.from_vllm_config = on_tick, built
    EngineCoreProc.run_busy_loop, EngineCoreProc._process_input_queue = running, taking_in


def main() -> None:
    modes.prepare(_OTLP, _AGENT)
    from vllm.entrypoints.cli.main import main

    _take_control()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in modes.ENGINE.items()]
    flags += [f"--port={_PORT}", f"--otlp-traces-endpoint={_OTLP}", "--uvicorn-log-level=error"]
    flags += ["--no-enable-prefix-caching", "--no-async-scheduling", "--disable-uvicorn-access-log"]
    sys.argv = ["vllm", "serve", simulator.MODEL, *simulator.SERVE_ARGS, *flags]
    main()


if __name__ == "__main__":
    main()
