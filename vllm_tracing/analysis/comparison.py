"""Two sets of requests side by side: before and after a change, or a period and the rest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from vllm_tracing.analysis.attainment import Attainment, attainment_of, judge
from vllm_tracing.analysis.figures import MEASURES, Figures, figures_of, models_of
from vllm_tracing.analysis.model import Period, Server, Traces
from vllm_tracing.analysis.noise import Sides
from vllm_tracing.analysis.notes import coverage_note
from vllm_tracing.analysis.selection import in_period
from vllm_tracing.analysis.speed import factor_of, work_of
from vllm_tracing.analysis.upgrade import unrecorded_settings
from vllm_tracing.analysis.wording import count, label
from vllm_tracing.schema.causes import cause_named
from vllm_tracing.schema.slo import LIMITS, Slo

_ENOUGH_REQUESTS = 100
_SAME_TRAFFIC = 1.2  # The ratio up to which two loads count as alike.
# The measures that can be a regression, and the requests that a block needs for each percentile.
_CHECKED, _RANKS = ("duration", "first_token", "per_token"), {50: 5, 90: 10, 99: 100}
# Two runs of one server differ by about this much, which no run shows in itself.
_LEAST_MARGIN, _LEAST_SPEED_MARGIN, _LEAST_SECONDS = 1.1, 1.07, 0.001
_LEAST_LOAD_MARGIN, _LEAST_POINTS = 1.05, 0.005
_FAILURES = ("engine_error", "overloaded")
SPEED, _ATTAINMENT, _VERSION = "step_time", "attainment", "vLLM"

Unit = Literal["seconds", "share", "number"]
Setting = tuple[str, object, object]  # Its name, and its values before and after.


class ComparedRow(NamedTuple):
    section: str  # "slo", "load", "tenants", "latency", "causes" or "engine".
    key: str
    label: str
    unit: Unit
    before: float | None
    after: float | None
    margin: float | None = None  # The factor that is noise, if that can be told.

    @property
    def ratio(self) -> float | None:
        return self.after / self.before if self.before and self.after is not None else None

    @property
    def beyond_noise(self) -> bool | None:
        if self.margin is None or self.before is None or self.after is None:
            return None
        return max(self.before, self.after) > self.margin * min(self.before, self.after)

    @property
    def has_risen(self) -> bool:
        return bool(self.beyond_noise) and (self.after or 0) > (self.before or 0)

    @property
    def is_worse(self) -> bool:
        return bool(self.beyond_noise) and self.has_risen != (self.key == _ATTAINMENT)


class Side(NamedTuple):
    name: str
    traces: Traces
    figures: Figures
    arrivals_a_second: float | None
    attainment: Attainment | None = None


@dataclass(slots=True)
class Comparison:
    before: Side
    after: Side
    rows: list[ComparedRow]
    settings: list[Setting] | None  # Those that differ. None if a side does not record any.
    warnings: list[str]

    @property
    def has_more_work(self) -> bool:
        """Each server does, which explains a higher latency."""
        return any(row.has_risen or (row.ratio or 0) > _SAME_TRAFFIC for row in _work(self.rows))

    @property
    def checked(self) -> list[ComparedRow]:
        """The rows in which a change for the worse beyond noise is a regression."""
        keys = {SPEED, "engine_error"}
        if not self.has_more_work:
            keys |= {_ATTAINMENT, *_FAILURES, *_CHECKED}
        return [row for row in self.rows if row.margin and row.key.partition(".")[0] in keys]

    @property
    def regressions(self) -> list[ComparedRow]:
        return [row for row in self.checked if row.is_worse]


def _work(rows: list[ComparedRow]) -> list[ComparedRow]:
    keys = {row.key for row in rows} & {"arrivals_a_server"} or {"arrivals_a_second"}
    keys |= {"mean_input_tokens", "mean_output_tokens"}
    return [row for row in rows if row.section == "load" and row.key in keys]


def _servers_at_once(traces: Traces) -> float:
    starts, rows = traces.table["start_ns"], traces.table.groups("server").values()
    return max(sum(int(np.ptp(starts[each])) for each in rows) / max(int(np.ptp(starts)), 1), 1.0)


def _at_least(margin: float | None, least: float) -> float | None:
    return margin and max(margin, least)


def _margin_of_shares(shares: tuple[float, float], chance: float) -> float | None:
    return 1 + chance / min(shares) if min(shares) else 2 if max(shares) > chance else None


def _load_rows(sides: list[Side], noise: Sides) -> Iterator[ComparedRow]:
    old, new = (side.figures for side in sides)
    yield ComparedRow("load", "requests", "requests", "number", old.requests, new.requests)
    rates = [side.arrivals_a_second for side in sides]
    loads = {"arrivals_a_second": ("arrivals a second", rates)}
    if max(servers := [_servers_at_once(side.traces) for side in sides]) > 1.2:
        shared = [rate and rate / number for rate, number in zip(rates, servers, strict=True)]
        loads["arrivals_a_server"] = "arrivals for each server", shared
    for key, (name, (before, after)) in loads.items():
        margin = _at_least(noise.margin("weight", np.sum), _LEAST_LOAD_MARGIN)
        yield ComparedRow("load", key, name, "number", before, after, margin)
    for key, name in (("input_tokens", "prompt"), ("output_tokens", "output")):
        before, after = (getattr(figures, f"mean_{key}") for figures in (old, new))
        margin = _at_least(noise.margin(key, np.mean), _LEAST_LOAD_MARGIN)
        yield ComparedRow(
            "load", f"mean_{key}", f"{name} tokens, mean", "number", before, after, margin
        )
    hits = old.cache_hit_rate, new.cache_hit_rate
    yield ComparedRow("load", "cache_hit_rate", "prefix cache hit rate", "share", *hits)
    for outcome in sorted((old.outcomes | new.outcomes).keys() - {"success"}):
        counts = [figures.outcomes.get(outcome, 0) for figures in (old, new)]
        shares = counts[0] / old.requests, counts[1] / new.requests
        # Failures come in bursts, so the limit is four standard errors of their joint share.
        joint = sum(counts) / (old.requests + new.requests)
        chance = 4 * (joint * (1 - joint) * (1 / old.requests + 1 / new.requests)) ** 0.5
        yield ComparedRow(
            "load", outcome, outcome, "share", *shares, _margin_of_shares(shares, chance)
        )
    tenants = [Counter(side.traces.table["tenant"].tolist()) for side in sides]
    for tenant, _ in (tenants[0] + tenants[1]).most_common(50):
        if tenant is not None:
            yield ComparedRow(
                "tenants", tenant, tenant, "share", *(t[tenant] / t.total() for t in tenants)
            )


def _slo_rows(sides: list[Side], noise: Sides) -> Iterator[ComparedRow]:
    old, new = (side.attainment for side in sides)
    if old is None or new is None:
        return
    judged = [judge(side.traces.table, old.slo) for side in sides]
    chance = noise.chance_of_a_share([(j.table["start_ns"], j.is_missed) for j in judged])
    shares, margin = (old.whole.attainment, new.whole.attainment), None
    if chance is not None:
        # The requests that only just met a limit can miss it in any other run.
        tighter = Slo(*(limit and limit / _LEAST_SPEED_MARGIN for limit in old.slo))
        better = judged[shares[1] > shares[0]]
        narrow = judge(better.table, tighter).is_missed.mean() - better.is_missed.mean()
        margin = _margin_of_shares(shares, max(chance, float(narrow), _LEAST_POINTS))
    yield ComparedRow("slo", _ATTAINMENT, "met the SLO", "share", *shares, margin)
    yield ComparedRow(
        "slo", "goodput", "goodput, a second", "number", old.whole.goodput, new.whole.goodput
    )
    for limit in old.whole.misses | new.whole.misses:
        missed = (
            sum(e.whole.misses.get(limit, {}).values()) / e.whole.requests for e in (old, new)
        )
        name = f"missed {LIMITS[limit]}" if limit in LIMITS else "failed or shed"
        yield ComparedRow("slo", f"missed_{limit}", name, "share", *missed)


def _latency_rows(
    sides: list[Side], noise: Sides, load: list[ComparedRow]
) -> Iterator[ComparedRow]:
    # A side that happened to get more tokens a second is slower by about as much.
    arrivals, *lengths = (row.ratio or 1.0 for row in _work(load))
    extra = max(arrivals * max(lengths, default=1.0), 1.0)
    known, work = (work_of(side.traces.timelines) for side in sides)
    if factor := factor_of(work, known):
        step, margin = float(np.median(work.time)), max(factor.margin, _LEAST_SPEED_MARGIN)
        times = step / factor.value, step
        yield ComparedRow("latency", SPEED, "a step, at equal work", "seconds", *times, margin)
    for measure, name in MEASURES.items():
        for rank in _RANKS if measure in _CHECKED else (50, 99):
            old, new = (getattr(s.figures.latency.get(measure), f"p{rank}", None) for s in sides)
            row = ComparedRow(
                "latency", f"{measure}.p{rank}", f"{name} p{rank}", "seconds", old, new
            )
            if measure in _CHECKED and old:
                found = noise.margin(measure, partial(np.percentile, q=rank), _RANKS[rank])
                least = max(_LEAST_MARGIN, 1 + _LEAST_SECONDS / old * (measure != "per_token"))
                row = row._replace(margin=_at_least(found and found * extra, least))
            yield row


_ENGINE_ROWS: dict[str, tuple[str, Unit]] = {
    "running": ("running, mean", "number"),
    "waiting": ("waiting, mean", "number"),
    "most_waiting": ("waiting, most", "number"),
    "kv_usage": ("KV cache in use", "share"),
    "prefill_tokens_a_second": ("prefill tokens a second", "number"),
    "decode_tokens_a_second": ("decode tokens a second", "number"),
    "slow_step_share": ("time lost to slow steps", "share"),
}


def _rows(sides: list[Side]) -> list[ComparedRow]:
    noise = Sides([side.traces.table for side in sides])
    load = list(_load_rows(sides, noise))
    rows = [*_slo_rows(sides, noise), *load, *_latency_rows(sides, noise, load)]
    old, new = ({t.cause: t.seconds / s.figures.requests for t in s.figures.causes} for s in sides)
    for cause in sorted(old | new, key=lambda each: -abs(new.get(each, 0) - old.get(each, 0))):
        seconds = old.get(cause, 0.0), new.get(cause, 0.0)
        rows.append(ComparedRow("causes", cause, cause_named(cause).label, "seconds", *seconds))
    for key, (name, unit) in _ENGINE_ROWS.items():
        values = (getattr(side.figures.engine, key, None) for side in sides)
        rows.append(ComparedRow("engine", key, name, unit, *values))
    return [row for row in rows if row.before or row.after or row.key == _ATTAINMENT]


def _settings_of(servers: list[Server]) -> dict[str, object]:
    """Where they disagree, all their values."""
    values: dict[str, dict[str, object]] = {}
    for server in servers:
        version = {_VERSION: server.version} if server.version else {}
        for name, value in (version | server.settings).items():
            values.setdefault(name, {})[label(value)] = value
    return {
        name: " and ".join(sorted(each)) if len(each) > 1 else each.popitem()[1]
        for name, each in values.items()
    }


def _changed_settings(before: Traces, after: Traces) -> list[Setting] | None:
    """One that a side lacks is off there, unless that side could not have recorded it."""
    sides = [list(each.table.groups("server")) for each in (before, after)]
    if not all(any(server.settings for server in side) for side in sides):
        return None
    old, new = map(_settings_of, sides)
    unknown = {_VERSION}.union(*map(unrecorded_settings, chain(*sides))) - (old.keys() & new.keys())
    names = sorted(name for name in (old | new).keys() - unknown if old.get(name) != new.get(name))
    return [(name, old.get(name), new.get(name)) for name in names]


def _unlike(before: Traces, after: Traces, rows: list[ComparedRow]) -> Iterator[str]:
    """Why a difference in latency need not come from the change."""
    differing = [
        f"{row.label} {row.before:,.{places}f} against {row.after:,.{places}f}"
        for row in _work(rows)
        if row.ratio is not None and not 1 / _SAME_TRAFFIC <= row.ratio <= _SAME_TRAFFIC
        for places in [1 if row.key.startswith("arrivals") else 0]
    ]
    shifts = [abs((r.after or 0) - (r.before or 0)) for r in rows if r.section == "tenants"]
    if max(shifts, default=0) > 0.15:
        differing.append("another mix of tenants")
    if differing:
        yield f"The traffic differs ({'; '.join(differing)}), which may explain the rest."
    if set(models_of(before.table)) != set(models_of(after.table)):
        yield "The two sides served different models."
    if before.simulated != after.simulated:
        yield "Only one side ran on the simulated device."
    for name, traces in (("BEFORE", before), ("AFTER", after)):
        if note := coverage_note(traces):
            yield note.replace("This", name, 1)
    if before.table["derived"].all() != after.table["derived"].all():
        yield "Only one side has verdicts, so the causes cannot be matched up."


def _side(name: str, traces: Traces, rate: float | None, slo: Slo | None = None) -> Side:
    figures = figures_of(traces.table, traces.timelines)
    return Side(name, traces, figures, rate, slo and attainment_of(traces, slo))


def _side_by_side(sides: list[Side], names: tuple[str, str]) -> Comparison:
    old, new = sides
    few = [
        f"{name} has only {count(side.figures.requests, 'request')}."
        for name, side in zip(names, sides, strict=True)
        if side.figures.requests < _ENOUGH_REQUESTS
    ]
    why = f"With under {_ENOUGH_REQUESTS}, p99 is just the slowest, and differences may be chance."
    warnings = [" ".join([*few, why])] if few else []
    return Comparison(old, new, _rows(sides), _changed_settings(old.traces, new.traces), warnings)


def compare(halves: Sequence[tuple[str, Traces]], slo: Slo | None = None) -> Comparison:
    """Before and after, each with its name. Both must hold a request."""
    sides = [_side(name, traces, traces.arrivals_a_second, slo) for name, traces in halves]
    found = _side_by_side(sides, ("BEFORE", "AFTER"))
    found.warnings += _unlike(found.before.traces, found.after.traces, found.rows)
    return found


def against_the_rest(traces: Traces, period: Period) -> Comparison | None:
    """The rest of the file is `before`, and the period `after`. None if either is empty."""
    inside, rest = in_period(traces, period), in_period(traces, period, inside=False)
    if not inside.table.size or not rest.table.size:
        return None
    table, arrivals = traces.table, traces.table["start_ns"]
    first, last = int(arrivals[0]), int(arrivals[-1])
    since, until = (min(max(time, first), last) for time in period)
    within = (arrivals >= period[0]) & (arrivals <= period[1])
    usual = traces.arrival_rate(table.rows(~within), [(first, since), (until, last)])
    rate = traces.arrival_rate(table.rows(within), [(since, until)])
    sides = [_side("rest", rest, usual), _side("period", inside, rate)]
    found = _side_by_side(sides, ("The rest", "The period"))
    # A period that was chosen for standing out is no fair test of chance.
    found.rows = [row._replace(margin=None) for row in found.rows]
    return found
