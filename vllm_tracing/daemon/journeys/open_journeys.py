"""The journeys that are under way, and the spans that have been built, in bounded memory."""

import copyreg
import pickle
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from vllm_tracing.daemon.journeys.engine import EngineLog
from vllm_tracing.daemon.journeys.journey import Journey
from vllm_tracing.daemon.journeys.source import Source

MAX_UNPACKED = 10_000
_RECENT, _GENERATION = 8192, 250_000  # Span ids.
# A larger journey would be packed and unpacked for each of its many records.
_MOST_CHILDREN_TO_PACK = 16
_WINDOW_BITS = -13  # Negative for no header. A small window makes a compressor cheap to set up.
# Engines and sources outlive any one journey, so a pickle refers to them by their ids.
_BY_ID: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def _look_up(number: int) -> object:
    return _BY_ID[number]


def _refer_to(shared: object) -> Any:
    _BY_ID[id(shared)] = shared
    return _look_up, (id(shared),)


copyreg.pickle(EngineLog, _refer_to)
copyreg.pickle(Source, _refer_to)


class OpenJourneys:
    """Past some thousands, the idle ones are kept compressed.

    An offline batch queues all its prompts at once, and reads their results only afterwards. As
    objects, each of those would take several kilobytes. Packed, one takes about 600 bytes.
    """

    def __init__(self) -> None:
        self.is_crowded = False
        self._unpacked: OrderedDict[str, Journey] = OrderedDict()
        self._packed: dict[object, dict[str, bytes]] = {}  # By the journey's source.
        self._packed_count = 0
        self._engines: set[EngineLog] = set()  # Kept alive for the packed journeys.
        # The first of each shape is the compression dictionary for the rest.
        self._examples: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._unpacked) + self._packed_count

    def __contains__(self, key: str) -> bool:
        return key in self._unpacked or any(key in packed for packed in self._packed.values())

    def unpacked(self) -> list[Journey]:
        """Every journey with a running request is among these."""
        return list(self._unpacked.values())

    def add(self, journey: Journey) -> None:
        self._unpacked[journey.key] = journey
        self.is_crowded = len(self._unpacked) > MAX_UNPACKED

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
        for _ in range(min(len(self._unpacked) - MAX_UNPACKED, 4)):
            key, journey = self._unpacked.popitem(last=False)
            if len(journey.children) <= _MOST_CHILDREN_TO_PACK and journey.is_idle:
                self._pack(journey)
            else:
                self._unpacked[key] = journey
        self.is_crowded = len(self._unpacked) > MAX_UNPACKED

    def _pack(self, journey: Journey) -> None:
        cores = journey.cores
        for core in cores:
            self._engines.add(core.engine)
            if core.end is not None:  # Later, its costs would go to the object left behind.
                core.engine.history.flush(core.end.at[1])
        pickled = pickle.dumps(journey, pickle.HIGHEST_PROTOCOL)
        shape = bool(cores) + bool(journey.ended_cores)
        example = self._examples.setdefault(shape, pickled[-8000:])
        compressor = zlib.compressobj(1, wbits=_WINDOW_BITS, memLevel=4, zdict=example)
        data = bytes([shape]) + compressor.compress(pickled) + compressor.flush()
        self._packed.setdefault(journey.source, {})[journey.key] = data
        self._packed_count += 1
        for core in cores:
            core.usage.close()
            if core.end is None:
                core.engine.core_requests[core.queued.serial] = journey.key

    def _unpack(self, data: bytes) -> Journey:
        decompressor = zlib.decompressobj(_WINDOW_BITS, zdict=self._examples[data[0]])
        # Only this process wrote these bytes.
        journey: Journey = pickle.loads(decompressor.decompress(data[1:]))
        for core in journey.cores:
            if core.end is None:
                core.engine.core_requests[core.queued.serial] = core
        self._packed_count -= 1
        if not self._packed_count:
            self._packed, self._engines, self._examples = {}, set(), {}
        self.add(journey)
        return journey


class CompletedSpans:
    """Keeps a late record from making a span twice.

    A span whose records all came needs remembering only briefly, against a repeat. One that was
    built without some of them is remembered for much longer. When even those must be forgotten,
    `forgotten_until` says up to when they had begun, and nothing that old is started.
    """

    def __init__(self) -> None:
        self.forgotten_until = 0
        self._recent: OrderedDict[str, None] = OrderedDict()
        self._newer: set[int] = set()  # Hashes take half the room of the ids.
        self._older: set[int] = set()
        self._newer_began = self._older_began = 0

    def __contains__(self, span_id: str) -> bool:
        if span_id in self._recent:
            return True
        return bool(self._newer) and (hash(span_id) in self._newer or hash(span_id) in self._older)

    def add(self, span_ids: list[str]) -> None:
        for span_id in span_ids:
            self._recent[span_id] = None
        while len(self._recent) > _RECENT:
            self._recent.popitem(last=False)

    def add_incomplete(self, span_ids: list[str], began: int) -> None:
        if len(self._newer) >= _GENERATION:
            self.forgotten_until = max(self.forgotten_until, self._older_began)
            self._older, self._older_began, self._newer = self._newer, self._newer_began, set()
        self._newer.update(map(hash, span_ids))
        self._newer_began = max(self._newer_began, began)
