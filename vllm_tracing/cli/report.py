"""Write a trace file as one self-contained HTML page, or as a trace for Perfetto."""

import argparse
import contextlib
import sys
from dataclasses import replace
from functools import partial

from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.handover import join_halves
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.notes import SIMULATED_NOTE
from vllm_tracing.analysis.selection import where
from vllm_tracing.analysis.wording import count
from vllm_tracing.cli import output
from vllm_tracing.cli.slo import add_slo_argument, chosen_slo
from vllm_tracing.cli.terminal import Progress, Terminal
from vllm_tracing.cli.trace_files import add_input_arguments, is_about_nodes, load, select, sources
from vllm_tracing.report.page import page
from vllm_tracing.report.perfetto import perfetto
from vllm_tracing.report.traffic import MOST_TRACES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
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


def _read(args: argparse.Namespace) -> tuple[Traces, Traces | None]:
    """What was chosen; and if it has split requests, the same with each node's half by itself."""
    is_of_all = not (args.perfetto or args.where or args.since or args.until)
    by_node = load(sources(args), by_node=True, keep=MOST_TRACES if is_of_all else None)
    traces = by_node if is_about_nodes(args.where) else join_halves(by_node)
    asked = select(traces, args)
    chosen = asked.chosen
    if traces is not by_node:
        # What only a whole request has, such as a hand-over, chooses no half.
        with contextlib.suppress(BadSelection):
            return chosen, replace(asked, traces=where(by_node, args.where)).chosen
    return chosen, None


def run(args: argparse.Namespace) -> int:
    path = args.output or ("report.perfetto.json" if args.perfetto else "report.html")
    output.check(path, output.REPORT)
    traces, by_node = _read(args)
    slo = chosen_slo(args.slo, traces)
    with Progress("Writing the report") as bar:
        write = perfetto if args.perfetto else partial(page, slo=slo, by_node=by_node)
        output.write(path, output.REPORT, map(str.encode, write(traces, bar.update)))
    if path != output.STDOUT:
        # Not on stdout, which the path may name.
        terminal = Terminal(sys.stderr)
        viewer = "at ui.perfetto.dev" if args.perfetto else "in a browser"
        name = terminal.paint(terminal.text(path), "bold")
        size = max(0 if args.perfetto else traces.table.size, len(traces.requests))
        terminal.print(f"Wrote {count(size, 'request')} to {name}. Open it {viewer}.")
        if traces.simulated:
            terminal.print(terminal.paint(SIMULATED_NOTE, "dim"))
    return 0
