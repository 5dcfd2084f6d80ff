"""promtool unit tests: each incident fires its own alert, and no other."""

import pytest

from tests.dashboards.shipped import ALERTS, DIRECTORY
from tests.promtool.traffic import CALM, label_set, server

IDLE = dict.fromkeys(CALM, 0)
ONCE_AT_MINUTE_19 = "_x18 0 1x11"

# alert -> (how the server differs from a calm one, the alert's summary with the service as {})
INCIDENTS = {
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
        {"changes": {("vllm_tokens_recomputed_total", None): 7200}},
        "{} computes 20% of its tokens twice for llama.",
    ),
    "VllmStreamsStalling": (
        {"changes": {("vllm_stall_time_seconds_total", None): 480}},
        "The mean request to {} loses 4s to other requests' prefill.",
    ),
    "VllmTracingDropsSpans": (
        {"changes": {("vllm_tracing_spans_dropped_total", "overload"): ONCE_AT_MINUTE_19}},
        "{} drops spans (overload).",
    ),
    "VllmTracingDropsRecords": (
        {"changes": {("vllm_tracing_records_dropped_total", None): ONCE_AT_MINUTE_19}},
        "The export process of {} was down or too slow.",
    ),
    "VllmTracingFaults": (
        {"changes": {("vllm_tracing_guard_failures_total", None): ONCE_AT_MINUTE_19}},
        "Tracing hits faults inside {}.",
    ),
    "VllmTracingSilent": ({"minutes": 5}, "No server of {} sends metrics any more."),
}
# Beside the service, which every alert has.
MODEL = {"gen_ai_request_model": "llama"}
OWN_LABELS = {
    "VllmRequestsWaiting": {**MODEL, "vllm_wait_reason": "kv_cache"},
    "VllmTracingDropsSpans": {"vllm_tracing_sink": "overload"},
    **dict.fromkeys(("VllmTracingDropsRecords", "VllmTracingFaults", "VllmTracingSilent"), {}),
}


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
    own = troubled if alert == "VllmNoProgress" else OWN_LABELS.get(alert, MODEL)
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


def test_a_calm_or_idle_server_fires_nothing(evaluate, identity):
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


def test_promtool_accepts_the_configuration_and_its_rules(promtool):
    said = promtool("check", "config", DIRECTORY / "compose/prometheus.yaml")
    assert f"{len(ALERTS)} rules found" in said
