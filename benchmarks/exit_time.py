#!/usr/bin/env python3
"""How much longer `vllm serve` takes to exit on SIGTERM when the collector is in trouble.

Times the server's own process, and the last of all its processes, against an untraced server.
Exits with 1 if either is more than 5 s longer.
"""

import argparse
import importlib.metadata
import sys
import tempfile
import time
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    importlib.import_module("benchmarks.environment").enter()

from benchmarks import environment

COLLECTORS = ("healthy", "down", "hanging", "429", "503", "404")
ALLOWED_SECONDS = 5


def time_exit(collector: str | None) -> tuple[float, float, str]:
    """With None, untraced. Gives the two times, and our last line in the log."""
    from tests.support.server import Server

    options = {"activation": "launcher" if collector else None, "protocol": "http/protobuf"}
    with tempfile.TemporaryDirectory() as directory, Server(directory, **options) as server:
        if collector == "down":
            server.receiver.stop()
        elif collector == "hanging":
            server.receiver.hang()
        elif collector and collector.isdigit():
            server.receiver.fail(int(collector))
        for _ in range(5):
            assert server.complete("Hello").status == 200
        start = time.monotonic()
        server.stop()
        own = time.monotonic() - start
        server.wait_until_gone()
        counts = [line for line in server.warnings() if "dropped in all" in line]
        return own, time.monotonic() - start, "".join(counts).rpartition("] ")[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, parents=[environment.OPTIONS])
    parser.add_argument("--collector", action="append", choices=COLLECTORS, help="default: all")
    args = parser.parse_args()
    collectors = args.collector or COLLECTORS
    print(f"vLLM {importlib.metadata.version('vllm')}, simulated device\n")
    print("| Collector | vLLM exits | All have exited | The log |\n|---|---|---|---|")
    plain_own, plain_all, _ = time_exit(None)
    print(f"| Untraced | {plain_own:.1f} s | {plain_all:.1f} s | |", flush=True)
    longest = 0.0
    for collector in collectors:
        own, everything, line = time_exit(collector)
        print(f"| {collector} | {own:.1f} s | {everything:.1f} s | {line} |", flush=True)
        longest = max(longest, own - plain_own, everything - plain_all)
    print(f"\nAt most {longest:.1f} s longer")
    return 0 if longest <= ALLOWED_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
