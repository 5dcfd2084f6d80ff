"""`vllm serve` under callgrind, which takes a step only when `served.py` says so.

Left alone it would form other batches in each run, and merge chunks whenever it fell behind.
"""

import asyncio
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.cost import callgrind, modes
from benchmarks.cost.sink import Sink
from vllm_tracing import simulator


class Controls:
    """Its methods are called over a pipe. There is one in each of the two processes."""

    web_server: Any = None

    def __init__(self, tracer: modes.Tracer, engine: Any, connection: Connection) -> None:
        self._tracer, self._engine, self._counter = tracer, engine, callgrind.Counter()
        self.start, self.zero = self._counter.start, self._counter.zero
        self.pause, self.stop = tracer.pause, tracer.stop
        self.run_timers = modes.Timers().run if tracer.mode == modes.OURS else bool
        self.permits = threading.Semaphore(0)
        self.step = self.permits.release
        threading.Thread(target=modes.obey, args=(self, connection), daemon=True).start()

    def wait_for_requests(self, count: int) -> None:
        core = self._engine
        while len(core.scheduler.requests) + core.input_queue.qsize() < count:
            time.sleep(0.25)

    def wait_for_handlers(self) -> None:
        """They end after their last bytes, and on a busy host long after."""
        time.sleep(1)
        while self.web_server.server_state.tasks:
            time.sleep(1)

    def read(self) -> int:
        if hasattr(self._engine, "output_processor") or self._tracer.mode == modes.OURS:
            self._tracer.flush()  # Neither peer does anything in the core.
        return self._counter.read()


def _take_control(tracer: modes.Tracer, to_api: Connection, to_core: Connection) -> None:
    from uvicorn import Server
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCoreProc

    build, run, take_in = (
        AsyncLLM.from_vllm_config,
        EngineCoreProc.run_busy_loop,
        EngineCoreProc._process_input_queue,
    )

    permits = None

    def built(*args: Any, **kwargs: Any) -> Any:
        Controls(tracer, engine := build(*args, **kwargs), to_api)
        return engine

    def running(core: Any) -> None:
        nonlocal permits
        permits = Controls(tracer, core, to_core).permits
        run(core)

    def taking_in(core: Any) -> None:
        take_in(core)
        if core.scheduler.has_unfinished_requests():
            permits.acquire()
            take_in(core)

    async def on_tick(server: Any, _: int) -> bool:
        Controls.web_server = server
        await asyncio.sleep(10)  # Ten ticks a second would be noise, as runs differ in length.
        return server.should_exit

    Server.on_tick, AsyncLLM.from_vllm_config = on_tick, built
    EngineCoreProc.run_busy_loop, EngineCoreProc._process_input_queue = running, taking_in


def serve(mode: str, sink: Sink, port: int, api: Connection, core: Connection) -> None:
    from vllm.entrypoints.cli.main import main

    tracer = modes.Tracer(mode, sink)
    _take_control(tracer, api, core)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in tracer.engine_options.items()]
    flags += [f"--port={port}", "--uvicorn-log-level=error", "--disable-uvicorn-access-log"]
    flags += ["--no-enable-prefix-caching", "--no-async-scheduling"]
    sys.argv = ["vllm", "serve", simulator.MODEL, *simulator.SERVE_ARGS, *flags]
    main()
