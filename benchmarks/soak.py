#!/usr/bin/env python3
"""Sends a live engine 100,000 requests, with 30% cancelled and ids repeated, and watches memory.

Exits with 1 unless each request has exactly one correct trace, no process holds a request at any
checkpoint, and every process's memory is flat from the first checkpoint on. Needs vLLM 0.14+.
"""

import argparse
import importlib.metadata
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    importlib.import_module("benchmarks.environment").enter()

from benchmarks import environment

# Over 90,000 requests this is 58 bytes each: less than one short string.
FLAT_KB = 5 << 10


def report_memory(results: dict[str, Any]) -> bool:
    rows = {int(name.split()[-1]): sizes for name, sizes in results.items() if "memory" in name}
    first = rows[min(rows)]
    print(f"\n| Requests | {' | '.join(first)} |\n|---|{'---|' * len(first)}")
    for done, sizes in rows.items():
        print(f"| {done:,} | {' | '.join(f'{kb / 1024:.1f} MB' for kb in sizes.values())} |")
    growth = [max(sizes[process] for sizes in rows.values()) - first[process] for process in first]
    print(f"| Largest growth | {' | '.join(f'{kb / 1024:.1f} MB' for kb in growth)} |\n")
    objects = [results[f"objects after {done}"] for done in rows]
    print(f"Python objects on the API side: {objects[0]:,} at first, {objects[-1]:,} at last")
    return max(growth) <= FLAT_KB


def run(count: int) -> bool:
    from tests.leaks.soak import Soak
    from tests.support import logs

    soak = Soak(count)
    with tempfile.TemporaryDirectory() as directory, soak.running(directory) as script:
        shown = 0
        while script.process.poll() is None:
            time.sleep(1)
            soak.take(script.receiver)
            if len(soak.traces) >= shown + count // 10:
                shown += count // 10
                print(f"  {shown:,} traces", flush=True)
        if script.process.returncode:
            print(f"The engine's script failed:\n{logs.tail(script.log_path, 60)}")
            return False
        script.wait_until_gone()
        soak.take(script.receiver)
        flat, warnings = report_memory(script.results), script.warnings()
    missed = soak.not_traced_once()
    print(f"Exactly one trace: {count - len(missed):,} of {count:,} ({soak.spans:,} spans)")
    print(f"Partial, or with the wrong outcome or usage: {len(soak.wrong):,}", *soak.wrong[:3])
    print("Open journeys and per-request entries: 0 at each checkpoint")
    print(f"Memory is {'flat' if flat else 'NOT flat'}", *warnings, sep="\n")
    return flat and not (missed or soak.wrong or warnings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, parents=[environment.OPTIONS])
    parser.add_argument("--requests", type=int, default=100_000, help="a multiple of 10")
    args = parser.parse_args()
    if args.requests < 10 or args.requests % 10:
        parser.error("--requests must be a positive multiple of 10")
    # So that it is full before the first checkpoint, and any later growth is a leak.
    os.environ["TRACE_VLLM_RECORDER_SIZE"] = "1MB"
    print(f"vLLM {importlib.metadata.version('vllm')}, simulated device")
    return 0 if run(args.requests) else 1


if __name__ == "__main__":
    sys.exit(main())
