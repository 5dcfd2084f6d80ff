"""For a page that holds only a part of the traffic: the summaries that one click leads to.

`explain`'s own functions make them from all of it, in the shape that assets/answers.js gives.
"""

import dataclasses
import heapq
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vllm_tracing.analysis.attainment import Tally, attainment_of
from vllm_tracing.analysis.figures import Percentiles, percentiles, token_gaps, total
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.selection import in_period, labels_of
from vllm_tracing.analysis.summary import Offender, culprits_of
from vllm_tracing.analysis.table import Column, Table, among, groups_in
from vllm_tracing.analysis.wording import escape
from vllm_tracing.report.rows import Rows, microseconds
from vllm_tracing.schema.causes import NO_LOSS
from vllm_tracing.schema.slo import Slo

_MOST_CULPRITS, _MOST_PERIODS, _MOST_CHOICES, _MOST_GROUPS = 5, 20, 100, 500
_MEASURES = {"TTFT": "first_token", "TPOT": "per_token", "Duration": "duration"}

Period = tuple[int, int] | None


def _ranks(found: Percentiles | None) -> dict[str, int | None] | None:
    return found and {name: microseconds(getattr(found, name)) for name in ("p50", "p90", "p99")}


def _figures(table: Table, tally: Tally | None) -> dict[str, Any]:
    served = table.served
    lost = sum(float(table.ledger[cause].sum()) for cause in table.ledger if cause not in NO_LOSS)
    return {
        "requests": table.size,
        "latency": {name: _ranks(percentiles(served[own])) for name, own in _MEASURES.items()},
        "lost": microseconds(lost),
        "cost": microseconds(total(table["delayed_others"])),
        "deviceTime": microseconds(total(table["device_time"])),
        "slo": tally and tally._asdict(),
    }


def _by_cause(ledger: Mapping[str, Column]) -> list[tuple[str, int | None]]:
    totals = sorted(((float(s.sum()), cause) for cause, s in ledger.items()), reverse=True)
    return [(escape(cause), microseconds(seconds)) for seconds, cause in totals if seconds]


def _culprit(culprit: Offender) -> dict[str, Any]:
    texts = {name: escape(getattr(culprit, name) or "") for name in ("id", "tenant", "cause")}
    return texts | {
        "span": culprit.request.span_id if culprit.request else "",
        "victims": culprit.victims,
        "time": microseconds(culprit.seconds),
        "beyondRoutine": microseconds(culprit.beyond_routine),
    }


def _groups(traces: Traces, key: str, tallies: Mapping[Any, Tally]) -> list[dict[str, Any]]:
    members = groups_in(labels_of(traces, traces.table, key))
    costs = np.nan_to_num(traces.table["delayed_others"])
    first = heapq.nlargest(_MOST_GROUPS, members, key=lambda name: costs[members[name]].sum())
    return [
        {"name": escape(name or "")} | _figures(traces.table.rows(members[name]), tallies.get(name))
        for name in first
    ]


def _summary(
    traces: Traces, by_node: Traces | None, period: Period, slo: Slo | None
) -> dict[str, Any]:
    table, columns = traces.table, traces.table
    met = slo and attainment_of(traces, slo, period=period, top=_MOST_GROUPS)
    on_nodes = met
    if slo and by_node:
        on_nodes = attainment_of(by_node, slo, period=period, top=_MOST_GROUPS)
    summary = _figures(table, met and met.whole)
    summary["latency"]["ITL"] = _ranks(token_gaps(traces.timelines))
    return summary | {
        "unsuccessful": int((~among(columns["outcome"], ("success", "unknown"))).sum()),
        "preempted": int((columns["preemptions"] > 0).sum()),
        "withCulprit": int(columns["has_culprit"].sum()),
        "withFirstToken": int(np.count_nonzero(sum(table.ttft_ledger.values()))),
        "causes": _by_cause(table.ledger),
        "firstTokenCauses": _by_cause(table.ttft_ledger),
        "culprits": list(map(_culprit, culprits_of(traces, _MOST_CULPRITS))),
        "tenants": _groups(traces, "tenant", met.groups["tenant"] if met else {}),
        "servers": _groups(
            by_node or traces, "server", on_nodes.groups["server"] if on_nodes else {}
        ),
    }


def _parts(traces: Traces, key: str) -> Iterator[tuple[str, Traces]]:
    """Those of the largest tenants or servers. `where` would pass over all rows for each."""
    members = traces.rows.groups(key)
    for value in heapq.nlargest(_MOST_CHOICES, members, key=lambda value: len(members[value])):
        name = value.name if key == "server" else value or "(none)"
        yield escape(name), _part(traces, value, members[value])


def _part(traces: Traces, value: object, rows: Column) -> Traces:
    return dataclasses.replace(
        traces,
        rows=traces.rows.rows(rows),
        timelines=[timeline for timeline in traces.timelines if timeline.server is value],
    )


def summaries(
    traces: Traces, by_node: Traces | None, periods: list[BadPeriod], slo: Slo | None, rows: Rows
) -> list[dict[str, Any]]:
    """Of everything, of each tenant and server, and of the worst periods."""
    found: list[dict[str, Any]] = [{"scope": {}} | _summary(traces, by_node, None, slo)]
    tenants = list(_parts(traces, "tenant"))
    on_nodes = dict(_parts(by_node, "tenant")) if by_node else {}
    for name, part in tenants if len(tenants) > 1 else ():
        found.append({"scope": {"tenant": name}} | _summary(part, on_nodes.get(name), None, slo))
    servers = dict(_parts(by_node or traces, "server")) if len(traces.servers) > 1 else {}
    for name, part in servers.items():
        found.append({"scope": {"server": name}} | _summary(part, None, None, slo))
    for bad in heapq.nlargest(_MOST_PERIODS, periods, key=lambda period: period.severity):
        # In whole milliseconds, as the page's address has them.
        period = bad.start_ns // 10**6 * 10**6, -(-(bad.end_ns // 1000) // 1000) * 10**6
        scope = {"period": list(map(rows.time, period))}
        inside = in_period(traces, period), by_node and in_period(by_node, period)
        found.append({"scope": scope} | _summary(*inside, period, slo))
        if (name := escape(bad.server.name)) in servers:
            own = in_period(servers[name], period)
            found.append({"scope": scope | {"server": name}} | _summary(own, None, period, slo))
    return found
