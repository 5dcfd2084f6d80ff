"""For a page that holds only a part of the traffic: the summaries that one click leads to.

`explain`'s own functions make them from all of it, in the shape that assets/answers.js gives.
"""

import dataclasses
import heapq
from typing import Any

import numpy as np

from vllm_tracing.analysis.attainment import Attainment, Tally, attainment_of
from vllm_tracing.analysis.culprits import culprits_of
from vllm_tracing.analysis.figures import Percentiles, percentiles, token_gaps, total
from vllm_tracing.analysis.model import Period, Traces
from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.selection import in_period, labels_of
from vllm_tracing.analysis.table import Groups, Table, among
from vllm_tracing.report.rows import Rows, microseconds
from vllm_tracing.schema.causes import NO_LOSS
from vllm_tracing.schema.slo import Slo

_MOST_CULPRITS, _MOST_PERIODS, _MOST_CHOICES, _MOST_GROUPS = 5, 20, 100, 500
_MEASURES = {"TTFT": "first_token", "TPOT": "per_token", "Duration": "duration"}


def _ranks(found: Percentiles | None) -> dict[str, int | None] | None:
    return found and {name: microseconds(getattr(found, name)) for name in ("p50", "p90", "p99")}


def _figures(table: Table, tally: Tally | None) -> dict[str, Any]:
    served, ledger = table.served, table.ledger
    return {
        "requests": table.size,
        "latency": {name: _ranks(percentiles(served[own])) for name, own in _MEASURES.items()},
        "lost": microseconds(sum(ledger[cause].sum() for cause in ledger.keys() - NO_LOSS)),
        "cost": microseconds(total(table["delayed_others"])),
        "deviceTime": microseconds(total(table["device_time"])),
        "slo": tally,
    }


def _by_cause(ledger: Table) -> list[tuple[str, int | None]]:
    totals = sorted(((float(s.sum()), cause) for cause, s in ledger.items()), reverse=True)
    return [(cause, microseconds(seconds)) for seconds, cause in totals if seconds]


def _groups(traces: Traces, key: str, met: Attainment | None) -> list[dict[str, Any]]:
    table, tallies = traces.table, met.groups[key].first if met else {}
    labels, costs = labels_of(traces, table, key), np.nan_to_num(table["delayed_others"])
    groups = Groups(labels, _MOST_GROUPS, lambda rows: costs[rows].sum(), table.rows).first
    return [{"name": name or ""} | _figures(own, tallies.get(name)) for name, own in groups.items()]


def _summary(
    traces: Traces, by_node: Traces | None, period: Period | None, slo: Slo | None
) -> dict[str, Any]:
    if period:
        traces, by_node = in_period(traces, period), by_node and in_period(by_node, period)
    met, on_nodes = (
        attainment_of(each, slo, period=period, top=_MOST_GROUPS) if slo and each else None
        for each in (traces, by_node)
    )
    summary = _figures(table := traces.table, met and met.whole)
    summary["latency"]["ITL"] = _ranks(token_gaps(traces.timelines))
    culprits = [
        {"id": each.id, "span": each.span_id, "tenant": each.tenant, "cause": each.cause}
        | {"victims": each.victims, "time": microseconds(each.seconds)}
        | {"beyondRoutine": microseconds(each.beyond_routine)}
        for each in culprits_of(traces, _MOST_CULPRITS)
    ]
    return summary | {
        "unsuccessful": int((~among(table["outcome"], ("success", "unknown"))).sum()),
        "preempted": int((table["preemptions"] > 0).sum()),
        "withCulprit": int(table["has_culprit"].sum()),
        "withFirstToken": int(np.count_nonzero(sum(table.ttft_ledger.values()))),
        "causes": _by_cause(table.ledger),
        "firstTokenCauses": _by_cause(table.ttft_ledger),
        "culprits": culprits,
        "tenants": _groups(traces, "tenant", met),
        "servers": _groups(by_node or traces, "server", on_nodes if by_node else met),
    }


def _parts(traces: Traces, key: str) -> dict[str, Traces]:
    """Those of the largest tenants or servers. `where` would pass over all rows for each."""
    labels = labels_of(traces, traces.rows, key)
    return {
        name or "(none)": dataclasses.replace(
            traces,
            rows=rows,
            timelines=[t for t in traces.timelines if key == "server" and t.server.name == name],
        )
        for name, rows in Groups(labels, _MOST_CHOICES, len, traces.rows.rows).first.items()
    }


def summaries(
    traces: Traces, by_node: Traces | None, periods: list[BadPeriod], slo: Slo | None, rows: Rows
) -> list[dict[str, Any]]:
    """Of everything, of each tenant and server, and of the worst periods."""
    found: list[dict[str, Any]] = [{"scope": {}} | _summary(traces, by_node, None, slo)]
    tenants, on_nodes = _parts(traces, "tenant"), _parts(by_node, "tenant") if by_node else {}
    for name, part in tenants.items() if len(tenants) > 1 else ():
        found.append({"scope": {"tenant": name}} | _summary(part, on_nodes.get(name), None, slo))
    servers = _parts(by_node or traces, "server") if len(traces.servers) > 1 else {}
    for name, part in servers.items():
        found.append({"scope": {"server": name}} | _summary(part, None, None, slo))
    for bad in heapq.nlargest(_MOST_PERIODS, periods, key=lambda period: period.severity):
        # In whole milliseconds, as the page's address has them.
        period = bad.start_ns // 10**6 * 10**6, -(-(bad.end_ns // 1000) // 1000) * 10**6
        scope, name = {"period": list(map(rows.time, period))}, bad.server.name
        found.append({"scope": scope} | _summary(traces, by_node, period, slo))
        if own := servers.get(name):
            found.append({"scope": scope | {"server": name}} | _summary(own, None, period, slo))
    return found
