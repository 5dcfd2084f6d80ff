"""Spares the decoding of ordinary traces, of which a summary needs only the row.

The log has that row. Without the log, it is taken from the attributes of many traces at a time.
"""

import heapq
import re
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import count, cycle, pairwise
from typing import Any

import msgspec

from vllm_tracing.analysis.model import Server
from vllm_tracing.analysis.otlp import MALFORMED, Span
from vllm_tracing.analysis.request_log import LAG_NS
from vllm_tracing.analysis.table import TableBuilder
from vllm_tracing.analysis.trace_rows import RawTrace, needs_its_trace, rows_of
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import name_of
from vllm_tracing.schema.request import Request

_MOST_HELD, _AT_ONCE = 4000, 100  # Traces.
_FACTS = ("split_role", "outcome", "duration", "delayed_others")
_BELOW_A_REQUEST = {names.CORE_SPAN, *(f"vllm.{phase}" for phase in names.CORE_PHASES)}
_ID = re.compile(
    rb'"%b","value":{"stringValue":("[^"\\]*(?:\\.[^"\\]*)*")}' % name_of(Request, "id").encode()
).search


def interest(span_id: str, duration: float, cost: float | None, outcome: str | None) -> float:
    """Ranks traces for a draw in which the slow, the costly and the unsuccessful are likelier."""
    size = duration + (cost or 0.0) + (0 if outcome in ("success", "unknown", None) else 60)
    return size**2 / (zlib.crc32(span_id.encode()) + 1)


def _is_whole(spans: Sequence[Span]) -> bool:
    """Whether they are a request, its cores, and the phases that fill those."""
    request, cores, unfilled = spans[0], set(), 0.0
    for span in spans[1:]:
        length = span.end_time_unix_nano - span.start_time_unix_nano
        if span.parent_span_id in cores:
            unfilled -= length
        elif span.parent_span_id == request.span_id:
            cores.add(span.span_id)
            unfilled += length
        else:
            return False
    return request.name == names.REQUEST_SPAN and bool(cores) and not unfilled


class Skimmer:
    """Holds a trace until its row comes, if its spans are together as the server wrote them.

    All else goes to `decode`, and so do the `keep` traces of most interest. If some are to be
    kept, so do all without a row.
    """

    def __init__(
        self, builder: TableBuilder, decode: Callable[[Sequence[Span], Server], None], keep: int
    ) -> None:
        self._builder, self._decode, self._keep = builder, decode, keep
        self._held: OrderedDict[str, RawTrace] = OrderedDict()
        self._without_a_row: list[RawTrace] = []
        self._kept: list[tuple[float, str, RawTrace]] = []
        # By the span id of each request that was skimmed: whether its row is the log's.
        self.skimmed: dict[str, bool] = {}

    def add(self, spans: Sequence[Span], server: Server) -> None:
        tops = [at for at, span in enumerate(spans) if not at or span.name not in _BELOW_A_REQUEST]
        for start, end in pairwise([*tops, len(spans)]):
            own = spans[start:end]
            if _is_whole(own) and own[0].span_id not in self._held:
                self._held[own[0].span_id] = RawTrace(own, server)
                self._stop_waiting(ended_ns=own[0].end_time_unix_nano - LAG_NS)
            else:
                self._decode(own, server)

    def on_rows(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """The latest of the builder, which get the ids of their traces."""
        span_ids = columns.get("span_id", ())
        ids: list[str | None] = [None] * len(span_ids)
        trace_ids = ids.copy()
        # A column with a single value has that in every row.
        facts = (cycle(columns.get(name, [None])) for name in _FACTS)
        for at, span_id, role, outcome, duration, cost in zip(count(), span_ids, *facts):
            if not (trace := self._held.pop(span_id, None)):
                continue
            if needs_its_trace(outcome, role) or not (name := _id_if_ordinary(trace)):
                self._decode(*trace)
                continue
            ids[at], trace_ids[at], self.skimmed[span_id] = name, trace.spans[0].trace_id, True
            if self._keep:
                rank = interest(span_id, duration, cost, outcome)
                push = heapq.heappush if len(self._kept) < self._keep else heapq.heappushpop
                push(self._kept, (rank, span_id, trace))
        self._builder.amend("id", ids)
        self._builder.amend("trace_id", trace_ids)

    def finish(self) -> None:
        self._without_a_row += self._held.values()
        self._make_rows()
        while self._kept:
            self._decode(*self._kept.pop()[-1])

    def _stop_waiting(self, ended_ns: float) -> None:
        """For the row of the oldest, if that had ended by then or there are too many."""
        oldest = next(iter(self._held.values())).spans[0]
        if oldest.end_time_unix_nano < ended_ns or len(self._held) > _MOST_HELD:
            self._without_a_row.append(self._held.pop(oldest.span_id))
            if len(self._without_a_row) == _AT_ONCE:
                self._make_rows()

    def _make_rows(self) -> None:
        traces, self._without_a_row, made = self._without_a_row, [], set()
        try:
            if traces and not self._keep and (rows := rows_of(traces))["span_id"]:
                self._builder.add(len(rows["span_id"]), rows)
                made.update(rows["span_id"])
        except MALFORMED:
            pass  # Decoding finds out what is wrong with which.
        self.skimmed |= dict.fromkeys(made, False)
        for trace in traces:
            if trace.spans[0].span_id not in made:
                self._decode(*trace)


def _id_if_ordinary(trace: RawTrace) -> str | None:
    # On such a node, its core may be all that shows it to be one half of a request.
    is_of_a_node = trace.server.settings.get("kv_role") in ("kv_producer", "kv_consumer")
    if is_of_a_node or not (found := _ID(trace.spans[0].attributes)):
        return None
    try:
        return str(msgspec.json.decode(found[1]))
    except MALFORMED:
        return None
