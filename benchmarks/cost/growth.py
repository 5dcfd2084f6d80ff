"""The export process's memory over 200,000 made-up requests, as fast as it takes them.

Its histories are full or allocated by the first checkpoint, as in the live soak.
"""

import os
import time
from pathlib import Path

import vllm_tracing
from benchmarks.cost import common
from benchmarks.cost.export import TOKENS, Traffic, own_status
from benchmarks.cost.sink import Sink
from vllm_tracing.schema import settings
from vllm_tracing.transport.sender import sender

ARRIVALS, CHECKPOINTS = 5, 20  # The first is requests a step.
STEPS_BETWEEN_FLUSHES = 250
FLAT_MB = 5


def _megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def main() -> None:
    common.heading("The export process's memory")
    flushes, sizes = common.rounds(8), []
    with Sink() as sink:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = sink.otlp
        os.environ[settings.SERVER_ID] = os.urandom(6).hex()
        os.environ[settings.RECORDER_SIZE.variable] = "1MB"  # So that it is full at once.
        sender.start()
        vllm_tracing.flush(20)
        pid, traffic = own_status()["export_pid"], Traffic()
        for _ in range(CHECKPOINTS):
            for _ in range(flushes):
                for _ in range(STEPS_BETWEEN_FLUSHES):
                    time.sleep(0.001)
                    traffic.step(ARRIVALS)
                common.require(vllm_tracing.flush(120), "the export process did not catch up")
            sizes.append(_megabytes(pid))
            print(f"{traffic.made:9,} requests {sizes[-1]:6.1f} MB", flush=True)
        for _ in range(TOKENS):
            traffic.step(0)
        vllm_tracing.flush(120)
        sink.expect("ours", traffic.made)
        sender.stop()
    growth = max(sizes) - sizes[0]
    common.target(f"under {FLAT_MB} MB more than at first", f"{growth:.1f} MB", growth < FLAT_MB)


if __name__ == "__main__":
    main()
