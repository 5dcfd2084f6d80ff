"""Scores the step model on steps that real GPUs took. It needs neither vLLM nor a GPU.

    python -m benchmarks.gpu_steps DIRECTORY [--json]

DIRECTORY holds a `.csv` or `.csv.gz` file for each run, with a row for each step. These are the
files `fpm_golden_runs/**/fpm_metrics_detail.csv` of https://github.com/ai-dynamo/aiconfigurator
(Apache-2.0, commit abbac64), under any names. Its `runs.json` gives each file's server:

    {"qwen3-32b.csv.gz": {"tensor_parallel_size": 2, "data_parallel_size": 1, "is_moe": false}}

A file that is not listed there is taken to be a dense model on one card.

Each run is played twice, from its first `real` row and from the warm-up before it. Only the `real`
rows are scored, and the worse figure is reported. docs/accuracy.md defines the measures.
"""

import argparse
import csv
import gzip
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from vllm_tracing.daemon.causes.attribution import added_by_prefills
from vllm_tracing.daemon.causes.slow_steps import Evidence
from vllm_tracing.daemon.causes.step_curve import Work, attention_of
from vllm_tracing.daemon.causes.step_timing import LOCK_STEP, ObservedStep, StepTimer, StepTiming

_SECOND = 1_000_000_000
_NEAREST_DECODES, _NEAREST_PREFILLS = 20, 10
_STALL_FACTOR, _STALL_SECONDS = 3, 0.1


class Row(NamedTuple):
    number: int  # The scheduler's count. Steps with no batch have no row.
    is_real: bool
    prefills: int
    prefill_tokens: int
    prefill_positions: int
    decoders: int
    context: int
    seconds: float

    @property
    def work(self) -> Work:
        """Only sums are recorded, so a step's chunks are taken to be alike."""
        count = self.prefills or 1
        attention = count * attention_of(
            self.prefill_positions / count, self.prefill_tokens / count
        )
        sizes = self.prefills + self.decoders, self.prefill_tokens + self.decoders
        return Work(*sizes, attention, self.context, self.prefill_tokens > 0)

    def continues(self, before: "Row") -> bool:
        """Whether the engine had this batch to plan while the one before it ran."""
        return self.number == before.number + 1 and bool(self.decoders or self.prefill_positions)


class Truth(NamedTuple):
    """For each row, from the measured times alone."""

    decoding: list[float]  # What its decoders' step takes with no prefill.
    is_stall: list[bool]


class Score(NamedTuple):
    prefill_error_p90: float
    prefill_cost_error: float
    false_slow_steps: int
    stalls: int
    stalls_found: int

    def or_worse(self, other: "Score") -> "Score":
        return Score(
            max(self.prefill_error_p90, other.prefill_error_p90),
            max(self.prefill_cost_error, other.prefill_cost_error, key=abs),
            max(self.false_slow_steps, other.false_slow_steps),
            self.stalls,
            min(self.stalls_found, other.stalls_found),
        )


def read_rows(path: Path) -> list[Row]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        lines = list(csv.DictReader(file))
    counts = "num_prefill_requests", "sum_prefill_tokens", "sum_prefill_kv_tokens"
    counts += "num_decode_requests", "sum_decode_kv_tokens"
    return [
        Row(
            int(line["counter_id"]),
            line.get("workload_segment", "real") == "real",
            *(int(line[name]) for name in counts),
            float(line["latency_ms"]) / 1000,
        )
        for line in lines
        if line.get("dp_rank") == lines[0].get("dp_rank")
    ]


def observe(rows: Sequence[Row], settings: Mapping[str, Any]) -> Iterator[ObservedStep]:
    """What the export process would know of these steps. It sees no other rank, GC or /proc."""
    in_lock_step = settings.get("is_moe") and settings.get("data_parallel_size", 1) > 1
    now = _SECOND
    for index, row in enumerate(rows):
        start, now = now, now + max(round(row.seconds * _SECOND), 1)
        coming = [one.work for one in rows[index + 1 : index + 2] if one.continues(row)]
        yield ObservedStep(
            start,
            now,
            row.work,
            overlaps=index > 0 and row.continues(rows[index - 1]),
            hidden_work=LOCK_STEP if in_lock_step else None,
            next_prefill_batch=sum(work.tokens for work in coming if work.has_prefill),
        )


def play(rows: Sequence[Row], settings: Mapping[str, Any]) -> list[StepTiming]:
    """As in the export process, steps are judged whenever a request ends, and when they are due."""
    timer = StepTimer(Evidence())
    timer.settings = settings
    timings: list[StepTiming] = []
    waiting: list[ObservedStep] = []
    for index, step in enumerate(observe(rows, settings)):
        waiting.append(step)
        ends_a_request = index + 1 == len(rows) or rows[index + 1].decoders < rows[index].decoders
        if ends_a_request or step.end - waiting[0].end > timer.patience:
            timings += timer.judge(waiting)
            waiting = []
    return timings


