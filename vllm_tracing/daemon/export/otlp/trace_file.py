"""Appends whole lines to the trace file, which other servers may be appending to as well."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Mapping
from contextlib import suppress

from vllm_tracing.daemon.export.otlp.clients import SendFailure, write_all
from vllm_tracing.daemon.export.otlp.rotation import Rotation

_PATIENCE = 1.0  # Seconds to wait for another writer's lock.
_APPEND = os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
LINE_START = b'{"resourceSpans"'
# These can lead to the server's log, which is not ours to rotate.
_STREAMS = ("/dev/std", "/dev/fd/", "/proc/")


class _ForeignFile(OSError):
    def __init__(self, path: str) -> None:
        super().__init__(errno.EEXIST, f"{path} exists and is not a trace file")


class TraceFile:
    """Opens the file for each batch, so it follows a rotation or deletion by anyone.

    A file of another kind is never changed: it counts as one that cannot be written.
    """

    def __init__(self, path: str, max_size: int, headings: Mapping[str, bytes]) -> None:
        self._path, self._max_size = path, max_size
        self._stream: int | None = None  # A pipe or device stays open: its reader would see EOF.
        self.rotation = Rotation(max_size)
        # Every file gets each of these lines once, ahead of the next batch. The caller adds more.
        self._headings = headings
        self._headings_in_this_file: tuple[bytes, ...] = ()
        self._inode = 0

    def send(self, payload: bytes) -> SendFailure | None:
        try:
            if self._stream is not None or is_stream(self._path):
                self._write_to_stream(payload)
            else:
                deadline = time.monotonic() + _PATIENCE
                while not self._append(payload):
                    if time.monotonic() > deadline:
                        raise OSError(errno.EAGAIN, "another process keeps it locked")
        except OSError as error:
            self.close()
            return SendFailure(error.strerror or type(error).__name__, retry=True)
        return None

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            os.close(stream)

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
            if not _holds_traces_or_nothing(path):
                raise _ForeignFile(path)
            if stat.S_IMODE(status.st_mode) & 0o077 and status.st_uid == os.geteuid():
                with suppress(OSError):  # Some mounts have no modes.
                    os.fchmod(file, 0o600)
            if self._inode and (status.st_ino != self._inode or not status.st_size):
                self._headings_in_this_file = ()
            headings = tuple(self._headings.values())
            payload = self._with_each_once(headings, payload)
            if status.st_size and os.pread(file, 1, status.st_size - 1) != b"\n":
                payload = b"\n" + payload  # A torn line must not swallow ours.
            if status.st_size and status.st_size + len(payload) > self._max_size:
                self.rotation.rotate(path)
                return False
            try:
                write_all(file, payload)
            except OSError:
                # The batch will be written again, so take back the part that fitted.
                with suppress(OSError):
                    os.ftruncate(file, status.st_size)
                raise
            self._inode, self._headings_in_this_file = status.st_ino, headings
            return True
        finally:
            os.close(file)

    def _with_each_once(self, headings: tuple[bytes, ...], payload: bytes) -> bytes:
        for line in headings:
            payload = payload.replace(line, b"")
        missing = [line for line in headings if line not in self._headings_in_this_file]
        return b"".join([*missing, payload])

    def _write_to_stream(self, payload: bytes) -> None:
        """Bytes in a pipe cannot be taken back, so this waits for a slow reader."""
        if self._stream is None:
            # Not blocking, so that a pipe with no reader is an error.
            self._stream = os.open(self._path, os.O_WRONLY | _APPEND)
            os.set_blocking(self._stream, True)
        headings = tuple(self._headings.values())
        write_all(self._stream, self._with_each_once(headings, payload))
        self._headings_in_this_file = headings


def is_stream(path: str) -> bool:
    """A pipe, a device or a descriptor: it is written to, and never rotated or replaced."""
    if path.startswith(_STREAMS):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def hold_open(path: str) -> None:
    """Keep a named pipe open until we exit, as its reader would leave at an end-of-file."""
    with suppress(OSError):
        if stat.S_ISFIFO(os.stat(path).st_mode):
            os.open(path, os.O_WRONLY | _APPEND)


def claim(path: str) -> None:
    """Raises ValueError with the cause unless `path` can serve as a trace file right now."""
    real = os.path.realpath(path)
    if path.startswith(_STREAMS) or not os.path.isabs(path):
        raise ValueError(f"{path} is not the full path of an ordinary file")
    try:
        if not _holds_traces_or_nothing(real):
            raise _ForeignFile(real)
        os.makedirs(os.path.dirname(real), mode=0o700, exist_ok=True)
        os.close(os.open(real, os.O_RDWR | os.O_CREAT | _APPEND, 0o600))
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from None


def _holds_traces_or_nothing(path: str) -> bool:
    if not os.path.isfile(path):
        return not os.path.lexists(path)
    with open(path, "rb") as file:
        # The first line may be torn, or be the blank one that `echo > FILE` leaves.
        first_line = file.read(4096).lstrip().partition(b"\n")[0][: len(LINE_START)]
    return first_line != b"{" and LINE_START.startswith(first_line)  # That one is indented JSON.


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
