"""Appends whole lines to the trace file, which other servers may be appending to as well.

A full one is renamed by its time and compressed, and the oldest of those are deleted.
"""

import errno
import fcntl
import functools
import glob
import gzip
import os
import shutil
import stat
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.clients import Client, SendFailure, write_all
from vllm_tracing.schema import settings

FILE = "file"
LINE_START = b'{"resourceSpans"'
# Rotated files together may take this many times the size of the one that is being written.
BUDGET = 3
_PATIENCE = 1.0  # Seconds to wait for another writer's lock.
_APPEND = os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
# These can lead to the server's log, which is not ours to rotate.
_STREAMS = ("/dev/std", "/dev/fd/", "/proc/")
_STAMP = f"{'[0-9]' * 8}T{'[0-9]' * 6}.{'[0-9]' * 6}Z"


class TraceFile(Client):
    """Opens the file for each batch, so it follows a rotation or deletion by anyone."""

    name = FILE

    def __init__(self, path: str, headings: Mapping[str, bytes]) -> None:
        self.target, self._max_size = path, settings.FILE_MAX_SIZE.get()
        # A batch is never split between two files, so it must be small beside one.
        self.batch_bytes = min(self.batch_bytes, self._max_size // 16)
        self._stream: int | None = None  # A pipe or device stays open: its reader would see EOF.
        # Every file gets each of these lines once, ahead of the next batch. The caller adds more.
        self._headings = headings
        self._headings_in_this_file: tuple[bytes, ...] = ()
        self._inode = self._traces_deleted = 0
        self._tidying = threading.Lock()

    def send(self, payload: bytes) -> SendFailure | None:
        headings, deadline = tuple(self._headings.values()), time.monotonic() + _PATIENCE
        for line in headings:
            payload = payload.replace(line, b"")
        try:
            if self._stream is None and is_stream(self.target):
                # Not blocking at first, so that a pipe with no reader is an error. Then it waits
                # for a slow reader, as bytes in a pipe cannot be taken back.
                self._stream = os.open(self.target, os.O_WRONLY | _APPEND)
                os.set_blocking(self._stream, True)
            if self._stream is not None:
                write_all(self._stream, self._missing(headings) + payload)
            while self._stream is None and not self._append(headings, payload):
                if time.monotonic() > deadline:
                    raise OSError(errno.EAGAIN, "another process keeps it locked")
        except OSError as error:
            self.close()
            return SendFailure(error.strerror or type(error).__name__, retry=True)
        self._headings_in_this_file = headings
        return None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            os.close(stream)

    def health(self) -> dict[str, Any]:
        return super().health() | {"traces_deleted_by_rotation": self._traces_deleted}

    def _missing(self, headings: tuple[bytes, ...]) -> bytes:
        return b"".join(line for line in headings if line not in self._headings_in_this_file)

    def _append(self, headings: tuple[bytes, ...], payload: bytes) -> bool:
        """False if the file was busy or has just been rotated, so that it must be opened again."""
        file = _open(path := os.path.realpath(self.target))
        try:
            if not _lock(file, path):
                time.sleep(0.01)
                return False
            status = os.fstat(file)
            if stat.S_IMODE(status.st_mode) & 0o077 and status.st_uid == os.geteuid():
                with suppress(OSError):  # Some mounts have no modes.
                    os.fchmod(file, 0o600)
            if status.st_ino != self._inode or not status.st_size:
                self._inode, self._headings_in_this_file = status.st_ino, ()
            payload = self._missing(headings) + payload
            if status.st_size and os.pread(file, 1, status.st_size - 1) != b"\n":
                payload = b"\n" + payload  # A torn line must not swallow ours.
            if status.st_size and status.st_size + len(payload) > self._max_size:
                os.replace(path, f"{path}.{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%fZ}")
                # Compression takes seconds, so writing goes on meanwhile.
                threading.Thread(target=self._tidy, args=(path,), daemon=True).start()
                return False
            try:
                write_all(file, payload)
            except OSError:
                # The batch will be written again, so take back the part that fitted.
                with suppress(OSError):
                    os.ftruncate(file, status.st_size)
                raise
            return True
        finally:
            os.close(file)

    def _tidy(self, path: str) -> None:
        """This also completes what an exit cut short."""
        with self._tidying, guard.guarded("the trace file's rotation"):
            pattern, room = f"{glob.escape(path)}.{_STAMP}", BUDGET * self._max_size
            for name in (plain := glob.glob(pattern)):
                try:
                    with suppress(FileNotFoundError):  # Another server has done it.
                        _compress(name)
                except OSError as error:
                    guard.warn("rotation", f"Cannot compress {name}: {error.strerror}.")
            for name in sorted({*plain, *glob.glob(f"{pattern}.gz")}, reverse=True):
                with suppress(OSError, EOFError):
                    room -= os.path.getsize(name)
                    if room < 0:
                        self._delete(name)

    def _delete(self, name: str) -> None:
        with gzip.open(name) if name.endswith(".gz") else open(name, "rb") as file:
            os.unlink(name)
            if not self._traces_deleted:
                guard.log.info(
                    f"Rotation of {self.target} now deletes the oldest traces. "
                    f"{settings.FILE_MAX_SIZE.variable} sets how much is kept."
                )
            while block := file.read(1 << 20):
                self._traces_deleted += block.count(b"\n")


def is_stream(path: str) -> bool:
    """A pipe, a device or a descriptor: it is written to, and never rotated or replaced."""
    if path.startswith(_STREAMS):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


@functools.cache
def hold_open(path: str) -> None:
    """Keep a named pipe open until we exit, as its reader would leave at an end-of-file."""
    with suppress(OSError):
        if stat.S_ISFIFO(os.stat(path).st_mode):
            os.open(path, os.O_WRONLY | _APPEND)


def claim(path: str) -> None:
    """Raises ValueError with the cause unless `path` can serve as a trace file right now."""
    if path.startswith(_STREAMS) or not os.path.isabs(path):
        raise ValueError(f"{path} is not the full path of an ordinary file")
    try:
        os.close(_open(os.path.realpath(path)))
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from None


def _open(path: str) -> int:
    """A file of another kind is never changed: it counts as one that cannot be written."""
    with suppress(FileNotFoundError):
        if not (stat.S_ISREG(os.stat(path).st_mode) and _holds_traces_or_nothing(path)):
            raise OSError(errno.EEXIST, f"{path} exists and is not a trace file")
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT | _APPEND, 0o600)


def _holds_traces_or_nothing(path: str) -> bool:
    with open(path, "rb") as file:
        # The first line may be torn, or be the blank one that `echo > FILE` leaves.
        first_line = file.read(4096).lstrip().partition(b"\n")[0][: len(LINE_START)]
    return first_line != b"{" and LINE_START.startswith(first_line)  # That one is indented JSON.


def _lock(file: int, path: str) -> bool:
    """False if another process holds the file, or has moved it since it was opened."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file), os.stat(path))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:
        return True  # A file system without locks; O_APPEND still keeps local writers apart.


def _compress(path: str) -> None:
    # The draft is hidden, so that `FILE*` names only whole files.
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.gz")
    with open(path, "rb") as source:
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(source, fcntl.LOCK_EX)
        os.stat(path)
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            with (
                open(os.open(draft, flags, 0o600), "wb") as file,
                gzip.open(file, "wb", 6) as packed,
            ):
                shutil.copyfileobj(source, packed, 1 << 20)
            os.replace(draft, f"{path}.gz")
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)
        os.unlink(path)
