"""The panels of the dashboard's rows."""

from dashboards.generator import panel
from dashboards.generator.panel import Panel, glossary, number
from dashboards.generator.promql import (
    TENANT,
    WHOLE_RANGE,
    each_over,
    name_the_unlabelled,
    or_zero,
    peak,
    quantile,
    rate,
    ratio,
    recent,
    select,
    total,
)
from vllm_tracing.schema import names
from vllm_tracing.schema.cache_misses import MISS_REASONS
from vllm_tracing.schema.causes import CAUSES, NO_LOSS

_CAUSE = "vllm_cause_name"
_BY_CAUSE = "{{vllm_cause_name}}"
_MISSES = glossary({name: reason.meaning for name, reason in MISS_REASONS.items()})
_CAUSES = glossary({name: cause.meaning for name, cause in CAUSES.items()})
# `unknown` may be the request's own work, so it is not shown as lost.
_LOSSES = f'{_CAUSE}!~"{"|".join(name for name in CAUSES if name in NO_LOSS)}"'
# A flood of requests that are turned away at once would make the mean request look fast.
_ADMITTED = recent(names.REQUESTS, 'vllm_outcome!~"overloaded|unauthorized"')
_ENDED = recent(names.REQUESTS)
_CHOSEN = f'{TENANT}=~"$tenant"'


def _by_tenant(query: str) -> dict[str, str]:
    return {"{{vllm_tenant}}": name_the_unlabelled(query, TENANT)}


SUMMARY = [
    number(
        "Requests",
        "Requests that ended in the time range, sampled or not.",
        f"round({total(names.REQUESTS)})",
        unit="short",
        width=3,
    ),
    panel.p95("First token p95", names.TIME_TO_FIRST_TOKEN, red_from=2.5),
    panel.p95("Per token p95", names.TIME_PER_OUTPUT_TOKEN, red_from=0.1),
    panel.p95("Longest gap p95", names.LONGEST_GAP, red_from=2.5),
    panel.outcome_share("Failed", "engine_error", red_from=0.01),
    panel.outcome_share("Shed", "overloaded", red_from=0.01),
    number(
        "Longest freeze",
        "A request is counted when it ends, so while a freeze lasts, only this shows it.",
        peak(names.FROZEN, WHOLE_RANGE),
        unit="s",
        width=3,
        red_from=1,
    ),
    number(
        "Crashes",
        names.CRASHES.meaning,
        f"round({total(names.CRASHES)})",
        unit="short",
        width=3,
        red_from=1,
    ),
    Panel(
        "The mean request, by cause",
        "The stack's height is the mean length of the requests that ended at that time, less "
        f"those shed or unauthorized.\n\n{_CAUSES}",
        "stack",
        "s",
        16,
        {_BY_CAUSE: each_over(f"({recent(names.CAUSE_TIME, by=_CAUSE)} > 0)", _ADMITTED)},
    ),
    Panel(
        "Time lost, by cause",
        "The five largest losses, as shares of all request time. On a busy server, much of it for "
        f"`others_prefill` and `others_decode` is ordinary.\n\n{_CAUSES}",
        "bars",
        "percentunit",
        8,
        {
            _BY_CAUSE: each_over(
                f"topk(5, {total(names.CAUSE_TIME, _LOSSES, by=_CAUSE)} > 0)",
                total(names.CAUSE_TIME),
            )
        },
    ),
]

_JUDGED = recent(names.SLO_REQUESTS)
_TENANTS_JUDGED = recent(names.SLO_REQUESTS, _CHOSEN, by=TENANT)
_MET, _MISSED = 'vllm_slo_missed=""', 'vllm_slo_missed!=""'

SLO = [
    Panel(
        "Attainment",
        "The share of requests that met every limit of `TRACE_VLLM_SLO`, which this row needs.",
        "lines",
        "percentunit",
        6,
        {"met": ratio(recent(names.SLO_REQUESTS, _MET), _JUDGED)},
    ),
    Panel(
        "Goodput",
        "Requests a second that met every limit.",
        "lines",
        "reqps",
        6,
        {"met": or_zero(rate(names.SLO_REQUESTS, _MET), _JUDGED)},
    ),
    Panel(
        "Misses, by limit",
        "Shares of all requests. `failed` is a request that the server failed or shed. "
        "`vllm-tracing explain` gives the causes of each limit's misses.",
        "stack",
        "percentunit",
        6,
        {
            "{{vllm_slo_missed}}": each_over(
                recent(names.SLO_REQUESTS, _MISSED, by="vllm_slo_missed"), _JUDGED
            )
        },
    ),
    Panel(
        "Misses, by tenant",
        "The share of each tenant's own requests that missed.",
        "lines",
        "percentunit",
        6,
        _by_tenant(
            f"{or_zero(recent(names.SLO_REQUESTS, _CHOSEN, _MISSED, by=TENANT), _TENANTS_JUDGED)}"
            f" / ({_TENANTS_JUDGED} > 0)"
        ),
    ),
]

