"""Save a running server's recorder as a trace file: its latest requests, sampled or not."""

import argparse
import sys
from collections.abc import Iterator

from vllm_tracing.analysis.wording import count
from vllm_tracing.cli import output
from vllm_tracing.cli.servers import add_server_option, period
from vllm_tracing.cli.terminal import Progress, Terminal
from vllm_tracing.schema import names
from vllm_tracing.transport.query import choose_server

_REQUEST_SPANS = [f'"name":"{name}"'.encode() for name in (names.REQUEST_SPAN, names.CORE_SPAN)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="the trace file to write; compressed if it ends in .gz, and - is standard output",
    )
    parser.add_argument("--last", type=period, metavar="TIME", help="only the last 30s, 5m, ...")
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    server, requests = choose_server(args.server), 0

    def counted_lines() -> Iterator[bytes]:
        nonlocal requests
        with Progress("Saving") as progress:
            for line in server.recorded_lines(args.last):
                requests += any(name in line for name in _REQUEST_SPANS)
                progress.update(note=count(requests, "request"))
                yield line

    output.write(args.output, output.DUMP, counted_lines())
    if args.output != output.STDOUT:
        terminal = Terminal(sys.stderr)
        terminal.print(f"Saved {count(requests, 'request')} to {terminal.text(args.output)}")
    return 0
