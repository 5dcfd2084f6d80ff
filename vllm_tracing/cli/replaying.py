"""The arguments and first steps that `whatif` and `capacity` share."""

import argparse
import contextlib
import math
from collections.abc import Iterator
from typing import Any

from vllm_tracing.analysis.errors import Refused
from vllm_tracing.cli.slo import add_slo_argument, chosen_slo
from vllm_tracing.cli.terminal import Progress, Terminal
from vllm_tracing.cli.trace_files import add_input_arguments, typed
from vllm_tracing.cli.workload import read_traffic
from vllm_tracing.replay import process
from vllm_tracing.replay.experiment import Experiment
from vllm_tracing.replay.traffic import ROUND_ROBIN


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def factor(text: str) -> float:
    if not 0.001 <= (number := _number(text.removesuffix("x"))) <= 1000:
        raise ValueError(f"expected a factor from 0.001 to 1000, such as 1.5, not {text!r}")
    return number


def _share(text: str) -> float:
    if not 0 < (share := _number(text.removesuffix("%")) / (100 if "%" in text else 1)) <= 1:
        raise ValueError(f"expected a share such as 0.95 or 95%, not {text!r}")
    return share


def add_replay_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add_slo_argument(parser)
    parser.add_argument(
        "--attainment",
        type=typed(_share),
        default=0.95,
        metavar="SHARE",
        help="the share of the requests that must meet the SLO (default: 0.95)",
    )
    parser.add_argument(
        "--whole", action="store_true", help="replay all of a long file, and not stretches of it"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


@contextlib.contextmanager
def experimenting(
    args: argparse.Namespace, label: str, no_answer: dict[str, Any], routing: str = ROUND_ROBIN
) -> Iterator[Experiment]:
    """With `--json`, a refusal is also printed beside the keys of `no_answer`."""
    try:
        everything, chosen, period = read_traffic(args)
        with process.replayer() as run_jobs, Progress(label) as progress:
            yield Experiment(
                everything,
                chosen,
                period,
                run_jobs,
                lambda share: progress.update(share, "importing vLLM" if share is None else ""),
                slo=chosen_slo(args.slo, chosen),
                attainment=args.attainment,
                routing=routing,
                whole=args.whole,
            )
    except Refused as problem:
        if args.json:
            Terminal().print_json(no_answer | {"error": str(problem)})
        raise
