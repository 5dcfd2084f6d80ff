"""Opens a trace file as text, plain or compressed."""

import contextlib
import gzip
import io
import json
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, AnyStr, NamedTuple

from vllm_tracing.analysis import frames
from vllm_tracing.analysis.errors import UnreadableFile
from vllm_tracing.analysis.otlp import Document
from vllm_tracing.analysis.scanner import OUR_START, Scanner

EXPECTED = (
    "Expected OTLP, as TRACE_VLLM_FILE or the Collector's file exporter writes, or a "
    "download from Grafana, Tempo or Jaeger."
)

_GZIP = b"\x1f\x8b"
# Patterns for the start of a file.
_OTHER_FORMATS = {
    b"\xfd7zXZ": "is compressed with xz. Pipe it in: xz -dc FILE | vllm-tracing ... -",
    b"BZh": "is compressed with bzip2. Pipe it in: bzip2 -dc FILE | vllm-tracing ... -",
    b"PK\x03\x04": "is a zip archive. Unpack it first.",
    b".{257}ustar": "is a tar archive. Unpack it first.",
    _GZIP: "is compressed twice. Pipe it in: gzip -dc FILE | vllm-tracing ... -",
    b"(?i)<!doctype html": f"is an HTML page, not a trace file. {EXPECTED}",
}
# Text that gives away what a file without traces holds instead. The first match wins.
_OTHER_CONTENT = {
    '\\"resourceSpans\\"': "holds traces inside JSON strings, as in Docker's own log files. "
    "Pipe them in: docker logs CONTAINER | vllm-tracing ... -",
    '"resourceMetrics"': "holds OTLP metrics, not traces.",
    '"resourceLogs"': "holds OTLP logs, not traces.",
    '"traceEvents"': f"is a Perfetto trace, which ui.perfetto.dev opens. {EXPECTED}",
    '"rootServiceName"': "is the result of a Tempo search, which lists traces without their "
    "spans. Fetch each one from /api/traces/ID.",
    '"localEndpoint"': f"is in Zipkin's format. {EXPECTED}",
    '"traceID"': "looks like Jaeger's JSON, but holds no spans.",
}
_LONGEST_PIECE = 16 << 20  # Of a line.


class Lines(NamedTuple):
    """The lines of a trace file that come from elsewhere, such as a running server."""

    name: str
    lines: Iterator[bytes]


Source = str | Lines  # A path, or "-" for standard input.


class _RawReader(io.RawIOBase):
    def __init__(self, read_into: Callable[[Any], int]) -> None:
        self.readinto = read_into  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


def _decompressed(data: io.BufferedReader, warn: Callable[[str], None]) -> io.BufferedReader:
    """It ends where the compressed data is damaged."""
    errors: tuple[type[Exception], ...] = EOFError, zlib.error, gzip.BadGzipFile
    if data.peek(2).startswith(_GZIP):
        unpacked: Any = gzip.GzipFile(fileobj=data)
    elif data.peek(4).startswith(frames.ZSTD):
        import zstandard

        unpacked = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
        errors = (zstandard.ZstdError,)
    else:
        return data

    def read_into(buffer: Any) -> int:
        try:
            return 0 if unpacked.closed else int(unpacked.readinto1(buffer))
        except errors as problem:
            state = "is cut off" if isinstance(problem, EOFError) else "is damaged"
            warn(f"the compressed data {state}. Everything before that point was read.")
            unpacked.close()
            return 0

    return io.BufferedReader(_RawReader(read_into))


def size_of(path: Source) -> int | None:
    if isinstance(path, Lines):
        return None
    try:
        status = os.fstat(0) if path == "-" else os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def name_of(path: Source) -> str:
    if isinstance(path, Lines):
        return path.name
    return "standard input" if path == "-" else path


@contextlib.contextmanager
def _open(path: str, on_bytes: Callable[[int], None]) -> Iterator[io.BufferedReader]:
    """It reports the bytes that are read, as a pipe has no position to ask for."""
    if path == "-" and sys.stdin is None:
        raise UnreadableFile("Cannot read standard input: it is closed.")
    if path != "-" and not os.path.lexists(path) and os.path.exists(f"{path}.gz"):
        path += ".gz"  # Rotation has compressed it since the shell listed it.

    def read_into(buffer: Any) -> int:
        on_bytes(size := file.readinto(buffer))
        return size

    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            yield io.BufferedReader(_RawReader(read_into), 1 << 18)
    except IsADirectoryError:
        raise UnreadableFile(f"{path} is a directory. Name the trace files in it.") from None
    except OSError as error:
        raise UnreadableFile(f"Cannot read {name_of(path)}: {error.strerror or error}.") from None


def _what_it_is(head: str) -> str:
    if any(char < "\t" or char == "\ufffd" for char in head[:64]):
        return f"is binary, and no trace file. {EXPECTED}"
    for clue, problem in _OTHER_CONTENT.items():
        if clue in head:
            return problem
    if head.lstrip("\ufeff[ \t\r\n").startswith("{"):
        return f"is JSON, but not a trace file. {EXPECTED}"
    return f"is not a trace file. {EXPECTED}"


def _pieces(file: IO[AnyStr]) -> Iterator[AnyStr]:
    """Lines. Where there are no lines of OTLP among them, many at a time."""
    others = 0
    while line := file.readline(_LONGEST_PIECE):
        others = 0 if line[: len(OUR_START)] == OUR_START else others + 1
        yield line if others < 100 else line + file.read(1 << 16) + file.readline(_LONGEST_PIECE)


def _scanned(lines: Iterator[bytes], name: str, warn: Callable[[str], None]) -> Iterator[Document]:
    yield from (scanner := Scanner(warn)).documents(lines)
    if scanner.head and not scanner.began_a_document:
        raise UnreadableFile(f"{name} {_what_it_is(scanner.head)}")


def documents(
    path: Source, on_bytes: Callable[[int], None], warnings: list[str]
) -> Iterator[Document]:
    """Every JSON object with spans in the file. Damage is a warning, and the rest is read."""
    name = name_of(path)

    def warn(problem: str) -> None:
        warnings.append(f"{name}: {problem}")

    if isinstance(path, Lines):
        yield from _scanned(path.lines, name, warn)
        return
    with _open(path, on_bytes) as file:
        data = _decompressed(file, warn)
        head = data.peek(512)
        for magic, problem in _OTHER_FORMATS.items():
            if re.match(magic, head, re.DOTALL):
                raise UnreadableFile(f"{name} {problem}")
        if frames.is_framed(head):
            yield from frames.documents_in(data, warn)
        elif (encoding := json.detect_encoding(head)).startswith("utf-8"):
            yield from _scanned(_pieces(data), name, warn)
        else:
            text = io.TextIOWrapper(data, encoding, "replace")
            yield from _scanned(map(str.encode, _pieces(text)), name, warn)
