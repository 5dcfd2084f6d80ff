"""The export process's end of the socket. Nothing here waits for a peer."""

import contextlib
import json
import os
import selectors
import socket
import time
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_tracing import guard
from vllm_tracing.transport import address, frames, launch, protocol
from vllm_tracing.transport.commands import Command

_READS_IN_A_ROW = 128
_MAX_UNREAD = 1 << 20
_WRITE_SLICE = 0.02
_READER_PATIENCE = 60.0


class Peer(protocol.FrameReader):
    """One connection: a sender, or a command such as `status`."""

    def __init__(self, connection: socket.socket, pid: int | None) -> None:
        super().__init__(connection)
        self.pid = pid
        self._unsent = bytearray(protocol.greeting())
        self._body: Iterator[bytes] | None = None
        self._progress_at = time.monotonic()

    @property
    def is_answering(self) -> bool:
        return self._body is not None

    def send(self, command: Command) -> None:
        """A peer that has long stopped reading just misses it."""
        if len(self._unsent) < _MAX_UNREAD:
            self._unsent += frames.encode([command])[0]
            self.write()

    def answer(self, head: dict[str, Any], body: Iterable[bytes] = ()) -> None:
        """One line of JSON, then the body, which is made only as fast as the peer reads it."""
        self._unsent += json.dumps(head).encode() + b"\n"
        self._body, self._progress_at = iter(body), time.monotonic()
        self.write()

    def write(self) -> None:
        until = time.monotonic() + _WRITE_SLICE
        try:
            while self._unsent or (self._body is not None and time.monotonic() < until):
                if self._unsent:
                    del self._unsent[: self.connection.send(self._unsent)]
                    self._progress_at = time.monotonic()
                elif (part := self._next_part()) is not None:
                    self._unsent += part
                else:
                    self._hang_up()
        except BlockingIOError:
            if self._body is not None and time.monotonic() - self._progress_at > _READER_PATIENCE:
                self._hang_up()
        except OSError:
            self._unsent, self._body = bytearray(), None  # It has gone, which the next read shows.

    def _next_part(self) -> bytes | None:
        with guard.guarded("the answer to a command"):
            return next(self._body or iter(()), None)
        return None

    def _hang_up(self) -> None:
        self._unsent, self._body = bytearray(), None
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class Listener:
    def __init__(self, listening: socket.socket, path: str) -> None:
        self.peers: set[Peer] = set()
        self.path = path
        self._selector = selectors.DefaultSelector()
        self._listen_on(listening)

    def _listen_on(self, listening: socket.socket) -> None:
        self._listening, self._file = listening, _identity(self.path)
        listening.setblocking(False)
        self._selector.register(listening, selectors.EVENT_READ)

    def read(self, timeout: float) -> Iterator[tuple[Peer, bytes]]:
        """The whole frames that have arrived, undecoded. No bytes is a peer's end-of-file."""
        for key, _ in self._selector.select(timeout):
            for peer in self._accept() if key.data is None else [key.data]:
                yield from self._receive(peer)
        for peer in self.peers:
            peer.write()

    def _accept(self) -> Iterator[Peer]:
        while True:
            try:
                connection, _ = self._listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            try:
                peer = Peer(connection, address.peer_of(connection))
            except OSError as error:
                connection.close()
                guard.warn("peer", f"Refused a connection: {error}.")
                continue
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            self._selector.register(connection, selectors.EVENT_READ, peer)
            self.peers.add(peer)
            yield peer

    def _receive(self, peer: Peer) -> Iterator[tuple[Peer, bytes]]:
        for _ in range(_READS_IN_A_ROW):
            try:
                whole = peer.receive()
            except BlockingIOError:
                return
            if whole is None:
                self._selector.unregister(peer.connection)
                self.peers.remove(peer)
                peer.connection.close()
                yield peer, b""
                return
            if whole:
                yield peer, whole
            elif peer.is_incompatible:
                guard.warn_once(
                    "version",
                    f"The export process runs {protocol.ours()}, and cannot read the records of "
                    f"process {peer.pid}, which runs {peer.greeting}. "
                    "Restart the server to trace it.",
                )

    def repair(self) -> None:
        """Put the socket file back if something, such as a cleaner of /tmp, has deleted it."""
        if self._listening.fileno() < 0 or os.path.lexists(self.path):
            return
        try:
            address.make_private(os.path.dirname(self.path))
            with launch.binding_lock(self.path):
                listening = launch.listen_at(self.path)
        except BlockingIOError:
            return
        except OSError as error:
            guard.warn("repair", f"The socket {self.path} is gone and cannot be put back: {error}")
            return
        self._selector.unregister(self._listening)
        self._listening.close()
        self._listen_on(listening)
        guard.log.info(f"The socket {self.path} was deleted, and is back.")

    def stop_listening(self) -> None:
        if self._listening.fileno() >= 0:
            if _identity(self.path) == self._file:  # Else it is a successor's.
                with contextlib.suppress(OSError):
                    os.unlink(self.path)
            self._selector.unregister(self._listening)
            self._listening.close()

    def close(self) -> None:
        self.stop_listening()
        self._selector.close()
        for peer in self.peers:
            peer.connection.close()


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino
