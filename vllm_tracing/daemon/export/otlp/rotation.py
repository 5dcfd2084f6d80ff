"""The earlier parts of a trace file: named by their time, compressed, and within a budget."""

import fcntl
import glob
import gzip
import os
import shutil
import threading
from contextlib import suppress
from datetime import datetime, timezone

from vllm_tracing import guard
from vllm_tracing.schema import settings

# Together they may take this many times the size of the file that is being written.
BUDGET = 3
_STAMP = f"{'[0-9]' * 8}T{'[0-9]' * 6}.{'[0-9]' * 6}Z"
_BLOCK = 1 << 20


class Rotation:
    def __init__(self, max_size: int) -> None:
        self.traces_deleted = 0
        self._budget, self._one_at_a_time = BUDGET * max_size, threading.Lock()

    def rotate(self, path: str) -> None:
        """Call it with the file locked. Compression takes seconds, so writing goes on meanwhile."""
        os.replace(path, f"{path}.{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%fZ}")
        threading.Thread(target=self._tidy, args=(path,), daemon=True).start()

    def _tidy(self, path: str) -> None:
        """This also completes what an exit cut short."""
        with self._one_at_a_time, guard.guarded("the trace file's rotation"):
            pattern = f"{glob.escape(path)}.{_STAMP}"
            plain = glob.glob(pattern)
            for name in plain:
                try:
                    _compress(name)
                except FileNotFoundError:
                    pass  # Another server that shares the file has done it.
                except OSError as error:
                    guard.warn("rotation", f"Cannot compress {name}: {error.strerror}.")
            room = self._budget
            for name in sorted({*plain, *glob.glob(f"{pattern}.gz")}, reverse=True):
                with suppress(OSError):
                    room -= os.path.getsize(name)
                    if room < 0:
                        self._delete(name, path)

    def _delete(self, name: str, path: str) -> None:
        with gzip.open(name) if name.endswith(".gz") else open(name, "rb") as file:
            os.unlink(name)
            if not self.traces_deleted:
                guard.log.info(
                    f"Rotation of {path} now deletes the oldest traces. "
                    f"{settings.FILE_MAX_SIZE.variable} sets how much is kept."
                )
            with suppress(EOFError):
                while block := file.read(_BLOCK):
                    self.traces_deleted += block.count(b"\n")


def _compress(path: str) -> None:
    # The draft is hidden, so that `FILE*` names only whole files.
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.gz")
    with open(path, "rb") as source:
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(source, fcntl.LOCK_EX)
        os.stat(path)
        try:
            descriptor = os.open(
                draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600
            )
            with open(descriptor, "wb") as file, gzip.open(file, "wb", compresslevel=6) as packed:
                shutil.copyfileobj(source, packed, _BLOCK)
            os.replace(draft, f"{path}.gz")
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
        os.unlink(path)
