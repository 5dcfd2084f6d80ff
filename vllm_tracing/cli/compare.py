"""Compare the settings, latency and causes of trace files from before and after a change."""

import argparse
import glob
import json
import os

from vllm_tracing.analysis.as_json import comparison_json
from vllm_tracing.analysis.comparison import compare
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.selection import BadSelection, Condition, where
from vllm_tracing.analysis.source import UnreadableFile
from vllm_tracing.analysis.summary import SIMULATED_NOTE
from vllm_tracing.analysis.wording import count, duration, moment
from vllm_tracing.cli.side_by_side import comparison_sections
from vllm_tracing.cli.terminal import Terminal, error
from vllm_tracing.cli.trace_files import add_where_argument, is_about_nodes, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "before", metavar="BEFORE", help="a trace file, or a quoted pattern such as 'old.jsonl*'"
    )
    parser.add_argument("after", metavar="AFTER", help="likewise")
    add_where_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _read(pattern: str, conditions: list[Condition]) -> Traces:
    paths = [] if os.path.exists(pattern) else sorted(glob.glob(os.path.expanduser(pattern)))
    traces = load(paths or [pattern], by_node=is_about_nodes(conditions))
    if not traces.table.size:
        raise BadSelection(f"{pattern} holds no request.")
    try:
        return where(traces, conditions)
    except BadSelection as problem:
        raise BadSelection(f"{pattern}: {problem}") from None


def run(args: argparse.Namespace) -> int:
    try:
        comparison = compare(_read(args.before, args.where), _read(args.after, args.where))
    except (UnreadableFile, BadSelection) as problem:
        error(str(problem))
        return 1
    terminal = Terminal()
    if args.json:
        terminal.print(json.dumps(comparison_json(comparison), indent=2))
        return 0
    lines = []
    sides = {"Before": comparison.before.traces, "After": comparison.after.traces}
    for (title, traces), pattern in zip(sides.items(), (args.before, args.after), strict=True):
        start_ns, end_ns = traces.extent()
        lines.append(
            f"{terminal.paint(f'{title:6}', 'bold')} {terminal.text(pattern, 40)}: "
            f"{count(traces.table.size, 'request')} in {duration((end_ns - start_ns) / 1e9)}, "
            f"from {moment(start_ns)}"
        )
    simulated = [SIMULATED_NOTE] if all(traces.simulated for traces in sides.values()) else []
    for note in (*simulated, *comparison.warnings):
        lines += terminal.wrap(note, "yellow")
    terminal.print(*lines, *terminal.sections(comparison_sections(comparison, terminal)))
    return 0
