"""Whether a real model's expected step times hold beside busy loops, and the CPU is named.

    python -m benchmarks.busy_host DIRECTORY [--minutes 10]

Run it with the Python of a CPU build of vLLM, such as the `real-model` suite's. The server and the
loops share one CPU. The client sends the same pair of requests over and over, first with no loops.
The truth is what a pair took then by the client's clock, less the worker's wait for a CPU, which
is next to none on a quiet host. A DIRECTORY that holds a recording is replayed through this
checkout. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import workload
from benchmarks.accuracy import replayed
from benchmarks.blame import recording, server
from benchmarks.blame.score import TIME

PAIR = ((40, 24), (100, 12))  # Prompt and answer tokens.
LOOPS = 2
MOST_ERROR, LEAST_NAMED = 0.25, 0.9
_ARGUMENTS = ["--dtype=float32", "--block-size=128", "--max-model-len=2048", "--max-num-seqs=4"]


class Pair(NamedTuple):
    minute: int  # Of the loops, from 1. It is 0 before them.
    seconds: float
    worker_waited: float


def _waited(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9


async def _send_pairs(
    url: str, worker: int, pairs: list[Pair], seconds: float, *, is_busy: bool
) -> None:
    import aiohttp  # vLLM depends on it.

    async def post(name: str, prompt: int, answer: int) -> None:
        tokens = workload.token_ids(random.Random(name), prompt)
        body = {"prompt": tokens, "max_tokens": answer, "ignore_eos": True}
        async with session.post("/v1/completions", json=body, headers={"X-Request-Id": name}) as r:
            await r.read()

    began = time.monotonic()
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        while (start := time.monotonic()) < began + seconds:
            minute, before = is_busy * (1 + int(start - began) // 60), _waited(worker)
            await asyncio.gather(*(post(f"{len(pairs)}x{one[0]}", *one) for one in PAIR))
            pairs.append(Pair(minute, time.monotonic() - start, _waited(worker) - before))


def record(directory: Path, quiet_seconds: float, minutes: float) -> None:
    import psutil  # vLLM depends on it.

    pairs: list[Pair] = []
    with server.started(directory, _ARGUMENTS, {}, real=True) as running:
        core, cpu = psutil.Process(running.core_pid), {max(os.sched_getaffinity(0))}
        worker = max([core, *core.children()], key=lambda one: "Worker" in one.name()).pid
        asyncio.run(_send_pairs(running.url, worker, pairs, quiet_seconds, is_busy=False))
        loops = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(LOOPS)]
        try:
            engine = [thread.id for one in (core, *core.children()) for thread in one.threads()]
            for task in (*engine, *(loop.pid for loop in loops)):
                os.sched_setaffinity(task, cpu)
            asyncio.run(_send_pairs(running.url, worker, pairs, 60 * minutes, is_busy=True))
        finally:
            for loop in loops:
                loop.kill()
                loop.wait()
    (directory / recording.RUN).write_text(json.dumps(pairs))


def show(pairs: list[Pair], spans: Path) -> bool:
    """Returns whether both targets are met in every minute."""
    requests: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
    for span in recording.request_spans(spans):
        number = int(recording.name_in(span["gen_ai.request.id"]).partition("x")[0])
        requests[pairs[number].minute].append(span)
    before = [pair for pair in pairs if not pair.minute]
    quiet = statistics.median(pair.seconds - pair.worker_waited for pair in before)
    waited = statistics.median(pair.worker_waited for pair in before)
    print(f"With no loops, a pair took {quiet:.2f} s, and {waited:.2f} s without a CPU.\n")
    print("| Minute | A pair took | Its steps' expected time | Excess named as CPU |")
    print("|---|---|---|---|")
    met = True
    for minute in sorted(requests.keys() - {0}):
        took = [pair.seconds for pair in pairs if pair.minute == minute]
        # A slow step counts to the device time with its expected time.
        error = sum(span["vllm.device.time"] for span in requests[minute]) / len(took) / quiet - 1
        excess: Counter[str] = Counter()
        for span in requests[minute]:
            names = (TIME + "slow_step", TIME + "unknown")
            excess.update({name: span[name] for name in span if name.startswith(names)})
        named = excess[TIME + "slow_step_cpu"] / (excess.total() or 1.0)
        print(f"| {minute} | {statistics.mean(took):.2f} s | {error:+.0%} | {named:.0%} |")
        met &= abs(error) <= MOST_ERROR and named >= LEAST_NAMED
    return met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--quiet-seconds", type=float, default=40, help="default: 40")
    parser.add_argument("--minutes", type=float, default=10, help="beside the loops; default: 10")
    args = parser.parse_args()
    if min(args.quiet_seconds, args.minutes) <= 0:
        parser.error("--quiet-seconds and --minutes must be more than 0")
    run = args.directory / recording.RUN
    if not run.exists():
        try:
            record(args.directory, args.quiet_seconds, args.minutes)
        except (ImportError, OSError, RuntimeError) as error:
            sys.exit(f"Cannot record, which takes a CPU build of vLLM: {error}")
    pairs = [Pair(*pair) for pair in json.loads(run.read_text())]
    return 0 if show(pairs, replayed(args.directory)) else 1


if __name__ == "__main__":
    sys.exit(main())
