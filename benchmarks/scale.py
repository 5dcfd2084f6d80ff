#!/usr/bin/env python3
"""Offline batches of up to 200,000 prompts on a live engine with an instant simulated device.

plain    one `generate`: a whole trace for each prompt, the export process's memory, and `status`
queued   the same at each size, with every prompt queued before any runs, and the core's CPU time
         against that of an untraced engine, which runs the same batch at the same time
ctrl_c   an interrupt in the middle of the largest batch

Exits with 1 if a target is missed. It needs vLLM 0.35 or later, and 8 KB of disk for each prompt.
"""

import argparse
import functools
import importlib.metadata
import signal
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    importlib.import_module("benchmarks.environment").enter()

from benchmarks import environment
from benchmarks.cost import common

MOST_MB, MOST_CPU, SLOWEST_STATUS = 400, 1.10, 1.0
PARTS = ("plain", "queued", "ctrl_c")
LOOK_EVERY = 5.0
SHORT_BATCHES_TOTAL = 15_000  # A short batch is repeated, up to about this many prompts.
missed = []


def target(what: str, measured: str, met: bool) -> None:
    common.target(what, measured, met)
    missed.extend([what] * (not met))


def report_watch(script: Any, watch: Any) -> None:
    spool = f"{watch.peak_spool_mb:.0f} MB spooled, {watch.most_behind:.0f} s behind at most"
    target(f"under {MOST_MB} MB", f"{watch.peak_mb:.0f} MB; {spool}", watch.peak_mb < MOST_MB)
    answers = watch.answers
    times = f"median {statistics.median(answers):.2f} s, slowest {max(answers):.2f} s"
    target("status within a second", f"{times}, of {len(answers)}", max(answers) < SLOWEST_STATUS)
    if seen := script.results["batch-0"].get("status"):
        counts = f"{seen['in_flight']:,} in flight, {seen['waiting']:,} waiting"
        true = seen["in_flight"] == seen["waiting"] == script.results["batch-0"]["count"]
        target("true counts", counts, true)
    print(*script.warnings(), sep="\n", end="\n" * bool(script.warnings()))


def report_traces(script: Any, count: int) -> None:
    from tests.faults.batches import tally

    found, flush = tally(script), script.results["flush"]
    seconds = sum(facts["seconds"] for name, facts in script.results.items() if "batch" in name)
    facts = (
        f"{found.traced_once:,} once, {len(found.wrong)} wrong, {found.repeated_span_ids} span ids "
        f"twice; vLLM took {seconds:.0f} s, and flush() {flush['seconds']:.0f} s more"
    )
    complete = found.traced_once == len(found.traces) == count and flush["delivered"]
    target("one whole trace each", facts, complete and not (found.wrong or found.repeated_span_ids))


def plain(directory: str, count: int) -> None:
    from tests.faults.batches import run_batches

    common.heading(f"{count:,} prompts in one generate")
    script, watch = run_batches(directory, f"plain={count}", look_every=LOOK_EVERY)
    report_traces(script, count)
    report_watch(script, watch)


def queued(directory: str, count: int) -> None:
    from tests.faults.batches import run_batches
    from tests.faults.scripts.batches import BESIDE

    rounds = max(min(SHORT_BATCHES_TOTAL // count, 5), 1)
    common.heading(f"{count:,} prompts, all queued first, {rounds} time(s)")
    on, off = Path(directory, "on"), Path(directory, "off")
    run = functools.partial(run_batches, look_every=LOOK_EVERY)
    batches = [f"queued={count}"] * rounds
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(run, off, *batches, traced=False, env={BESIDE: on})
        script, watch = run(on, *batches, env={BESIDE: off})
        untraced, _ = beside.result()
    ours, base = (
        [each.results[f"batch-{number}"]["core_cpu"] / count * 1e6 for number in range(rounds)]
        for each in (script, untraced)
    )
    ratio = sum(ours) / sum(base)
    facts = (
        f"{ratio:.3f} ({', '.join(f'{a / b:.2f}' for a, b in zip(ours, base, strict=True))}); "
        f"{statistics.mean(ours):.0f} against {statistics.mean(base):.0f} us for each prompt"
    )
    target("the core's CPU within 10%", facts, ratio <= MOST_CPU)
    report_traces(script, count * rounds)
    report_watch(script, watch)


def ctrl_c(directory: str, count: int) -> None:
    from tests.faults.batches import run_batches, tally

    # A shell's background job ignores SIGINT, and so would the script that we start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    common.heading(f"Ctrl-C in {count:,} prompts")
    script, watch = run_batches(directory, f"ctrl_c={count}", look_every=LOOK_EVERY)
    found = tally(script)
    facts = (
        f"{watch.in_flight_at_ctrl_c:,} in flight; {found.traced_once:,} traces, "
        f"{dict(found.outcomes)}, {found.repeated_span_ids} span ids twice; "
        f"done {watch.seconds_after_exit:.0f} s after vLLM"
    )
    delivered = found.traced_once == count and not (found.repeated_span_ids or found.wrong)
    target("every request delivered", facts, delivered)
    report_watch(script, watch)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        parents=[environment.OPTIONS],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[5_000, 50_000, 200_000])
    args = parser.parse_args()
    if min(args.sizes) < 1000:
        parser.error("each size must be at least 1000")
    print(f"vLLM {importlib.metadata.version('vllm')}, simulated device")
    for part in args.only:
        for size in args.sizes if part == "queued" else [max(args.sizes)]:
            with tempfile.TemporaryDirectory() as directory:
                {"plain": plain, "queued": queued, "ctrl_c": ctrl_c}[part](directory, size)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
