"""What `explain --json` and `compare --json` print. Lengths are seconds; null is unknown.

msgspec gives each result's fields as its keys. This adds the keys that are worked out from those.
"""

from typing import Any

import msgspec
from msgspec.structs import asdict

from vllm_tracing.analysis.attainment import Attainment
from vllm_tracing.analysis.comparison import Comparison
from vllm_tracing.analysis.cost import Costs
from vllm_tracing.analysis.crashes import describe
from vllm_tracing.analysis.investigation import Investigation
from vllm_tracing.analysis.model import EngineEvent, Server
from vllm_tracing.analysis.otlp import Json
from vllm_tracing.analysis.period_words import title_of, what_happened, why
from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.replicas import Replica
from vllm_tracing.analysis.request_json import brief_json, fields_json, ids_json, picked
from vllm_tracing.analysis.session import Session
from vllm_tracing.analysis.table import Groups


def as_json(result: Any) -> Any:
    return msgspec.to_builtins(result, enc_hook=_other_json)


def _other_json(value: Any) -> Any:
    if isinstance(value, Groups):
        return [{"value": label} | as_json(each) for label, each in value.first.items()]
    return value.name if isinstance(value, Server) else value.item()  # One of numpy's numbers.


def _times(start_ns: int, end_ns: int) -> Json:
    return {"start_unix_nano": start_ns, "end_unix_nano": end_ns}


def period_json(period: BadPeriod) -> Json:
    return {
        **as_json(period),
        "title": title_of(period),
        "explanation": f"{what_happened(period)} {why(period)}".strip(),
        "lost_by_each": period.lost / period.requests if period.requests else None,
        "cause": period.causes[0].cause if period.causes else None,
    }


def _replicas_json(replicas: list[Replica]) -> Json:
    found: Json = {"replicas": [], "slow_servers": [], "busy_servers": []}
    for each in replicas:
        own, speed = {"server": each.server}, each.speed
        factors = {"step_time": speed, "requests": each.requests, "tokens": each.tokens}
        found["replicas"].append(own | {name: f and f.value for name, f in factors.items()})
        if speed and each.is_slow:
            found["slow_servers"].append(own | {"factor": speed.value, "engine": each.engine})
        if load := each.more_load:
            found["busy_servers"].append(own | {"factor": load[1], "of": load[0]})
    return found


def _event_json(event: EngineEvent) -> Json:
    batch = fields_json(event.batch)
    return {
        **picked(event, "kind id server of_event_loop state stacks threads stages"),
        **picked(event.span, "engine error_type signal"),
        **_times(event.start_ns, event.end_ns),
        **ids_json(event.span),
        "explanation": describe(event),
        "batch": batch | {name: batch[name] or [] for name in ("request_ids", "joined_ids")},
    }


def _slo_json(found: Attainment, by: str | None = None) -> Json:
    return {
        "limits": found.slo.limits,
        **as_json(found.whole),
        "halves": found.halves,
        "tenants": found.groups["tenant"] if any(found.groups["tenant"].first) else [],
        "servers": found.groups["server"],
        "groups": found.groups[by] if by else None,
        "over_time": [
            _times(start_ns, start_ns + found.slice_ns) | as_json(each)
            for start_ns, each in found.over_time.items()
        ],
    }


def _cost_json(costs: Costs, by: str | None) -> Json:
    groups = {"tenants": None if by else costs.groups, "groups": costs.groups if by else None}
    return asdict(costs) | groups | {"total": costs.total, "omitted": costs.groups.omitted}


def comparison_json(comparison: Comparison, names: tuple[str, str] = ("before", "after")) -> Any:
    def pair(before: object, after: object) -> Json:
        return dict(zip(names, (before, after), strict=True))

    sides = [
        picked(side.traces, "files simulated")
        | picked(side, "name arrivals_a_second")
        | {"slo": side.attainment and _slo_json(side.attainment)}
        | asdict(side.figures)
        for side in (comparison.before, comparison.after)
    ]
    settings = [{"name": name, **pair(*own)} for name, *own in comparison.settings or ()]
    rows = [
        picked(row, "section key ratio margin beyond_noise") | pair(row.before, row.after)
        for row in comparison.rows
    ]
    found = {"settings": None if comparison.settings is None else settings, "rows": rows}
    return as_json(pair(*sides) | found | {"warnings": comparison.warnings})


def summary_json(found: Investigation) -> Any:
    traces, periods, rest = found.traces, found.bad_periods, found.against_the_rest
    return as_json(
        picked(traces, "files simulated arrivals_a_second holes warnings")
        | picked(found, "models too_little_traffic crash_traits worst_culprits by groups notes")
        | _times(*traces.extent())
        | asdict(found.figures)
        | _replicas_json(found.replicas)
        | {
            "spans": {"read": traces.spans, "other": traces.other_spans},
            "traces": traces.traced,
            "servers": [picked(each, "name version resource settings") for each in traces.servers],
            "events": list(map(_event_json, traces.events)),
            "slo": found.slo and _slo_json(found.slo, found.by),
            "cost": found.cost and _cost_json(found.cost, found.by),
            "bad_periods": None if periods is None else list(map(period_json, periods)),
            "tenants": found.tenants or [],
            "tenants_omitted": found.tenants.omitted if found.tenants else 0,
            "groups_omitted": found.groups and found.groups.omitted,
            "slowest": list(map(brief_json, found.slowest)),
            "period": found.period and _times(*found.period),
            "against_the_rest": rest and comparison_json(rest, names=("rest", "period")),
        }
    )


def session_json(session: Session) -> Any:
    held, left = session.reuse
    turns = [
        brief_json(turn.request)
        | picked(turn.request, "first_token input_tokens output_tokens server")
        | picked(turn, "between cached_tokens reusable_tokens miss_reason has_moved")
        for turn in session.turns
    ]
    return as_json(
        {
            "session": session.id,
            "duration": session.seconds,
            "between_turns": session.between,
            "cache_reuse": held / left if left else None,
            "turns": turns,
            **asdict(session.figures),
            "notes": session.notes,
        }
    )
