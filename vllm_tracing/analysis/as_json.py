"""What `explain --json` and `compare --json` print. Lengths are seconds; null is unknown."""

from vllm_tracing.analysis.attainment import Attainment
from vllm_tracing.analysis.comparison import Comparison
from vllm_tracing.analysis.crashes import describe
from vllm_tracing.analysis.figures import Figures
from vllm_tracing.analysis.investigation import Investigation
from vllm_tracing.analysis.model import Event
from vllm_tracing.analysis.otlp import Json
from vllm_tracing.analysis.period_words import title_of, what_happened, why
from vllm_tracing.analysis.periods import BadPeriod
from vllm_tracing.analysis.replicas import Replica
from vllm_tracing.analysis.request_json import brief_json, fields_json, ids_json
from vllm_tracing.analysis.selection import Groups
from vllm_tracing.analysis.summary import Offender

_PLAIN_FIGURES = (
    "requests outcomes preempted with_culprit mean_input_tokens mean_output_tokens cache_hit_rate "
    "unusual device_time time_lost delayed_others"
).split()


def figures_json(figures: Figures) -> Json:
    return {
        **{name: getattr(figures, name) for name in _PLAIN_FIGURES},
        "latency": {name: each._asdict() for name, each in figures.latency.items()},
        "causes": [total._asdict() for total in figures.causes],
        "cache_misses": [miss._asdict() for miss in figures.cache_misses],
        "engine": figures.engine._asdict() if figures.engine else None,
    }


def _culprit_json(culprit: Offender) -> Json:
    fields = ("id", "tenant", "cause", "victims", "seconds", "delayed_others")
    return {name: getattr(culprit, name) for name in fields} | ids_json(culprit.request)


def _times_json(start_ns: int, end_ns: int) -> Json:
    return {"start_unix_nano": start_ns, "end_unix_nano": end_ns}


def period_json(period: BadPeriod) -> Json:
    return {
        **_times_json(period.start_ns, period.end_ns),
        "server": period.server.name,
        "title": title_of(period),
        "explanation": f"{what_happened(period)} {why(period)}".strip(),
        "requests": period.requests,
        "unfinished": period.unfinished,
        "lost_by_each": period.lost / period.requests if period.requests else None,
        "cause": period.causes[0].cause if period.causes else None,
        "causes": [excess._asdict() for excess in period.causes],
        "symptoms": [
            {
                "kind": s.kind,
                **_times_json(s.start_ns, s.end_ns),
                "value": s.value,
                "usual": s.usual,
                "tenant": s.tenant,
            }
            for s in period.symptoms
        ],
        "culprit_id": period.culprit_id,
        "culprit_tenant": period.culprit_tenant,
    }


def _replica_json(replica: Replica) -> Json:
    factors = {"step_time": replica.speed, "requests": replica.requests, "tokens": replica.tokens}
    return {"server": replica.server.name} | {name: f and f.value for name, f in factors.items()}


def event_json(event: Event) -> Json:
    fields = "kind id of_event_loop state stacks threads stages".split()
    return {
        **{name: getattr(event, name) for name in fields},
        **_times_json(event.start_ns, event.end_ns),
        **{name: getattr(event.span, name, None) for name in ("engine", "error_type", "signal")},
        **ids_json(event.span),
        "server": event.server.name,
        "explanation": describe(event),
        "batch": fields_json(event.batch)
        | {
            "request_ids": event.batch.request_ids or [],
            "joined_ids": event.batch.joined_ids or [],
        },
    }


def _groups_json(groups: Groups) -> list[Json]:
    return [{"value": group.value, **figures_json(group.figures)} for group in groups.first]


def slo_json(found: Attainment, by: str | None = None) -> Json:
    def groups(key: str) -> list[Json]:
        return [{"value": value, **each._asdict()} for value, each in found.groups[key].items()]

    return {
        "limits": found.slo.limits,
        **found.whole._asdict(),
        "halves": found.halves,
        "tenants": groups("tenant") if any(found.groups["tenant"]) else [],
        "servers": groups("server"),
        "groups": groups(by) if by else None,
        "over_time": [
            _times_json(start_ns, start_ns + found.slice_ns) | each._asdict()
            for start_ns, each in found.over_time.items()
        ],
    }


def comparison_json(comparison: Comparison, names: tuple[str, str] = ("before", "after")) -> Json:
    def pair(before: object, after: object) -> Json:
        return dict(zip(names, (before, after), strict=True))

    sides = [
        {
            "files": side.traces.files,
            "simulated": side.traces.simulated,
            "arrivals_a_second": side.arrivals_a_second,
            "slo": side.attainment and slo_json(side.attainment),
            **figures_json(side.figures),
        }
        for side in (comparison.before, comparison.after)
    ]
    settings = comparison.settings
    return {
        **pair(*sides),
        "settings": settings and [{"name": s.name, **pair(s.before, s.after)} for s in settings],
        "rows": [
            {"section": row.section, "key": row.key, **pair(row.before, row.after)}
            | {"ratio": row.ratio, "margin": row.margin, "beyond_noise": row.beyond_noise}
            for row in comparison.rows
        ],
        "warnings": comparison.warnings,
    }


def summary_json(found: Investigation) -> Json:
    traces, summary, periods = found.traces, found.summary, found.bad_periods
    rest = found.against_the_rest
    return {
        "files": traces.files,
        "simulated": traces.simulated,
        "spans": {"read": traces.spans, "other": traces.other_spans},
        **_times_json(summary.start_ns, summary.end_ns),
        "models": summary.models,
        "traces": traces.traced,
        "arrivals_a_second": traces.arrivals_a_second,
        "holes": [
            {"server": server.name, **_times_json(start_ns, end_ns), "requests": requests}
            for server, start_ns, end_ns, requests in traces.holes
        ],
        "servers": [
            {name: getattr(server, name) for name in ("name", "version", "resource", "settings")}
            for server in traces.servers
        ],
        "slo": found.attainment and slo_json(found.attainment, found.group_key),
        "bad_periods": periods and [period_json(period) for period in periods],
        "too_little_traffic": [server.name for server in found.unjudged],
        "replicas": [_replica_json(replica) for replica in found.replicas],
        "slow_servers": [
            {"server": each.server.name, "factor": each.speed.value, "engine": each.engine}
            for each in found.replicas
            if each.speed and each.is_slow
        ],
        "busy_servers": [
            {"server": each.server.name, "factor": load[1], "of": load[0]}
            for each in found.replicas
            if (load := each.more_load)
        ],
        "events": [event_json(event) for event in traces.events],
        "crash_traits": found.crash_traits and [trait._asdict() for trait in found.crash_traits],
        **figures_json(summary.figures),
        "tenants": _groups_json(summary.tenants) if summary.tenants else [],
        "tenants_omitted": summary.tenants.omitted if summary.tenants else 0,
        "worst_culprits": [_culprit_json(culprit) for culprit in summary.culprits],
        "slowest": [brief_json(request) for request in summary.slowest],
        "period": _times_json(*found.period) if found.period else None,
        "against_the_rest": comparison_json(rest, names=("rest", "period")) if rest else None,
        "by": found.group_key,
        "groups": found.groups and _groups_json(found.groups),
        "groups_omitted": found.groups and found.groups.omitted,
        "notes": summary.notes,
        "warnings": traces.warnings,
    }
