"""Parts of what was read: by a label such as the tenant, or by time."""

import dataclasses
import difflib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.figures import Figures, figures_of
from vllm_tracing.analysis.model import ALWAYS, Period, Request, Server, Timeline, Traces
from vllm_tracing.analysis.table import Column, Groups, Table, among
from vllm_tracing.analysis.wording import label as as_typed
from vllm_tracing.analysis.wording import listed, moment
from vllm_tracing.schema.attributes import as_written, name_of, to_attributes
from vllm_tracing.schema.request_log import COPIED_FROM_REQUEST
from vllm_tracing.schema.verdict import Culprit, Verdict

SHORT_KEYS = ("tenant", "model", "server", "engine", "outcome", "route", "operation", "cause")
# The attributes that every row has, and their columns.
_COLUMNS = {
    **{name_of(Request, name): name for name in COPIED_FROM_REQUEST},
    **{name_of(Verdict, name): name for name in ("cause", "ttft_cause")},
    **{name_of(Culprit, name): f"culprit_{name}" for name in ("tenant", "cause")},
}


class Condition(NamedTuple):
    key: str
    value: str  # Empty for a request that lacks the key.
    negated: bool = False

    def __str__(self) -> str:
        return f"{self.key}{'!=' if self.negated else '='}{self.value}"


def _resource_has(traces: Traces, key: str) -> bool:
    return any(key in server.resource for server in traces.servers)


def rows_have(key: str, traces: Traces | None = None) -> bool:
    """Whether the traces need not be read for it. Before the files are read, it is a guess."""
    if key in SHORT_KEYS or key in _COLUMNS:
        return True
    return _resource_has(traces, key) if traces else key.startswith(("service.", "host.", "k8s."))


def able_to_label(traces: Traces, key: str) -> Traces:
    """If only traces have that attribute, the table is cut to the sampled ones."""
    if rows_have(key, traces) or traces.rows.has("trace").all():
        return traces
    rows = traces.rows.rows(traces.rows.has("trace"))
    is_kept = np.array([bool(request.kept_for) for request in traces.requests], bool)
    if (uncounted := rows["uncounted"] | is_kept).all():
        if traces.requests:
            _check_known(traces, key)
        hint = f"Try {', '.join(SHORT_KEYS)}."
        raise BadSelection(f"The request log has no '{key}', and no trace was sampled. {hint}")
    rows = rows.with_columns(uncounted=uncounted, weight=np.nan)
    return dataclasses.replace(traces, rows=rows, timelines=[], only_traced_for=key)


def labels_of(traces: Traces, table: Table, key: str) -> Column:
    """Each row's value as a text. An attribute is looked for on the spans, then on the resource."""
    if key == "engine":
        form = "{0.name}/{1:.0f}" if len(traces.servers) > 1 else "{1:.0f}"
        return _objects(form.format(*pair) if pair[1] >= 0 else None for pair in _engines_of(table))
    if key == "server":
        return _objects(server.name for server in table["server"])
    if key in SHORT_KEYS:
        return table[key]
    if key in _COLUMNS:
        values = table[_COLUMNS[key]].tolist()
        return _objects(None if v is None or v != v else as_typed(v) for v in values)
    if _resource_has(traces, key):
        return _objects(server.resource.get(key) for server in table["server"])
    found = (_attributes_of(request).get(key) for request in table["trace"])
    labels = _objects(None if value is None else as_typed(value) for value in found)
    if among(labels, [None]).all():
        _check_known(traces, key)
    return labels


def _objects(values: Iterable[Any]) -> Column:
    return np.fromiter(values, object)


def _attributes_of(request: Request) -> dict[str, Any]:
    if request.handover:  # A half that was not sampled has only what its row has.
        prefill, decode = map(_attributes_of, request.handover)
        below = {key: value for key, value in (prefill | decode).items() if key not in _COLUMNS}
    else:
        below = to_attributes(as_written(request.main_core)) if request.main_core else {}
    return below | to_attributes(as_written(request))


def _check_known(traces: Traces, key: str) -> None:
    known = set(SHORT_KEYS).union(
        *(server.resource for server in traces.servers), *map(_attributes_of, traces.requests)
    )
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1)
        close = [name for name in sorted(known) if name.endswith(f".{key}")][:3] or close
        hint = f"Did you mean {' or '.join(close)}?" if close else f"Try {', '.join(SHORT_KEYS)}."
        raise BadSelection(f"No request has an attribute '{key}'. {hint}")


def _same(typed: str, value: str | None) -> bool:
    if value is None or typed == value:
        return typed == (value or "")
    if value in ("true", "false"):
        return typed.lower() == value
    # 1.0 and 1 are one temperature, but 007 and 7 are two tenants.
    return "." in typed and typed.rstrip("0").removesuffix(".") == value


