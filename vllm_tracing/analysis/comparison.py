"""Two sets of requests side by side: before and after a change, or a period and the rest."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vllm_tracing.analysis.figures import MEASURES, Figures, figures_of
from vllm_tracing.analysis.model import Traces
from vllm_tracing.analysis.selection import split_by_time
from vllm_tracing.analysis.summary import coverage_note, models_of
from vllm_tracing.analysis.wording import count
from vllm_tracing.analysis.wording import label as as_typed
from vllm_tracing.schema.causes import cause_named

_ENOUGH_REQUESTS = 100
_SAME_TRAFFIC = 1.2  # The ratio up to which two loads count as alike.

Unit = Literal["seconds", "share", "number"]


class Row(NamedTuple):
    section: str  # "load", "tenants", "latency", "causes" or "engine".
    key: str
    label: str
    unit: Unit
    before: float | None
    after: float | None

    @property
    def ratio(self) -> float | None:
        return self.after / self.before if self.before and self.after is not None else None


class Setting(NamedTuple):
    name: str
    before: object
    after: object


class Side(NamedTuple):
    traces: Traces
    figures: Figures
    arrivals_a_second: float | None


@dataclass(slots=True)
class Comparison:
    before: Side
    after: Side
    rows: list[Row]
    settings: list[Setting] | None  # Those that differ. None if a side does not record any.
    warnings: list[str]


def _side(traces: Traces, arrivals_a_second: float | None) -> Side:
    return Side(traces, figures_of(traces.table, traces.timelines), arrivals_a_second)


def _rows(before: Side, after: Side) -> list[Row]:
    rows: list[Row] = []

    def add(
        section: str, key: str, label: str, unit: Unit, of: Callable[[Side], float | None]
    ) -> None:
        values = [of(side) if side.figures.requests else None for side in (before, after)]
        if any(values):
            rows.append(Row(section, key, label, unit, *values))

    def of_figures(name: str) -> Callable[[Side], float | None]:
        return lambda side: getattr(side.figures, name)

    add("load", "requests", "requests", "number", of_figures("requests"))
    add("load", "arrivals_a_second", "arrivals a second", "number", lambda s: s.arrivals_a_second)
    for key, label in (("input", "prompt tokens, mean"), ("output", "output tokens, mean")):
        add("load", f"mean_{key}_tokens", label, "number", of_figures(f"mean_{key}_tokens"))
    add("load", "cache_hit_rate", "prefix cache hit rate", "share", of_figures("cache_hit_rate"))
    for outcome in {**before.figures.outcomes, **after.figures.outcomes}.keys() - {"success"}:
        add("load", outcome, outcome, "share", _outcome_share(outcome))
    tenants = [Counter(side.traces.table.columns["tenant"].tolist()) for side in (before, after)]
    for tenant, _ in (tenants[0] + tenants[1]).most_common(50):
        if tenant is not None:
            shares = [each[tenant] / each.total() if each else None for each in tenants]
            rows.append(Row("tenants", tenant, tenant, "share", *shares))
    for measure, label in MEASURES.items():
        for rank in ("p50", "p99"):
            add("latency", f"{measure}.{rank}", f"{label} {rank}", "seconds", _rank(measure, rank))
    means = [
        {t.cause: t.seconds / s.figures.requests for t in s.figures.causes} for s in (before, after)
    ]
    for cause in sorted(
        means[0] | means[1], key=lambda c: -abs(means[1].get(c, 0) - means[0].get(c, 0))
    ):
        seconds = [each.get(cause, 0.0) if each else None for each in means]
        rows.append(Row("causes", cause, cause_named(cause).label, "seconds", *seconds))
    for key, (label, unit) in _ENGINE_ROWS.items():
        add("engine", key, label, unit, _engine_figure(key))
    return rows


_ENGINE_ROWS: dict[str, tuple[str, Unit]] = {
    "running": ("running, mean", "number"),
    "waiting": ("waiting, mean", "number"),
    "most_waiting": ("waiting, most", "number"),
    "kv_usage": ("KV cache in use", "share"),
    "prefill_tokens_a_second": ("prefill tokens a second", "number"),
    "decode_tokens_a_second": ("decode tokens a second", "number"),
    "slow_step_share": ("time lost to slow steps", "share"),
}


def _outcome_share(outcome: str) -> Callable[[Side], float | None]:
    return lambda side: side.figures.outcomes.get(outcome, 0) / side.figures.requests


def _rank(measure: str, rank: str) -> Callable[[Side], float | None]:
    return lambda side: getattr(side.figures.latency.get(measure), rank, None)


def _engine_figure(key: str) -> Callable[[Side], float | None]:
    return lambda side: getattr(side.figures.engine, key, None)


def _settings_of(traces: Traces) -> dict[str, object]:
    """Where the servers of one side disagree, all their values."""
    used = set(traces.table.columns["server"])
    values: dict[str, dict[str, object]] = {}
    for server in traces.servers:
        version = {"vLLM": server.version} if server.version else {}
        for name, value in (version | server.settings).items() if server in used else ():
            values.setdefault(name, {})[as_typed(value)] = value
    return {
        name: " and ".join(sorted(each)) if len(each) > 1 else each.popitem()[1]
        for name, each in values.items()
    }


def _changed_settings(before: Traces, after: Traces) -> list[Setting] | None:
    old, new = _settings_of(before), _settings_of(after)
    if not old or not new:
        return None
    names = sorted(name for name in old | new if old.get(name) != new.get(name))
    return [Setting(name, before=old.get(name), after=new.get(name)) for name in names]


def _too_few(side: Side, name: str) -> list[str]:
    if side.figures.requests >= _ENOUGH_REQUESTS:
        return []
    return [
        f"{name} has only {count(side.figures.requests, 'request')}: with fewer than "
        f"{_ENOUGH_REQUESTS}, p99 is just the slowest one, and differences may be chance."
    ]


def _unlike(before: Side, after: Side, rows: list[Row]) -> list[str]:
    """Why a difference in latency need not come from the change."""
    differing = [
        f"{row.label} {row.before:,.{places}f} against {row.after:,.{places}f}"
        for row in rows
        if row.section == "load" and row.unit == "number" and row.key != "requests"
        if row.ratio is not None and not 1 / _SAME_TRAFFIC <= row.ratio <= _SAME_TRAFFIC
        for places in [1 if row.key == "arrivals_a_second" else 0]
    ]
    shifts = [abs((r.after or 0) - (r.before or 0)) for r in rows if r.section == "tenants"]
    if max(shifts, default=0) > 0.15:
        differing.append("another mix of tenants")
    warnings = []
    if differing:
        warnings.append(
            f"The traffic differs ({'; '.join(differing)}), which may explain the rest."
        )
    models = [set(models_of(side.traces.table)) for side in (before, after)]
    if models[0] != models[1]:
        warnings.append("The two sides served different models.")
    if before.traces.simulated != after.traces.simulated:
        warnings.append("Only one side ran on the simulated device.")
    for name, side in (("BEFORE", before), ("AFTER", after)):
        if note := coverage_note(side.traces):
            warnings.append(note.replace("This", name, 1))
    if len({side.traces.table.columns["derived"].all() for side in (before, after)}) > 1:
        warnings.append("Only one side has verdicts, so the causes cannot be matched up.")
    return warnings


def compare(before: Traces, after: Traces) -> Comparison:
    """Both must hold a request."""
    old, new = (_side(each, each.arrivals_a_second) for each in (before, after))
    rows = _rows(old, new)
    warnings = _too_few(old, "BEFORE") + _too_few(new, "AFTER") + _unlike(old, new, rows)
    return Comparison(old, new, rows, _changed_settings(before, after), warnings)


def against_the_rest(traces: Traces, since_ns: int, until_ns: int) -> Comparison | None:
    """The rest of the file is `before`, and the period `after`. None if either is empty."""
    period, rest = split_by_time(traces, since_ns, until_ns)
    if not period.table.size or not rest.table.size:
        return None
    table, arrivals = traces.table, traces.table.columns["start_ns"]
    first, last = int(arrivals[0]), int(arrivals[-1])
    since, until = (min(max(time, first), last) for time in (since_ns, until_ns))
    within = (arrivals >= since_ns) & (arrivals <= until_ns)
    old = _side(rest, traces.arrival_rate(table.rows(~within), [(first, since), (until, last)]))
    new = _side(period, traces.arrival_rate(table.rows(within), [(since, until)]))
    warnings = _too_few(old, "The rest") + _too_few(new, "The period")
    return Comparison(old, new, _rows(old, new), _changed_settings(rest, period), warnings)
