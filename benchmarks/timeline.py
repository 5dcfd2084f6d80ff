"""The timeline's size, and its gaps between tokens beside those of `vllm bench serve`.

    python -m benchmarks.timeline

A real server on the simulated device, with 1% sampling. Exits with 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import incidents
from tests.support.process import BIN
from tests.support.receiver import spans_in_file
from tests.support.server import Server
from vllm_tracing.analysis.figures import percentiles_of_counts
from vllm_tracing.analysis.model import gap_counts
from vllm_tracing.schema import names

PERCENTILES = (50, 90, 99)
MOST_BYTES, MOST_DIFFERENCE = 1000, 0.05
TRAFFIC = "--num-prompts 160 --request-rate 4 --random-input-len 800 --random-output-len 100"


def run(directory: Path) -> bool:
    file = directory / "traces.jsonl"
    env = {"TRACE_VLLM_FILE": file, "OTEL_TRACES_SAMPLER": "traceidratio"}
    env["OTEL_TRACES_SAMPLER_ARG"] = "0.01"
    with Server(directory, env=env, step_ms=40, token_us=60) as server:
        command = [BIN / "vllm", "bench", "serve", "--model", server.model, "--port", server.port]
        command += ["--dataset-name", "random", "--random-range-ratio", "0.8", *TRAFFIC.split()]
        command += ["--ignore-eos", "--metric-percentiles", ",".join(map(str, PERCENTILES))]
        command += ["--save-result", "--result-filename", directory / "bench.json"]
        subprocess.run(list(map(str, command)), env=server.environment(), check=True)
        server.stop()
        server.wait_until_gone()
    bench = json.loads((directory / "bench.json").read_text())
    seconds = incidents.seconds_of(spans_in_file(file))
    marks = [f'"{name}"'.encode() for name in (names.TIMELINE_SPAN, names.STEP_MODEL_SPAN)]
    lines = file.read_bytes().splitlines(keepends=True)
    size = sum(len(line) for line in lines if any(mark in line for mark in marks)) / len(seconds)
    print(f"{size:.0f} bytes a second, over {len(seconds)} s")
    gaps, met = gap_counts(seconds.values()), size < MOST_BYTES
    found = percentiles_of_counts(gaps)
    for percentile in PERCENTILES:
        ours = getattr(found, f"p{percentile}", 0) * 1000
        theirs = bench[f"p{percentile}_itl_ms"]
        print(f"p{percentile}: {ours:.1f} ms, vllm bench serve {theirs:.1f} ms")
        met &= abs(ours / theirs - 1) <= MOST_DIFFERENCE
    return met


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run(Path(folder)))
