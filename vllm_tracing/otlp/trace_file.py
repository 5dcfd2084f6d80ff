"""Appends whole lines to the trace file, which other servers may be appending to as well."""

import errno
import fcntl
import os
import stat
import sys
import time
from contextlib import suppress

from vllm_tracing.otlp.attempts import Failure

ROTATED_FILES = 3
_PATIENCE = 1.0  # Seconds to wait for another writer's lock.
_APPEND = os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY


class TraceFile:
    """Opens the file for each batch, so it follows a rotation or deletion by anyone."""

    def __init__(self, path: str, max_size: int) -> None:
        self._path, self._max_size = path, max_size
        self._stream: int | None = None  # A pipe or device stays open: its reader would see EOF.

    def send(self, payload: bytes, timeout: float | None = None) -> Failure | None:
        try:
            if self._stream is not None or self._is_stream():
                self._write_to_stream(payload)
            else:
                deadline = time.monotonic() + _PATIENCE
                while not self._append(payload):
                    if time.monotonic() > deadline:
                        raise OSError(errno.EAGAIN, "another process keeps it locked")
        except OSError as error:
            self.close()
            return Failure(error.strerror or type(error).__name__, retry=True)
        return None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            os.close(stream)

    def _is_stream(self) -> bool:
        # /dev/stderr can lead to the server's log, which is not ours to rotate.
        if self._path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
            return True
        return os.path.exists(self._path) and not os.path.isfile(self._path)

    def _append(self, payload: bytes) -> bool:
        """False if the file was busy or has just been rotated, so that it must be opened again."""
        path = os.path.realpath(self._path)
        if not os.path.exists(os.path.dirname(path)):
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        file = os.open(path, os.O_RDWR | os.O_CREAT | _APPEND, 0o600)
        try:
            if not _lock(file):
                time.sleep(0.01)
                return False
            status = os.fstat(file)
            if not _still_at(path, status):
                return False
            if stat.S_IMODE(status.st_mode) & 0o077 and status.st_uid == os.geteuid():
                with suppress(OSError):  # Some mounts have no modes.
                    os.fchmod(file, 0o600)
            if status.st_size and os.pread(file, 1, status.st_size - 1) != b"\n":
                payload = b"\n" + payload  # A torn line must not swallow ours.
            if status.st_size and status.st_size + len(payload) > self._max_size:
                _rotate(path)
                return False
            try:
                while payload:
                    payload = payload[os.write(file, payload) :]
            except OSError:
                # The batch will be written again, so take back the part that fitted.
                with suppress(OSError):
                    os.ftruncate(file, status.st_size)
                raise
            return True
        finally:
            os.close(file)

    def _write_to_stream(self, payload: bytes) -> None:
        """Bytes in a pipe cannot be taken back, so this waits for a slow reader."""
        if self._stream is None:
            # Not blocking, so that a pipe with no reader is an error.
            self._stream = os.open(self._path, os.O_WRONLY | _APPEND)
            os.set_blocking(self._stream, True)
        while payload:
            payload = payload[os.write(self._stream, payload) :]


class Console:
    """Standard error, where the server's log goes."""

    def send(self, payload: bytes, timeout: float | None = None) -> Failure | None:
        try:
            sys.stderr.write(payload.decode().removesuffix("\n") + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            return Failure("standard error is closed")
        return None

    def close(self) -> None:
        """Standard error is not ours to close."""


def _lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # A file system without locks; O_APPEND still keeps local writers apart.
    return True


def _still_at(path: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(status, os.stat(path))
    except FileNotFoundError:
        return False


def _rotate(path: str) -> None:
    for number in range(ROTATED_FILES, 1, -1):
        with suppress(FileNotFoundError):
            os.replace(f"{path}.{number - 1}", f"{path}.{number}")
    os.replace(path, f"{path}.1")
