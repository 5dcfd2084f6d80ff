"""promtool unit tests: each incident fires its own alert, and no other."""

import pytest

from tests.dashboards.shipped import ALERTS, DIRECTORY, RECORDED, load
from tests.promtool.traffic import (
    CALM,
    DELAYED,
    MINUTES,
    NO_SLO,
    SLO,
    TIME,
    fleet,
    label_set,
    renamed,
    server,
    without,
)

END = f"{MINUTES}m"
IDLE = dict.fromkeys(CALM, 0)
ONCE_LATELY = f"_x{MINUTES - 2} 0 1"
FROZEN = ("vllm_engine_frozen_seconds", "step")
MODEL = {"gen_ai_request_model": "llama"}
# One tenant's flood keeps the other's requests in the queue, under three limits in turn.
FLOOD = {
    **{(TIME, "web", f"queue_{limit}"): 200 for limit in ("kv_cache", "token_budget", "priority")},
    (DELAYED, "docs"): 1269,
}


def missing(share, limit="ttft"):
    """Of a minute's 120 requests."""
    return NO_SLO | {(SLO, "web", ""): 120 * (1 - share), (SLO, "web", limit): 120 * share}


def changed(*key, to):
    return {"changes": {key: to}}


# alert -> (how one replica differs from its peers, the summary with its name as {}, more labels)
OF_A_REPLICA = {
    "VllmEngineFrozen": (
        changed(*FROZEN, to=f"0x{MINUTES - 1} 12"),
        "{} has stood still for 12s (step).",
        MODEL | {"vllm_freeze_of": "step"},
    ),
    "VllmEngineCrashed": (
        changed("vllm_engine_crashes_total", to=ONCE_LATELY),
        "An engine of {} died while serving llama.",
        MODEL,
    ),
    "VllmRequestsFailing": (
        changed("vllm_requests_total", "engine_error", to=5),
        "{} fails 4% of the requests for llama.",
        MODEL,
    ),
    "VllmNoProgress": ({"changes": IDLE}, "{} has 7 requests in flight and completes none.", {}),
    "VllmSheddingLoad": (
        changed("vllm_requests_total", "overloaded", to=360),
        "{} sheds 75% of the requests for llama.",
        MODEL,
    ),
    "VllmRequestsSlow": ({"changes": missing(0.125)}, "12.5% of the requests to {} are slow.", {}),
    "VllmStreamsHeld": (
        changed("vllm_stream_holds_total", "api_busy", to=90) | {"wire_gap": (1.0, 2.5)},
        "A busy API server holds up 90% of the streams of {}.",
        {},
    ),
    "VllmReplicaSlow": (
        {"slowness": 1.3},
        "Engine 0 of {} takes 1.30 times as long as its peers for the same work.",
        MODEL | {"vllm_engine_index": "0"},
    ),
    "VllmReplicaOverloaded": ({"load": 1.5}, "{} serves 1.5 times the tokens of its peers.", MODEL),
    "VllmReplicaSilent": ({"minutes": MINUTES - 6}, "{} went silent without being stopped.", {}),
    "VllmTracingUnhealthy": (
        changed("vllm_tracing_spans_dropped_total", "otlp", "refused", to=ONCE_LATELY),
        "Tracing drops data or hits faults on {}.",
        {},
    ),
}
# The same, where every replica differs so. A miss that is `failed` makes no replica slow.
OF_A_SERVICE = {
    "VllmSloBurningFast": (
        {"changes": missing(0.2, "failed")},
        "{} spends its error budget 20 times too fast.",
        {},
    ),
    "VllmSloBurningSlowly": (
        {"changes": missing(0.08, "failed")},
        "{} spends its error budget 8 times too fast.",
        {},
    ),
    "VllmTenantDelaysOthers": (
        {"changes": FLOOD},
        "Tenant docs causes 90% of the delay on {}, and the others lose most of their time.",
        MODEL | {"vllm_tenant": "docs"},
    ),
    "VllmTracingSilent": ({"minutes": 5}, "No server of {} sends metrics any more.", {}),
}


def firing(at, *alerts):
    return {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": at,
        "exp_samples": [{"labels": label_set({"alertname": name}), "value": 1} for name in alerts],
    }


def never_fired(*but):
    return {
        "expr": f'count_over_time(ALERTS{{alertstate="firing", alertname!~"{"|".join(but)}"}}[1h])',
        "eval_time": END,
        "exp_samples": [],
    }


