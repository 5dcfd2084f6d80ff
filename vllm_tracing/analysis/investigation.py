"""Everything that `explain` answers about a set of requests, before any of it is printed."""

from dataclasses import dataclass

from vllm_tracing.analysis.attainment import Attainment, attainment_of
from vllm_tracing.analysis.comparison import Comparison, against_the_rest
from vllm_tracing.analysis.cost import Costs
from vllm_tracing.analysis.crashes import Trait, common_traits
from vllm_tracing.analysis.errors import BadSelection
from vllm_tracing.analysis.model import Server, Traces
from vllm_tracing.analysis.periods import BadPeriod, bad_periods
from vllm_tracing.analysis.replicas import Replica, replicas_of
from vllm_tracing.analysis.selection import Groups, able_to_label, group_by, in_period
from vllm_tracing.analysis.summary import Summary, summarize
from vllm_tracing.analysis.wording import moment
from vllm_tracing.schema.slo import Slo

# Of the time lost in a period. Culprits who owe less than this did not cause it.
LEAST_OWED = 0.05


@dataclass(slots=True)
class Investigation:
    traces: Traces  # Those of the period, if one was chosen.
    summary: Summary
    bad_periods: list[BadPeriod] | None  # None if there is too little traffic to tell.
    unjudged: list[Server]  # Those with too little of it.
    replicas: list[Replica]
    crash_traits: list[Trait] | None  # None without several crashes.
    spans_days: bool  # The files do, so a time needs its date.
    period: tuple[int, int] | None = None
    against_the_rest: Comparison | None = None
    group_key: str | None = None
    groups: Groups | None = None
    attainment: Attainment | None = None
    costs: Costs | None = None

    @property
    def causes_to_act_on(self) -> list[str]:
        """Those of the bad periods, then any long wait. Sharing steps alone is no trouble."""
        periods = sorted(self.bad_periods or (), key=lambda period: -period.severity)
        waits = [total for total in self.summary.figures.causes if total.cause.startswith("queue_")]
        causes = [period.causes[0].cause for period in periods if period.causes]
        if causes and self.period:  # Its waits then follow from those.
            return causes
        return causes + [total.cause for total in waits if total.share >= 0.05]


def during(traces: Traces, period: tuple[int, int] | None) -> Traces:
    """Raises BadSelection if nothing happened in it."""
    if period is None:
        return traces
    inside = in_period(traces, period)
    if inside.is_empty and not inside.events:
        raise BadSelection(
            f"No request was in flight from {moment(period[0])} to {moment(period[1])}."
        )
    return inside


def investigate(
    traces: Traces,
    *,
    period: tuple[int, int] | None = None,
    by: str | None = None,
    top: int = 5,
    most_groups: int = 5,
    slo: Slo | None = None,
) -> Investigation:
    chosen = able_to_label(during(traces, period), by or "tenant")
    # What is usual comes from all of the traces, also when only a period is asked about.
    found, unjudged = bad_periods(traces)
    if found and period:
        found = [each for each in found if each.start_ns <= period[1] and each.end_ns >= period[0]]
    summary = summarize(chosen, top, most_groups)
    if period:  # Someone always leads the list, and would pass for the cause of the period.
        owed = sum(each.seconds for each in summary.culprits)
        is_named = any(each.culprit_id or each.culprit_tenant for each in found or ())
        if not is_named and owed < LEAST_OWED * summary.figures.time_lost:
            summary.culprits = []
    return Investigation(
        traces=chosen,
        summary=summary,
        bad_periods=found,
        unjudged=unjudged,
        replicas=replicas_of(chosen),
        crash_traits=common_traits(chosen),
        spans_days=len({moment(time_ns)[:10] for time_ns in traces.extent()}) > 1,
        period=period,
        against_the_rest=against_the_rest(traces, *period) if period else None,
        group_key=by,
        groups=group_by(chosen, by, most_groups) if by else None,
        attainment=slo and attainment_of(chosen, slo, period=period, by=by, top=most_groups),
    )
