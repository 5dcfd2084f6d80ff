"""The arguments that say which traces to read, which `explain`, `report` and `compare` share."""

import argparse
import gc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from vllm_tracing.analysis.clock import EXAMPLES, parse_time, period_meant
from vllm_tracing.analysis.model import ALWAYS, Traces
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.analysis.selection import SHORT_KEYS, Condition, Selection, rows_have, where
from vllm_tracing.analysis.source import Lines, Source
from vllm_tracing.cli.servers import add_server_option, period
from vllm_tracing.cli.terminal import Progress, warn

_NODE_KEYS = ("server", "engine", "host.name", "service.name", "vllm.split.role")
T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """So that argparse prints the reason."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(str(problem)) from None

    return checked


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a trace file, plain or compressed: from TRACE_VLLM_FILE, the Collector, Grafana, "
        "Tempo or Jaeger. Several, such as traces.jsonl*, are read as one; - is standard input",
    )
    parser.add_argument(
        "--live",
        action="store_true",
        help="read the last minutes of a running server from its recorder, and no file",
    )
    add_server_option(parser)
    parser.add_argument(
        "--last", type=period, metavar="TIME", help="with --live: only so much, such as 30s or 2m"
    )
    parser.add_argument(
        "--since",
        type=typed(parse_time),
        metavar="TIME",
        help=f"only the requests in flight from then on. TIME is like {EXAMPLES}. It is "
        "local unless it has a zone, and 10m means ten minutes ago",
    )
    parser.add_argument(
        "--until", type=typed(parse_time), metavar="TIME", help="the end of that period"
    )
    add_where_argument(parser)


def sources(args: argparse.Namespace) -> list[Source]:
    """What the arguments of `add_input_arguments` name."""
    if args.live == bool(args.files):
        args.usage_error("give either FILE or --live")
    if not args.live:
        if args.server or args.last:
            args.usage_error("--server and --last go with --live. For a file, see --where, --since")
        return list(args.files)
    from vllm_tracing.transport.query import choose_server

    server = choose_server(args.server)
    return [Lines(f"The recorder of server {server.name}", server.recorded_lines(args.last))]


def select(everything: Traces, args: argparse.Namespace) -> Selection:
    """By the arguments of `add_input_arguments`. Raises BadSelection."""
    traces, is_timed = where(everything, args.where), args.since or args.until
    meant = period_meant(args.since, args.until, everything.extent()) if is_timed else ALWAYS
    return Selection(everything, traces, meant)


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
    parser.set_defaults(usage_error=parser.error)


def is_about_nodes(conditions: Sequence[Condition], by: str | None = None) -> bool:
    """A question about servers or engines takes each half of a split request by itself."""
    return any(key in _NODE_KEYS for key in (by, *(each.key for each in conditions)))


def load_for(paths: Sequence[Source], asked: Sequence[Condition], by: str | None = None) -> Traces:
    """For figures, so only the traces that they need are decoded."""
    keys, by_node = {by or "tenant", *(each.key for each in asked)}, is_about_nodes(asked, by)
    traces = load(paths, by_node=by_node, keep=0 if all(map(rows_have, keys)) else None)
    if traces.traced > len(traces.requests) and not all(rows_have(key, traces) for key in keys):
        return load(paths, by_node=by_node)
    return traces


def load(paths: Sequence[Source], **how: Any) -> Traces:
    """As `read_traces`, with a progress bar, and it prints the warnings."""
    with Progress("Reading:") as bar:
        traces = read_traces(paths, lambda share, n: bar.update(share, f"{n:,} spans"), **how)
    # What was read lives until the command ends, so the collector need never walk it.
    gc.freeze()
    for warning in traces.warnings:
        warn(warning)
    return traces
