"""The first line on every connection, by which each end learns if it can read the other.

An upgrade of the package leaves running servers with the old code, while a restarted export
process or a `status` command loads the new. So the form of this line must never change.
"""

import os
import socket
import zlib
from typing import NamedTuple, get_args

from vllm_tracing import __version__
from vllm_tracing.schema.records import Record, Values
from vllm_tracing.transport import frames
from vllm_tracing.transport.commands import Command

# Raise this when the framing, or the meaning of a field, changes. A record or a field that is
# added, removed or renamed changes the checksum by itself.
_REVISION = 3
_KINDS = (*get_args(Record), *Command.__args__, *Values.__subclasses__())
_SHAPES = repr(sorted((kind.__name__, kind.__struct_fields__) for kind in _KINDS))
PROTOCOL = f"{_REVISION}.{zlib.crc32(_SHAPES.encode()):08x}"
MAX_GREETING = 256
_READ_SIZE = 64 << 10  # For a much larger buffer, malloc would map new pages in each read.


class Greeting(NamedTuple):
    version: str
    protocol: str
    pid: int

    @property
    def is_compatible(self) -> bool:
        return self.protocol == PROTOCOL

    def __str__(self) -> str:
        return f"vllm-tracing {self.version} (protocol {self.protocol})"


def ours() -> Greeting:
    return Greeting(__version__, PROTOCOL, os.getpid())


def greeting() -> bytes:
    return f"vllm-tracing/{__version__}/{PROTOCOL} {os.getpid()}\n".encode()


def parse_greeting(line: bytes) -> Greeting:
    word, _, pid = line[:MAX_GREETING].decode("ascii", "replace").strip().partition(" ")
    parts = word.split("/")
    if (
        len(parts) != 3
        or parts[0] != "vllm-tracing"
        or not (pid.isdecimal() and word.isprintable())
    ):
        return Greeting(version="of an unknown version", protocol="unknown", pid=0)
    return Greeting(version=parts[1], protocol=parts[2], pid=int(pid))


class FrameReader:
    """What comes in on one connection: a greeting, and then frames."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.greeting: Greeting | None = None
        self._reassembler = frames.Reassembler()

    @property
    def is_incompatible(self) -> bool:
        return self.greeting is not None and not self.greeting.is_compatible

    def receive(self) -> bytes | None:
        """The whole frames that we can read, or None at the end. Raises BlockingIOError."""
        try:
            data = self.connection.recv(_READ_SIZE)
        except BlockingIOError:
            raise
        except OSError:
            data = b""
        if not data:
            return None
        whole = self._reassembler.whole_frames(data)
        if whole and self.greeting is None:
            line, _, whole = whole.partition(b"\n")
            self.greeting = parse_greeting(line)
        return b"" if self.is_incompatible else whole
