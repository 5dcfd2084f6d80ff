"""Predict what other settings or more load would do to the traffic in a trace file.

The traffic is replayed through the installed vLLM's scheduler, with the step times that the tracer
learned. It needs no GPU and no model. Each combination of the values is a candidate.

  vllm-tracing whatif traces.jsonl --max-num-batched-tokens 512,2048,8192
  vllm-tracing whatif traces.jsonl --max-num-seqs 64 --load 1.5
  vllm-tracing whatif traces.jsonl --where tenant!=batch
  vllm-tracing whatif traces.jsonl --max-num-seqs 0.5x,2x --goal ttft.p99=1s,itl.p99=100ms
"""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vllm_tracing.analysis.selection import BadSelection
from vllm_tracing.analysis.source import UnreadableFile
from vllm_tracing.cli.terminal import Progress, Terminal, error
from vllm_tracing.cli.whatif_table import prediction_json, prediction_lines
from vllm_tracing.cli.workload import add_traffic_arguments, read_traffic
from vllm_tracing.replay import process
from vllm_tracing.replay.goals import parse_goal
from vllm_tracing.replay.jobs import CannotReplay, Job, Result
from vllm_tracing.replay.prediction import LOAD, VARIED, Experiment, Times

_COUNTS = {
    "--max-num-batched-tokens": "the token budget of a step",
    "--max-num-seqs": "the most requests that run at once",
    "--long-prefill-token-threshold": "the most tokens of one prompt in a step; 0 is no limit",
    "--num-gpu-blocks-override": "the KV cache's size in blocks; 2x is about what fp8 gives",
}


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_all(text: str) -> list[Any]:
        try:
            return [parse(part.strip()) for part in text.split(",")]
        except ValueError as problem:
            raise argparse.ArgumentTypeError(str(problem)) from None

    return parse_all


def _factor(text: str) -> float:
    try:
        factor = float(text.removesuffix("x"))
    except ValueError:
        factor = math.nan
    if not 0.001 <= factor <= 1000:
        raise ValueError(f"expected a factor from 0.001 to 1000, such as 1.5, not {text!r}")
    return factor


def _count(text: str, least: int) -> int | Times:
    if text.endswith("x"):
        return Times(_factor(text))
    if not text.isdecimal() or int(text) < least:
        raise ValueError(
            f"expected a whole number from {least} up or a factor like 2x, not {text!r}"
        )
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_traffic_arguments(parser)
    group = parser.add_argument_group(
        "what to vary", "N is a list such as 512,2048. 2x is twice the recorded value."
    )
    add_list = partial(group.add_argument, action="extend")
    for flag, meaning in _COUNTS.items():
        parse = partial(_count, least=0 if "threshold" in flag else 1)
        add_list(flag, type=_list_of(parse), metavar="N", help=meaning)
    for flag, value in (("--enable-prefix-caching", True), ("--no-enable-prefix-caching", False)):
        group.add_argument(
            flag,
            dest="enable_prefix_caching",
            action="append_const",
            const=value,
            help=f"prefix caching {'on' if value else 'off'}",
        )
    add_list(
        f"--{LOAD}",
        type=_list_of(_factor),
        metavar="FACTOR",
        help="the same requests, arriving this many times as fast",
    )
    parser.add_argument(
        "--goal",
        type=_list_of(parse_goal),
        action="extend",
        default=[],
        help="mark the candidates that meet limits such as ttft.p99=1s,itl.p99=100ms. Also tpot, "
        "duration and queue, and p50, p90 and max",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _run_with_progress(jobs: Sequence[Job]) -> list[Result]:
    with Progress("Replaying:") as progress:
        return process.run_jobs(
            jobs, lambda share: progress.update(share, "importing vLLM" if share is None else "")
        )


def run(args: argparse.Namespace) -> int:
    terminal = Terminal()
    try:
        everything, chosen, period = read_traffic(args)
        choices = {name: values for name in VARIED if (values := getattr(args, name))}
        experiment = Experiment(everything, chosen, period=period, choices=choices)
        found = experiment.conclude(_run_with_progress(experiment.jobs), args.goal)
    except (UnreadableFile, BadSelection, CannotReplay) as problem:
        error(str(problem))
        if args.json:
            terminal.print(json.dumps({"error": str(problem), "candidates": []}, indent=2))
        return 1
    release = process.installed_release()
    if others := {server.version for server in found.traffic.servers} - {release, None}:
        made_by = " and ".join(sorted(map(str, others)))
        found.notes.append(f"The file is from vLLM {made_by}, and the replay ran on {release}.")
    if args.json:
        terminal.print(json.dumps(prediction_json(found, everything, release), indent=2))
    else:
        terminal.print(*prediction_lines(found, everything, terminal))
    return 0
