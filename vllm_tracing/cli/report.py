"""Write a trace file as one self-contained HTML page, or as a trace for Perfetto."""

import argparse
import contextlib
import os
import sys

from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.handover import join_halves
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.notes import SIMULATED_NOTE
from vllm_tracing.analysis.selection import during, where
from vllm_tracing.analysis.wording import count
from vllm_tracing.cli import output
from vllm_tracing.cli.slo import add_slo_argument, chosen_slo
from vllm_tracing.cli.terminal import Progress, Terminal
from vllm_tracing.cli.trace_files import (
    add_file_arguments,
    add_period_arguments,
    add_where_argument,
    chosen_period,
    is_about_nodes,
    load,
    sources,
)
from vllm_tracing.report.page import page
from vllm_tracing.report.perfetto import perfetto
from vllm_tracing.report.traffic import MOST_TRACES
from vllm_tracing.schema.slo import Slo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add_period_arguments(parser)
    add_where_argument(parser)
    add_slo_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        help="where to write; - is standard output (default: report.html, or "
        "report.perfetto.json with --perfetto)",
    )
    parser.add_argument(
        "--perfetto", action="store_true", help="write a trace for Perfetto instead of the page"
    )


def write_report(
    traces: Traces,
    path: str | os.PathLike[str],
    *,
    for_perfetto: bool = False,
    slo: Slo | None = None,
    by_node: Traces | None = None,
) -> None:
    """Raises Refused."""
    with Progress("Writing the report") as progress:
        chunks = (
            perfetto(traces, progress.update)
            if for_perfetto
            else page(traces, progress.update, slo, by_node)
        )
        output.write(os.fspath(path), output.REPORT, map(str.encode, chunks))


def _read(args: argparse.Namespace) -> tuple[Traces, Traces | None]:
    """What was chosen; and if it has split requests, the same with each node's half by itself."""
    is_of_all = not (args.perfetto or args.where or args.since or args.until)
    by_node = load(sources(args), by_node=True, keep=MOST_TRACES if is_of_all else None)
    traces = by_node if is_about_nodes(args.where) else join_halves(by_node)
    period = chosen_period(args, traces)
    chosen = during(where(traces, args.where), period)
    if traces is not by_node:
        # What only a whole request has, such as a hand-over, chooses no half.
        with contextlib.suppress(BadSelection):
            return chosen, during(where(by_node, args.where), period)
    return chosen, None


def run(args: argparse.Namespace) -> int:
    path = args.output or ("report.perfetto.json" if args.perfetto else "report.html")
    output.check(path, output.REPORT)
    traces, by_node = _read(args)
    slo = chosen_slo(args.slo, traces)
    write_report(traces, path, for_perfetto=args.perfetto, slo=slo, by_node=by_node)
    if path != output.STDOUT:
        # Not on stdout, which the path may name.
        terminal = Terminal(sys.stderr)
        viewer = "at ui.perfetto.dev" if args.perfetto else "in a browser"
        name = terminal.paint(terminal.text(path), "bold")
        size = (
            len(traces.requests) if args.perfetto else max(traces.table.size, len(traces.requests))
        )
        terminal.print(f"Wrote {count(size, 'request')} to {name}. Open it {viewer}.")
        if traces.simulated:
            terminal.print(terminal.paint(SIMULATED_NOTE, "dim"))
    return 0
