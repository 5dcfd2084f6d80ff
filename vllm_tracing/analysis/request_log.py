"""Makes the one table of all traffic, from the rows of the request log and those of the traces."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from vllm_tracing.analysis.culprits import name_culprits
from vllm_tracing.analysis.model import Coverage, Hole, Server, Traces
from vllm_tracing.analysis.otlp import LATEST_NS, Span
from vllm_tracing.analysis.table import Column, Table, TableBuilder, among, in_order
from vllm_tracing.schema.attributes import Count, Seconds, Tokens, from_attributes
from vllm_tracing.schema.request_log import ARRIVAL, FAMILIES, PREFIX, LogNote, Row

_TYPES: dict[str, Any] = {field.name: field.type for field in msgspec.structs.fields(Row)[1:]}
_TYPES |= {"ledger": Seconds, "ttft_ledger": Seconds, "missed_tokens": Tokens | None}
_TYPES[ARRIVAL] = Count
_DECODERS = {name: msgspec.json.Decoder(list[kind]).decode for name, kind in _TYPES.items()}  # type: ignore[valid-type]
_OF_A_TRACE = ("span_id", "trace", "id", "trace_id", "kept_for", "culprit_id", "transferred_tokens")
_MOST_ROWS = 100_000  # In one span, whose constant columns would else claim any amount of memory.
# The log is written every ten seconds, and traces at once.
LAG_NS = 15 * 10**9


class LogReader:
    def __init__(self, builder: TableBuilder, with_cores: bool) -> None:
        self._builder, self._with_cores, self._seen = builder, with_cores, set[str]()
        self._notes: defaultdict[Server, list[LogNote]] = defaultdict(list)

    def add(self, span: Span, server: Server) -> dict[str, list[Any]]:
        """Returns its columns. Raises ValueError if a column is damaged, or was cut short."""
        identity, attributes = span.identity(), span.bare_attributes()
        note, columns = from_attributes(LogNote, attributes, *identity), {}
        if note.span_id in self._seen:
            return {}
        for key, text in attributes.items():
            name = key.removeprefix(PREFIX)
            field, dot, _ = name.partition(".")
            is_known = field in _DECODERS and bool(dot) == (field in FAMILIES)
            if is_known and (name != "cores" or self._with_cores):
                columns[name] = _DECODERS[field](text)
        if not 0 < note.rows <= _MOST_ROWS or {*map(len, columns.values())} - {1, note.rows}:
            raise ValueError("a column of the request log does not have one value for each row")
        columns["start_ns"] = [note.start_ns + 1000 * after for after in columns.pop(ARRIVAL)]
        if max(columns["start_ns"]) + max(columns["duration"]) * 1e9 >= LATEST_NS:
            raise ValueError("not a time")
        columns |= {"server": [server], "engine_server": [server]}
        columns |= {"in_log": [True], "in_dump": [note.rows_before is None]}
        self._builder.add(note.rows, {"outcome": ["unknown"]} | columns)
        self._seen.add(note.span_id)
        self._notes[server].append(note)
        server.is_logged = True
        server.is_logged_from_the_start |= note.rows_before == 0
        return columns

    def finish(self, traces: Traces) -> None:
        """Call it when the builder has the rows of the traces too."""
        columns = self._builder.finish()
        table = Table(columns)
        columns["uncounted"] = _would_skew(table)
        # A server's whole log also has the rows of its dumps.
        whole = table["server"][table["in_log"] & ~table["in_dump"]]
        is_kept = ~table["in_dump"]
        is_kept[table["in_dump"]] = ~among(table["server"][table["in_dump"]], whole)
        pairs = _same_requests(table.rows(is_kept))
        traced, rows = np.flatnonzero(is_kept)[np.array(pairs, int).reshape(-1, 2).T]
        for name in _OF_A_TRACE if pairs else ():
            columns[name] = columns[name].copy()
            columns[name][rows] = columns[name][traced]
        is_kept[np.where(_spans_hosts(table.rows(traced)), rows, traced)] = False
        table = name_culprits(in_order(columns, np.flatnonzero(is_kept)))
        traces.rows = table.with_columns(weight=_weights(table, traces.coverage))
        traces.holes = sorted(self._holes(traces), key=lambda hole: hole.start_ns)

    def _holes(self, traces: Traces) -> Iterator[Hole]:
        for note in traces.coverage:
            if note.paused and note.end_ns > note.start_ns:
                yield Hole(note.server, note.start_ns, note.end_ns, requests=None)
        served = traces.table.groups("server")
        for server, notes in self._notes.items():
            own = traces.table.rows(served.get(server, ()))
            ends, is_traced = own["end_ns"], ~own["in_log"]
            numbered = {note.rows_before: note for note in notes if note.rows_before is not None}
            for (first, earlier), (second, later) in pairwise(sorted(numbered.items())):
                if not (missing := second - first - earlier.rows):
                    continue
                is_inside = (ends > earlier.end_ns) & (ends <= later.end_ns)
                # Traces can fill a part of it, as they are written before their rows.
                if (missing := missing - int((is_inside & is_traced).sum())) > 0:
                    edges = np.sort([earlier.end_ns, *ends[is_inside], later.end_ns])
                    at = int(np.diff(edges).argmax())
                    yield Hole(server, int(edges[at]), int(edges[at + 1]), missing)


def _spans_hosts(table: Table) -> Column:
    """Where the cores ran on another host, the trace knows more than the log's row."""
    is_elsewhere: Column = table["engine_server"] != table["server"]
    return is_elsewhere & ~table.has("kept_for")


