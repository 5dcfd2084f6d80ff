"""Parts of what was read: by a label such as the tenant, or by time."""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm_tracing.analysis.figures import Figures, figures_of, total
from vllm_tracing.analysis.model import Request, Server, Timeline, Traces
from vllm_tracing.analysis.table import Table
from vllm_tracing.analysis.wording import label as as_typed
from vllm_tracing.schema.attributes import as_written, to_attributes

Label = Callable[[Request], str | None]
SHORT_KEYS = ("tenant", "model", "server", "engine", "outcome", "route", "operation", "cause")


class BadSelection(Exception):
    """The message says what was asked for, and what the files have instead."""


class Condition(NamedTuple):
    key: str
    value: str  # Empty for a request that lacks the key.
    negated: bool = False

    def __str__(self) -> str:
        return f"{self.key}{'!=' if self.negated else '='}{self.value}"


class Group(NamedTuple):
    value: str | None
    figures: Figures


class Groups(NamedTuple):
    """The first few, and totals over all of them."""

    first: list[Group]
    omitted: int
    device_time: float
    delayed_others: float


def _engine(request: Request, with_server: bool) -> str | None:
    core = request.main_core
    if core is None or core.engine is None:
        return None
    return f"{core.server.name}/{core.engine}" if with_server else str(core.engine)


def labeller(traces: Traces, key: str) -> Label:
    """An attribute is looked for on llm_request, then on its llm_core, then on the resource."""
    if key == "server":
        return lambda request: request.server.name
    if key == "engine":
        return lambda request: _engine(request, with_server=len(traces.servers) > 1)
    if key == "cause":
        return lambda request: request.verdict.cause
    if key in SHORT_KEYS:
        return lambda request: getattr(request, key)
    known, values = set(SHORT_KEYS), {}
    for request in traces.requests:
        found: dict[str, Any] = dict(request.server.resource)
        for span in filter(None, (request.main_core, request)):
            found |= to_attributes(as_written(span))
        known.update(found)
        if found.get(key) is not None:
            values[request] = as_typed(found[key])
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1)
        close = [name for name in sorted(known) if name.endswith(f".{key}")][:3] or close
        hint = f"Did you mean {' or '.join(close)}?" if close else f"Try {', '.join(SHORT_KEYS)}."
        raise BadSelection(f"No request has an attribute '{key}'. {hint}")
    return values.get


def _same(typed: str, value: str | None) -> bool:
    if value is None or typed == value:
        return typed == (value or "")
    if value in ("true", "false"):
        return typed.lower() == value
    # 1.0 and 1 are one temperature, but 007 and 7 are two tenants.
    return "." in typed and typed.rstrip("0").removesuffix(".") == value


def _engines_of(request: Request) -> list[tuple[Server, int | None]]:
    return [(core.server, core.engine) for core in request.cores]


def where(traces: Traces, conditions: Sequence[Condition]) -> Traces:
    """Several values for one key are alternatives. Raises BadSelection if nothing is left."""
    kept = traces.requests
    for key in dict.fromkeys(condition.key for condition in conditions):
        label, own = labeller(traces, key), [c for c in conditions if c.key == key]
        wanted = [condition for condition in own if not condition.negated]
        passing = {
            value
            for value in set(map(label, kept))
            if (not wanted or any(_same(condition.value, value) for condition in wanted))
            and not any(c.negated and _same(c.value, value) for c in own)
        }
        if not passing:
            seen = sorted({value for request in kept if (value := label(request)) is not None})
            more = f" and {len(seen) - 8:,} more" if len(seen) > 8 else ""
            has = f"They have {', '.join(seen[:8])}{more}." if seen else _why_none(key)
            raise BadSelection(f"No request has {' and '.join(map(str, own))}. {has}")
        kept = [request for request in kept if label(request) in passing]
    if not conditions:
        return traces
    # A timeline covers all of an engine's traffic, so it stays only if all of that was chosen.
    chosen = set(kept)
    mixed = {engine for r in traces.requests if r not in chosen for engine in _engines_of(r)}
    engines = {engine for request in kept for engine in _engines_of(request)}
    servers = {request.server for request in kept} | {server for server, _ in engines}
    return dataclasses.replace(
        traces,
        requests=kept,
        timelines=[t for t in traces.timelines if (t.server, t.engine) in engines - mixed],
        events=[event for event in traces.events if event.server in servers],
        coverage=[each for each in traces.coverage if each.server in servers],
    )


def _why_none(key: str) -> str:
    if key == "tenant":
        return "No request has a tenant: set TRACE_VLLM_TENANT on the server."
    return "None has a value for it."


def split_by_time(traces: Traces, since_ns: int, until_ns: int) -> tuple[Traces, Traces]:
    """What was in flight at some moment of the period, and the rest."""

    def part(inside: bool) -> Traces:
        def belongs(start_ns: int, end_ns: int) -> bool:
            return (start_ns <= until_ns and end_ns >= since_ns) == inside

        timelines = [
            Timeline(
                server=timeline.server,
                engine=timeline.engine,
                seconds=[s for s in timeline.seconds if belongs(*[s.start_ns + 500_000_000] * 2)],
            )
            for timeline in traces.timelines
        ]
        return dataclasses.replace(
            traces,
            requests=[r for r in traces.requests if belongs(r.start_ns, r.end_ns)],
            timelines=timelines,
            events=[event for event in traces.events if belongs(event.start_ns, event.end_ns)],
            coverage=[
                each
                for each in traces.coverage
                if each.start_ns == each.end_ns
                or belongs(*[(each.start_ns + each.end_ns) // 2] * 2)
            ],
        )

    return part(inside=True), part(inside=False)


def group_by(traces: Traces, table: Table, key: str, top: int) -> Groups:
    """Those that cost others most come first, then the largest."""
    label = labeller(traces, key)
    members: defaultdict[str | None, list[int]] = defaultdict(list)
    users: defaultdict[tuple[Server, int | None], set[str | None]] = defaultdict(set)
    for row, request in enumerate(traces.requests):
        members[value := label(request)].append(row)
        for engine in _engines_of(request) if traces.timelines else ():
            users[engine].add(value)
    if set(members) == {None}:
        raise BadSelection(f"Cannot group by {key}. {_why_none(key)}")

    def timelines(value: str | None) -> list[Timeline]:
        """Its engines' own, unless it shares one of them with another group."""
        used = [t for t in traces.timelines if value in users[t.server, t.engine]]
        return used if all(len(users[t.server, t.engine]) == 1 for t in used) else []

    costs = table.columns["delayed_others"]
    ranked = sorted(members, key=lambda v: (-(total(costs[members[v]]) or 0), -len(members[v])))
    return Groups(
        first=[Group(v, figures_of(table.rows(members[v]), timelines(v))) for v in ranked[:top]],
        omitted=len(ranked[top:]),
        device_time=total(table.columns["device_time"]) or 0.0,
        delayed_others=total(costs) or 0.0,
    )
