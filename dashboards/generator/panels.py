"""What the dashboard shows, top to bottom."""

from typing import Literal, NamedTuple

from dashboards.generator.promql import (
    WHOLE_RANGE,
    each_over,
    quantile,
    rate,
    ratio,
    recent,
    select,
    total,
)
from vllm_tracing import names


class Panel(NamedTuple):
    title: str
    help: str
    # A "number" and "bars" cover the whole time range; the others are drawn over time.
    look: Literal["number", "bars", "lines", "stack", "latency"]
    unit: str
    width: int  # of 24
    queries: dict[str, str]  # legend -> PromQL
    red_from: float | None = None


def _outcome_share(title: str, *outcomes: str, red_from: float) -> Panel:
    meaning = " ".join(f"`{outcome}`: {names.OUTCOMES[outcome]}" for outcome in outcomes)
    part = total(names.REQUESTS, f'vllm_outcome=~"{"|".join(outcomes)}"')
    query = ratio(part, total(names.REQUESTS))
    return Panel(title, meaning, "number", "percentunit", 4, {title: query}, red_from)


def _p95(title: str, metric: names.Metric, red_from: float) -> Panel:
    query = quantile(0.95, metric, window=WHOLE_RANGE)
    return Panel(title, metric.meaning, "number", "s", 4, {"p95": query}, red_from)


def _latency(title: str, meaning: str, metric: names.Metric, *matchers: str) -> Panel:
    queries = {f"p{rank}": quantile(rank / 100, metric, *matchers) for rank in (50, 95, 99)}
    return Panel(title, f"{meaning} Each dot leads to a trace.", "latency", "s", 12, queries)


_ENDED = recent(names.REQUESTS)
_WAIT_REASONS = "\n".join(f"- `{name}`: {text}" for name, text in names.WAIT_REASONS.items())

USERS = [
    Panel(
        "Requests",
        "Requests that ended in the time range, sampled or not.",
        "number",
        "short",
        4,
        {"requests": f"round({total(names.REQUESTS)})"},
    ),
    _p95("First token p95", names.TIME_TO_FIRST_TOKEN, red_from=2.5),
    _p95("Per token p95", names.TIME_PER_OUTPUT_TOKEN, red_from=0.1),
    _outcome_share("Failed", "engine_error", red_from=0.01),
    _outcome_share("Aborted", "client_disconnect", "abort", "shutdown", red_from=0.1),
    _outcome_share("Refused", "validation_error", red_from=0.1),
    _latency("Time to first token", names.TIME_TO_FIRST_TOKEN.meaning, names.TIME_TO_FIRST_TOKEN),
    _latency("Time per token", names.TIME_PER_OUTPUT_TOKEN.meaning, names.TIME_PER_OUTPUT_TOKEN),
    _latency(
        "Request duration", "Successful requests only.", names.REQUEST_DURATION, 'error_type=""'
    ),
    Panel(
        "Requests by outcome",
        "\n".join(f"- `{name}`: {text}" for name, text in names.OUTCOMES.items()),
        "stack",
        "reqps",
        12,
        {"{{vllm_outcome}}": rate(names.REQUESTS, by="vllm_outcome")},
    ),
]

TIME = [
    Panel(
        "The mean request, by phase",
        "The stack's height is the mean length of the requests that ended at that time.",
        "stack",
        "s",
        16,
        {"{{vllm_phase}}": each_over(recent(names.PHASE_TIME, by="vllm_phase"), _ENDED)},
    ),
    Panel(
        "Share of all request time",
        "The same over the whole time range.",
        "bars",
        "percentunit",
        8,
        {
            "{{vllm_phase}}": each_over(
                total(names.PHASE_TIME, by="vllm_phase"), total(names.PHASE_TIME)
            )
        },
    ),
]

WAITING = [
    Panel(
        "Wait per request, by reason",
        f"Time queued or preempted. Each choice of a request waits on its own.\n\n{_WAIT_REASONS}",
        "stack",
        "s",
        16,
        {"{{vllm_wait_reason}}": each_over(recent(names.WAIT_TIME, by="vllm_wait_reason"), _ENDED)},
    ),
    Panel(
        "Total wait, by reason",
        f"Over the whole time range.\n\n{_WAIT_REASONS}",
        "bars",
        "s",
        8,
        {"{{vllm_wait_reason}}": total(names.WAIT_TIME, by="vllm_wait_reason")},
    ),
]