def check_incident(evaluate, identity, alert, size):
    labels = identity("chat", "pod-0")
    name = labels.get("service_name") or labels["job"]
    incident, summary, own_labels = (OF_A_REPLICA | OF_A_SERVICE)[alert]
    if alert in OF_A_REPLICA:
        series, name = fleet(identity, size, first=incident), f"pod-0 of {name}"
    else:
        series = fleet(identity, size, every=incident)
        labels = {label: labels[label] for label in ("job", "service_name") if label in labels}
    expected = {
        "exp_labels": labels | own_labels | ALERTS[alert]["labels"],
        "exp_annotations": ALERTS[alert]["annotations"] | {"summary": summary.format(name)},
    }
    evaluate(
        series + server(identity("calm", "other")),
        alert_rule_test=[{"eval_time": END, "alertname": alert, "exp_alerts": [expected]}],
        promql_expr_test=[firing("1m"), never_fired(alert)],
    )


def in_prometheus(service, instance):
    return {"job": service, "instance": instance}


@pytest.mark.parametrize("alert", ALERTS)
def test_an_incident_among_40_replicas_fires_its_alert_alone(evaluate, alert):
    check_incident(evaluate, in_prometheus, alert, 40)


@pytest.mark.parametrize("identity", ["victoriametrics", "both"], indirect=True)
@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_takes_either_stores_names(evaluate, identity, alert):
    check_incident(evaluate, identity, alert, 3)


def test_40_equal_replicas_and_an_idle_server_fire_nothing(evaluate):
    series = fleet(in_prometheus, 40) + server(in_prometheus("idle", "b"), IDLE, in_flight=0)
    evaluate(series, promql_expr_test=[never_fired()])


@pytest.mark.parametrize("slow", [{"first_token": (5.0, 7.5)}, {"per_token": (0.2, 0.3)}], ids=str)
def test_without_an_slo_fixed_limits_name_the_slow_replica(evaluate, slow):
    check = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": END,
        "exp_samples": [{"labels": '{alertname="VllmRequestsSlow", instance="pod-0"}', "value": 1}],
    }
    series = fleet(in_prometheus, 40, first=slow, every={"changes": NO_SLO})
    evaluate(series, promql_expr_test=[check])


def test_a_replica_that_is_stopped_with_requests_in_flight_fires_nothing(evaluate):
    series = fleet(in_prometheus, 4, first={"minutes": 5, "is_stopped": True})
    evaluate(series, promql_expr_test=[never_fired()])


def test_the_replicas_that_a_rollout_has_not_reached_are_not_overloaded(evaluate):
    series = fleet(in_prometheus, 2)
    for number in range(3):
        series += server(in_prometheus("chat", f"old-{number}"), minutes=16, is_stopped=True)
        series += server(in_prometheus("chat", f"new-{number}"), begins=17)
    pending = {"expr": "count_over_time(ALERTS[1h])", "eval_time": END, "exp_samples": []}
    evaluate(series, promql_expr_test=[pending])


def test_another_models_replica_is_no_peer(evaluate):
    series = fleet(in_prometheus, 5, first={"model": "large", "slowness": 3, "load": 1.5})
    evaluate(series, promql_expr_test=[never_fired()])


def test_a_first_and_only_burst_of_failures_fires_and_resolves(evaluate):
    burst = {("vllm_requests_total", "engine_error"): "_x10 0 40x19"}
    checks = [firing("14m", "VllmRequestsFailing"), firing("20m")]
    evaluate(server({"job": "chat"}, burst), promql_expr_test=checks)


def test_a_fast_burn_resolves_minutes_after_the_misses_end(evaluate):
    changes = {(SLO, "web", "failed"): "0+120x10 1200x30"}
    checks = [firing("10m", "VllmSloBurningFast"), firing("17m")]
    evaluate(server({"job": "chat"}, changes), promql_expr_test=checks)


@pytest.mark.parametrize("counter", ["records_dropped", "guard_failures"])
def test_other_trouble_in_tracing_fires(evaluate, counter):
    series = server({"job": "chat"}, {(f"vllm_tracing_{counter}_total",): ONCE_LATELY})
    evaluate(series, promql_expr_test=[firing(END, "VllmTracingUnhealthy")])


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
    "a batch service that meets its own SLO": {"first_token": (5.0, 7.5), "per_token": (0.2, 0.3)},
    "one miss in an hour of five requests": {
        "changes": {key: step / 1500 for key, step in CALM.items()}
        | {(SLO, "web", "ttft"): "0x10 1x30"}
    },
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_is_harmless_fires_nothing(evaluate, case):
    evaluate(server({"job": "chat"}, **HARMLESS[case]), promql_expr_test=[never_fired()])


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
    assert f"{len(ALERTS) + len(RECORDED)} rules found" in said
