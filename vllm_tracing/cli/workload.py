"""Write the traffic of a trace file in Mooncake's format, to replay it against a real server.

Each line has an arrival time, two lengths and made-up ids of the prompt's blocks, and no text.

  vllm-tracing workload traces.jsonl -o workload.jsonl
"""

import argparse
import json
import shlex
import sys

from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.wording import count
from vllm_tracing.cli import output
from vllm_tracing.cli.terminal import Terminal, warn
from vllm_tracing.cli.trace_files import add_input_arguments, load, positive, select, sources
from vllm_tracing.replay.recording import missing_traffic
from vllm_tracing.replay.traffic import traffic_in


def read_traffic(args: argparse.Namespace) -> tuple[Traces, Traces, tuple[int, int] | None]:
    """All that was read, what `--where` leaves of it, and the period, if one was given."""
    everything = load(sources(args), by_node=True, for_replay=True)
    if not everything.requests:
        raise BadSelection("The file holds no request.")
    asked = select(everything, args)
    return everything, asked.traces, asked.period


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o", "--output", default=output.STDOUT, metavar="FILE", help="default: standard output"
    )
    parser.add_argument(
        "--block-tokens",
        type=positive,
        default=512,
        metavar="N",
        help="the tokens for each id (default: 512, as Mooncake has it). A shared prefix is cut "
        "down to whole blocks, so 16 keeps more of the sharing",
    )


def run(args: argparse.Namespace) -> int:
    output.check(args.output, output.WORKLOAD)
    everything, chosen, period = read_traffic(args)
    traffic = traffic_in(everything, chosen, period)
    for sentence in dict.fromkeys(missing_traffic(traffic, everything)):
        warn(sentence)
    lines = [f"{json.dumps(line)}\n" for line in traffic.mooncake_lines(args.block_tokens)]
    output.write(args.output, output.WORKLOAD, map(str.encode, lines))
    if args.output == output.STDOUT:
        return 0
    Terminal(sys.stderr).print(
        f"Wrote {count(len(lines), 'request')}. To send them to a server:",
        "  vllm bench serve --model MODEL --dataset-name timed_trace \\",
        f"    --dataset-path {shlex.quote(args.output)} --timed-trace-sec-multiplier 0.001 \\",
        f"    --timed-trace-chunk-hash-size {args.block_tokens} --num-prompts {len(lines)}",
    )
    return 0
