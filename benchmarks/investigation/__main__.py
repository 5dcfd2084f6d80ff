"""Whether `explain` finds what went wrong in ten minutes of production-shaped traffic.

Run from the repository's root, in an environment with vLLM:

    python -m benchmarks.investigation DIRECTORY

It records stock vLLM on the simulated device three times: with three staged incidents, with the
same arrivals and none, and under `vllm bench serve`, whose ITL `explain` must match. Recordings
that DIRECTORY already holds are only scored. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import importlib.metadata
import json
import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import workload
from benchmarks.accuracy import replayed
from benchmarks.blame import recording, server
from benchmarks.blame.load import Load
from benchmarks.blame.recording import Period, Recording, Setup
from vllm_tracing import simulator

SETUP = Setup("stairs", rate=7.0, priorities=False, kv_tokens=400_000)
SECONDS = 600
MOST_SECONDS_OFF, MOST_ITL_ERROR = 10, 0.05
BENCH_RESULT = "bench.json"


async def slot_holders(load: Load) -> None:
    await asyncio.wait([load.send("batch", 40, 900) for _ in range(load.setup.slots - 30)])


async def throttled_card(load: Load) -> None:
    load.send("bystander", 300, 5, sim_slow_after=0, sim_slow_factor=2.5, sim_slow_seconds=25)
    await asyncio.sleep(25)


async def long_prompts(load: Load) -> None:
    for _ in range(30):
        load.send("research", load.rng.randint(10_000, 16_000), 10)
        await asyncio.sleep(1)


class Incident(NamedTuple):
    at: float
    stage: Callable[[Load], Awaitable[None]]
    causes: tuple[str, ...]
    tenant: str | None  # The culprit.


INCIDENTS = {
    "slot holders": Incident(110, slot_holders, ("queue_max_num_seqs",), "batch"),
    "throttled card": Incident(270, throttled_card, ("slow_step_unexplained",), None),
    "long prompts": Incident(
        430, long_prompts, ("others_prefill", "queue_token_budget"), "research"
    ),
}


def record_traffic(directory: Path, seed: int, incidents: dict[str, Incident]) -> None:
    import aiohttp  # vLLM depends on it.

    async def play(running: server.Server) -> Load:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as session:
            load = Load(session, running, SETUP, seed, directory / recording.DEVICE_LOG)
            start = time.monotonic()
            traffic = asyncio.create_task(
                load.play(workload.conversations(seed=seed, rate=SETUP.rate))
            )
            for kind, incident in incidents.items():
                await asyncio.sleep(start + incident.at - time.monotonic())
                load.periods.append(Period(kind, start=time.time()))
                await incident.stage(load)
                load.periods[-1].end = time.time()
            await asyncio.sleep(start + SECONDS - time.monotonic())
            traffic.cancel()
            await load.drain_to(0)
            load.close()
            load.check()
            return load

    with server.serving(directory, SETUP, seed) as running:
        load = asyncio.run(play(running))
    release = importlib.metadata.version("vllm")
    Recording(directory, SETUP, seed, release, load.requests, load.periods).save()


def record_bench(directory: Path, seed: int) -> None:
    with server.serving(directory, SETUP, seed) as running:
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


def explain(spans: Path) -> Any:
    command = [sys.executable, "-m", "vllm_tracing", "explain", spans]
    return json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)


def first_steps(run: Recording) -> dict[str, float]:
    first_step: dict[str, float] = {}
    for step in run.steps():
        for request_id in step["requests"]:
            first_step.setdefault(recording.name_in(request_id), step["start"])
    return first_step


def recovery(run: Recording, staged: Period, first_step: dict[str, float]) -> float:
    """An incident lasts until its backlog is gone: a new request is on the device within 0.5 s."""
    later = sorted((r for r in run.requests.values() if r.sent >= staged.end), key=lambda r: r.sent)
    return next(r.sent for r in later if first_step[r.name] - r.sent < 0.5)


def score_incidents(directory: Path, spans: Path) -> list[str]:
    run, found, missed = Recording.load(directory), explain(spans)["bad_periods"], []
    print(f"{len(run.requests):,} requests on vLLM {run.vllm}\n")
    print("| Incident | Staged for | Backlog for | Start off by | End off by | Cause | Culprit |")
    print("|---|--:|--:|--:|--:|---|---|")
    first_step = first_steps(run) if run.periods else {}
    for staged in run.periods:
        start, end, truth = staged.start, recovery(run, staged, first_step), INCIDENTS[staged.kind]
        own = [
            period
            for period in found
            if period["start_unix_nano"] < end * 1e9 and period["end_unix_nano"] > start * 1e9
        ]
        found = [period for period in found if period not in own]
        if len(own) != 1:
            missed.append(f"{len(own)} periods for the {staged.kind}")
            continue
        [period] = own
        errors = period["start_unix_nano"] / 1e9 - start, period["end_unix_nano"] / 1e9 - end
        culprit = period["culprit_tenant"] or period["culprit_id"]
        print(
            f"| {staged.kind} | {staged.end - start:.0f} s | {end - staged.end:.0f} s more "
            f"| {errors[0]:+.1f} s | {errors[1]:+.1f} s | `{period['cause']}` "
            f"| {culprit or 'none'} |"
        )
        if max(map(abs, errors)) > MOST_SECONDS_OFF:
            missed.append(f"the times of the {staged.kind}")
        if period["cause"] not in truth.causes or culprit != truth.tenant:
            missed.append(f"the cause or the culprit of the {staged.kind}")
    print(f"\nOther bad periods: {len(found)}")
    return missed + [f"a period that was not staged: {each['explanation']}" for each in found]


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", choices=("incidents", "calm", "itl"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--replay",
        action="store_true",
        help="score what this checkout makes of the recorded records, and not the recorded spans",
    )
    args = parser.parse_args()
    missed = []
    for name in [args.only] if args.only else ("incidents", "calm", "itl"):
        directory = args.directory / f"{name}-{args.seed}"
        if not (directory / (BENCH_RESULT if name == "itl" else recording.RUN)).exists():
            if directory.exists():
                sys.exit(f"{directory} holds no finished recording. Remove it, or choose another.")
            directory.mkdir(parents=True)
            if name == "itl":
                record_bench(directory, args.seed)
            else:
                record_traffic(directory, args.seed, INCIDENTS if name == "incidents" else {})
        print(f"\n## {name}\n")
        spans = replayed(directory) if args.replay else directory / recording.SPANS
        missed += (score_itl if name == "itl" else score_incidents)(directory, spans)
    for target in missed:
        print(f"Missed: {target}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
