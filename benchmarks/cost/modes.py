"""Switches one live vLLM process between no tracing and each of the three tracers."""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import vllm_tracing
from benchmarks.cost import common
from vllm_tracing import simulator

OFF, OFF_AGAIN, BUILT_IN, DDTRACE = "off", "off again", "built-in", "ddtrace"
OURS, PAUSED = "ours", "ours, paused"
TRACERS = (BUILT_IN, DDTRACE, OURS)
COUNTED = (OFF, OURS, PAUSED, BUILT_IN, DDTRACE, OFF_AGAIN)
PROMPT, BATCH = 128, 256
WARM_STEPS = 300  # In an engine's first steps we also watch each admission.
# Any batch's prompts fit one step. vLLM's statistics stay on, as both peers need them.
ENGINE = {"max_num_seqs": 1024, "max_num_batched_tokens": 2**16, "num_gpu_blocks_override": 8192}
_QUIET_DDTRACE = {
    "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
    "DD_REMOTE_CONFIGURATION_ENABLED": "false",
    "DD_CRASHTRACKING_ENABLED": "false",
    "DD_TRACE_STARTUP_LOGS": "false",
    "DD_TRACE_STATS_COMPUTATION_ENABLED": "false",
}


def prepare(otlp: str, agent: str) -> None:
    """For an instant device. Call it before vLLM is imported."""
    os.environ.update(simulator.environment(step_ms=0, token_us=0), **_QUIET_DDTRACE)
    os.environ.update(
        VLLM_LOGGING_LEVEL="ERROR", OTEL_EXPORTER_OTLP_ENDPOINT=otlp, DD_TRACE_AGENT_URL=agent
    )
    sys.path += [str(simulator.PLUGIN_DIRECTORY), sys.argv[2]]
    vllm_tracing.patch()


class Switch:
    def __init__(self, output_processor: Any) -> None:
        """A core has no `output_processor`, and neither peer does anything there."""
        from vllm_tracing.probe.hooks.patching import patcher
        from vllm_tracing.probe.hooks.table import HOOKS
        from vllm_tracing.transport.sender import sender

        self._processor, self._patcher, self._hooks = output_processor, patcher, HOOKS
        self._sender, self._undo = sender, contextlib.ExitStack()
        self._flush: Any = None
        patcher.remove()
        if output_processor is not None:
            output_processor.tracing_enabled = False

    def to(self, mode: str) -> None:
        self._undo.close()
        self._flush, self._sender.paused = None, mode == PAUSED
        if mode in (OURS, PAUSED):
            self._patcher.install(self._hooks)
            self._undo.callback(self._patcher.remove)
            self._flush = self._sender.send
        elif mode == BUILT_IN and self._processor is not None:
            from opentelemetry import trace

            self._processor.tracing_enabled = True
            self._undo.callback(setattr, self._processor, "tracing_enabled", False)
            self._flush = trace.get_tracer_provider().force_flush
        elif mode == DDTRACE and self._processor is not None:
            from ddtrace.contrib.internal.vllm import patch
            from ddtrace.trace import tracer

            patch.patch()
            self._undo.callback(patch.unpatch)
            self._flush = tracer.flush

    def flush(self) -> None:
        """Finish the tracer's work in this process, so that it is counted."""
        if self._flush is not None:
            self._flush()


def compare(counts: Mapping[str, float], most: float) -> None:
    """Prints what each mode adds to a request, and ours as a share of the cheaper peer's."""
    added = {mode: count - counts[OFF] for mode, count in counts.items() if mode != OFF}
    print(f"{'vLLM itself':16} {counts[OFF] / 1e3:8,.0f}")
    for mode, count in added.items():
        print(f"{mode:16} {count / 1e3:+8,.0f}")
    ratio = added[OURS] / min(added[BUILT_IN], added[DDTRACE])
    common.target(f"at most {most} of the cheaper peer", f"{ratio:.2f}", ratio <= most)
