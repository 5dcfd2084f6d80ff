"""Writes a report so that only its owner can read it and no trace file is ever lost to it."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence

from vllm_tracing.analysis import source


class UnsafeOutput(OSError):
    """Writing there would destroy traces."""


def _holds_traces(path: str) -> bool:
    with contextlib.suppress(source.UnreadableFile):
        for _ in source.documents(path, lambda _: None, lambda _: None):
            return True
    return False


def check_destination(path: str, inputs: Sequence[str]) -> None:
    """Raises OSError now for what would otherwise fail, or do harm, after a long read."""
    if path == "-":
        return
    if os.path.isdir(path) or path.endswith(os.sep):
        raise IsADirectoryError("it is a directory")
    if os.path.isfile(path):
        if any(os.path.exists(other) and os.path.samefile(path, other) for other in inputs):
            raise UnsafeOutput("it is one of the input files")
        if _holds_traces(path):
            raise UnsafeOutput("it is a trace file, and would be lost")
    elif not os.path.isdir(os.path.dirname(os.path.realpath(path))) and not os.path.exists(path):
        raise FileNotFoundError("its directory does not exist")


def write_private(path: str, chunks: Iterable[str]) -> None:
    """All or nothing: a failure leaves an earlier file of that name as it was."""
    encoded = (chunk.encode() for chunk in chunks)
    if path == "-":
        sys.stdout.buffer.writelines(encoded)
        return
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe must be written to, not replaced.
        with open(path, "wb") as device:
            device.writelines(encoded)
        return
    target = os.path.realpath(path)
    descriptor, draft = tempfile.mkstemp(".tmp", ".report-", os.path.dirname(target))
    try:
        with open(descriptor, "wb") as file:
            file.writelines(encoded)
        os.replace(draft, target)
    except BaseException:
        os.unlink(draft)
        raise
