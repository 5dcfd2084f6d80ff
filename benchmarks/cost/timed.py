"""The CPU time that each tracer adds to an offline request, as a check on the instruction counts.

Only short answers are timed. Beside a long one, every tracer but ddtrace is lost in the noise.
"""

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


def main() -> None:
    rounds = common.rounds(60)
    samples: dict[str, list[float]] = defaultdict(list)
    with Sink() as sink:
        batches = Batches(sink)
        batches.switch_to(modes.OURS)
        batches.generate(1, modes.WARM_STEPS)
        vllm_tracing.flush()
        ours = next(s for s in running_servers() if s["server"] == address.server_name())
        export_pid = ours["export_pid"]
        for turn in range(rounds):
            for mode in common.rotated((modes.OFF, modes.OFF_AGAIN, *modes.TRACERS), turn):
                batches.switch_to(mode)
                vllm_tracing.flush()
                gc.collect()
                exported = common.cpu_seconds(export_pid)
                # On few cores the export process would slow vLLM's, and be counted twice.
                os.kill(export_pid, signal.SIGSTOP)
                began = time.process_time()
                batches.generate(modes.BATCH, TOKENS)
                samples[mode].append((time.process_time() - began) / modes.BATCH * 1e6)
                os.kill(export_pid, signal.SIGCONT)
                if mode == modes.OURS:
                    vllm_tracing.flush()
                    exported = common.cpu_seconds(export_pid) - exported
                    samples["export"].append(exported / modes.BATCH * 1e6)
        common.heading(f"Offline, microseconds of CPU a request, {TOKENS} out, {rounds} rounds")
        print(f"{'vLLM itself':16} {statistics.median(samples[modes.OFF]):8.0f}")
        for mode in (modes.OFF_AGAIN, *modes.TRACERS):
            added, margin = common.paired(samples[mode], samples[modes.OFF])
            print(f"{mode:16} {added:+8.0f} ± {margin:.0f}")
        print(f"{'export process':16} {statistics.median(samples['export']):+8.0f}")
        batches.check_delivery()


if __name__ == "__main__":
    main()
