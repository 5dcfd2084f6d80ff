"""The files that commands write: private, whole or absent, and in place of nothing but their like.

So a slip after `-o` costs no trace file, no input and none of the user's own files.
"""

import contextlib
import gzip
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from vllm_tracing.analysis.errors import Refused
from vllm_tracing.daemon.export.otlp.trace_file import LINE_START, is_stream

STDOUT = "-"
_SAMPLER = re.compile(rb'"vllm\.coverage\.sampler","value":{"stringValue":"([^"]*)')


class Kind(NamedTuple):
    """What a command writes, and how to tell an earlier one of those."""

    name: str
    is_in: Callable[[IO[bytes]], bool]


def _begins_with(pattern: bytes) -> Callable[[IO[bytes]], bool]:
    return lambda file: re.match(pattern, file.read(4096), re.DOTALL) is not None


def _is_dump(file: IO[bytes]) -> bool:
    """A server's trace file has the same lines, but its notes name a real sampler."""
    if file.read(len(LINE_START)) != LINE_START:
        return False
    found = False
    for line in file:
        if match := _SAMPLER.search(line):
            if match[1] != b"recorder":
                return False
            found = True
    return found


def _is_table(file: IO[bytes]) -> bool:
    """Parquet names its columns at the end."""
    if file.read(4) != b"PAR1":
        return False
    file.seek(max(file.seek(0, os.SEEK_END) - (1 << 20), 0))
    return b"ttft_time_own_prefill" in file.read()


DUMP = Kind("dump", _is_dump)
REPORT = Kind(
    "report",
    _begins_with(rb'<!doctype html>.*<title>vLLM request|{"traceEvents":\[\n[^\n]*"vLLM requests'),
)
TABLE = Kind("table", _is_table)
WORKLOAD = Kind("workload", _begins_with(rb'{"timestamp": ?\d+, ?"input_length"'))


@contextlib.contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as problem:
        why = problem.strerror or problem
        raise Refused(f"Cannot write {path}: {why}. Choose another name with -o.") from None


def check(path: str, kind: Kind) -> None:
    """Refuses now what would otherwise fail, or do harm, after a long read."""
    with _refusing(path):
        if os.path.isdir(path) or path.endswith(os.sep):
            raise IsADirectoryError("it is a directory")
        if path == STDOUT or is_stream(path):
            return
        if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
            raise FileNotFoundError("its directory does not exist")
        if os.path.exists(path) and os.path.getsize(path):
            with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error):
                with _open(path, "rb") as file:
                    if kind.is_in(file):
                        return
            raise FileExistsError(f"it exists, and is not an earlier {kind.name}")


def write(path: str, kind: Kind, chunks: Iterable[bytes]) -> None:
    """If it fails, an earlier file of that name is as it was. `.gz` compresses."""
    check(path, kind)
    with _refusing(path):
        if path == STDOUT:
            sys.stdout.buffer.writelines(chunks)
        elif is_stream(path):
            with open(path, "ab") as stream:
                stream.writelines(chunks)
        else:
            _replace(path, chunks)


def _replace(path: str, chunks: Iterable[bytes]) -> None:
    target = os.path.realpath(path)
    # The draft has the name that was given, which gzip stores.
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=os.path.dirname(target)) as private:
        draft = os.path.join(private, os.path.basename(path))
        os.close(os.open(draft, os.O_CREAT, 0o600))
        with _open(draft, "wb") as file:
            file.writelines(chunks)
        os.replace(draft, target)


def _open(path: str, mode: str) -> Any:
    return gzip.open(path, mode, compresslevel=6) if path.endswith(".gz") else open(path, mode)
