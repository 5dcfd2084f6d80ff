"""Whether the ITL that `explain` gives is that of `vllm bench serve` and of the device's log."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.blame import recording, server
from benchmarks.investigation.scenes import FULL
from benchmarks.investigation.scoring import explain
from vllm_tracing import simulator

MOST_ITL_ERROR = 0.05
BENCH_RESULT = "bench.json"


def record_bench(directory: Path, seed: int) -> None:
    with server.serving(directory, FULL, seed) as running:
        options = {
            "base-url": running.url,
            "model": simulator.MODEL,
            "dataset-name": "random",
            "random-input-len": 1500,
            "random-output-len": 120,
            "random-range-ratio": 0.8,
            "num-prompts": 200,
            "request-rate": 4,
            "seed": seed,
            "metric-percentiles": "50,90,99",
            "result-filename": directory.absolute() / BENCH_RESULT,
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve"]
        command += [f"--{name}={value}" for name, value in options.items()]
        # Without a platform, vLLM cannot even build the parser of its command line.
        environment = {**os.environ, **simulator.environment()}
        with (directory / "bench.log").open("wb") as log:
            subprocess.run(
                [*command, "--ignore-eos", "--save-result"],
                env=environment,
                stdout=log,
                stderr=log,
                check=True,
            )


def device_gaps(directory: Path) -> list[float]:
    """The times between two steps that each gave one request a token, in order of length."""
    last: dict[str, float] = {}
    gaps = []
    with (directory / recording.DEVICE_LOG).open() as log:
        for step in map(json.loads, log):
            gaps += [step["end"] - last[name] for name in step["answered"] if name in last]
            last |= dict.fromkeys(step["answered"], step["end"])
    return sorted(gaps)


def score_itl(directory: Path, spans: Path) -> list[str]:
    bench, missed = json.loads((directory / BENCH_RESULT).read_text()), []
    ours, gaps = explain(spans)["latency"]["token_gap"], device_gaps(directory)
    print("| ITL | `explain` | `vllm bench serve` | Off by | The device's log | Off by |")
    print("|---|--:|--:|--:|--:|--:|")
    for rank in (50, 90, 99):
        own = ours[f"p{rank}"] * 1000
        truths = bench[f"p{rank}_itl_ms"], gaps[len(gaps) * rank // 100] * 1000
        cells = "".join(f" {truth:.1f} ms | {own / truth - 1:+.1%} |" for truth in truths)
        print(f"| p{rank} | {own:.1f} ms |{cells}")
        if abs(own / truths[0] - 1) > MOST_ITL_ERROR:
            missed.append(f"ITL p{rank}")
    # vLLM merges the outputs that its API server could not send in time.
    print(f"\nTokens in a chunk: {bench['mean_itl_ms'] / bench['mean_tpot_ms']:.1f}")
    return missed
