"""Whether `explain` and `compare` find what was staged in production-shaped traffic.

Run from the repository's root, in an environment with vLLM:

    python -m benchmarks.investigation DIRECTORY

It records stock vLLM on the simulated device. The parts are:

    incidents  ten minutes with three incidents
    calm       the same arrivals with none
    scenes     those incidents with ten seeds on smaller servers, and falls in efficiency
    fleet      40 replicas, and pairs of releases; it also uses the scenes
    itl        under `vllm bench serve`, whose ITL `explain` must match

Recordings that DIRECTORY already holds are only scored. It exits with 1 if a target is missed.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.accuracy import replayed
from benchmarks.blame import recording
from benchmarks.blame.recording import Recording
from benchmarks.investigation import fleet, itl, scenes, scoring

PARTS = ("incidents", "calm", "scenes", "fleet", "itl")


def is_recorded(directory: Path, last_file: str) -> bool:
    if (directory / last_file).exists():
        return True
    if directory.exists():
        sys.exit(f"{directory} holds no finished recording. Remove it, or choose another.")
    directory.mkdir(parents=True)
    return False


def recorded(runs: dict[str, scenes.Run], args: argparse.Namespace) -> list[tuple[Recording, Path]]:
    """Each with its trace file. Those that are missing are made side by side."""
    directories = {args.directory / name: run for name, run in runs.items()}
    missing = {d: run for d, run in directories.items() if not is_recorded(d, recording.RUN)}
    with ThreadPoolExecutor(max(len(missing), 1)) as pool:
        list(pool.map(scenes.record, missing, missing.values()))
    return [(Recording.load(d), spans_of(d, args)) for d in directories]


def spans_of(directory: Path, args: argparse.Namespace) -> Path:
    return replayed(directory) if args.replay else directory / recording.SPANS


def score(part: str, args: argparse.Namespace) -> list[str]:
    name = f"{part}-{args.seed}"
    if part == "itl":
        if not is_recorded(directory := args.directory / name, itl.BENCH_RESULT):
            itl.record_bench(directory, args.seed)
        return itl.score_itl(directory, spans_of(directory, args))
    if part == "fleet":
        runs = recorded(scenes.stretch_runs(args.seed), args)
        stretches = fleet.stretches_in(runs + recorded(scenes.scene_runs(args.seed), args))
        return fleet.score_fleets(stretches) + fleet.score_pairs(stretches)
    long_run = {name: scenes.ten_minutes(args.seed, has_incidents=part == "incidents")}
    runs = recorded(scenes.scene_runs(args.seed) if part == "scenes" else long_run, args)
    return scoring.report([each for run in runs for each in scoring.scores(*run)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--replay",
        action="store_true",
        help="score what this checkout makes of the recorded records, and not the recorded spans",
    )
    args, missed = parser.parse_args(), []
    for part in [args.only] if args.only else PARTS:
        print(f"\n## {part}\n")
        missed += score(part, args)
    for target in missed:
        print(f"Missed: {target}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
