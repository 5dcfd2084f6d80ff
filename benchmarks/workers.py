"""How often a stall in one of four ranks gets its rank and cause, and what a worker's hooks cost.

    python -m benchmarks.workers [--trials N] [--kinds KIND...]

A real server on the simulated device, with three streams beside the request that is judged. The
stalls are those of `tests/workers/stalling_worker.py`. Exits with 1 if a target is missed.
"""

import argparse
import os
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.workers.stage import KINDS, RANK, StallingServer, slow_steps

RANKS, STREAMS = 4, 3
SECONDS = (0.1, 0.1, 0.2, 0.4)
LEAST_RIGHT, MOST_MICROSECONDS = 0.95, 10
TOKENS = 8


def keep_busy(server: StallingServer, done: threading.Event, seed: int) -> list:
    rng, replies = random.Random(seed), []
    while not done.is_set():
        replies.append(server.generate(rng.randint(10, 60)))
    return replies


def beside_streams(server: StallingServer, work):
    """What `work` returns, and the streams' replies."""
    done = threading.Event()
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(keep_busy, server, done, seed) for seed in range(STREAMS)]
        try:
            result = work()
        finally:
            done.set()
    return result, [reply for stream in streams for reply in stream.result()]


def calm(server: StallingServer, trials: int) -> bool:
    own, others = beside_streams(
        server, lambda: [server.generate(TOKENS) for _ in range(5 * trials)]
    )
    verdicts = [server.trace(reply).attributes for reply in own + others]
    named = [verdict for verdict in verdicts if RANK in verdict]
    print(f"Calm traffic: a rank is named on {len(named)} of {len(verdicts)} requests")
    for verdict in named:
        print(f"  rank {verdict[RANK]}: {slow_steps(verdict)}")
    return not named


def staged(server: StallingServer, kind: str, trials: int) -> bool:
    rng = random.Random(kind)
    cases = [(SECONDS[n % len(SECONDS)], rng.randrange(RANKS)) for n in range(trials)]
    replies, _ = beside_streams(
        server, lambda: [server.stall(kind, *case, tokens=TOKENS, after=3) for case in cases]
    )
    misses = []
    for (seconds, rank), reply in zip(cases, replies, strict=True):
        verdict = server.trace(reply).attributes
        if (next(iter(slow_steps(verdict)), None), verdict.get(RANK)) != (KINDS[kind], rank):
            misses.append(f"  {seconds} s in {rank}: {verdict.get(RANK)}, {slow_steps(verdict)}")
    print(f"{kind:16} {trials - len(misses)} of {trials}", *misses, sep="\n", flush=True)
    return 1 - len(misses) / trials >= LEAST_RIGHT


def cost(server: StallingServer) -> bool:
    added = server.post("/collective_rpc", {"method": "time_hooks"}).json["results"][0]
    for case, microseconds in added.items():
        print(f"A step, {case}: {microseconds:.1f} microseconds")
    return max(added.values()) < MOST_MICROSECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20, help="of each kind (default: 20)")
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    trials, kinds = args.trials, args.kinds
    timer = "--worker-extension-cls=benchmarks.cost.worker.HookTimer"
    with tempfile.TemporaryDirectory() as directory:
        env = {"VLLM_SERVER_DEV_MODE": "1"}
        with StallingServer(Path(directory), RANKS, timer, env=env) as server:
            server.warm_up()
            met = [calm(server, trials), *(staged(server, kind, trials) for kind in kinds)]
            met.append(cost(server))
            print(f"Load: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
