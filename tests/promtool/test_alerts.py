"""promtool unit tests: each incident fires its own alert, and no other."""

import pytest

from tests.dashboards.shipped import ALERTS, DIRECTORY, load
from tests.promtool.traffic import CALM, DELAYED, TIME, label_set, renamed, server, without

IDLE = dict.fromkeys(CALM, 0)
ONCE_AT_MINUTE_19 = "_x18 0 1x11"
FROZEN = ("vllm_engine_frozen_seconds", "step")
# One tenant's flood keeps the other's requests in the queue, under three limits in turn.
FLOOD = {
    **{(TIME, "web", f"queue_{limit}"): 200 for limit in ("kv_cache", "token_budget", "priority")},
    (DELAYED, "docs"): 1269,
}

# alert -> (how the server differs from a calm one, the alert's summary with the service as {})
INCIDENTS = {
    "VllmEngineFrozen": (
        {"changes": {FROZEN: "0x19 12 0x9"}},
        "A server of {} has stood still for 12s (step).",
    ),
    "VllmEngineCrashed": (
        {"changes": {("vllm_engine_crashes_total",): "0x19 1"}},
        "An engine of {} died while serving llama.",
    ),
    "VllmSheddingLoad": (
        {"changes": {("vllm_requests_total", "overloaded"): 360}},
        "{} sheds 75% of the requests for llama.",
    ),
    "VllmStreamsHeld": (
        {"changes": {("vllm_stream_holds_total", "api_busy"): 90}, "wire_gap": (1.0, 2.5)},
        "A busy API server holds up 90% of the streams of {}.",
    ),
    "VllmTimeLost": (
        {"changes": {(TIME, "web", "slow_step_gc"): 300}},
        "Requests to {} lose 20% of their time to slow_step_gc.",
    ),
    "VllmUnusualLosses": (
        {"changes": {("vllm_cause_unusual_requests_total", "web", "queue_kv_cache"): 48}},
        "40% of the requests to {} lose far more than usual to queue_kv_cache.",
    ),
    "VllmTenantDelaysOthers": (
        {"changes": FLOOD},
        "Tenant docs causes 90% of the delay on {}, and the others lose most of their time.",
    ),
    "VllmRequestsFailing": (
        {"changes": {("vllm_requests_total", "engine_error"): 5}},
        "{} fails 4% of the requests for llama.",
    ),
    "VllmNoProgress": (
        {"changes": IDLE},
        "A server of {} has 7 requests in flight and completes none.",
    ),
    "VllmSlowFirstToken": (
        {"first_token": (2.5, 5.0)},
        "{} takes 4.875s to the first token (p95) for llama.",
    ),
    "VllmSlowTokens": ({"per_token": (0.2, 0.3)}, "{} takes 295ms a token (p95) for llama."),
    "VllmClientsHangingUp": (
        {"changes": {("vllm_requests_total", "client_disconnect"): 38.5}},
        "25% of the clients of {} hang up on llama.",
    ),
    "VllmRequestsWaiting": (
        {"changes": {("vllm_wait_time_seconds_total", "kv_cache"): 360}},
        "The mean request to {} waits 3s for kv_cache.",
    ),
    "VllmPreemptionWaste": (
        {"changes": {("vllm_tokens_recomputed_total",): 7200}},
        "{} computes 20% of its tokens twice for llama.",
    ),
    "VllmStreamsStalling": (
        {"changes": {(TIME, "web", "others_prefill"): 1372, (DELAYED, "web"): 423}},
        "Requests to {} lose 70% of their time to other requests' prefill.",
    ),
    "VllmTracingDropsSpans": (
        {"changes": {("vllm_tracing_spans_dropped_total", "otlp", "refused"): ONCE_AT_MINUTE_19}},
        "{} drops spans (otlp: refused).",
    ),
    "VllmTracingDropsRecords": (
        {"changes": {("vllm_tracing_records_dropped_total",): ONCE_AT_MINUTE_19}},
        "The export process of {} was down or too slow.",
    ),
    "VllmTracingFaults": (
        {"changes": {("vllm_tracing_guard_failures_total",): ONCE_AT_MINUTE_19}},
        "Tracing hits faults inside {}.",
    ),
    "VllmTracingSilent": ({"minutes": 5}, "No server of {} sends metrics any more."),
}
# Beside the service, which every alert has.
MODEL = {"gen_ai_request_model": "llama"}
OWN_LABELS = {
    "VllmRequestsWaiting": {**MODEL, "vllm_wait_reason": "kv_cache"},
    "VllmTracingDropsSpans": {"vllm_tracing_sink": "otlp", "vllm_tracing_drop_reason": "refused"},
    "VllmEngineFrozen": {**MODEL, "vllm_freeze_of": "step"},
    "VllmTimeLost": {**MODEL, "vllm_cause_name": "slow_step_gc"},
    "VllmUnusualLosses": {**MODEL, "vllm_cause_name": "queue_kv_cache"},
    "VllmTenantDelaysOthers": {**MODEL, "vllm_tenant": "docs"},
    "VllmNoProgress": {},
    **dict.fromkeys(("VllmTracingDropsRecords", "VllmTracingFaults", "VllmTracingSilent"), {}),
}
ABOUT_ONE_SERVER = ("VllmNoProgress", "VllmEngineFrozen", "VllmEngineCrashed")


def firing(at, *alerts):
    return {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": at,
        "exp_samples": [{"labels": label_set({"alertname": name}), "value": 1} for name in alerts],
    }


