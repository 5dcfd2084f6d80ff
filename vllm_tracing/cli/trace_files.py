"""The arguments that say which traces to read, which `explain`, `report` and `compare` share."""

import argparse
import gc
import os
from collections.abc import Collection, Sequence

from vllm_tracing.cli.terminal import Progress, warn
from vllm_tracing.reading.model import Traces
from vllm_tracing.reading.reader import read_traces
from vllm_tracing.reading.selection import SHORT_KEYS, Condition


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a trace file, plain or gzip: from TRACE_VLLM_FILE, the Collector's file exporter, "
        "Grafana, Tempo or Jaeger. Several, such as traces.jsonl*, are read as one; - is standard "
        "input",
    )


def _condition(text: str) -> Condition:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key.rstrip("! "):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE or KEY!=VALUE, not {text!r}")
    return Condition(key=key.rstrip("! "), value=value, negated=key.endswith("!"))


def add_where_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--where",
        type=_condition,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"only the requests with that value, or without it for KEY!=VALUE. KEY is "
        f"{', '.join(SHORT_KEYS)} or any attribute. May be repeated",
    )


def load(paths: Sequence[str | os.PathLike[str]], keep: Collection[str] = ()) -> Traces:
    """Reads with a progress bar and prints the warnings. Raises UnreadableFile."""
    with Progress("Reading:") as progress:
        traces = read_traces(
            [os.fspath(path) for path in paths],
            lambda share, spans: progress.update(share, f"{spans:,} spans"),
            keep,
        )
    # What was read lives until the command ends, so the collector need never walk it.
    gc.freeze()
    for warning in traces.warnings:
        warn(warning)
    return traces
