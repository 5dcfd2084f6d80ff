"""Remembers which spans have been built, so that a late record never makes one twice."""

from collections import OrderedDict

_RECENT = 8192
_GENERATION = 250_000


class CompletedSpans:
    """A span whose records all came needs remembering only briefly, against a repeat.

    One that was built without some of them is remembered for much longer. When even those must be
    forgotten, `forgotten_until` says up to when they had begun, and nothing that old is started.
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
