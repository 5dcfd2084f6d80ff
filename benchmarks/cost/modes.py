"""No tracing, and each of the three tracers.

Each mode has a process of its own, since a tracer can slow vLLM's own code for good, as by
spoiling the interpreter's caches. All are forked after vLLM's import, so that they start alike.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import vllm_tracing
from benchmarks.cost import common
from benchmarks.cost.sink import Sink
from vllm_tracing import simulator

OFF, OFF_AGAIN, BUILT_IN, DDTRACE = "off", "off again", "built-in", "ddtrace"
OURS, PAUSED = "ours", "ours, paused"
TRACERS = (OURS, BUILT_IN, DDTRACE)
ALL = (OFF, *TRACERS, OFF_AGAIN)
LENGTHS = (4, 128)  # Of the answers.
# Work that follows the clock is charged as if each step took this long.
STEP_SECONDS = 0.02
IDLE_SECONDS = 5
_NEVER = 10**15
_ENGINE_MODULES = (
    "vllm.v1.engine.llm_engine",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.model_executor.model_loader",
    "vllm.tool_parsers",
)
PROMPT, BATCH = 128, 256
WARM_STEPS = 300  # In an engine's first steps we also watch each admission.
# Any batch's prompts fit one step. vLLM's statistics stay on, as both peers need them.
_ENGINE = {"max_num_seqs": 1024, "max_num_batched_tokens": 2**16, "num_gpu_blocks_override": 8192}
_QUIET_DDTRACE = {
    "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
    "DD_REMOTE_CONFIGURATION_ENABLED": "false",
    "DD_CRASHTRACKING_ENABLED": "false",
    "DD_TRACE_STARTUP_LOGS": "false",
    "DD_TRACE_STATS_COMPUTATION_ENABLED": "false",
}


def prepare(sink: Sink, *modules: str) -> None:
    """Imports vLLM, for an instant device, in the process from which each mode's is forked."""
    os.environ.update(simulator.environment(step_ms=0, token_us=0), **_QUIET_DDTRACE)
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", DD_TRACE_AGENT_URL=sink.agent)
    sys.path += [str(simulator.PLUGIN_DIRECTORY), sys.argv[2]]
    for module in (*_ENGINE_MODULES, *modules):
        importlib.import_module(module)
    # vLLM searches a histogram's buckets for each token's latency. The search is longer on a
    # slower host, by up to 500 instructions a token, so every mode gets the same latency.
    histogram = importlib.import_module("prometheus_client").Histogram
    observe = histogram.observe
    histogram.observe = lambda self, amount: observe(self, STEP_SECONDS)


class Tracer:
    """Switches one mode on, for good. Make it before the engine."""

    def __init__(self, mode: str, sink: Sink) -> None:
        self.mode = mode
        self.engine_options: dict[str, Any] = dict(_ENGINE)
        if mode == OURS:
            os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = sink.otlp
            vllm_tracing.patch()
        elif mode == BUILT_IN:
            self.engine_options["otlp_traces_endpoint"] = sink.otlp
        elif mode == DDTRACE:
            importlib.import_module("ddtrace.contrib.internal.vllm.patch").patch()

    def flush(self) -> None:
        """Finish the tracer's work in this process, so that it is counted."""
        if self.mode == OURS:
            sys.modules["vllm_tracing.transport.sender"].sender.send()
        elif self.mode == BUILT_IN:
            sys.modules["opentelemetry.trace"].get_tracer_provider().force_flush()
        elif self.mode == DDTRACE:
            sys.modules["ddtrace.trace"].tracer.flush()

    def pause(self, is_paused: bool) -> None:
        sys.modules["vllm_tracing.transport.sender"].sender.paused = is_paused

    def stop(self) -> bool:
        """Returns whether all went well."""
        vllm_tracing.flush(60)
        vllm_tracing.unpatch()
        return not vllm_tracing.guard.failures


class Timers:
    """Holds back our work that follows the clock, as callgrind stretches the time.

    It is counted apart. Meanwhile our sender answers no probe, so the export process logs a freeze.
    """

    def __init__(self) -> None:
        from vllm_tracing.probe.hooks import loop_watch, renderer_threads
        from vllm_tracing.transport.link import Uplink

        self._running, listen = threading.Event(), Uplink.listen
        Uplink.listen = lambda link: self._running.wait() and listen(link)
        self._loop_watch, self._period = loop_watch, loop_watch.PERIOD
        # The loop would always seem to be blocked, and each of the renderer's jobs to be long.
        loop_watch.SHORTEST_BLOCK = renderer_threads.LONG_JOB = _NEVER
        self.run(False)

    def run(self, on: bool) -> None:
        self._loop_watch.loop_watch.stop()
        self._loop_watch.PERIOD = self._period if on else _NEVER
        (self._running.set if on else self._running.clear)()


def obey(controls: object, connection: Connection) -> None:
    """Calls the methods that the other end names."""
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = connection.recv()
            connection.send(getattr(controls, method)(*arguments))


def ask(connection: Connection, *call: Any) -> Any:
    connection.send(call)
    return connection.recv()


@contextlib.contextmanager
def forked(build: Callable[[], object]) -> Iterator[Callable[..., Any]]:
    """Builds an object in a process of its own. The result calls its methods, by name."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=lambda: obey(build(), theirs))
    process.start()
    theirs.close()
    try:
        yield functools.partial(ask, ours)
    finally:
        process.kill()
        process.join()


def compare(counts: Mapping[str, float], most: float) -> None:
    """Prints what each mode adds to a request, and ours as a share of the cheaper peer's."""
    added = {mode: count - counts[OFF] for mode, count in counts.items() if mode != OFF}
    print(f"{'vLLM itself':16} {counts[OFF] / 1e3:8,.0f}")
    for mode, count in added.items():
        print(f"{mode:16} {count / 1e3:+8,.0f}")
    ratio = added[OURS] / min(added[BUILT_IN], added[DDTRACE])
    common.target(f"at most {most} of the cheaper peer", f"{ratio:.2f}", ratio <= most)
