"""Spares the decoding of traces whose rows in the request log say all that a summary needs."""

import heapq
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from vllm_tracing.analysis.model import Brief, Server, Traces
from vllm_tracing.analysis.otlp import Span
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request

# A row follows its trace by seconds. Past this many spans, the file seems to have no log.
_MOST_HELD = 50_000
# What a summary takes from the traces themselves.
_NEEDED = re.compile(rb"vllm\.(?:crash\.|split\.|partial|core_only)").search
_ID = re.compile(
    rb'"%b","value":{"stringValue":("[^"\\]*(?:\\.[^"\\]*)*")}' % name_of(Request, "id").encode()
).search


def interest(span_id: str, duration: float, cost: float | None, outcome: str | None) -> float:
    """Ranks traces for a draw in which the slow, the costly and the unsuccessful are likelier."""
    size = duration + (cost or 0.0) + (0 if outcome in ("success", "unknown", None) else 60)
    return size**2 / (zlib.crc32(span_id.encode()) + 1)


class Skimmer:
    """Holds a request's spans until its row comes. The others go to `add` after all.

    So do the `keep` traces of most interest, at the end.
    """

    def __init__(self, traces: Traces, add: Callable[[Span, Server], None], keep: int) -> None:
        self._traces, self._add, self._keep = traces, add, keep
        self._kept: list[tuple[float, str, list[tuple[Span, Server]]]] = []
        self._requests: dict[str, tuple[Span, Server]] = {}
        self._children: defaultdict[str, list[tuple[Span, Server]]] = defaultdict(list)

    def hold(self, span: Span, server: Server) -> None:
        if span.name != names.REQUEST_SPAN:
            self._children[span.parent_span_id or ""].append((span, server))
        elif (held := self._requests.get(span.span_id)) and held[0].trace_id != span.trace_id:
            self._add(span, server)
        elif not held and span.span_id not in self._traces.briefs:
            self._requests[span.span_id] = span, server
        if len(self._children) + len(self._requests) > _MOST_HELD:
            self._release()

    def on_rows(self, columns: Mapping[str, Sequence[Any]]) -> None:
        facts = [columns.get(name, [None]) for name in ("duration", "delayed_others", "outcome")]
        for number, span_id in enumerate(columns.get("span_id", ())):
            if span_id not in self._requests or not (cores := self._children.get(span_id)):
                continue
            span, server = self._requests[span_id]
            if server.settings.get("kv_role") in ("kv_producer", "kv_consumer"):
                continue  # Its id may be all that links it to its other half.
            is_from_one_server = all(own is server for _, own in cores)
            if is_from_one_server and (name := _id_if_ordinary(bytes(span.attributes))):
                duration, cost, outcome = (each[number % len(each)] for each in facts)
                self._traces.briefs[span_id] = Brief(span.trace_id, name, cost)
                spans = [self._requests.pop(span_id), *self._children.pop(span_id)]
                for core, _ in cores:
                    spans += self._children.pop(core.span_id, ())
                if self._keep:
                    push = heapq.heappush if len(self._kept) < self._keep else heapq.heappushpop
                    push(self._kept, (interest(span_id, duration, cost, outcome), span_id, spans))

    def finish(self) -> None:
        self._release()
        for _, span_id, spans in self._kept:
            del self._traces.briefs[span_id]
            for span, server in spans:
                self._add(span, server)
        self._kept.clear()

    def _release(self) -> None:
        for held in (self._requests.values(), *self._children.values()):
            for span, server in held:
                self._add(span, server)
        self._requests.clear()
        self._children.clear()


def _id_if_ordinary(attributes: bytes) -> str | None:
    if _NEEDED(attributes) or not (found := _ID(attributes)):
        return None
    try:
        return msgspec.json.decode(found[1], type=str)
    except (ValueError, msgspec.DecodeError):
        return None
