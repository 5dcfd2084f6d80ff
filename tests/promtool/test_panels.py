"""Each panel's query, run by Prometheus' engine on traffic whose figures are worked out here."""

from tests.dashboards import shipped
from tests.promtool.traffic import label_set, renamed, server

TROUBLE = {
    ("vllm_requests_total", "success"): 108,
    ("vllm_requests_total", "engine_error"): 3,
    ("vllm_requests_total", "shutdown"): 3,
    ("vllm_requests_total", "overloaded"): 24,
    ("vllm_requests_total", "unauthorized"): 6,
    ("vllm_engine_frozen_seconds", "step"): "0x7 14 0x9",
    ("vllm_engine_freezes_total", "step"): 0.4,
    ("vllm_engine_crashes_total",): 0.2,
    ("vllm_tracing_spans_dropped_total", "otlp", "refused"): 15,
    ("vllm_tracing_records_dropped_total",): 2,
    ("vllm_tracing_guard_failures_total",): 1,
}
CAUSE, TENANT, REPLICA = "{{vllm_cause_name}}", "{{vllm_tenant}}", "{{replica}}"
SHARES = {
    "own_decode": 0.5,
    "own_prefill": 0.02,
    "others_prefill": 0.45,
    "queue_max_num_seqs": 0.02,
    "slow_step_cpu": 0.01,
}


def _quantiles(title, low, high, side=""):
    return {(title, f"{side}p{rank}"): low + (high - low) * rank / 100 for rank in (50, 95, 99)}


def _numbers(figures):
    return {(title, title): value for title, value in figures.items()}


