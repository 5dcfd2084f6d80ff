"""What the commands that address one running server have in common."""

import argparse

from vllm_tracing.schema import parsers


def add_server_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--server",
        metavar="WHICH",
        help="with several servers: a name from `vllm-tracing status`, a model, or a process id",
    )


def period(text: str) -> float:
    """An argparse type for a length of time."""
    try:
        seconds = parsers.seconds(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 366 * 86400:
        raise argparse.ArgumentTypeError("expected a time such as 30s, 10m or 1h, up to a year")
    return seconds
