"""Every panel, on VictoriaMetrics, against what the demo's client and vLLM's own counters saw."""

import math

import pytest
from pytest import approx

from tests.backends.stores import cached_tokens
from tests.dashboards import shipped
from vllm_tracing import names
from vllm_tracing.demo import traffic as demo_traffic

# What the client's clock may add to the server's on a busy machine, in seconds.
SLACK = 0.25


@pytest.fixture
def shown(victoria, demo):
    """A panel's figure for the whole run. A rate is summed up, so that it can be exact."""
    models = f"({'|'.join(demo.model_names)})"

    def ask(title, legend=None):
        (key,) = [key for key in shipped.PROMQL if key[0] == title and legend in (None, key[1])]
        query = shipped.interpolate(
            shipped.PROMQL[key], window="1h", service=demo.service, model=models
        )
        results = victoria.instant(query.replace("rate(", "increase("), at=demo.ended)
        if label := shipped.legend_label(key[1]):
            return {labels[label]: value for labels, value in results}
        ((_, value),) = results
        return value

    return ask


def test_every_query_has_data_as_grafana_would_ask_it(victoria, demo):
    calm = ("Failed", "Records dropped", "Faults in tracing", "dropped: {{vllm_tracing_sink}}")
    for (title, legend), query in shipped.PROMQL.items():
        query = shipped.interpolate(query, window="20s", service=demo.service)
        # Points are a second apart, and the last incident is in the export at exit.
        values = victoria.graph(query, demo.started, demo.ended + 1)
        assert values and all(0 <= value < math.inf for value in values), (title, legend)
        assert (max(values) == 0) == (title in calm or legend in calm), (title, legend)


def test_requests_and_their_outcomes(shown, demo):
    count = len(demo.requests)
    hung_up, refused = len(demo.served) - len(demo.completed), count - len(demo.served)
    assert hung_up and refused
    assert shown("Requests") == count
    assert shown("Failed") == 0
    assert shown("Aborted") == approx(hung_up / count)
    assert shown("Refused") == approx(refused / count)
    assert {name: value for name, value in shown("Requests by outcome").items() if value} == {
        "success": len(demo.completed),
        "client_disconnect": hung_up,
        "validation_error": refused,
    }


def _duration(request):
    return request["seconds"] - SLACK, request["seconds"] + SLACK


def _first_token(request):
    seen = request["first_token_seconds"]
    return (0, request["seconds"]) if seen is None else (seen - SLACK, seen)


def _per_token(request):
    gaps = request["usage"]["completion_tokens"] // len(request["finish_reasons"]) - 1
    earliest, latest = _first_token(request)
    least = (request["seconds"] - latest - SLACK) / gaps
    return max(least, demo_traffic.STEP_MS / 2000), (request["seconds"] - earliest) / gaps


@pytest.mark.parametrize(
    ("title", "headline", "metric", "limits"),
    [
        ("Request duration", None, names.REQUEST_DURATION, _duration),
        ("Time to first token", "First token p95", names.TIME_TO_FIRST_TOKEN, _first_token),
        ("Time per token", "Per token p95", names.TIME_PER_OUTPUT_TOKEN, _per_token),
    ],
    ids=["duration", "first token", "per token"],
)
def test_quantiles_fall_in_the_clients_bucket(shown, demo, title, headline, metric, limits):
    lows, highs = map(sorted, zip(*map(limits, demo.completed), strict=True))
    for rank in (50, 95, 99):
        index = math.ceil(len(lows) * rank / 100) - 1
        floor = max((bound for bound in metric.bounds if bound < lows[index]), default=0)
        ceiling = min(bound for bound in metric.bounds if bound >= highs[index])
        assert floor <= shown(title, f"p{rank}") <= ceiling
    if headline:
        assert shown(headline) == shown(title, "p95")


def test_phases_add_up_to_the_clients_time(shown, demo):
    mean = sum(request["seconds"] for request in demo.requests) / len(demo.requests)
    phases = shown("The mean request, by phase")
    assert sum(phases.values()) == approx(mean, rel=0.1)
    assert {name for name, value in phases.items() if value} == set(names.TIME_PARTS) - {"idle"}
    shares = {name: value / mean for name, value in phases.items()}
    assert shown("Share of all request time") == approx(shares, rel=0.1)


