"""Record under one setting, predict another with `vllm-tracing whatif`, and run that one too.

    python -m benchmarks.whatif DIRECTORY           # The curved simulator.
    python -m benchmarks.whatif DIRECTORY --real    # A real model, in vLLM's CPU build.

The truth is the client's clock, with the device log for the times of tokens. Runs
that DIRECTORY holds already are kept.
"""

import argparse
import itertools
import json
import re
from collections import defaultdict
from pathlib import Path

from msgspec.structs import asdict

from benchmarks.serving import DEVICE_LOG, TRACES
from benchmarks.whatif import cases, live
from vllm_tracing.analysis.figures import percentiles
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.analysis.selection import Condition, where
from vllm_tracing.replay.experiment import Experiment
from vllm_tracing.replay.prediction import Prediction
from vllm_tracing.replay.process import RunJobs, replayer

_COLUMNS = [(m, p) for m in ("duration", "first_token", "token_gap") for p in ("p50", "p99")]
_TARGETS = {"duration p50": 0.05, "first_token p50": 0.1}
_TARGETS |= {"duration p99": 0.15, "first_token p99": 0.15}


def truth(directory: Path) -> dict[str, float]:
    log = json.loads((directory / live.CLIENT_LOG).read_text())
    finished = [request for request in log if request["ended"]]
    measures = {"duration": [request["ended"] - request["sent"] for request in finished]}
    if (directory / DEVICE_LOG).exists():
        tokens = defaultdict(list)
        for step in map(json.loads, (directory / DEVICE_LOG).read_text().splitlines()):
            for name in re.findall(r"r\d+x", " ".join(step["answered"])):
                tokens[name].append(step["end"])
        measures["first_token"] = [tokens[r["name"]][0] - r["sent"] for r in finished]
        pairs = (pair for times in tokens.values() for pair in itertools.pairwise(times))
        measures["token_gap"] = [later - earlier for earlier, later in pairs]
    found = {name: asdict(percentiles(values)) for name, values in measures.items()}
    return {f"{m} {p}": found[m][p] for m, p in _COLUMNS if m in found}


def prediction(
    suite: cases.Suite, directory: Path, recorded: str, changed: str, run: RunJobs
) -> Prediction:
    """What the command would do. Here, all predictions share one import of vLLM."""
    before, after = suite.runs[recorded], suite.runs[changed]
    flags = suite.flags_of(changed).items() - suite.flags_of(recorded).items()
    changes = {name.replace("-", "_"): value for name, value in flags}
    traces = read_traces([str(directory / recorded / TRACES)], for_replay=True)
    without = [Condition("tenant", after.without_tenant, True)] if after.without_tenant else []
    experiment = Experiment(traces, where(traces, without), None, run)
    return Prediction(experiment, [changes | {"load": after.load / before.load}])


def report(suite: cases.Suite, directory: Path) -> None:
    targets = {"duration p50": 0.15} if suite is cases.REAL else _TARGETS
    base = truth(directory / "base")
    print("Each cell is the true value in seconds, and the prediction's error. * marks a miss.\n")
    print(f"| Recorded | Predicted | {' | '.join(base)} | Doubts |\n{'|---' * (len(base) + 3)}|")
    directions = []
    made = {name for name in suite.runs if (directory / name / live.CLIENT_LOG).exists()}
    changes = [change for change in suite.changes if made.issuperset(change)]
    with replayer() as run:
        answers = [prediction(suite, directory, *change, run) for change in changes]
    for (recorded, changed), answer in zip(changes, answers, strict=True):
        (candidate,) = answer.candidates
        before, cells = truth(directory / recorded), []
        for key, true in truth(directory / changed).items():
            measure, rank = key.split()
            predicted = candidate.seconds(measure, rank)
            miss = "*" * (abs(predicted / true - 1) > targets.get(key, float("inf")))
            cells.append(f"{true:.3g} {predicted / true - 1:+.1%}{miss}")
            if abs(true / before[key] - 1) > 0.1:
                directions.append((true > before[key]) == (predicted > before[key]))
        marks = ["doubted"] * bool(answer.doubts) + ["extrapolated"] * bool(candidate.extrapolation)
        print(f"| {recorded} | {changed} | {' | '.join(cells)} | {', '.join(marks)} |", flush=True)
    if "base-again" in made:
        again = truth(directory / "base-again")
        cells = [f"{again[key]:.3g} {base[key] / again[key] - 1:+.1%}" for key in base]
        print(f"| base | a second live run | {' | '.join(cells)} | |")
    print(f"\nThe right direction in {sum(directions)} of {len(directions)} changes over 10%.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--record", type=int, metavar="N", help="only make N more runs")
    parser.add_argument("--report", action="store_true", help="only judge the runs that are made")
    args = parser.parse_args()
    suite = cases.REAL if args.real else cases.SIMULATED
    due = [name for name in suite.runs if not (args.directory / name / live.CLIENT_LOG).exists()]
    if not args.report:
        live.record(suite, due[: args.record], args.directory, args.seed)
    if not args.record:
        report(suite, args.directory)


if __name__ == "__main__":
    main()