CLIENTS = [
    panel.wire_and_engine(
        "Time to first token", wire=names.TIME_TO_FIRST_CHUNK, engine=names.TIME_TO_FIRST_TOKEN
    ),
    panel.wire_and_engine("Longest gap", wire=names.LONGEST_GAP, engine=names.ENGINE_LONGEST_GAP),
    Panel(
        "Streams held",
        f"{names.HELD_STREAMS.meaning} `api_busy`: by a blocked API server. `buffering`: by a "
        "parser, as is normal for tool calls. `client`: it did not read.",
        "stack",
        "percentunit",
        8,
        {
            "{{vllm_stream_held_by}}": each_over(
                recent(names.HELD_STREAMS, by="vllm_stream_held_by"),
                recent(names.LONGEST_GAP, 'le="+Inf"'),
            )
        },
    ),
    panel.latency(
        "Time per token", names.TIME_PER_OUTPUT_TOKEN.meaning, names.TIME_PER_OUTPUT_TOKEN
    ),
    panel.latency(
        "Request duration", "Successful requests only.", names.REQUEST_DURATION, 'error_type=""'
    ),
    Panel(
        "Requests by outcome",
        glossary(names.OUTCOMES),
        "stack",
        "reqps",
        8,
        {"{{vllm_outcome}}": rate(names.REQUESTS, by="vllm_outcome")},
    ),
]

OBSTACLES = [
    Panel(
        "Requests by cause",
        f"Each request counts once, under its `vllm.cause.name`.\n\n{_CAUSES}",
        "stack",
        "reqps",
        8,
        {_BY_CAUSE: rate(names.CAUSE_REQUESTS, by=_CAUSE)},
    ),
    Panel(
        "Unusual losses",
        "The share of requests that lost far more than their engine's requests had lately. A few "
        "percent is ordinary. A peak marks the start of an incident.",
        "stack",
        "percentunit",
        8,
        {_BY_CAUSE: each_over(recent(names.UNUSUAL_REQUESTS, by=_CAUSE), _ADMITTED)},
    ),
    Panel(
        "Slow steps",
        "The time that steps took beyond what their work explains, which is no request's fault. "
        "100% is one engine's whole time.",
        "stack",
        "percentunit",
        8,
        {_BY_CAUSE: rate(names.SLOW_STEP_TIME, by=_CAUSE)},
    ),
    Panel(
        "Shedding",
        f"The share of requests that ended as `overloaded`. {names.OUTCOMES['overloaded']}",
        "lines",
        "percentunit",
        8,
        {"shed": ratio(recent(names.REQUESTS, 'vllm_outcome="overloaded"'), _ENDED)},
    ),
    Panel(
        "Freezes and crashes",
        "How many began in the window before each point. Each has a trace: "
        f"`{names.FREEZE_SPAN}` or `{names.CRASH_SPAN}`.",
        "lines",
        "short",
        8,
        {
            "freezes": f"round({recent(names.FREEZES)})",
            "crashes": f"round({recent(names.CRASHES)})",
        },
    ),
    Panel(
        "Preemptions",
        "A full KV cache takes a running request's blocks. Raise `--gpu-memory-utilization` or "
        "lower `--max-num-seqs`.",
        "lines",
        "ops",
        8,
        {"preemptions": rate(names.PREEMPTIONS)},
    ),
]


def _tenants_share(metric: names.Metric) -> dict[str, str]:
    return _by_tenant(each_over(recent(metric, _CHOSEN, by=TENANT), recent(metric)))


_TENANTS_TIME = recent(names.CAUSE_TIME, _CHOSEN, by=TENANT)

