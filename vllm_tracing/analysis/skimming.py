"""Spares the decoding of ordinary traces, of which a summary needs only the row.

The log has that row. Without the log, it is taken from the attributes of many traces at a time.
"""

import heapq
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, islice
from typing import Any

import msgspec

from vllm_tracing.analysis.model import Server
from vllm_tracing.analysis.otlp import MALFORMED, Span
from vllm_tracing.analysis.request_log import LAG_NS
from vllm_tracing.analysis.table import TableBuilder
from vllm_tracing.analysis.trace_rows import NOT_ORDINARY, RawTrace, attributes_if_ordinary, rows_of
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request

_MOST_HELD, _AT_ONCE = 4000, 100  # Traces.
_IS_NEEDED = re.compile("|".join(map(re.escape, NOT_ORDINARY)).encode()).search
_ID = re.compile(
    rb'"%b","value":{"stringValue":("[^"\\]*(?:\\.[^"\\]*)*")}' % name_of(Request, "id").encode()
).search
_decode_text = msgspec.json.Decoder(str).decode


def interest(span_id: str, duration: float, cost: float | None, outcome: str | None) -> float:
    """Ranks traces for a draw in which the slow, the costly and the unsuccessful are likelier."""
    size = duration + (cost or 0.0) + (0 if outcome in ("success", "unknown", None) else 60)
    return size**2 / (zlib.crc32(span_id.encode()) + 1)


class Skimmer:
    """Holds a request's spans until its row comes. Those that are not ordinary go to `decode`.

    So do the `keep` traces of most interest. If some are to be kept, so do all without a row.
    """

    def __init__(
        self, builder: TableBuilder, decode: Callable[[Span, Server], None], keep: int
    ) -> None:
        self._builder, self._decode, self._keep = builder, decode, keep
        self._requests: dict[str, tuple[Span, Server]] = {}
        self._children: defaultdict[str, list[tuple[Span, Server]]] = defaultdict(list)
        self._count = 0
        self._kept: list[tuple[float, str, RawTrace]] = []
        # By the span id of each request that was skimmed: that of its core, if the row is from it.
        self.skimmed: dict[str, str | None] = {}

    def hold(self, span: Span, server: Server) -> None:
        if span.name != names.REQUEST_SPAN:
            self._children[span.parent_span_id or ""].append((span, server))
            if len(self._children) > 4 * _MOST_HELD:
                self._release(next(iter(self._children)))
        elif self._requests.setdefault(span.span_id, (span, server))[0].trace_id != span.trace_id:
            self._decode(span, server)
        else:
            self._count += 1
            if self._count % _AT_ONCE == 0:
                self._stop_waiting(ended_ns=span.end_time_unix_nano - LAG_NS)

    def on_rows(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """The latest of the builder, which get the ids of their traces."""
        span_ids = columns.get("span_id", ())
        facts = [columns.get(name, [None]) for name in ("duration", "delayed_others", "outcome")]
        ids: list[str | None] = [None] * len(span_ids)
        trace_ids = ids.copy()
        for at, span_id in enumerate(span_ids):
            if not (trace := span_id in self._requests and self._take(span_id)):
                continue
            # On such a node, its core may be all that shows it to be one half of a request.
            is_of_a_node = trace.server.settings.get("kv_role") in ("kv_producer", "kv_consumer")
            if is_of_a_node or not (name := _id_if_ordinary(bytes(trace.request.attributes))):
                self._decode_all([trace])
                continue
            ids[at], trace_ids[at], self.skimmed[span_id] = name, trace.request.trace_id, None
            if self._keep:
                rank = interest(span_id, *(each[at % len(each)] for each in facts))
                push = heapq.heappush if len(self._kept) < self._keep else heapq.heappushpop
                push(self._kept, (rank, span_id, trace))
        self._builder.amend("id", ids)
        self._builder.amend("trace_id", trace_ids)

    def finish(self) -> None:
        while self._requests:
            self._stop_waiting(ended_ns=math.inf)
        for parent_id in list(self._children):
            self._release(parent_id)
        self._decode_all([trace for _, _, trace in self._kept])
        self._kept.clear()

    def _take(self, span_id: str) -> RawTrace | None:
        """None if its cores are not all here, so that it has been decoded."""
        request, server = self._requests.pop(span_id)
        cores = self._children.get(span_id, ())
        if {own for _, own in cores} != {server}:
            self._decode(request, server)
            self._release(span_id)
            return None
        phases = [span for core, _ in cores for span, _ in self._children.pop(core.span_id, ())]
        return RawTrace(server, request, [core for core, _ in self._children.pop(span_id)], phases)

    def _release(self, parent_id: str) -> None:
        for span, server in self._children.pop(parent_id, ()):
            self._decode(span, server)
            if span.name == names.CORE_SPAN:
                for phase in self._children.pop(span.span_id, ()):
                    self._decode(*phase)

    def _stop_waiting(self, ended_ns: float) -> None:
        """For the rows of the oldest: those that had ended by then, or that are too many."""
        is_full = len(self._requests) > _MOST_HELD
        oldest = islice(self._requests.items(), 2 * _AT_ONCE)
        late = [key for key, (span, _) in oldest if is_full or span.end_time_unix_nano < ended_ns]
        traces = list(filter(None, map(self._take, late)))
        try:
            found = [None if self._keep else attributes_if_ordinary(trace) for trace in traces]
            if ordinary := list(compress(traces, found)):
                self._builder.add(len(ordinary), rows := rows_of(ordinary, [*filter(None, found)]))
                core_ids = [trace.cores[0].span_id for trace in ordinary]
                self.skimmed.update(zip(rows["span_id"], core_ids, strict=True))
            traces = [trace for trace, own in zip(traces, found, strict=True) if not own]
        except MALFORMED:
            pass  # Decoding finds out what is wrong with which.
        self._decode_all(traces)

    def _decode_all(self, traces: Sequence[RawTrace]) -> None:
        for trace in traces:
            for span in (trace.request, *trace.cores, *trace.phases):
                self._decode(span, trace.server)


def _id_if_ordinary(attributes: bytes) -> str | None:
    if _IS_NEEDED(attributes) or not (found := _ID(attributes)):
        return None
    try:
        return _decode_text(found[1])
    except MALFORMED:
        return None