def test_waits_are_the_staged_ones(shown, demo):
    queued = sum(request["first_token_seconds"] for request in demo.named("queued"))
    evicted = sum(request["longest_gap_seconds"] for request in demo.named("preempted"))
    waits = shown("Total wait, by reason")
    assert waits["max_num_seqs"] == approx(queued, abs=2 * SLACK)
    assert waits["kv_cache"] == approx(evicted, abs=2 * SLACK)
    each = {reason: seconds / len(demo.requests) for reason, seconds in waits.items()}
    assert shown("Wait per request, by reason") == approx(each)
    lost = shown("Time lost per request", "preemption") * len(demo.requests)
    assert lost == approx(evicted, abs=SLACK)


def test_preemptions_and_stalls(shown, demo):
    preemptions = demo.vllm_counter("num_preemptions_total")
    assert shown("Preemptions") == preemptions > 0
    tokens = sum(request["usage"]["total_tokens"] for request in demo.served)
    most = preemptions * demo.named("preempted")[-1]["usage"]["total_tokens"]
    assert 0 < shown("Tokens computed twice") * tokens <= most

    # The device charges for each prompt token, and at most the other slots pay for it.
    seconds_a_token = demo_traffic.TOKEN_US / 1e6
    stalls = shown("Time lost per request", "stalls") * len(demo.requests)
    assert stalls >= 0.8 * demo_traffic.LONG_PROMPT * seconds_a_token
    assert stalls <= tokens * seconds_a_token * (demo_traffic.SLOTS - 1)
    shared = [r for name in ("stalled", "slot-holder", "kv-hog") for r in demo.named(name)]
    assert 1 <= round(shown("Requests stalled") * len(demo.requests)) <= len(shared)


def test_tokens_and_the_cache(shown, demo):
    prompt = sum(request["usage"]["prompt_tokens"] for request in demo.served)
    received = sum(request["usage"]["completion_tokens"] for request in demo.served)
    # Only a stream's last chunk tells its cached tokens, and one client left before that.
    cached = shown("Tokens per second", "cached")
    told = sum(map(cached_tokens, demo.completed))
    untold = sum(request["usage"]["prompt_tokens"] for request in demo.named("hang-up"))
    assert 0 < told <= cached <= told + untold
    assert shown("Tokens per second", "prompt") == prompt
    assert shown("Prompt tokens from the cache") == approx(cached / prompt)
    # The client that hung up did not read its last few tokens.
    made = demo.vllm_counter("generation_tokens_total")
    assert received <= shown("Tokens per second", "generated") <= made


def test_health(shown, demo, phoenix, victoria):
    stored = len(phoenix.spans(demo.service))
    assert shown("Spans per second", "sent: {{vllm_tracing_sink}}")["otlp"] == stored
    assert shown("Spans per second", "dropped: {{vllm_tracing_sink}}")["otlp"] == 0
    assert shown("Records dropped") == shown("Faults in tracing") == 0
    query = shipped.interpolate(
        shipped.PROMQL["Requests in flight", "in flight"], service=demo.service
    )
    in_flight = victoria.graph(query, demo.started, demo.ended + 1)
    assert 1 <= max(in_flight) <= demo_traffic.SLOTS + 1
    assert in_flight[-1] == 0


def test_the_filters_offer_what_ran(victoria, demos):
    end = max(demo.ended for demo in demos.values())
    services = victoria.instant(shipped.interpolate(shipped.SERVICES_QUERY, window="1h"), at=end)
    assert {labels["service"] for labels, _ in services} == set(demos)
    models = shipped.interpolate(shipped.MODELS_SELECTOR)
    (model,) = victoria.label_values(models, shipped.MODELS_LABEL)
    assert model in demos["direct"].model_names


def test_the_alerts_run_and_see_healthy_tracing(victoria, demo):
    holding = {
        name for name, rule in shipped.ALERTS.items() if victoria.instant(rule["expr"], demo.ended)
    }
    assert not {name for name in holding if name.startswith(("VllmTracing", "VllmRequestsFail"))}
    silent = victoria.instant(shipped.ALERTS["VllmTracingSilent"]["expr"], demo.ended + 900)
    assert demo.service in [labels["service_name"] for labels, _ in silent]


def test_every_counter_starts_from_zero_and_names_its_process(victoria, demo):
    """Prometheus' increase() cannot see the value that a series is born with."""
    counters = victoria.samples(f'{{__name__=~".+_(total|bucket)", service_name="{demo.service}"}}')
    assert counters
    assert [series["metric"] for series in counters if series["values"][0]] == []
    assert len({series["metric"]["service_instance_id"] for series in counters}) == 1
