"""The export process's CPU time for a request, beside that of another checkout.

    python -m benchmarks.cost.export_against CHECKOUT

Both run on this Python, each fed by its own `export` benchmark, since the records may differ.
They run at the same time and on the same core, so that a busy host slows both alike.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cost import common

HERE = Path(__file__).resolve().parents[2]


def microseconds(checkout: Path, rate: int, seconds: int) -> float:
    script = f"from benchmarks.cost import export; export._run({rate}, {seconds})"
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "TRACE_VLLM_"))}
    variables["PYTHONPATH"] = str(checkout)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=checkout, env=variables, capture_output=True, text=True
    )
    if done.returncode or not (found := re.search(r"(\d+) us each", done.stdout)):
        sys.exit(f"error: the benchmark of {checkout} failed:\n{done.stdout}{done.stderr}")
    return float(found[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="such as a git worktree of an earlier release")
    parser.add_argument("--rate", type=int, default=1000, help="requests a second")
    parser.add_argument("--seconds", type=int, default=10, help="of each run")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    checkouts = HERE, options.checkout.resolve()
    common.require((options.checkout / "benchmarks/cost/export.py").is_file(), "not a checkout")
    ratios = []
    for _ in range(options.rounds):
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(microseconds, c, options.rate, options.seconds) for c in checkouts]
        ours, theirs = (run.result() for run in runs)
        ratios.append(ours / theirs)
        print(f"{ours:.0f} us against {theirs:.0f}: {ratios[-1]:.2f}", flush=True)
    print(f"The median ratio is {statistics.median(ratios):.2f}.")


if __name__ == "__main__":
    main()