INTERFERENCE = [
    Panel(
        "Preemptions",
        "A full KV cache takes a running request's blocks. Raise `--gpu-memory-utilization` or "
        "lower `--max-num-seqs`.",
        "lines",
        "ops",
        6,
        {"preemptions": rate(names.PREEMPTIONS)},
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
        "Time lost per request",
        "To preemption (waiting and recomputing), and to steps shared with another request's "
        "prefill. A lower `--max-num-batched-tokens` shortens each stall.",
        "lines",
        "s",
        6,
        {
            "preemption": ratio(
                recent(names.PHASE_TIME, 'vllm_phase=~"preempted|recompute"'), _ENDED
            ),
            "stalls": ratio(recent(names.STALL_TIME), _ENDED),
        },
    ),
    Panel(
        "Requests stalled",
        "The share that another request's prefill held up. Their traces name the culprit.",
        "lines",
        "percentunit",
        6,
        {"stalled": ratio(recent(names.STALLED_REQUESTS), _ENDED)},
    ),
]

CACHE = [
    Panel(
        "Prompt tokens from the cache",
        "The share of prompt tokens that needed no prefill.",
        "lines",
        "percentunit",
        12,
        {"cached": ratio(recent(names.CACHED_TOKENS), recent(names.INPUT_TOKENS))},
    ),
    Panel(
        "Tokens per second",
        "Counted when a request ends. Cached tokens are a part of the prompt tokens.",
        "lines",
        "short",
        12,
        {
            "prompt": rate(names.INPUT_TOKENS),
            "cached": rate(names.CACHED_TOKENS),
            "generated": rate(names.OUTPUT_TOKENS),
        },
    ),
]

HEALTH = [
    Panel(
        "Spans per second",
        "The server's log names the cause of each drop. The model filter does not apply here.",
        "lines",
        "short",
        8,
        {
            "sent: {{vllm_tracing_sink}}": rate(names.SPANS_SENT, by="vllm_tracing_sink"),
            "dropped: {{vllm_tracing_sink}}": rate(names.SPANS_DROPPED, by="vllm_tracing_sink"),
        },
    ),
    Panel(
        "Requests in flight",
        "If it only rises, `vllm-tracing status` shows what each request waits for.",
        "lines",
        "short",
        8,
        {"in flight": f"sum({select(names.OPEN_JOURNEYS)})"},
    ),
    Panel(
        "Records dropped",
        f"{names.RECORDS_DROPPED.meaning} The panels above then count too few.",
        "number",
        "short",
        4,
        {"records": f"round({total(names.RECORDS_DROPPED)})"},
        red_from=1,
    ),
    Panel(
        "Faults in tracing",
        f"{names.GUARD_FAILURES.meaning} Serving went on. Run `vllm-tracing-run --info`.",
        "number",
        "short",
        4,
        {"faults": f"round({total(names.GUARD_FAILURES)})"},
        red_from=1,
    ),
]

ROWS = {
    "Are users suffering?": USERS,
    "Where does the time go?": TIME,
    "Why do requests wait?": WAITING,
    "What do preemption and stalls cost?": INTERFERENCE,
    "Does the prefix cache help?": CACHE,
    "Is tracing healthy?": HEALTH,
}

# Backticks, since Grafana's regex format writes backslashes.
_REQUESTS = (
    f'name = "{names.REQUEST_SPAN}" && resource.service.name =~ `${{service:regex}}`'
    " && span.gen_ai.request.model =~ `${model:regex}`"
)
TRACE_SEARCHES = {
    "Requests whose bottleneck was a wait": (
        f'{{{_REQUESTS} && span.vllm.bottleneck =~ "queue|preempted"}}'
        " | select(span.gen_ai.request.id, span.vllm.time.queue)"
    ),
    "Requests that did not succeed": (
        f'{{{_REQUESTS} && span.vllm.outcome != "success"}} | select(span.gen_ai.request.id)'
    ),
}
