"""What the plugin adds to the start of a vLLM process, and that it does nothing when off."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time

from benchmarks.cost import common
from vllm_tracing import simulator

# The API process, the model-inspection subprocess and the core each load plugins, in turn.
PROCESSES = 3


def _measure_here() -> None:
    """With vLLM's modules loaded, so that attaching every hook falls inside the timing."""
    import vllm.entrypoints.llm
    import vllm.v1.core.sched.scheduler
    import vllm.v1.engine.async_llm

    for name in [name for name in sys.modules if name.startswith("vllm_tracing.")]:
        if not name.startswith("vllm_tracing.simulator"):
            del sys.modules[name]
    threads, began = threading.active_count(), time.perf_counter()
    from vllm_tracing.probe import activation

    activation.load_plugin()
    if sender := sys.modules.get("vllm_tracing.transport.sender"):
        sender.sender.start()
    seconds = time.perf_counter() - began
    schedule = vars(vllm.v1.core.sched.scheduler.Scheduler)["schedule"]
    patched = type(schedule).__module__.startswith("vllm_tracing.")
    print(json.dumps([seconds, patched, threading.active_count() - threads]))


def _child(enabled: str) -> tuple[float, bool, int]:
    variables = {**os.environ, **simulator.environment(), "TRACE_VLLM_ENABLED": enabled}
    variables |= {"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}
    command = [sys.executable, "-m", "benchmarks.cost.startup", "child"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    common.require(done.returncode == 0, done.stderr[-2000:])
    seconds, patched, threads = json.loads(done.stdout.splitlines()[-1])
    return seconds, patched, threads


def _launcher() -> float:
    began = time.perf_counter()
    subprocess.run(["vllm-tracing-run", "true"], check=True)
    return time.perf_counter() - began


def main() -> None:
    common.heading("Start-up")
    runs = [_child("true") for _ in range(3)]
    common.require(all(patched for _, patched, _ in runs), "the hooks did not attach")
    plugin = statistics.median(seconds for seconds, _, _ in runs)
    launcher = statistics.median(_launcher() for _ in range(9))
    total = launcher + PROCESSES * plugin
    measured = f"{total:.3f} s: the launcher {launcher:.3f} s, and {PROCESSES} x {plugin:.3f} s"
    common.target("under 0.2 s when on", measured, total < 0.2)
    seconds, patched, threads = _child("")
    measured = f"{seconds:.3f} s, patched: {patched}, threads started: {threads}"
    common.target("nothing patched when off", measured, not patched and not threads)


if __name__ == "__main__":
    _measure_here() if sys.argv[1] == "child" else main()
