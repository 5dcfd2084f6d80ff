"""The CPU time that each tracer adds to an offline request, as a check on the instruction counts.

Only short answers are timed. Beside a long one, every tracer but ddtrace is lost in the noise.
"""

import contextlib
import functools
import gc
import os
import signal
import statistics
import time
from collections import defaultdict

import vllm_tracing
from benchmarks.cost import common, modes
from benchmarks.cost.batch import Batches
from benchmarks.cost.sink import Sink
from vllm_tracing.transport import address
from vllm_tracing.transport.query import running_servers

TOKENS = 4


class TimedBatches(Batches):
    def microseconds(self) -> float:
        gc.collect()
        began = time.process_time()
        self.generate(modes.BATCH, TOKENS)
        return (time.process_time() - began) / modes.BATCH * 1e6

    def export_pid(self) -> int:
        """Once that process has done its work."""
        vllm_tracing.flush()
        ours = next(s for s in running_servers() if s["server"] == address.server_name())
        return ours["export_pid"]


def main() -> None:
    rounds = common.rounds(60)
    samples: dict[str, list[float]] = defaultdict(list)
    with Sink() as sink, contextlib.ExitStack() as stack:
        modes.prepare(sink, "vllm.entrypoints.llm")
        batches = {
            mode: stack.enter_context(modes.forked(functools.partial(TimedBatches, mode, sink)))
            for mode in modes.ALL
        }
        for turn in range(rounds):
            for mode in common.rotated(modes.ALL, turn):
                # On few cores the export process would slow vLLM's, and be counted twice.
                os.kill(export_pid := batches[modes.OURS]("export_pid"), signal.SIGSTOP)
                samples[mode].append(batches[mode]("microseconds"))
                os.kill(export_pid, signal.SIGCONT)
        for each in batches.values():
            each("check_delivery")
    common.heading(f"Offline, microseconds of CPU a request, {TOKENS} out, {rounds} rounds")
    print(f"{'vLLM itself':16} {statistics.median(samples[modes.OFF]):8.0f}")
    for mode in modes.ALL[1:]:
        added, margin = common.paired(samples[mode], samples[modes.OFF])
        print(f"{mode:16} {added:+8.0f} ± {margin:.0f}")


if __name__ == "__main__":
    main()
