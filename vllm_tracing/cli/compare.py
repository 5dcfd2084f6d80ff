"""Compare the traffic before and after a change: two trace files, or two parts of the same ones."""

import argparse
import glob
import os

from vllm_tracing.analysis.as_json import comparison_json
from vllm_tracing.analysis.clock import parse_time, period_meant
from vllm_tracing.analysis.comparison import Comparison, compare
from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.halves import Half, halves_at, halves_by
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.notes import SIMULATED_NOTE
from vllm_tracing.analysis.selection import Condition, where
from vllm_tracing.analysis.wording import count, duration, moment
from vllm_tracing.cli.side_by_side import comparison_sections, verdict_lines
from vllm_tracing.cli.slo import add_slo_argument, chosen_slo
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.cli.trace_files import add_where_argument, load_for, typed

REGRESSION = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="BEFORE and AFTER, each a trace file or a quoted pattern such as 'old.jsonl*'; with "
        "--at or --by, any number, read as one",
    )
    split = parser.add_mutually_exclusive_group()
    split.add_argument(
        "--at", type=typed(parse_time), metavar="TIME", help="split the files then, such as 14:05"
    )
    split.add_argument(
        "--by",
        metavar="KEY[=OLD]",
        help="split the files by an attribute with two values, such as service.version; or set "
        "the value OLD against all others",
    )
    add_where_argument(parser)
    add_slo_argument(parser)
    parser.add_argument(
        "--check", action="store_true", help=f"exit with {REGRESSION} on a regression beyond noise"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _matches(pattern: str) -> list[str]:
    found = [] if os.path.exists(pattern) else sorted(glob.glob(os.path.expanduser(pattern)))
    return found or [pattern]


def _read(patterns: list[str], conditions: list[Condition], key: str | None = None) -> Traces:
    paths = [path for pattern in patterns for path in _matches(pattern)]
    traces = load_for(paths, conditions, key)
    name = patterns[0] + (", ..." if len(patterns) > 1 else "")
    if not traces.table.size:
        kept = ", only traces that were kept for being bad" if traces.rows.size else ""
        raise BadSelection(f"{name} holds no request that counts in the figures{kept}.")
    try:
        chosen = where(traces, conditions)
    except BadSelection as problem:
        raise BadSelection(f"{name}: {problem}") from None
    if not chosen.table.size:
        raise BadSelection(f"{name}: no request that --where leaves counts in the figures.")
    return chosen


def _halves(args: argparse.Namespace) -> list[Half]:
    if args.at is None and args.by is None:
        if len(args.files) != 2:
            args.usage_error("give two files, BEFORE and AFTER, or split them with --at or --by")
        return [(pattern, _read([pattern], args.where)) for pattern in args.files]
    if args.at is not None:
        traces = _read(args.files, args.where)
        return halves_at(traces, period_meant(args.at, None, traces.extent())[0])
    key, equals, old = (part.strip() for part in args.by.partition("="))
    return halves_by(_read(args.files, args.where, key), key, old if equals else None)


def run(args: argparse.Namespace) -> int:
    halves = _halves(args)
    slo = chosen_slo(args.slo, *(traces for _, traces in halves))
    comparison, terminal = compare(halves, slo), Terminal()
    if args.json:
        regressions = [row.key for row in comparison.regressions]
        terminal.print_json(comparison_json(comparison) | {"regressions": regressions})
    else:
        terminal.print(*_lines(comparison, halves, terminal))
    return REGRESSION if args.check and comparison.regressions else 0


def _lines(comparison: Comparison, halves: list[Half], terminal: Terminal) -> list[str]:
    lines = []
    for title, (name, traces) in zip(("Before", "After"), halves, strict=True):
        start_ns, end_ns = traces.extent()
        lines.append(
            f"{terminal.paint(f'{title:6}', 'bold')} {terminal.text(name, 40)}: "
            f"{count(traces.table.size, 'request')} in {duration((end_ns - start_ns) / 1e9)}, "
            f"from {moment(start_ns)}"
        )
    simulated = [SIMULATED_NOTE] if all(traces.simulated for _, traces in halves) else []
    sections = {"Verdict": verdict_lines(comparison, terminal)}
    sections |= comparison_sections(comparison, terminal)
    notes = terminal.wrap([*simulated, *comparison.warnings], "yellow")
    return lines + notes + terminal.sections(sections)