def truth_of(rows: Sequence[Row]) -> Truth:
    seconds = np.array([row.seconds for row in rows])
    decoders = np.array([row.decoders for row in rows])
    tokens = np.array([row.work.tokens for row in rows])
    has_prefill = np.array([row.prefill_tokens > 0 for row in rows])
    # A step right before a prefill can hold its launch.
    decodes = np.flatnonzero(~has_prefill & ~np.roll(has_prefill, -1))
    prefills = np.flatnonzero(has_prefill)
    alike = {}
    for count in set(decoders.tolist()):
        distances = abs(decoders[decodes] - count)
        enough = np.sort(distances)[:_NEAREST_DECODES].max(initial=0)
        alike[count] = decodes[distances <= max(enough, 2)]

    def median_of_nearest(among: Any, distances: Any, count: int, otherwise: float) -> float:
        nearest = among[np.argsort(distances, kind="stable")[:count]]
        return float(np.median(seconds[nearest])) if len(nearest) else otherwise

    truth = Truth([], [])
    for index, row in enumerate(rows):
        among = alike[row.decoders]
        usual = median_of_nearest(among, abs(among - index), _NEAREST_DECODES, row.seconds)
        truth.decoding.append(usual)
        if row.prefill_tokens:
            among = prefills[prefills != index]
            distances = abs(np.log(tokens[among] / tokens[index]))
            usual = median_of_nearest(among, distances, _NEAREST_PREFILLS, row.seconds)
        truth.is_stall.append(row.seconds > max(_STALL_FACTOR * usual, usual + _STALL_SECONDS))
    return truth


def score(
    rows: Sequence[Row], truth: Truth, timings: Sequence[StepTiming], *, on_one_card: bool
) -> Score:
    """On one card a prefill's launch delays the step before it, so the two are scored together."""
    errors, said, true = [], 0.0, 0.0
    stalls = found = false = 0
    for index, (row, timing) in enumerate(zip(rows, timings, strict=True)):
        if not row.is_real:
            continue
        if truth.is_stall[index]:
            stalls += 1
            found += timing.excess is not None
        else:
            false += timing.excess is not None
        is_paired = on_one_card and index > 0 and row.continues(rows[index - 1])
        together = range(index - is_paired, index + 1)
        if not row.prefill_tokens or any(truth.is_stall[each] for each in together):
            continue
        errors.append(_error([rows[each] for each in together], timings[together[0] : index + 1]))
        said += row.decoders * _prefill_cost(row, timing)
        for each in together:
            if each == index or not rows[each].prefill_tokens:
                true += rows[each].decoders * (rows[each].seconds - truth.decoding[each])
    error_p90 = float(np.percentile(errors, 90)) if errors else 0.0
    return Score(error_p90, said / true - 1 if true else 0.0, false, stalls, found)


def _error(rows: Sequence[Row], timings: Sequence[StepTiming]) -> float:
    """Of the time between the reports of these steps. An unpriced step is wholly wrong."""
    if any(timing.curve is None for timing in timings):
        return 1.0
    expected = sum(
        t.curve.seconds(row.work) for row, t in zip(rows, timings, strict=True) if t.curve
    )
    measured = sum(row.seconds for row in rows)
    # What the model moved across the outer ends is a part of what it expects between the reports.
    moved = measured - (timings[-1].end - timings[0].start) / _SECOND
    return abs(expected + moved - measured) / measured


def _prefill_cost(row: Row, timing: StepTiming) -> float:
    if timing.curve is None:
        return 0.0
    decoding = Work(row.decoders, row.decoders, 0.0, row.context, False)
    return added_by_prefills(timing.curve, timing.seconds, row.work, decoding)


def score_run(rows: Sequence[Row], settings: Mapping[str, Any]) -> Score:
    first = next((index for index, row in enumerate(rows) if row.is_real), None)
    if first is None:
        raise ValueError("it has no step of real traffic")
    cards = settings.get("tensor_parallel_size", 1) * settings.get("pipeline_parallel_size", 1)
    truth = truth_of(rows)
    cold, warm = (
        score(
            rows[start:],
            Truth(truth.decoding[start:], truth.is_stall[start:]),
            play(rows[start:], settings),
            on_one_card=cards == 1,
        )
        for start in (first, 0)
    )
    return cold.or_worse(warm)


def score_runs(directory: Path) -> dict[str, Score]:
    paths = sorted([*directory.glob("*.csv"), *directory.glob("*.csv.gz")])
    if not paths:
        sys.exit(f"{directory} has no .csv or .csv.gz file. --help says where to get them.")
    scores, path = {}, directory / "runs.json"
    try:
        servers = json.loads(path.read_bytes()) if path.exists() else {}
        if not isinstance(servers, dict) or not all(isinstance(s, dict) for s in servers.values()):
            raise ValueError("it must map each file's name to its server's settings")
        for path in paths:
            if path.name not in servers:
                print(f"{path.name} is not in runs.json: assuming one card.", file=sys.stderr)
            scores[path.name] = score_run(read_rows(path), servers.get(path.name, {}))
    except KeyError as column:
        sys.exit(f"Cannot score {path}: it has no column {column}.")
    except (OSError, EOFError, ValueError, TypeError, csv.Error) as error:
        sys.exit(f"Cannot score {path}: {error}.")
    return scores


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--json", action="store_true", help="print JSON, with errors as fractions")
    args = parser.parse_args(arguments)
    scores = score_runs(args.directory)
    if args.json:
        print(json.dumps({name: one._asdict() for name, one in scores.items()}, indent=2))
        return
    table = Table(box=None, pad_edge=False)
    table.add_column("Run", overflow="fold")
    for title in ("Prefill\nerror, p90", "Prefills'\ncost", "False\nslow", "Stalls\nfound"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, one in scores.items():
        errors = f"{one.prefill_error_p90:.1%}", f"{one.prefill_cost_error:+.1%}"
        stalls = f"{one.stalls_found} of {one.stalls}"
        table.add_row(escape(name), *errors, str(one.false_slow_steps), stalls)
    Console().print(table)


if __name__ == "__main__":
    main()
