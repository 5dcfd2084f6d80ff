"""Write one row for each request as Parquet, for SQL in DuckDB, ClickHouse or Spark.

vllm-tracing table traces.jsonl* -o requests.parquet
"""

import argparse
import importlib.util
import sys

from vllm_tracing.analysis.errors import Refused
from vllm_tracing.analysis.notes import coverage_note
from vllm_tracing.analysis.wording import count
from vllm_tracing.cli import output
from vllm_tracing.cli.terminal import Terminal, warn
from vllm_tracing.cli.trace_files import add_input_arguments, load_for, select, sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o", "--output", default="requests.parquet", metavar="FILE", help="default: %(default)s"
    )


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("pyarrow") is None:
        raise Refused("Parquet needs pyarrow: pip install pyarrow")
    from vllm_tracing.analysis.parquet import parquet_of

    output.check(args.output, output.TABLE)
    chosen = select(load_for(sources(args), args.where), args).chosen
    if note := coverage_note(chosen):
        warn(note)
    output.write(args.output, output.TABLE, [parquet_of(chosen.table)])
    if args.output != output.STDOUT:
        terminal, rows = Terminal(sys.stderr), count(chosen.table.size, "request")
        terminal.print(f"Wrote {rows} to {terminal.text(args.output)}.")
    return 0
