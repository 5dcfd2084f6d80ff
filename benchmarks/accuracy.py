#!/usr/bin/env python3
"""Whether traces blame the right cause and the right party on a busy server.

Each setup runs stock vLLM on the simulated device for about four minutes, under production-shaped
traffic with incidents staged in it. The truth comes from the device's log and from the staging.
Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    importlib.import_module("benchmarks.environment").enter()

from benchmarks import environment, workload
from benchmarks.blame import incidents, recording, report, score, server, tee
from benchmarks.blame.load import Load
from benchmarks.blame.recording import SETUPS, Recording
from vllm_tracing import simulator

REPLAYED_SPANS = "replayed.jsonl"
_IN_OWN_NETWORK = "ACCURACY_BENCHMARK_IN_OWN_NETWORK"


def record(directory: Path, setup: recording.Setup, args: argparse.Namespace) -> None:
    import aiohttp  # vLLM depends on it.

    if args.workload:
        arrivals = workload.from_file(args.workload, seed=args.seed, rate=setup.rate)
    else:
        arrivals = workload.conversations(seed=args.seed, rate=setup.rate)

    async def play(running: server.Server) -> Load:
        # A connection that is used again can meet the server closing it.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as session:
            load = Load(session, running, setup, args.seed, directory / recording.DEVICE_LOG)
            await incidents.run(load, arrivals, args.ordinary_seconds)
            load.close()
            return load

    directory.mkdir(parents=True)
    with server.serving(directory, setup, args.seed) as running:
        load = asyncio.run(play(running))
    release = importlib.metadata.version("vllm")
    Recording(directory, setup, args.seed, release, load.requests, load.periods).save()


def replayed(directory: Path) -> Path:
    records, spans = directory.absolute() / recording.RECORDS, directory.absolute() / REPLAYED_SPANS
    with tempfile.TemporaryDirectory(prefix="vt-", dir="/tmp") as runtime:
        command = [sys.executable, "-m", tee.__name__, "replay", records, spans, runtime]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    return spans


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, parents=[environment.OPTIONS])
    parser.add_argument(
        "directory",
        type=Path,
        help="holds a recording for each setup; those that are missing are made first",
    )
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--ordinary-seconds", type=float, default=45, help="default: 45")
    parser.add_argument(
        "--slower",
        type=float,
        default=1,
        metavar="FACTOR",
        help="record with a device and arrivals this much slower, for a host that is short of CPU",
    )
    parser.add_argument(
        "--workload",
        type=Path,
        metavar="CSV",
        help="take the ordinary traffic from an LLM inference trace of 2023, which is at "
        "github.com/Azure/AzurePublicDataset",
    )
    parser.add_argument(
        "--replay",
        action="store_true",
        help="score what this checkout makes of the recorded records, and not the recorded spans",
    )
    parser.add_argument("--misses", type=int, default=3, help="examples to show for each measure")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    directories = {name: args.directory / f"{name}-{args.seed}" for name in args.setup}
    missing = [name for name in directories if not (directories[name] / recording.RUN).exists()]
    if any(SETUPS[name].ranks > 1 for name in missing) and _IN_OWN_NETWORK not in os.environ:
        return _run_in_own_network()
    try:
        for name in missing:
            print(f"Recording {directories[name]}", flush=True)
            record(directories[name], SETUPS[name].slower(args.slower), args)
    except FileExistsError as error:
        sys.exit(f"{error.filename} holds no finished recording. Remove it, or choose another.")
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))
    scores = {
        name: score.of(
            Recording.load(directory),
            replayed(directory) if args.replay else directory / recording.SPANS,
        )
        for name, directory in directories.items()
    }
    return 0 if report.show(scores, args.misses) else 1


def _run_in_own_network() -> int:
    """Data-parallel ranks listen on every interface, so they get a namespace with only loopback."""
    from huggingface_hub import snapshot_download

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    snapshot_download(simulator.MODEL, allow_patterns=["*.json", "*.txt"], ignore_patterns=["*/*"])
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    command += ["sh", sys.executable, __file__, *sys.argv[1:]]
    variables = {**os.environ, _IN_OWN_NETWORK: "1", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
