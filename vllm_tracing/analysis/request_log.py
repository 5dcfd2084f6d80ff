"""Makes the table of all traffic: from the request log, and from the traces that it lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from vllm_tracing.analysis.model import Core, Hole, Request, Server, Traces, stretch
from vllm_tracing.analysis.otlp import LATEST_NS, Span
from vllm_tracing.analysis.table import Column, Table, TableBuilder, among, groups_in
from vllm_tracing.schema.attributes import Count, Seconds, Tokens, from_attributes
from vllm_tracing.schema.request_log import (
    ARRIVAL,
    COPIED_FROM_CORE,
    COPIED_FROM_REQUEST,
    FAMILIES,
    PREFIX,
    CoreRow,
    LogNote,
    Row,
)
from vllm_tracing.schema.verdict import Culprit, Verdict

NOT_SAMPLED = "(not sampled)"
_TYPES: dict[str, Any] = {field.name: field.type for field in msgspec.structs.fields(Row)[1:]}
_TYPES |= {
    "ledger": Seconds,
    "ttft_ledger": Seconds,
    "missed_tokens": Tokens | None,
    ARRIVAL: Count,
}
_DECODERS = {name: msgspec.json.Decoder(list[kind]).decode for name, kind in _TYPES.items()}  # type: ignore[valid-type]
_MOST_ROWS = 100_000  # In one span, whose constant columns would else claim any amount of memory.
# The log is written every ten seconds, and traces at once.
_LAG_NS = 15 * 10**9


class RequestLog:
    """With `for_replay`, each row without a trace also becomes a request."""

    def __init__(self, for_replay: bool) -> None:
        self._builder, self._seen = TableBuilder(), set[str]()
        self._cores: list[Sequence[CoreRow] | None] | None = [] if for_replay else None
        self._notes: defaultdict[Server, list[LogNote]] = defaultdict(list)
        self._of_dumps: list[tuple[Server, range]] = []

    @property
    def servers(self) -> list[Server]:
        return list(self._notes)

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
            if is_known and (name != "cores" or self._cores is not None):
                columns[name] = _DECODERS[field](text)
        if not 0 < note.rows <= _MOST_ROWS or {*map(len, columns.values())} - {1, note.rows}:
            raise ValueError("a column of the request log does not have one value for each row")
        columns["start_ns"] = [note.start_ns + 1000 * after for after in columns.pop(ARRIVAL)]
        if max(columns["start_ns"]) + max(columns["duration"]) * 1e9 >= LATEST_NS:
            raise ValueError("not a time")
        if self._cores is not None:
            cores = columns.pop("cores", [None])
            self._cores += cores * (note.rows // len(cores))
        first = self._builder.size
        columns |= {"server": [server], "engine_server": [server]}
        self._builder.add(note.rows, {"outcome": ["unknown"]} | columns)
        self._seen.add(note.span_id)
        self._notes[server].append(note)
        if note.rows_before is None:
            self._of_dumps.append((server, range(first, self._builder.size)))
        return columns

    def finish(self, traces: Traces) -> None:
        """Call it when the requests are whole."""
        builder = self._builder
        for server in self._notes:
            server.is_logged = True
        # Where the cores ran on another host, the trace knows more than the row.
        better = [request.span_id for request in traces.requests if _spans_hosts(request)]
        by_id = {request.span_id: request for request in traces.requests}
        span_ids = builder.column("span_id")
        is_kept = ~among(span_ids, better)
        for server, rows in self._of_dumps:
            if any(note.rows_before is not None for note in self._notes[server]):
                is_kept[rows.start : rows.stop] = False  # The whole log has these too.
        builder.replace("trace", list(map(by_id.get, span_ids.tolist())))
        unlogged = self._unlogged(traces.requests, set(span_ids[is_kept]), span_ids)
        builder.add_traces(unlogged, _weights(traces, unlogged))
        numbers = np.flatnonzero(np.concatenate([is_kept, np.ones(len(unlogged), bool)]))
        order = numbers[np.argsort(builder.column("start_ns")[numbers], kind="stable")]
        traces.table = builder.finish(order)
        traces.holes = sorted(self._holes(traces, unlogged), key=lambda hole: hole.start_ns)
        if self._cores is not None:
            _rebuild_requests(traces, [self._cores[n : n + 1] for n in order.tolist()])

    def _unlogged(
        self, requests: list[Request], logged: set[str], span_ids: Column
    ) -> list[Request]:
        """The traces that count as rows. One that was kept for being bad would skew the figures."""
        builder, is_thinned = self._builder, among(span_ids, [None])
        for _, rows in self._of_dumps:
            is_thinned[rows.start : rows.stop] = False
        ends = (builder.column("start_ns") + builder.column("duration") * 1e9)[is_thinned]
        # Until then, a trace without a row may be one that the log has without an id.
        until = {
            server: ends[rows].max() + _LAG_NS
            for server, rows in groups_in(builder.column("server")[is_thinned]).items()
        }
        return [
            request
            for request in requests
            if request.span_id not in logged and not request.kept_for
            if request.end_ns > until.get(request.server, 0) or _spans_hosts(request)
        ]

    def _holes(self, traces: Traces, unlogged: list[Request]) -> Iterator[Hole]:
        for note in traces.coverage:
            if note.paused and note.end_ns > note.start_ns:
                yield Hole(note.server, note.start_ns, note.end_ns, requests=None)
        for server, notes in self._notes.items():
            numbered = {note.rows_before: note for note in notes if note.rows_before is not None}
            for (first, earlier), (second, later) in pairwise(sorted(numbered.items())):
                if second == first + earlier.rows:
                    continue
                # Traces can fill a part of it, as they are written before their rows.
                since, until = earlier.end_ns, later.end_ns
                traced = sum(r.server is server and since < r.end_ns <= until for r in unlogged)
                if (missing := second - first - earlier.rows - traced) > 0:
                    ends = traces.table.columns["end_ns"][traces.table.columns["server"] == server]
                    edges = np.sort([since, *ends[(ends > since) & (ends < until)], until])
                    at = int(np.diff(edges).argmax())
                    yield Hole(server, int(edges[at]), int(edges[at + 1]), missing)


def _spans_hosts(request: Request) -> bool:
    return not request.kept_for and (request.main_core or request).server is not request.server


def _weights(traces: Traces, counted: list[Request]) -> dict[Server, float]:
    """For a server without the log: how many requests each sampled trace stands for."""
    sampled = Counter(request.server for request in counted if not request.server.is_logged)
    left_out = Counter(request.server for request in traces.requests if request.kept_for)
    ratios: defaultdict[Server, set[float]] = defaultdict(set)
    is_counted = set()
    for note in traces.coverage:
        left_out[note.server] += note.unsampled_requests + note.shed_requests
        ratios[note.server].update(filter(None, [note.ratio]))
        is_counted.update([note.server] if note.unsampled_requests + note.shed_requests else [])
    weights = {}
    for server, count in sampled.items():
        if server in is_counted or ratios[server] <= {1} and not left_out[server]:
            weights[server] = 1 + left_out[server] / count
        else:
            is_known = len(ratios[server]) == 1 and 1e-9 < min(ratios[server]) < 1
            weights[server] = 1 / min(ratios[server]) if is_known else np.nan
    return weights


def _rebuild_requests(traces: Traces, cores: list[list[Sequence[CoreRow] | None]]) -> None:
    """A logged server's traces give way to one request for each row."""
    own = traces.table.columns["trace"].copy()
    for trace, row in zip(own, cores, strict=True):
        # A trace that went to a back end lacks its prefixes, which its row has.
        logged = {(each.prompt_tokens, each.engine): each for each in (row and row[0]) or ()}
        for core in trace.cores if trace and logged else ():
            if same := not core.prefix_parts and logged.get((core.prompt_tokens, core.engine)):
                core.prefix_parts, core.prefix_stride = same.prefix_parts, same.prefix_stride
    numbers = np.flatnonzero(among(own, [None]))
    for number, request in zip(numbers, requests_from(traces.table.rows(numbers)), strict=True):
        request.id = request.span_id = f"{number:016x}"
        request.cores = [_core(each, request) for each in cores[number][0] or ()]
        if request.cores:
            request.main_core = (request.followed_cores or request.cores)[-1]
            request.main_core.longest_gap = _known(traces.table.columns["longest_gap"][number])
        own[number] = request
    traces.table = traces.table._replace(columns={**traces.table.columns, "trace": own})
    traces.requests = sorted([*own, *traces.uncounted], key=lambda request: request.start_ns)


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def requests_from(table: Table) -> Iterator[Request]:
    """What each row tells of its request, which then has no cores."""
    columns = {name: column.tolist() for name, column in table.columns.items()}
    ledgers = {cause: column.tolist() for cause, column in table.ledger.items()}
    firsts = {cause: column.tolist() for cause, column in table.ttft_ledger.items()}
    for number in range(table.size):
        row: dict[str, Any] = {name: each[number] for name, each in columns.items()}
        row |= {name: None for name, value in row.items() if value != value}  # NaN.
        ledger = {cause: s for cause, each in ledgers.items() if (s := each[number])}
        request = Request(
            "", row["span_id"] or "", "", row["start_ns"], row["end_ns"], server=row["server"]
        )
        for name in COPIED_FROM_REQUEST:
            is_whole = row[name] is not None and name.endswith(("tokens", "priority", "omitted"))
            setattr(request, name, int(row[name]) if is_whole else row[name])
        request.id, request.is_derived = NOT_SAMPLED, row["derived"]
        request.cores_omitted = request.cores_omitted or 0
        request.tpot = row["per_token"]
        request.images = row["media"] and int(row["media"])
        times = {"queue": row["queue"], "idle": ledger.get("idle")}
        request.times = {part: s for part, s in times.items() if s is not None}
        verdict = request.verdict = Verdict(ledger, row["cause"], unusual=row["unusual"])
        verdict.ttft_ledger = {
            cause: s for cause, each in firsts.items() if (s := each[number]) > 0
        }
        verdict.device_time, verdict.delayed_others = row["device_time"], row["delayed_others"]
        if row["has_culprit"]:
            verdict.culprit = Culprit(row["culprit_time"] or 0.0, row["culprit_cause"])
            verdict.culprit.span_id = row["culprit_span_id"]
            verdict.culprit.tenant = row["culprit_tenant"]
        yield request


def _core(row: CoreRow, request: Request) -> Core:
    marks = {"queue": row.start, "prefill": row.scheduled, "decode": row.first_token, "": row.end}
    times = [
        (name, request.start_ns + round(s * 1e9)) for name, s in marks.items() if s is not None
    ]
    core = Core("", "", request.span_id, times[0][1], times[-1][1])
    for name in (*COPIED_FROM_CORE, "prompt_tokens", "output_tokens", "finish_status"):
        setattr(core, name, getattr(row, name))
    core.server = request.server
    core.phases = [stretch(start, end, name) for (name, start), (_, end) in pairwise(times)]
    return core
