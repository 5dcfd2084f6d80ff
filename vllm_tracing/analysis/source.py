"""Opens a trace file as text, plain or compressed."""

import contextlib
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vllm_tracing.analysis import frames
from vllm_tracing.analysis.errors import UnreadableFile
from vllm_tracing.analysis.otlp import Document
from vllm_tracing.analysis.scanner import Scanner

EXPECTED = (
    "Expected OTLP, as TRACE_VLLM_FILE or the Collector's file exporter writes, or a "
    "download from Grafana, Tempo or Jaeger."
)

_OTHER_FORMATS = {
    b"\xfd7zXZ": "is compressed with xz. Pipe it in: xz -dc FILE | vllm-tracing ... -",
    b"BZh": "is compressed with bzip2. Pipe it in: bzip2 -dc FILE | vllm-tracing ... -",
    b"PK\x03\x04": "is a zip archive. Unpack it first.",
    b"\x1f\x8b": "is compressed twice. Pipe it in: gzip -dc FILE | vllm-tracing ... -",
    b"<!doctype html": f"is an HTML page, not a trace file. {EXPECTED}",
    b"<!DOCTYPE html": f"is an HTML page, not a trace file. {EXPECTED}",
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
_BROKEN = EOFError, zlib.error, gzip.BadGzipFile, frames.BadZstd


class Lines(NamedTuple):
    """The lines of a trace file that come from elsewhere, such as a running server."""

    name: str
    lines: Iterator[bytes]


Source = str | Lines  # A path, or "-" for standard input.


class _CountingReader(io.RawIOBase):
    """Reports the bytes read so far, as a pipe or a gzip stream has no position to ask for."""

    def __init__(self, file: io.BufferedIOBase, on_bytes: Callable[[int], None]) -> None:
        self._file, self._on_bytes = file, on_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(buffer)
        self._on_bytes(size)
        return size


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


def _refuse_other_formats(head: bytes, name: str) -> None:
    for magic, problem in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UnreadableFile(f"{name} {problem}")
    if head[257:262] == b"ustar":
        raise UnreadableFile(f"{name} is a tar archive. Unpack it first.")


@contextlib.contextmanager
def _open(path: str, on_bytes: Callable[[int], None]) -> Iterator[Any]:
    """Its bytes, decompressed."""
    if path == "-" and sys.stdin is None:
        raise UnreadableFile("Cannot read standard input: it is closed.")
    if path != "-" and not os.path.lexists(path) and os.path.exists(f"{path}.gz"):
        path += ".gz"  # Rotation has compressed it since the shell listed it.
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        data: Any = io.BufferedReader(_CountingReader(file, on_bytes), 1 << 18)
        if data.peek(2).startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=data)
        elif data.peek(4).startswith(frames.ZSTD):
            data = io.BufferedReader(frames.Unzstd(data))
        _refuse_other_formats(data.peek(512)[:512], name_of(path))
        yield data


def _what_it_is(head: str) -> str:
    if any(char < "\t" or char == "\ufffd" for char in head[:64]):
        return f"is binary, and no trace file. {EXPECTED}"
    for clue, problem in _OTHER_CONTENT.items():
        if clue in head:
            return problem
    if head.lstrip("\ufeff[ \t\r\n").startswith("{"):
        return f"is JSON, but not a trace file. {EXPECTED}"
    return f"is not a trace file. {EXPECTED}"


def documents(
    path: Source, on_bytes: Callable[[int], None], warn: Callable[[str], None]
) -> Iterator[Document]:
    """Every JSON object with spans in the file. Damage goes to `warn`, and the rest is read."""
    name = name_of(path)
    broken: Exception | None = None

    def warn_of(problem: str) -> None:
        warn(f"{name}: {problem}")

    if isinstance(path, Lines):
        lines = path.lines

        def read_line(_size: int) -> str:
            on_bytes(len(line := next(lines, b"")))
            return line.decode(errors="replace")

        yield from (scanner := Scanner(read_line, warn_of))
        scanner.report_damage()
        return

    def read(size: int) -> str:
        """Gzip data in small pieces, so that damage costs none of the text before it."""
        nonlocal broken
        pieces, left = [], size
        step = 4096 if isinstance(text.buffer, gzip.GzipFile) else size
        try:
            while left > 0 and not broken and (piece := text.read(min(left, step))):
                pieces.append(piece)
                left -= len(piece)
            if not broken:
                pieces.append(text.readline(1 << 22))
        except _BROKEN as problem:
            broken = problem
        return "".join(pieces)

    scanner = Scanner(read, warn_of)
    try:
        with _open(path, on_bytes) as data:
            if frames.is_framed(head := data.peek(512)):
                yield from frames.documents_in(data, warn_of)
            else:
                text = io.TextIOWrapper(data, json.detect_encoding(head), "replace", "\n")
                with text:
                    yield from scanner
    except _BROKEN as problem:
        broken = problem
    except IsADirectoryError:
        raise UnreadableFile(f"{name} is a directory. Name the trace files in it.") from None
    except OSError as problem:
        raise UnreadableFile(f"Cannot read {name}: {problem.strerror or problem}.") from None
    if broken:
        damage = "is cut off" if isinstance(broken, EOFError) else "is damaged"
        warn_of(f"the compressed data {damage}. Everything before that point was read.")
    if scanner.head and not scanner.began_a_document:
        raise UnreadableFile(f"{name} {_what_it_is(scanner.head)}")
    scanner.report_damage()
