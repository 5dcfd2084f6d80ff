"""The recorder as a trace file: sent to a command that asks, or saved after a freeze or crash."""

import gzip
import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.part import Hub, Part, Task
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
        self._is_saving = False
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
        self.parts.tasks.append(self._save_in_slices(name, lines))

    @property
    def is_busy(self) -> bool:
        """While it is, the loop ticks without resting."""
        return self._is_saving or any(peer.is_answering for peer in self.intake.listener.peers)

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
        peer.answer({}, itertools.chain(lines, [END_OF_BODY]))

    def _save_in_slices(self, name: str, lines: Iterator[bytes]) -> Task:
        """Each tick encodes a slice, and a thread writes, as a disk can hang."""
        while self._is_saving:
            yield
        chunks = queue.SimpleQueue[bytes]()
        writer = threading.Thread(target=self._write, args=(name, chunks), daemon=True)
        writer.start()
        progress_at, has_more, self._is_saving = time.monotonic(), True, True
        try:
            while writer.is_alive():
                if has_more and chunks.qsize() < _CHUNKS_IN_FLIGHT:
                    chunks.put(chunk := _slice_of(lines))
                    progress_at, has_more = time.monotonic(), bool(chunk)
                elif time.monotonic() - progress_at > _STUCK_AFTER:
                    guard.warn("dump", "Cannot save the recorder: the disk does not take it.")
                    return
                yield
        finally:
            self._is_saving = False
            chunks.put(b"")

    def _write(self, name: str, chunks: queue.SimpleQueue[bytes]) -> None:
        """An empty chunk is the last."""
        directory = self._directory
        try:
            try:
                address.make_private(directory)
            except PermissionError:  # A mounted volume is seldom private.
                directory = os.path.join(directory, f"vllm-tracing-{os.geteuid()}")
                address.make_private(directory)
            for old in sorted(Path(directory).glob(f"{_PREFIX}*{_SUFFIX}"))[: 1 - MAX_FILES]:
                old.unlink(missing_ok=True)
            path = os.path.join(directory, name)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            # Said first, as a container that is ending may not let us finish.
            guard.log.info(f"Saving the recorder. To read it: vllm-tracing explain {path}")
            with open(descriptor, "wb") as file, gzip.open(file, "wb", compresslevel=1) as packed:
                while file.tell() < MAX_FILE_SIZE and (chunk := chunks.get()):
                    packed.write(chunk)
                    packed.flush()
            self._paths.append(path)
        except OSError as error:
            guard.warn("dump", f"Cannot save the recorder in {directory}: {error}")


def _slice_of(lines: Iterator[bytes]) -> bytes:
    chunk, until = bytearray(), time.monotonic() + _SLICE
    while not (chunk and time.monotonic() > until) and (line := next(lines, None)) is not None:
        chunk += line
    return bytes(chunk)