TENANTS = [
    Panel(
        "Device time",
        "Each tenant's share of the engines' step time. `TRACE_VLLM_TENANT` says where a "
        "request's tenant comes from.",
        "stack",
        "percentunit",
        8,
        _tenants_share(names.DEVICE_TIME),
    ),
    Panel(
        "Time cost to others",
        "The seconds that a tenant's requests cost other requests, its own included, for each "
        "second. At 10, they hold up ten requests all the time.",
        "stack",
        "short",
        8,
        _by_tenant(rate(names.DELAYED_OTHERS_TIME, _CHOSEN, by=TENANT)),
    ),
    Panel(
        "Time lost",
        "The share of a tenant's request time that was not its requests' own work.",
        "lines",
        "percentunit",
        8,
        _by_tenant(
            f"{or_zero(recent(names.CAUSE_TIME, _CHOSEN, _LOSSES, by=TENANT), _TENANTS_TIME)}"
            f" / ({_TENANTS_TIME} > 0)"
        ),
    ),
    Panel(
        "First token p95, by tenant",
        names.TIME_TO_FIRST_TOKEN.meaning,
        "lines",
        "s",
        8,
        _by_tenant(quantile(0.95, names.TIME_TO_FIRST_TOKEN, _CHOSEN, by=TENANT)),
    ),
    Panel(
        "Generated tokens, by tenant",
        "Each second, counted when a request ends.",
        "stack",
        "short",
        8,
        _by_tenant(rate(names.OUTPUT_TOKENS, _CHOSEN, by=TENANT)),
    ),
    Panel(
        "The chosen tenants' time, by cause",
        f"The five largest shares of their request time.\n\n{_CAUSES}",
        "bars",
        "percentunit",
        8,
        {
            _BY_CAUSE: each_over(
                f"topk(5, {total(names.CAUSE_TIME, _CHOSEN, by=_CAUSE)} > 0)",
                total(names.CAUSE_TIME, _CHOSEN),
            )
        },
    ),
]

CACHE = [
    Panel(
        "Cache hit rate",
        "The share of prompt tokens that needed no prefill.",
        "lines",
        "percentunit",
        6,
        {"cached": ratio(recent(names.CACHED_TOKENS), recent(names.INPUT_TOKENS))},
    ),
    Panel(
        "Cache misses, by reason",
        f"Shares of the prompt tokens. All but `new` had been computed before.\n\n{_MISSES}",
        "stack",
        "percentunit",
        6,
        {
            "{{vllm_cache_miss_reason}}": each_over(
                recent(names.CACHE_MISSED_TOKENS, by="vllm_cache_miss_reason"),
                # Not the input tokens, which count the prompt of several choices once.
                f"({recent(names.CACHE_MISSED_TOKENS)} + {recent(names.CACHED_TOKENS)})",
            )
        },
    ),
    Panel(
        "Tokens computed twice",
        "Tokens recomputed after a preemption, against all prompt and generated tokens.",
        "lines",
        "percentunit",
        6,
        {
            "recomputed": ratio(
                recent(names.RECOMPUTED_TOKENS),
                f"({recent(names.INPUT_TOKENS)} + {recent(names.OUTPUT_TOKENS)})",
            )
        },
    ),
    Panel(
        "Tokens per second",
        "Counted when a request ends. Cached tokens are a part of the prompt tokens.",
        "lines",
        "short",
        6,
        {
            "prompt": rate(names.INPUT_TOKENS),
            "cached": rate(names.CACHED_TOKENS),
            "generated": rate(names.OUTPUT_TOKENS),
        },
    ),
]

HEALTH = [
    Panel(
        "Spans sent",
        "Each second, by destination. The model filter does not apply to this row.",
        "lines",
        "short",
        6,
        {"{{vllm_tracing_sink}}": rate(names.SPANS_SENT, by="vllm_tracing_sink")},
    ),
    Panel(
        "Spans dropped, by cause",
        "Each second. The server's log and `vllm-tracing status` say more.",
        "stack",
        "short",
        6,
        {"{{vllm_tracing_drop_reason}}": rate(names.SPANS_DROPPED, by="vllm_tracing_drop_reason")},
    ),
    Panel(
        "Traces over the keep rate",
        f"Each second. {names.TRACES_OVER_LIMIT.meaning} The metrics still count them.",
        "stack",
        "short",
        6,
        {"{{vllm_kept_for}}": rate(names.TRACES_OVER_LIMIT, by="vllm_kept_for")},
    ),
    Panel(
        "Requests in flight, and replicas",
        "If the requests only rise, `vllm-tracing status` shows what each request waits for.",
        "lines",
        "short",
        6,
        {
            "in flight": f"sum({select(names.OPEN_JOURNEYS)})",
            "replicas": f"sum({select(names.UP)})",
        },
    ),
    number(
        "Records dropped",
        f"{names.RECORDS_DROPPED.meaning} The panels above then count too few.",
        f"round({total(names.RECORDS_DROPPED)})",
        unit="short",
        width=12,
        red_from=1,
    ),
    number(
        "Faults in tracing",
        f"{names.GUARD_FAILURES.meaning} Serving went on. Run `vllm-tracing-run --info`.",
        f"round({total(names.GUARD_FAILURES)})",
        unit="short",
        width=12,
        red_from=1,
    ),
]
