"""The demo's output directory. A rerun replaces the demo's files, and never anyone else's."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_tracing.analysis.errors import Refused

TRACES = "traces.jsonl"
REPORT = "report.html"
REQUESTS = "requests.jsonl"
METRICS = "vllm-metrics.txt"
LOG = "server.log"
DUMPS = "dumps"

_MARKER = ".vllm-tracing-demo"


@contextmanager
def claimed(directory: Path) -> Iterator[None]:
    files = [directory / name for name in (TRACES, REPORT, REQUESTS, METRICS, LOG)]
    marker = directory / _MARKER
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not marker.exists() and (taken := next(filter(os.path.lexists, files), None)):
            raise Refused(f"{taken} is not from a demo. Choose another directory with --output.")
        lock = marker.open("a")
    except OSError as error:
        raise Refused(
            f"Cannot write to {directory}: {error.strerror}. Choose a directory with --output."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"Another demo is writing to {directory}.") from None
        for file in (*files, *directory.glob(f"{DUMPS}/*-freeze.jsonl*")):
            file.unlink(missing_ok=True)
        yield
