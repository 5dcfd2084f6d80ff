"""Undecoded frames that wait for their turn: the first in memory, the rest in unnamed files.

An offline batch ends requests much faster than their spans can be built. Reading the sockets at
once, and decoding later, keeps that burst out of vLLM's processes and out of our memory.
"""

import os
import tempfile
from collections import deque
from typing import IO, Generic, NamedTuple, TypeVar

from vllm_tracing import guard

T = TypeVar("T")

IN_MEMORY = 16 << 20
_FILE_SIZE = 32 << 20  # A file's space is freed only when all of it has been read.


class _OnDisk(NamedTuple):
    file: IO[bytes]
    offset: int
    length: int


class Spool(Generic[T]):
    """A queue of frames, each with a label. It takes all that it is given, and says when full."""

    def __init__(self, directory: str, limit: int) -> None:
        self.limit = limit
        self.bytes = 0
        self._directory = directory
        self._entries: deque[tuple[T, bytes | _OnDisk]] = deque()
        self._in_memory = 0
        self._file: IO[bytes] | None = None  # The one being written.

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def fill(self) -> float:
        """1 or more when it is full. With no disk to write to, it holds four times IN_MEMORY."""
        return max(self.bytes / self.limit, max(self._in_memory - IN_MEMORY, 0) / (3 * IN_MEMORY))

    @property
    def oldest(self) -> T:
        return self._entries[0][0]

    def put(self, label: T, frames: bytes) -> None:
        self.bytes += len(frames)
        if frames and self._in_memory + len(frames) > IN_MEMORY:
            try:
                self._entries.append((label, self._write(frames)))
                return
            except OSError as error:
                guard.warn(
                    "spool",
                    f"Cannot spool records in {self._directory}: {error.strerror}. "
                    "They wait in memory, which holds fewer.",
                )
        self._in_memory += len(frames)
        self._entries.append((label, frames))

    def take(self) -> tuple[T, bytes]:
        label, stored = self._entries.popleft()
        if isinstance(stored, bytes):
            self._in_memory -= len(stored)
            self.bytes -= len(stored)
            return label, stored
        self.bytes -= stored.length
        frames = os.pread(stored.file.fileno(), stored.length, stored.offset)
        if stored.offset + stored.length == stored.file.tell():  # It was the file's last entry.
            stored.file.close()
        return label, frames

    def _write(self, frames: bytes) -> _OnDisk:
        if self._file is None or self._file.closed or self._file.tell() >= _FILE_SIZE:
            self._file = tempfile.TemporaryFile(dir=self._directory, buffering=0)
        file, offset, written = self._file, self._file.tell(), 0
        while written < len(frames):
            written += os.pwrite(file.fileno(), frames[written:], offset + written)
        file.seek(offset + written)
        return _OnDisk(file, offset, written)