def _engines_of(table: Table) -> Iterator[tuple[Server, float]]:
    """The rank is -1 for a request that reached no engine."""
    ranks = np.nan_to_num(table["engine"], nan=-1).tolist()
    return zip(table["engine_server"].tolist(), ranks, strict=True)


def where(traces: Traces, conditions: Sequence[Condition]) -> Traces:
    """Several values for one key are alternatives. Raises BadSelection if nothing is left."""
    if not conditions:
        return traces
    every_engine = Counter(_engines_of(traces.table))
    keys = dict.fromkeys(condition.key for condition in conditions)
    traces = functools.reduce(able_to_label, keys, traces)
    rows = traces.rows
    for key in keys:
        labels = labels_of(traces, rows, key)
        seen, own = set(labels), [condition for condition in conditions if condition.key == key]
        wanted = [condition for condition in own if not condition.negated]
        passing = {
            value
            for value in seen
            if (not wanted or any(_same(condition.value, value) for condition in wanted))
            and not any(c.negated and _same(c.value, value) for c in own)
        }
        if not passing:
            values = sorted(seen - {None})
            has = f"They have {listed(values, 8)}." if values else _why_none(key)
            raise BadSelection(f"No request has {' and '.join(map(str, own))}. {has}")
        rows = rows.rows(among(labels, passing))
    # A timeline covers all of an engine's traffic, so it stays only if all of that was chosen.
    chosen = Counter(_engines_of(rows.rows(~rows["uncounted"])))
    whole = [engine for engine, size in chosen.items() if size == every_engine[engine]]
    servers = {*rows["server"], *rows["engine_server"]}
    return dataclasses.replace(
        traces,
        rows=rows,
        timelines=[t for t in traces.timelines if (t.server, t.engine) in whole],
        events=[event for event in traces.events if event.server in servers],
        coverage=[each for each in traces.coverage if each.server in servers],
        holes=[hole for hole in traces.holes if hole.server in servers],
    )


def _why_none(key: str) -> str:
    if key == "tenant":
        return "No request has a tenant: set TRACE_VLLM_TENANT on the server."
    return "None has a value for it."


def in_period(traces: Traces, period: Period, inside: bool = True) -> Traces:
    """What was in flight at some moment of it, or else the rest."""

    def belongs(start_ns: int, end_ns: int) -> bool:
        return (start_ns <= period[1] and end_ns >= period[0]) == inside

    def by_its_middle(start_ns: int, end_ns: int) -> bool:
        return start_ns == end_ns or (period[0] <= (start_ns + end_ns) // 2 <= period[1]) == inside

    timelines = [
        Timeline(t.server, t.engine, [s for s in t.seconds if by_its_middle(s.start_ns, s.end_ns)])
        for t in traces.timelines
    ]
    return dataclasses.replace(
        traces,
        rows=traces.rows.rows(traces.rows.in_flight(*period) == inside),
        holes=[hole for hole in traces.holes if belongs(hole.start_ns, hole.end_ns)],
        timelines=timelines,
        events=[event for event in traces.events if belongs(event.start_ns, event.end_ns)],
        coverage=[note for note in traces.coverage if by_its_middle(note.start_ns, note.end_ns)],
    )


@dataclasses.dataclass
class Selection:
    """What a command was asked about."""

    everything: Traces
    traces: Traces  # What the conditions leave, at any time.
    meant: Period = ALWAYS

    @property
    def period(self) -> Period | None:
        """If one was given, its part within the files."""
        if self.meant == ALWAYS:
            return None
        first_ns, last_ns = self.everything.extent()
        return max(self.meant[0], first_ns), min(self.meant[1], last_ns)

    @functools.cached_property
    def chosen(self) -> Traces:
        """Raises BadSelection if nothing happened in the period."""
        if not (period := self.period):
            return self.traces
        if (chosen := in_period(self.traces, period)).is_empty and not chosen.events:
            since, until = map(moment, period)
            raise BadSelection(f"No request was in flight from {since} to {until}.")
        return chosen


def group_by(traces: Traces, key: str, top: int) -> Groups[Figures]:
    """Those that cost others most come first, then the largest. Call `able_to_label` before."""
    table, labels = traces.table, labels_of(traces, traces.table, key)
    if set(labels.tolist()) == {None}:
        raise BadSelection(f"Cannot group by {key}. {_why_none(key)}")
    costs, every_engine = np.nan_to_num(table["delayed_others"]), Counter(_engines_of(table))

    def figures(rows: Column) -> Figures:
        """With its engines' timelines, unless it shares one of them with another group."""
        own = Counter(_engines_of(table.rows(rows)))
        is_shared = any(engine[1] >= 0 and own[engine] < every_engine[engine] for engine in own)
        timelines = [each for each in traces.timelines if (each.server, each.engine) in own]
        return figures_of(table.rows(rows), () if is_shared else timelines)

    return Groups(labels, top, lambda rows: (costs[rows].sum(), len(rows)), figures)
