"""Predict what other settings or more load would do to the traffic in a trace file.

The traffic is replayed through the installed vLLM's scheduler, with the step times that the tracer
learned. It needs no GPU and no model. Each combination of the values is a candidate.

  vllm-tracing whatif traces.jsonl --max-num-batched-tokens 512,2048,8192
  vllm-tracing whatif traces.jsonl --load 3 --replicas 2,3 --slo ttft=1s,tpot=50ms
  vllm-tracing whatif traces.jsonl --where tenant!=batch
  vllm-tracing whatif traces.jsonl --max-num-seqs 0.5x,2x --goal ttft.p99=1s,itl.p99=100ms
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm_tracing.cli.replaying import add_replay_arguments, experimenting, factor
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.cli.trace_files import typed
from vllm_tracing.cli.whatif_table import prediction_json, prediction_lines
from vllm_tracing.replay.experiment import LOAD, REPLICAS, VARIED, Times
from vllm_tracing.replay.goals import parse_goal
from vllm_tracing.replay.prediction import Prediction
from vllm_tracing.replay.traffic import BY_PREFIX, ROUND_ROBIN

_MOST_REPLICAS = 1000
_COUNTS = {
    "--max-num-batched-tokens": "the token budget of a step",
    "--max-num-seqs": "the most requests that run at once",
    "--long-prefill-token-threshold": "the most tokens of one prompt in a step; 0 is no limit",
    "--num-gpu-blocks-override": "the KV cache's size in blocks; 2x is about what fp8 gives",
}


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return typed(lambda text: [parse(part.strip()) for part in text.split(",")])


def _replicas(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_REPLICAS:
        raise ValueError(f"expected a number of replicas from 1 to {_MOST_REPLICAS}, not {text!r}")
    return int(text)


def _count(text: str, least: int) -> int | Times:
    if text.endswith("x"):
        return Times(factor(text))
    if not text.isdecimal() or int(text) < least:
        raise ValueError(
            f"expected a whole number from {least} up or a factor like 2x, not {text!r}"
        )
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_replay_arguments(parser)
    group = parser.add_argument_group(
        "what to vary", "N is a list such as 512,2048. 2x is twice the recorded value."
    )
    add_list = partial(group.add_argument, action="extend")
    for flag, meaning in _COUNTS.items():
        parse = partial(_count, least=0 if "threshold" in flag else 1)
        add_list(flag, type=_list_of(parse), metavar="N", help=meaning)
    switch = partial(group.add_argument, dest="enable_prefix_caching", action="append_const")
    switch("--enable-prefix-caching", const=True, help="prefix caching on")
    switch("--no-enable-prefix-caching", const=False, help="prefix caching off")
    add_list(
        f"--{LOAD}",
        type=_list_of(factor),
        metavar="FACTOR",
        help="the same requests, arriving this many times as fast",
    )
    add_list(
        f"--{REPLICAS}",
        type=_list_of(_replicas),
        metavar="N",
        help="the servers that share the load",
    )
    parser.add_argument(
        "--routing",
        choices=(ROUND_ROBIN, BY_PREFIX),
        default=ROUND_ROBIN,
        help="with --replicas: to each in turn (the default), or to the one that has the prefix",
    )
    parser.add_argument(
        "--goal",
        type=_list_of(parse_goal),
        action="extend",
        default=[],
        help="mark the candidates that meet limits such as ttft.p99=1s,itl.p99=100ms. Also tpot, "
        "duration and queue, and p50, p90 and max",
    )


def run(args: argparse.Namespace) -> int:
    choices = {name: values for name in VARIED if (values := getattr(args, name))}
    with experimenting(args, "Replaying:", {"candidates": []}, args.routing) as experiment:
        found = Prediction(experiment, experiment.combinations(choices), args.goal)
    terminal = Terminal()
    if args.json:
        terminal.print_json(prediction_json(found))
    else:
        terminal.print(*prediction_lines(found, terminal))
    return 0
