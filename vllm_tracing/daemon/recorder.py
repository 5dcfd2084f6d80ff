"""The recorder: the latest traces, whatever the sampling ratio, in a bounded amount of memory."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import zstandard
from msgspec import Raw, msgpack, to_builtins
from msgspec.structs import replace

from vllm_tracing.daemon.export.otlp.encoding import exportable
from vllm_tracing.daemon.export.otlp.model import Span
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request

# Traces are compressed together, as they have much in common. This holds some 60 of them.
_BLOCK_SIZE = 256 << 10
# A small table stays in the CPU's caches, and finds nearly as much.
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(1, hash_log=12)
_BYTES_FOR_EACH_INDEXED = 200
_CONTENT = name_of(Request, "input_messages"), name_of(Request, "output_messages")
_encode, _decode = msgpack.Encoder().encode, msgpack.Decoder(list[Span]).decode


def _pack(spans: list[Span]) -> Raw:
    try:
        return Raw(_encode(spans))
    except (OverflowError, UnicodeError):  # Such as a client's integer of 30 digits.
        return Raw(_encode(exportable(to_builtins(spans))))


class _TraceBlock:
    def __init__(self) -> None:
        self.contents: list[Raw] | bytes = []
        self.span_ids: list[str] = []
        self.count = self.size = 0
        self.first_end = self.last_end = 0  # Unix nanoseconds.

    def packed(self) -> list[Raw]:
        if isinstance(self.contents, list):
            return self.contents
        return msgpack.decode(zstandard.decompress(self.contents), type=list[Raw])


class Recorder:
    def __init__(self, limit: int) -> None:
        self.enabled = limit > 0
        self._limit = limit
        self._blocks = deque([_TraceBlock()])  # The last is still being filled.
        self._size = 0
        self._compress = zstandard.ZstdCompressor(compression_params=_COMPRESSION).compress
        self._pinned: dict[str, list[Span]] = {}
        # By the id of the `llm_request` span: where it is, or None once it has been exported.
        self._index: dict[str, tuple[_TraceBlock, int] | None] = {}

    def add(self, spans: list[Span], *, span_id: str | None = None, exported: bool = False) -> None:
        """With `span_id`, a trace that was not exported can be taken for export later."""
        if not (self.enabled and spans):
            return
        root, block = spans[0], self._blocks[-1]
        if _CONTENT[0] in root.attributes or _CONTENT[1] in root.attributes:
            attributes = {k: v for k, v in root.attributes.items() if k not in _CONTENT}
            spans = [replace(root, attributes=attributes), *spans[1:]]
        assert isinstance(block.contents, list)
        block.contents.append(packed := _pack(spans))
        if span_id is not None:
            self._index[span_id] = None if exported else (block, block.count)
            block.span_ids.append(span_id)
        block.count += 1
        block.size += len(packed)
        block.first_end = block.first_end or root.end_ns
        block.last_end = max(block.last_end, root.end_ns)
        if block.size >= _BLOCK_SIZE:
            self._seal(block)

    def pin(self, name: str, spans: list[Span]) -> None:
        """Begin every dump with this trace, until another is pinned under the same name."""
        self._pinned[name] = spans

    def can_export(self, span_id: str) -> bool:
        return self._index.get(span_id) is not None

    def was_exported(self, span_id: str) -> bool:
        return span_id in self._index and self._index[span_id] is None

    def take_for_export(self, span_id: str) -> list[Span]:
        """The trace stays recorded, and cannot be taken again."""
        place, self._index[span_id] = self._index[span_id], None
        assert place is not None
        block, position = place
        return _decode(block.packed()[position])

    def traces(
        self, last: float | None = None, *, newest_first: bool = False
    ) -> Iterator[list[Span]]:
        """What it holds now, or what ended in the `last` seconds. Unpacked a block at a time."""
        since = 0 if last is None else time.time_ns() - int(last * 1e9)
        blocks = [(block, block.count) for block in self._blocks if block.last_end >= since]
        pinned, step = list(self._pinned.values()), -1 if newest_first else 1

        def unpack() -> Iterator[list[Span]]:
            yield from pinned
            for block, count in blocks[::step]:
                traces = map(_decode, block.packed()[:count][::step])
                yield from (spans for spans in traces if spans[0].end_ns >= since)

        return unpack()

    def status(self) -> dict[str, Any]:
        first_end = self._blocks[0].first_end
        return {
            "traces": sum(block.count for block in self._blocks),
            "seconds": max(time.time_ns() - first_end, 0) / 1e9 if first_end else 0,
            "bytes": self._size,
            "limit": self._limit,
        }

    def _seal(self, block: _TraceBlock) -> None:
        self._blocks.append(_TraceBlock())
        # The result keeps the room of its input, so it is copied.
        block.contents = bytes(memoryview(self._compress(_encode(block.contents))))
        block.size = len(block.contents) + len(block.span_ids) * _BYTES_FOR_EACH_INDEXED
        self._size += block.size
        while self._size > self._limit:
            oldest = self._blocks.popleft()
            self._size -= oldest.size
            for span_id in oldest.span_ids:
                self._index.pop(span_id, None)
