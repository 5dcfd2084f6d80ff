"""Everything that `explain` answers about a set of requests, before any of it is printed."""

import numpy as np
from msgspec import Struct

from vllm_tracing.analysis.attainment import Attainment, attainment_of
from vllm_tracing.analysis.comparison import Comparison, against_the_rest
from vllm_tracing.analysis.cost import Costs
from vllm_tracing.analysis.crashes import CrashTrait, common_traits
from vllm_tracing.analysis.culprits import LEAST_OWED, Offender, culprits_of
from vllm_tracing.analysis.figures import Figures, figures_of, models_of
from vllm_tracing.analysis.model import Period, Request, Server, Traces
from vllm_tracing.analysis.notes import notes_on
from vllm_tracing.analysis.periods import BadPeriod, bad_periods
from vllm_tracing.analysis.rebuilding import requests_of
from vllm_tracing.analysis.replicas import Replica, replicas_of
from vllm_tracing.analysis.selection import Selection, able_to_label, group_by
from vllm_tracing.analysis.table import Groups
from vllm_tracing.analysis.wording import moment
from vllm_tracing.schema.slo import Slo


class Investigation(Struct):
    traces: Traces  # Those of the period, if one was chosen.
    figures: Figures
    models: list[str]
    slo: Attainment | None
    bad_periods: list[BadPeriod] | None  # None if there is too little traffic to tell.
    too_little_traffic: list[Server]
    replicas: list[Replica]
    crash_traits: list[CrashTrait] | None  # None without several crashes.
    tenants: Groups[Figures] | None  # None if no request has one.
    worst_culprits: list[Offender]
    slowest: list[Request]
    period: Period | None
    against_the_rest: Comparison | None
    by: str | None
    groups: Groups[Figures] | None
    notes: list[str]
    spans_days: bool  # The files do, so a time needs its date.
    cost: Costs | None = None

    @property
    def causes_to_act_on(self) -> list[str]:
        """Those of the bad periods, then any long wait. Sharing steps alone is no trouble."""
        periods = sorted(self.bad_periods or (), key=lambda period: -period.severity)
        waits = [total for total in self.figures.causes if total.cause.startswith("queue_")]
        causes = [period.causes[0].cause for period in periods if period.causes]
        if causes and self.period:  # Its waits then follow from those.
            return causes
        return causes + [total.cause for total in waits if total.share >= 0.05]


def investigate(
    asked: Selection,
    *,
    by: str | None = None,
    top: int = 5,
    most_groups: int = 5,
    slo: Slo | None = None,
) -> Investigation:
    traces, period, chosen = asked.traces, asked.period, able_to_label(asked.chosen, by or "tenant")
    rows, table = chosen.rows, chosen.table
    figures, culprits = figures_of(table, chosen.timelines), culprits_of(chosen, top)
    # What is usual comes from all of the traces, also when only a period is asked about.
    found, unjudged = bad_periods(traces)
    if period:
        found = found and [p for p in found if p.start_ns <= period[1] and p.end_ns >= period[0]]
        # Someone always leads the list, and would pass for the cause of the period.
        is_named = any(each.culprit_id or each.culprit_tenant for each in found or ())
        if not is_named and sum(each.seconds for each in culprits) < LEAST_OWED * figures.time_lost:
            culprits = []
    return Investigation(
        traces=chosen,
        figures=figures,
        models=models_of(table),
        slo=slo and attainment_of(chosen, slo, period=period, by=by, top=most_groups),
        bad_periods=found,
        too_little_traffic=unjudged,
        replicas=replicas_of(chosen),
        crash_traits=common_traits(chosen),
        tenants=group_by(chosen, "tenant", most_groups) if table.has("tenant").any() else None,
        worst_culprits=culprits,
        slowest=requests_of(rows.rows(np.argsort(-rows["duration"], kind="stable")[:top])),
        period=period,
        against_the_rest=against_the_rest(traces, period) if period else None,
        by=by,
        groups=group_by(chosen, by, most_groups) if by else None,
        notes=notes_on(chosen),
        spans_days=len({moment(time_ns)[:10] for time_ns in traces.extent()}) > 1,
    )