def _would_skew(table: Table) -> Column:
    """Of the traces, those that were kept for being bad, or that lie within a sampled log."""
    is_early, ends = np.zeros(table.size, bool), table["end_ns"]
    is_unsampled = table["in_log"] & ~table["in_dump"] & ~table.has("span_id")
    for rows in table.groups("server").values() if is_unsampled.any() else ():
        is_early[rows] = ends[rows] <= ends[rows[is_unsampled[rows]]].max(initial=0) + LAG_NS
    skews: Column = ~table["in_log"] & (table.has("kept_for") | is_early & ~_spans_hosts(table))
    return skews


def _same_requests(table: Table) -> list[tuple[int, int]]:
    """Each row of a trace that has another row, with that one."""
    in_log, span_ids = table["in_log"], table["span_id"]
    traced = np.flatnonzero(~in_log)
    logged = np.flatnonzero(in_log & among(span_ids, span_ids[traced]))
    by_span_id, pairs = dict(zip(span_ids[logged], logged.tolist(), strict=True)), {}
    firsts: dict[tuple[str, str], int] = {}
    ids = zip(table["trace_id"][traced], span_ids[traced], strict=True)
    for row, key in zip(traced.tolist(), ids, strict=True):
        if (other := by_span_id.get(key[1], firsts.setdefault(key, row))) != row:
            pairs[row] = other
    # A culprit's trace can be exported after its row, which then has no id. Rows are to the
    # microsecond, so it is the next to have arrived.
    is_alone = ~in_log | ~table.has("span_id")
    is_alone[list(pairs)] = False
    starts, lengths, alone = table["start_ns"], table["duration"], np.flatnonzero(is_alone)
    for own in table.rows(alone).groups("server").values() if len(pairs) < traced.size else ():
        rows = alone[own][np.lexsort((~in_log[alone[own]], starts[alone[own]]))]
        is_alike = (np.diff(starts[rows]) < 1000) & (abs(np.diff(lengths[rows])) < 1e-6)
        at = np.flatnonzero(is_alike & in_log[rows[:-1]] & ~in_log[rows[1:]])
        pairs.update(zip(rows[at + 1].tolist(), rows[at].tolist(), strict=True))
    return list(pairs.items())


def _weights(table: Table, coverage: list[Coverage]) -> Column:
    """For a server without the log: how many requests each sampled trace stands for."""
    weights = np.ones(table.size)
    for server, rows in table.groups("server").items():
        sampled = rows[~table["uncounted"][rows]]
        if server.is_logged or not sampled.size:
            continue
        notes = [note for note in coverage if note.server is server]
        counted = sum(note.unsampled_requests + note.shed_requests for note in notes)
        ratios = {note.ratio for note in notes if note.ratio}
        if counted or (ratios <= {1} and sampled.size == rows.size):
            weights[sampled] = (rows.size + counted) / sampled.size
        else:
            is_known = len(ratios) == 1 and 1e-9 < min(ratios) < 1
            weights[sampled] = 1 / min(ratios) if is_known else np.nan
    return weights
