"""Save a running server's recorder as a trace file: its latest requests, sampled or not."""

import argparse
import contextlib
import gzip
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from vllm_tracing.analysis.wording import count
from vllm_tracing.cli.servers import add_server_option, period
from vllm_tracing.cli.terminal import Progress, Terminal, error
from vllm_tracing.schema import names
from vllm_tracing.transport.query import QueryError, choose_server

_LINE_START = b'{"resourceSpans"'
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
    path = args.output
    try:
        server = choose_server(args.server)
    except QueryError as problem:
        error(str(problem))
        return 1
    try:
        if path == "-":
            _copy(server.recorded_lines(args.last), sys.stdout.buffer)
            return 0
        with _replacing(path) as file:
            requests = _copy(server.recorded_lines(args.last), file)
    except QueryError as problem:
        error(f"Cannot dump server {server.name}: {problem}.")
        return 1
    except OSError as problem:
        if path == "-":
            raise
        error(f"Cannot write {path}: {problem.strerror or problem}.")
        return 1
    terminal = Terminal(sys.stderr)
    terminal.print(f"Saved {count(requests, 'request')} to {terminal.text(path)}")
    return 0


def _copy(lines: Iterable[bytes], file: Any) -> int:
    """Returns the number of requests."""
    requests = 0
    with Progress("Saving") as progress:
        for line in lines:
            file.write(line)
            requests += any(name in line for name in _REQUEST_SPANS)
            progress.update(note=count(requests, "request"))
    return requests


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """The file appears whole or not at all, with mode 0600. It replaces only a trace file."""
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device.
        with open(path, "wb") as stream:
            yield stream
        return
    target = os.path.realpath(path)
    if os.path.exists(target) and not _holds_traces(target):
        raise OSError("it exists, and is not a trace file")
    descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(target), prefix=".dump-")
    try:
        with open(descriptor, "wb") as file:
            if path.endswith(".gz"):
                with gzip.GzipFile("", "wb", 6, file) as packed:
                    yield packed
            else:
                yield file
        os.replace(temporary, target)
    except BaseException:
        os.unlink(temporary)
        raise


def _holds_traces(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(len(_LINE_START))
    if start.startswith(b"\x1f\x8b"):
        with contextlib.suppress(Exception), gzip.open(path) as packed:
            start = packed.read(len(_LINE_START))
    return start in (b"", _LINE_START)
