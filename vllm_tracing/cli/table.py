"""Write one row for each request as Parquet, for SQL in DuckDB, ClickHouse or Spark.

vllm-tracing table traces.jsonl* -o requests.parquet
"""

import argparse
import importlib.util
import sys

from vllm_tracing.analysis.notes import coverage_note
from vllm_tracing.analysis.selection import during, where
from vllm_tracing.analysis.wording import count
from vllm_tracing.cli import output
from vllm_tracing.cli.terminal import Terminal, error, warn
from vllm_tracing.cli.trace_files import (
    add_file_arguments,
    add_period_arguments,
    add_where_argument,
    chosen_period,
    load_for,
    sources,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add_period_arguments(parser)
    add_where_argument(parser)
    parser.add_argument(
        "-o", "--output", default="requests.parquet", metavar="FILE", help="default: %(default)s"
    )


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("pyarrow") is None:
        error("Parquet needs pyarrow: pip install pyarrow")
        return 1
    from vllm_tracing.analysis.parquet import parquet_of

    output.check(args.output, output.TABLE)
    everything = load_for(sources(args), args.where)
    chosen = during(where(everything, args.where), chosen_period(args, everything))
    if note := coverage_note(chosen):
        warn(note)
    output.write(args.output, output.TABLE, [parquet_of(chosen.table)])
    if args.output != output.STDOUT:
        terminal = Terminal(sys.stderr)
        rows = count(chosen.table.size, "request")
        terminal.print(f"Wrote {rows} to {terminal.text(args.output)}.")
    return 0
