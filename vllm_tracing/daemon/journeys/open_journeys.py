"""The journeys that are under way. Past some thousands, the idle ones are kept compressed.

An offline batch queues all its prompts at once, and reads their results only afterwards. As
objects, each of those would take several kilobytes. Packed, one takes about 600 bytes.
"""

import io
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.source import Source

MAX_UNPACKED = 10_000
# A larger journey would be packed and unpacked for each of its many records.
_MOST_CHILDREN_TO_PACK = 16
_WINDOW_BITS = -13  # Negative for no header. A small window makes a compressor cheap to set up.


class OpenJourneys:
    def __init__(self) -> None:
        self._unpacked: OrderedDict[str, Journey] = OrderedDict()
        self._packed: dict[object, dict[str, bytes]] = {}  # By the journey's source.
        self._packed_count = 0
        self._shared: dict[int, object] = {}  # What packed journeys refer to, by id.
        # The first of each shape is the compression dictionary for the rest.
        self._examples: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._unpacked) + self._packed_count

    def __contains__(self, key: str) -> bool:
        return key in self._unpacked or any(key in packed for packed in self._packed.values())

    def __iter__(self) -> Iterator[str]:
        yield from self._unpacked
        for packed in self._packed.values():
            yield from packed

    def unpacked(self) -> list[Journey]:
        """Every journey with a running request is among these."""
        return list(self._unpacked.values())

    def add(self, journey: Journey) -> None:
        self._unpacked[journey.key] = journey

    def remove(self, journey: Journey) -> None:
        del self._unpacked[journey.key]

    def get(self, key: str) -> Journey | None:
        """The object stays valid only until the next `trim`."""
        journey = self._unpacked.get(key)
        if journey is None and self._packed_count:
            for packed in self._packed.values():
                if key in packed:
                    return self._unpack(packed.pop(key))
        return journey

    def of_source(self, source: Source) -> Iterator[Journey]:
        """The journeys that this API process reported, one at a time. They may be removed."""
        keys = [key for key, journey in self._unpacked.items() if journey.source is source]
        for key in (*keys, *self._packed.get(source, ())):
            if (journey := self.get(key)) is not None:
                yield journey
                self.trim()

    def trim(self) -> None:
        """Packs the oldest idle journeys. Called after each record, so it looks at only a few."""
        if len(self._unpacked) <= MAX_UNPACKED:
            return
        for _ in range(min(len(self._unpacked) - MAX_UNPACKED, 4)):
            key, journey = self._unpacked.popitem(last=False)
            if len(journey.children) <= _MOST_CHILDREN_TO_PACK and journey.is_idle:
                self._pack(journey)
            else:
                self._unpacked[key] = journey

    def _pack(self, journey: Journey) -> None:
        cores = [child.core for child in journey.children.values() if child.core]
        ended = [core for core in cores if core.end is not None]
        for core in ended:
            # Later, its costs would go to the object left behind.
            core.engine.history.flush(core.end.at[1] if core.end else 0)
        buffer = io.BytesIO()
        _Packer(buffer, self._shared).dump(journey)
        shape = bool(cores) + bool(ended)
        example = self._examples.setdefault(shape, buffer.getvalue()[-8000:])
        compressor = zlib.compressobj(1, wbits=_WINDOW_BITS, memLevel=4, zdict=example)
        data = bytes([shape]) + compressor.compress(buffer.getvalue()) + compressor.flush()
        self._packed.setdefault(journey.source, {})[journey.key] = data
        self._packed_count += 1
        for core in cores:
            core.usage.close()
            if core.end is None:
                core.engine.core_requests[core.queued.serial] = journey.key

    def _unpack(self, data: bytes) -> Journey:
        decompressor = zlib.decompressobj(_WINDOW_BITS, zdict=self._examples[data[0]])
        # Only this process wrote these bytes.
        journey: Journey = _Unpacker(decompressor.decompress(data[1:]), self._shared).load()
        for child in journey.children.values():
            if child.core is not None and child.core.end is None:
                child.core.engine.core_requests[child.core.queued.serial] = child.core
        self._packed_count -= 1
        if not self._packed_count:
            self._packed, self._shared, self._examples = {}, {}, {}
        self.add(journey)
        return journey


def _shared_object(number: int) -> Any:
    raise NotImplementedError("a name in the pickle, which the unpacker replaces")


class _Packer(pickle.Pickler):
    """Refers to engines and sources by number, as they outlive any one journey."""

    def __init__(self, file: io.BytesIO, shared: dict[int, object]) -> None:
        def by_number(value: object) -> Any:
            shared[id(value)] = value
            return _shared_object, (id(value),)

        self.dispatch_table = {EngineLog: by_number, Source: by_number}
        super().__init__(file, pickle.HIGHEST_PROTOCOL)


class _Unpacker(pickle.Unpickler):
    _classes: dict[tuple[str, str], Any] = {}

    def __init__(self, data: bytes, shared: dict[int, object]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def find_class(self, module: str, name: str) -> Any:
        if name == _shared_object.__name__:
            return self._shared.__getitem__
        if (module, name) not in self._classes:
            self._classes[module, name] = super().find_class(module, name)
        return self._classes[module, name]
