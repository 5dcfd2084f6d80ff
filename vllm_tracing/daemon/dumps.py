"""The recorder as a trace file: sent to a command that asks, or saved after a freeze or crash."""

import contextlib
import glob
import gzip
import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.part import Hub, Part
from vllm_tracing.schema import settings
from vllm_tracing.schema.records import Query
from vllm_tracing.transport import address
from vllm_tracing.transport.listener import Peer
from vllm_tracing.transport.query import END_OF_BODY

MAX_FILES = 5
MAX_FILE_SIZE = 32 << 20  # Compressed. The newest traces go first, so the oldest are left out.
_SAME_REASON_AFTER = 60.0
_SLICE = 0.02
_CHUNKS_IN_FLIGHT = 8
_STUCK_AFTER = 10.0
_PREFIX, _SUFFIX = "recorder-", ".jsonl.gz"


class Dumps(Part):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        socket_path = self.intake.listener.path
        self._server = os.path.basename(socket_path).removesuffix(address.SUFFIX)
        default = os.path.join(os.path.dirname(socket_path), "dumps")
        self._directory = settings.DUMP_DIR.get() or default
        self._readers: list[Peer] = []
        self._saving: deque[_Saving] = deque()
        self._saved_at: dict[str, float] = {}
        self._paths: deque[str] = deque(maxlen=MAX_FILES)

    def save(self, reason: str) -> None:
        """Save what the recorder holds now, in the background; the log says where.

        `reason` is one word for the file's name, such as `freeze`. Each saves once a minute.
        """
        now = time.monotonic()
        if not self.recorder.enabled or now < self._saved_at.get(reason, 0):
            return
        self._saved_at[reason] = now + _SAME_REASON_AFTER
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        name = f"{_PREFIX}{stamp}-{self._server}-{reason}{_SUFFIX}"
        self.parts.tell(Part.write_now)
        lines = map(self.exporter.encode_line, self.recorder.traces(newest_first=True))
        self._saving.append(_Saving(self._directory, name, lines, self._paths))

    @property
    def is_busy(self) -> bool:
        """While it is, the loop ticks without resting."""
        self._readers = [peer for peer in self._readers if peer.is_answering]
        return bool(self._saving or self._readers)

    def tick(self, now: int) -> None:
        if self._saving and self._saving[0].advance():
            self._saving.popleft()

    def finish(self) -> None:
        while self._saving:
            self.tick(0)
            time.sleep(0.001)

    def status(self) -> dict[str, Any]:
        return {"recorder": self.recorder.status() | {"saved": list(self._paths)}}

    def on_query(self, peer: Peer, query: Query) -> None:
        if query.name != "dump":
            return
        if not self.recorder.enabled:
            peer.answer({"error": f"its recorder is off ({settings.RECORDER_SIZE.variable}=0)"})
            return
        self.parts.tell(Part.write_now)
        lines = map(self.exporter.encode_line, self.recorder.traces(query.arguments.get("last")))
        self._readers.append(peer)
        peer.answer({}, itertools.chain(lines, [END_OF_BODY]))


class _Saving:
    """The loop encodes a slice at a time, and a thread writes, as a disk can hang."""

    def __init__(
        self, directory: str, name: str, lines: Iterator[bytes], paths: deque[str]
    ) -> None:
        self._lines: Iterator[bytes] | None = lines
        self._chunks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._progress_at: float | None = None
        self._thread = threading.Thread(
            target=self._write, args=(directory, name, paths), daemon=True
        )
        self._thread.start()

    def advance(self) -> bool:
        """Returns True when it is over."""
        now = time.monotonic()
        self._progress_at = self._progress_at or now
        if self._lines is not None and self._chunks.qsize() < _CHUNKS_IN_FLIGHT:
            self._progress_at, chunk = now, []
            for line in self._lines:
                chunk.append(line)
                if time.monotonic() > now + _SLICE:
                    break
            else:
                self._lines = None
            self._chunks.put(b"".join(chunk))
            if self._lines is None:
                self._chunks.put(None)
        if now - self._progress_at > _STUCK_AFTER:
            guard.warn("dump", "Cannot save the recorder: the disk does not take it.")
            self._chunks.put(None)
            return True
        return not self._thread.is_alive()

    def _write(self, directory: str, name: str, paths: deque[str]) -> None:
        try:
            directory = _private_directory(directory)
            earlier = sorted(
                glob.glob(os.path.join(glob.escape(directory), f"{_PREFIX}*{_SUFFIX}"))
            )
            for path in earlier[: max(len(earlier) - MAX_FILES + 1, 0)]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            path = os.path.join(directory, name)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            # Said first, as a container that is ending may not let us finish.
            guard.log.info(f"Saving the recorder. To read it: vllm-tracing explain {path}")
            with open(descriptor, "wb") as file, gzip.open(file, "wb", compresslevel=1) as packed:
                while file.tell() < MAX_FILE_SIZE and (chunk := self._chunks.get()) is not None:
                    packed.write(chunk)
                    packed.flush()
            paths.append(path)
        except OSError as error:
            guard.warn("dump", f"Cannot save the recorder in {directory}: {error}")


def _private_directory(directory: str) -> str:
    try:
        address.make_private(directory)
    except PermissionError:  # A mounted volume is seldom private.
        directory = os.path.join(directory, f"vllm-tracing-{os.geteuid()}")
        address.make_private(directory)
    return directory
