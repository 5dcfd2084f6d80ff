"""Each panel's query, run by Prometheus' engine on traffic whose figures are worked out here."""

from tests.dashboards import shipped
from tests.promtool.traffic import label_set, server

TROUBLE = {
    ("vllm_requests_total", "success"): 108,
    ("vllm_requests_total", "engine_error"): 3,
    ("vllm_requests_total", "shutdown"): 3,
    ("vllm_tracing_spans_dropped_total", "otlp"): 15,
    ("vllm_tracing_records_dropped_total", None): 2,
    ("vllm_tracing_guard_failures_total", None): 1,
}


def _quantiles(title, low, high):
    return {(title, f"p{rank}"): low + (high - low) * rank / 100 for rank in (50, 95, 99)}


# Two servers with 120 requests a minute each, over five minutes.
EXPECTED = {
    ("Requests", "requests"): 1200,
    ("First token p95", "p95"): 0.1475,
    ("Per token p95", "p95"): 0.01475,
    ("Failed", "Failed"): 0.025,
    ("Aborted", "Aborted"): 0.0625,
    ("Refused", "Refused"): 0.0125,
    **_quantiles("Time to first token", 0.1, 0.15),
    **_quantiles("Time per token", 0.01, 0.015),
    **_quantiles("Request duration", 1.28, 2.56),
    ("Requests by outcome", "{{vllm_outcome}}"): {
        "success": 3.6,
        "client_disconnect": 0.15,
        "validation_error": 0.05,
        "engine_error": 0.1,
        "shutdown": 0.1,
    },
    ("The mean request, by phase", "{{vllm_phase}}"): {
        "queue": 0.2,
        "decode": 1.5,
        "preempted": 0.25,
        "recompute": 0.05,
    },
    ("Share of all request time", "{{vllm_phase}}"): {
        "queue": 0.1,
        "decode": 0.75,
        "preempted": 0.125,
        "recompute": 0.025,
    },
    ("Wait per request, by reason", "{{vllm_wait_reason}}"): {
        "max_num_seqs": 0.2,
        "kv_cache": 0.25,
    },
    ("Total wait, by reason", "{{vllm_wait_reason}}"): {"max_num_seqs": 240, "kv_cache": 300},
    ("Preemptions", "preemptions"): 0.1,
    ("Tokens computed twice", "recomputed"): 0.02,
    ("Time lost per request", "preemption"): 0.3,
    ("Time lost per request", "stalls"): 0.1,
    ("Requests stalled", "stalled"): 0.25,
    ("Prompt tokens from the cache", "cached"): 0.25,
    ("Tokens per second", "prompt"): 800,
    ("Tokens per second", "cached"): 200,
    ("Tokens per second", "generated"): 400,
    # Health has no model, so the third server counts too.
    ("Spans per second", "sent: {{vllm_tracing_sink}}"): {"otlp": 30},
    ("Spans per second", "dropped: {{vllm_tracing_sink}}"): {"otlp": 0.5},
    ("Requests in flight", "in flight"): 21,
    ("Records dropped", "records"): 20,
    ("Faults in tracing", "faults"): 10,
}


def check(expression, samples):
    return {
        "expr": f"round({expression}, 0.000001)",
        "eval_time": "10m",
        "exp_samples": [
            {"labels": label_set(labels), "value": round(value, 6)} for labels, value in samples
        ],
    }


def panel_check(key, expected, **variables):
    label = shipped.legend_label(key[1])
    if isinstance(expected, dict):
        samples = [({label: name}, value) for name, value in expected.items()]
    else:
        samples = [({}, expected)]
    return check(shipped.interpolate(shipped.PROMQL[key], **variables), samples)


def fleet(identity):
    slow = {"first_token": (5.0, 7.5), "per_token": (0.2, 0.3)}
    return [
        *server(identity("chat", "a"), TROUBLE),
        *server(identity("chat", "b"), TROUBLE),
        *server(identity("chat", "c"), model="qwen", **slow),
        *server(identity("batch-chat", "d"), TROUBLE, **slow),
    ]


def test_every_panel_shows_the_chosen_service_and_model(evaluate, identity):
    assert set(EXPECTED) == set(shipped.PROMQL)
    checks = [
        panel_check(key, expected, service="chat", model="llama")
        for key, expected in EXPECTED.items()
    ]
    evaluate(fleet(identity), promql_expr_test=checks)


def test_filters_take_all_or_several_values(evaluate, identity):
    requests = ("Requests", "requests")
    checks = [
        panel_check(requests, 2400),
        panel_check(requests, 1800, service="(chat|batch-chat)", model="llama"),
        panel_check(requests, 1800, service="chat", model="(llama|qwen)"),
    ]
    evaluate(fleet(identity), promql_expr_test=checks)


def test_service_filter_lists_the_services(evaluate, identity):
    listed = [({"service": "chat"}, 1), ({"service": "batch-chat"}, 1)]
    checks = [check(shipped.interpolate(shipped.SERVICES_QUERY), listed)]
    evaluate(fleet(identity), promql_expr_test=checks)


def test_a_server_that_never_failed_shows_zero(evaluate, identity):
    evaluate(server(identity("chat", "a")), promql_expr_test=[panel_check(("Failed", "Failed"), 0)])


def test_no_server_shows_nothing_rather_than_health(evaluate, identity):
    checks = [panel_check(key, {}, service="gone") for key in shipped.PROMQL]
    evaluate(server(identity("chat", "a")), promql_expr_test=checks)