NEVER_FIRED = {
    "expr": 'count_over_time(ALERTS{alertstate="firing"}[30m])',
    "eval_time": "30m",
    "exp_samples": [],
}


@pytest.mark.parametrize("alert", ALERTS)
def test_an_incident_fires_its_alert_for_its_service_alone(evaluate, identity, alert):
    incident, summary = INCIDENTS[alert]
    troubled = identity("chat", "a")
    service = {name: troubled[name] for name in ("job", "service_name") if name in troubled}
    own = OWN_LABELS.get(alert, MODEL) | (troubled if alert in ABOUT_ONE_SERVER else {})
    expected = {
        "exp_labels": service | own | ALERTS[alert]["labels"],
        "exp_annotations": {
            "summary": summary.format(service.get("service_name") or service["job"]),
            "description": ALERTS[alert]["annotations"]["description"],
        },
    }
    evaluate(
        server(troubled, **incident) + server(identity("calm", "b")),
        alert_rule_test=[{"eval_time": "20m", "alertname": alert, "exp_alerts": [expected]}],
        promql_expr_test=[firing("1m"), firing("20m", alert)],
    )


def test_an_ordinary_busy_or_idle_server_fires_nothing(evaluate, identity):
    series = server(identity("chat", "a")) + server(identity("idle", "b"), IDLE, in_flight=0)
    evaluate(series, promql_expr_test=[NEVER_FIRED])


def test_a_replica_that_goes_away_with_requests_in_flight_fires_nothing(evaluate, identity):
    series = server(identity("chat", "a"), minutes=5) + server(identity("chat", "b"))
    evaluate(series, promql_expr_test=[NEVER_FIRED])


def test_one_frozen_replica_is_seen_among_working_ones(evaluate, identity):
    series = server(identity("chat", "a"), IDLE) + server(identity("chat", "b"))
    evaluate(series, promql_expr_test=[firing("20m", "VllmNoProgress")])


def test_a_first_and_only_burst_of_failures_fires_and_resolves(evaluate, identity):
    burst = {("vllm_requests_total", "engine_error"): "_x10 0 40x19"}
    checks = [firing("14m", "VllmRequestsFailing"), firing("20m")]
    evaluate(server(identity("chat", "a"), burst), promql_expr_test=checks)


# How a server can differ from the ordinary one with nothing for an operator to do.
HARMLESS = {
    "a flood of wrong keys": {"changes": {("vllm_requests_total", "unauthorized"): 5000}},
    "no tenants": {"changes": renamed("docs", "", without("web"))},
    "one tenant, in a short queue": {
        "changes": without("web") | {(TIME, "docs", "queue_kv_cache"): 200}
    },
    "a tenant that delays only itself": {
        "changes": {(TIME, "docs", "queue_lora_slots"): 2000, (DELAYED, "docs"): 2423}
    },
    "a flood of unnamed tenants": {"changes": renamed("docs", "(other)", FLOOD)},
    "a parser that buffers, and clients that do not read": {
        "changes": {
            ("vllm_stream_holds_total", "api_busy"): 1,
            ("vllm_stream_holds_total", "client"): 40,
        },
        "wire_gap": (2.5, 5.0),
    },
    "requests of 20 ms that lose most of it": {
        "changes": {key: step / 500 for key, step in CALM.items() if key[0] == TIME}
        | {(TIME, "web", "others_prefill"): 9, (TIME, "web", "api_blocked"): 3}
    },
    "time that the step model cannot price": {"changes": {(TIME, "web", "unknown"): 3000}},
    "a few unusual requests on a quiet server": {
        "changes": {key: step / 40 for key, step in CALM.items()}
        | {("vllm_cause_unusual_requests_total", "web", "others_prefill"): 2}
    },
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_is_harmless_fires_nothing(evaluate, case):
    evaluate(server({"job": "chat"}, **HARMLESS[case]), promql_expr_test=[NEVER_FIRED])


def test_a_flood_of_refusals_hides_no_failures(evaluate):
    rates = {"engine_error": 5, "overloaded": 5000, "unauthorized": 5000}
    changes = {("vllm_requests_total", outcome): rate for outcome, rate in rates.items()}
    checks = [firing("20m", "VllmRequestsFailing", "VllmSheddingLoad")]
    evaluate(server({"job": "chat"}, changes), promql_expr_test=checks)


@pytest.mark.parametrize("recovers_at", [75, 180])
def test_a_freeze_fires_within_a_minute_and_resolves(evaluate, recovers_at):
    """It begins at 60 s, and is sent every 5 s from its tenth second on."""
    (group,) = [
        g for g in load("alerts.yaml")["groups"] if ALERTS["VllmEngineFrozen"] in g["rules"]
    ]
    assert group["interval"] == "15s"  # promtool ignores it, and Prometheus' default is a minute.
    gauge = [at - 60 if 70 <= at < recovers_at else 0 for at in range(0, 400, 5)]
    series = {"series": f'{FROZEN[0]}{{job="chat"}}', "values": " ".join(map(str, gauge))}
    checks = [firing("60s"), firing("90s", "VllmEngineFrozen"), firing(f"{recovers_at + 90}s")]
    evaluate([series], interval="5s", promql_expr_test=checks)


def test_promtool_accepts_the_configuration_and_its_rules(promtool):
    said = promtool("check", "config", DIRECTORY / "compose/prometheus.yaml")
    assert f"{len(ALERTS)} rules found" in said
