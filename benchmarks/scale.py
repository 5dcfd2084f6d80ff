#!/usr/bin/env python3
"""Offline batches of up to 200,000 prompts on a live engine with an instant simulated device.

plain    one `generate`: a whole trace for each prompt, the export process's memory, and `status`
queued   the same, with every prompt queued before any runs
cpu      the core's CPU time with tracing on against off, with every prompt queued first
ctrl_c   an interrupt in the middle of the largest batch

Exits with 1 if a target is missed. The trace file needs about 7 KB of disk for each prompt.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.cost import common  # noqa: E402

MOST_MB, MOST_CPU, SLOWEST_STATUS = 400, 1.10, 1.0
PARTS = ("plain", "queued", "cpu", "ctrl_c")
missed = []


def target(what: str, measured: str, met: bool) -> None:
    common.target(what, measured, met)
    missed.extend([what] * (not met))


def report_watch(script: Any, watch: Any, batch: str) -> None:
    spool = f"{watch.peak_spool_mb:.0f} MB spooled, {watch.most_behind:.0f} s behind at most"
    target(f"under {MOST_MB} MB", f"{watch.peak_mb:.0f} MB; {spool}", watch.peak_mb < MOST_MB)
    answers = watch.answers
    times = f"median {statistics.median(answers):.2f} s, slowest {max(answers):.2f} s"
    target("status within a second", f"{times}, of {len(answers)}", max(answers) < SLOWEST_STATUS)
    if seen := script.results[batch].get("status"):
        counts = f"{seen['in_flight']:,} in flight, {seen['waiting']:,} waiting"
        true = seen["in_flight"] == seen["waiting"] == script.results[batch]["count"]
        target("true counts", counts, true)
    print(*script.warnings(), sep="\n", end="\n" * bool(script.warnings()))


def whole(directory: str, count: int, kind: str) -> None:
    from tests.faults.batches import run_batches, tally

    common.heading(
        f"{count:,} prompts, {'all queued first' if kind == 'queued' else 'one generate'}"
    )
    script, watch = run_batches(directory, f"on:{kind}={count}", look_every=2)
    found, flush = tally(script, 0), script.results["0.flush"]
    facts = (
        f"{found.traced_once:,} once, {len(found.wrong)} wrong, {found.repeated_span_ids} span ids "
        f"twice; the batch took {script.results[f'0.{kind}']['seconds']:.0f} s, "
        f"and flush() {flush['seconds']:.0f} s more"
    )
    complete = found.traced_once == len(found.traces) == count and flush["delivered"]
    target("one whole trace each", facts, complete and not (found.wrong or found.repeated_span_ids))
    report_watch(script, watch, f"0.{kind}")


def cpu(directory: str, count: int, rounds: int) -> None:
    from tests.faults.batches import run_batches

    switches = [each for turn in range(rounds) for each in common.rotated(["off", "on"], turn % 2)]
    engines = [f"{switch}:queued={count}" for switch in switches]
    script, _ = run_batches(directory, *engines, look_every=None)
    each: dict[str, list[float]] = {"on": [], "off": []}
    for number, switch in enumerate(switches):
        each[switch].append(script.results[f"{number}.queued"]["core_cpu"] / count * 1e6)
    ratios = [on / off for on, off in zip(each["on"], each["off"], strict=True)]
    facts = (
        f"{statistics.median(ratios):.3f} ({', '.join(f'{ratio:.2f}' for ratio in ratios)}); "
        f"{statistics.median(each['on']):.0f} against {statistics.median(each['off']):.0f} us each"
    )
    target(f"the core's CPU within 10% at {count:,}", facts, statistics.median(ratios) <= MOST_CPU)


def ctrl_c(directory: str, count: int) -> None:
    from tests.faults.batches import run_batches, tally

    common.heading(f"Ctrl-C in {count:,} prompts")
    script, watch = run_batches(directory, f"on:ctrl_c={count}", look_every=2)
    found = tally(script, 0)
    facts = (
        f"{watch.in_flight_at_ctrl_c:,} in flight; {found.traced_once:,} traces, "
        f"{dict(found.outcomes)}, {found.repeated_span_ids} span ids twice; "
        f"done {watch.seconds_after_exit:.0f} s after vLLM"
    )
    delivered = found.traced_once == count and not (found.repeated_span_ids or found.wrong)
    target("every request delivered", facts, delivered)
    report_watch(script, watch, "0.ctrl_c")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[5_000, 50_000, 200_000])
    parser.add_argument("--rounds", type=int, default=3, help="pairs of engines for each size")
    parser.add_argument("--vllm", help="0.35 or later; default: the one installed, or the newest")
    args = parser.parse_args()
    if min(args.sizes) < 1000 or args.rounds < 1:
        parser.error("each size must be at least 1000, and --rounds at least 1")
    if args.vllm or not importlib.util.find_spec("vllm"):
        from scripts import suitespec

        with suitespec.load().vllm(args.vllm or "newest").prepared() as venv:
            command = [venv.python, __file__, f"--rounds={args.rounds}", "--only", *args.only]
            command += ["--sizes", *map(str, args.sizes)]
            return subprocess.run(command, env=venv.variables()).returncode
    # The user's own collector, sampler and file have no part in this.
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACE_VLLM_", "VLLM_"))]:
        del os.environ[name]
    print(f"vLLM {importlib.metadata.version('vllm')}, simulated device")
    largest = max(args.sizes)
    jobs: dict[str, list[tuple[Any, ...]]] = {
        "plain": [(whole, largest, "plain")],
        "queued": [(whole, largest, "queued")],
        "cpu": [(cpu, size, args.rounds) for size in args.sizes],
        "ctrl_c": [(ctrl_c, largest)],
    }
    for part in args.only:
        if part == "cpu":
            common.heading("The core's CPU, on against off")
        for run, *arguments in jobs[part]:
            with tempfile.TemporaryDirectory() as directory:
                run(directory, *arguments)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