# Two servers over five minutes. Each admits 120 requests a minute, and turns 30 away.
EXPECTED = {
    **_numbers({"Requests": 1500, "Failed": 0.02, "Shed": 0.16}),
    **_numbers({"First token p95": 0.1475, "Per token p95": 0.01475, "Longest gap p95": 0.4875}),
    **_numbers({"Longest freeze": 14, "Crashes": 2}),
    ("The mean request, by cause", CAUSE): {cause: 10 * share for cause, share in SHARES.items()},
    ("Time lost, by cause", CAUSE): {
        "others_prefill": 0.45,
        "queue_max_num_seqs": 0.02,
        "slow_step_cpu": 0.01,
    },
    ("Attainment", "met"): 0.995,
    ("Goodput", "met"): 3.98,
    ("Misses, by limit", "{{vllm_slo_missed}}"): {"ttft": 0.5 / 120, "ttft,tpot": 0.1 / 120},
    ("Misses, by tenant", TENANT): {"web": 0.5 / 80, "docs": 0.1 / 40},
    ("Slowest at equal work", REPLICA): {},  # Two are too few.
    ("Most load", REPLICA): {"a": 1, "b": 1},
    ("Latest first token", REPLICA): {"a": 0.1475, "b": 0.1475},
    ("Most misses", REPLICA): {"a": 0.005, "b": 0.005},
    ("First token p95, by tenant", TENANT): {"web": 0.1475},
    ("Generated tokens, by tenant", TENANT): {"(none)": 400},
    **_quantiles("Time to first token", 0.15, 0.25, "wire "),
    **_quantiles("Time to first token", 0.1, 0.15, "engine "),
    **_quantiles("Longest gap", 0.25, 0.5, "wire "),
    **_quantiles("Longest gap", 0.1, 0.25, "engine "),
    ("Streams held", "{{vllm_stream_held_by}}"): {"buffering": 0.3, "api_busy": 0.2},
    **_quantiles("Time per token", 0.01, 0.015),
    **_quantiles("Request duration", 1.28, 2.56),
    ("Requests by outcome", "{{vllm_outcome}}"): {
        "success": 3.6,
        "client_disconnect": 0.15,
        "validation_error": 0.05,
        "engine_error": 0.1,
        "shutdown": 0.1,
        "overloaded": 0.8,
        "unauthorized": 0.2,
    },
    ("Requests by cause", CAUSE): {"others_prefill": 3.8, "own_prefill": 0.2},
    ("Unusual losses", CAUSE): {"others_prefill": 0.05},
    ("Slow steps", CAUSE): {"slow_step_cpu": 0.02},
    ("Shedding", "shed"): 0.16,
    ("Freezes and crashes", "freezes"): 4,
    ("Freezes and crashes", "crashes"): 2,
    ("Preemptions", "preemptions"): 0.1,
    ("Device time", TENANT): {"web": 0.3, "docs": 0.7},
    ("Time cost to others", TENANT): {"web": 4.7, "docs": 14.1},
    ("Time lost", TENANT): {"web": 0.495, "docs": 0.45},
    ("The chosen tenants' time, by cause", CAUSE): SHARES,
    ("Cache hit rate", "cached"): 0.25,
    ("Cache misses, by reason", "{{vllm_cache_miss_reason}}"): {"new": 0.65, "evicted": 0.1},
    ("Tokens computed twice", "recomputed"): 0.02,
    ("Tokens per second", "prompt"): 800,
    ("Tokens per second", "cached"): 200,
    ("Tokens per second", "generated"): 400,
    # Health has no model, so the third server counts too.
    ("Spans sent", "{{vllm_tracing_sink}}"): {"otlp": 30},
    ("Spans dropped, by cause", "{{vllm_tracing_drop_reason}}"): {"refused": 0.5, "queue_full": 0},
    ("Traces over the keep rate", "{{vllm_kept_for}}"): {"aborted": 0.3},
    ("Requests in flight, and replicas", "in flight"): 21,
    ("Requests in flight, and replicas", "replicas"): 3,
    **_numbers({"Records dropped": 20, "Faults in tracing": 10}),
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
    requests = ("Requests", "Requests")
    checks = [
        panel_check(requests, 2850),
        panel_check(requests, 2250, service="(chat|batch-chat)", model="llama"),
        panel_check(requests, 2100, service="chat", model="(llama|qwen)"),
        panel_check(requests, 1350, replica="(a|c)"),
    ]
    evaluate(fleet(identity), promql_expr_test=checks)


def test_service_filter_lists_the_services(evaluate, identity):
    listed = [({"service": "chat"}, 1), ({"service": "batch-chat"}, 1)]
    checks = [check(shipped.interpolate(shipped.listing("service")), listed)]
    evaluate(fleet(identity), promql_expr_test=checks)


def test_replica_filter_lists_the_services_replicas(evaluate, identity):
    query = shipped.interpolate(shipped.listing("replica"), service="chat")
    checks = [check(query, [({"replica": name}, 1) for name in "abc"])]
    evaluate(fleet(identity), promql_expr_test=checks)


def test_a_slow_replica_and_a_busy_one_each_lead_their_own_panel(evaluate, identity):
    series = [
        *server(identity("chat", "slow"), slowness=1.3),
        *server(identity("chat", "busy"), load=1.5),
        *(each for name in "abc" for each in server(identity("chat", name))),
    ]
    equal = dict.fromkeys(("a", "b", "c", "slow", "busy"), 1)
    checks = [
        panel_check(("Slowest at equal work", REPLICA), equal | {"slow": 1.3}, replica="a"),
        panel_check(("Most load", REPLICA), equal | {"busy": 1.5}, replica="a"),
    ]
    evaluate(series, promql_expr_test=checks)


def test_a_chosen_tenant_keeps_its_share_of_the_whole(evaluate):
    own = dict(zip(SHARES, (0.5, 0.05, 0.42, 0.02, 0.01), strict=True))
    checks = [
        panel_check(("Device time", TENANT), {"docs": 0.7}, tenant="docs"),
        panel_check(("Time cost to others", TENANT), {"docs": 7.05}, tenant="docs"),
        panel_check(("Time lost", TENANT), {"docs": 0.45}, tenant="docs"),
        panel_check(("The chosen tenants' time, by cause", CAUSE), own, tenant="docs"),
    ]
    evaluate(server({"job": "chat"}), promql_expr_test=checks)


def test_requests_with_no_tenant_are_shown(evaluate):
    checks = [panel_check(("Device time", TENANT), {"(none)": 0.3, "docs": 0.7})]
    evaluate(server({"job": "chat"}, renamed("web", "")), promql_expr_test=checks)


def test_a_server_that_never_failed_shows_zero(evaluate, identity):
    titles = ("Failed", "Shed", "Longest freeze", "Crashes")
    checks = [panel_check((title, title), 0) for title in titles]
    evaluate(server(identity("chat", "a")), promql_expr_test=checks)


def test_no_server_shows_nothing_rather_than_health(evaluate, identity):
    checks = [panel_check(key, {}, service="gone") for key in shipped.PROMQL]
    evaluate(server(identity("chat", "a")), promql_expr_test=checks)
