"""Every panel, on VictoriaMetrics, against what the demo's client and vLLM's own counters saw."""

import math

import pytest
from pytest import approx

from tests.backends.stores import cached_tokens
from tests.dashboards import shipped
from vllm_tracing.demo import traffic as demo_traffic
from vllm_tracing.schema import names
from vllm_tracing.schema.causes import NO_LOSS

# What the client's clock may add to the server's on a busy machine, in seconds.
SLACK = 0.25
FROZEN_AFTER = 10
ALWAYS_ZERO = (
    "Failed",
    "Shed",
    "Shedding",
    "Crashes",
    "crashes",
    "Spans dropped, by cause",
    "Records dropped",
    "Faults in tracing",
)
FREEZES = ("Longest freeze", "freezes")
MAY_BE_EMPTY = (*shipped.MAY_BE_EMPTY, "Slowest at equal work")  # One server has no peers.


@pytest.fixture
def shown(victoria, demo):
    """A panel's figure for the whole run. A rate is summed up, so that it can be exact."""
    models = f"({'|'.join(demo.model_names)})"

    def ask(title, legend=None, **chosen):
        (key,) = [key for key in shipped.PROMQL if key[0] == title and legend in (None, key[1])]
        query = shipped.interpolate(
            shipped.PROMQL[key], window="1h", service=demo.service, model=models, **chosen
        )
        results = victoria.instant(query.replace("rate(", "increase("), at=demo.ended)
        if label := shipped.legend_label(key[1]):
            return {labels[label]: value for labels, value in results}
        ((_, value),) = results
        return value

    return ask


def longest_gap(request):
    return request["longest_gap_seconds"] or 0


def longest_silence(demo):
    return max(max(longest_gap(r), r["first_token_seconds"] or 0) for r in demo.requests)


def test_every_query_has_data_as_grafana_would_ask_it(victoria, demo):
    zero = {*ALWAYS_ZERO, *(FREEZES if longest_silence(demo) < FROZEN_AFTER else ())}
    for (title, legend), query in shipped.PROMQL.items():
        query = shipped.interpolate(query, window="20s", service=demo.service)
        # Points are a second apart, and the last incident is in the export at exit.
        values = victoria.graph(query, demo.started, demo.ended + 1)
        assert all(0 <= value < math.inf for value in values), (title, legend)
        if title not in MAY_BE_EMPTY:
            assert values and (max(values) == 0) == bool(zero & {title, legend}), (title, legend)


def test_requests_and_their_outcomes(shown, demo):
    count = len(demo.requests)
    hung_up, refused = len(demo.served) - len(demo.completed), count - len(demo.served)
    assert hung_up and refused
    assert shown("Requests") == count
    assert shown("Failed") == shown("Shed") == shown("Shedding") == 0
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
    ("title", "side", "headline", "metric", "limits"),
    [
        ("Request duration", "", None, names.REQUEST_DURATION, _duration),
        (
            "Time to first token",
            "engine ",
            "First token p95",
            names.TIME_TO_FIRST_TOKEN,
            _first_token,
        ),
        ("Time per token", "", "Per token p95", names.TIME_PER_OUTPUT_TOKEN, _per_token),
    ],
    ids=["duration", "first token", "per token"],
)
def test_quantiles_fall_in_the_clients_bucket(shown, demo, title, side, headline, metric, limits):
    assert_in_the_bucket(shown, title, side, metric, map(limits, demo.completed))
    if headline:
        assert shown(headline) == shown(title, f"{side}p95")


def test_the_wires_quantiles_fall_in_the_clients_bucket(shown, demo):
    streams = [request for request in demo.served if request["first_token_seconds"] is not None]
    firsts = [_first_token(request) for request in streams if not request["hung_up"]]
    assert_in_the_bucket(shown, "Time to first token", "wire ", names.TIME_TO_FIRST_CHUNK, firsts)
    gaps = [(longest_gap(request) - SLACK, longest_gap(request) + SLACK) for request in streams]
    assert_in_the_bucket(shown, "Longest gap", "wire ", names.LONGEST_GAP, gaps)
    assert shown("Longest gap p95") == shown("Longest gap", "wire p95")
    # The longest gap of all was staged in the engine, so both sides have it.
    least = max(bound for bound in names.LONGEST_GAP.bounds if bound < max(gaps)[0])
    assert least <= shown("Longest gap", "engine p99")


def assert_in_the_bucket(shown, title, side, metric, limits):
    """`limits` holds the least and the most that each request can have taken."""
    lows, highs = map(sorted, zip(*limits, strict=True))
    for rank in (50, 95, 99):
        index = math.ceil(len(lows) * rank / 100) - 1
        floor = max((bound for bound in metric.bounds if bound < lows[index]), default=0)
        ceiling = min(bound for bound in metric.bounds if bound >= highs[index])
        assert floor <= shown(title, f"{side}p{rank}") <= ceiling


def seconds_by_cause(shown, demo):
    means = shown("The mean request, by cause")
    return {cause: mean * len(demo.requests) for cause, mean in means.items()}


def test_causes_add_up_to_the_clients_time(shown, demo):
    whole = sum(request["seconds"] for request in demo.requests)
    causes = seconds_by_cause(shown, demo)
    assert sum(causes.values()) == approx(whole, rel=0.1)
    losses = sorted(set(causes) - NO_LOSS, key=causes.get)[-5:]
    shares = {cause: causes[cause] / whole for cause in losses}
    assert shown("Time lost, by cause") == approx(shares, rel=0.1)
    assert sum(shown("Requests by cause").values()) == len(demo.requests)


def test_losses_are_the_staged_ones(shown, demo):
    causes = seconds_by_cause(shown, demo)
    queued = sum(request["first_token_seconds"] for request in demo.named("queued"))
    assert causes["queue_max_num_seqs"] == approx(queued, abs=2 * SLACK)
    evicted = sum(map(longest_gap, demo.named("preempted")))
    assert causes["queue_kv_cache"] + causes["preempted"] == approx(evicted, abs=2 * SLACK)
    # The device charges for each prompt token, and at most the other slots pay for it.
    seconds_a_token = demo_traffic.TOKEN_US / 1e6
    tokens = sum(request["usage"]["total_tokens"] for request in demo.served)
    assert causes["others_prefill"] >= 0.8 * demo_traffic.LONG_PROMPT * seconds_a_token
    assert causes["others_prefill"] <= tokens * seconds_a_token * (demo_traffic.SLOTS - 1)
    assert shown("Requests by cause")["queue_max_num_seqs"] == len(demo.named("queued"))


def test_tenants_use_and_cost_what_was_staged(shown, demo):
    tenants = {request["tenant"] for request in demo.requests}
    device = shown("Device time")
    assert set(device) == set(shown("Time lost")) == tenants
    assert sum(device.values()) == approx(1)
    assert shown("Device time", tenant="batch") == approx({"batch": device["batch"]})
    cost = shown("Time cost to others")
    queued = sum(request["first_token_seconds"] for request in demo.named("queued"))
    assert cost["batch"] == approx(queued, abs=2 * SLACK)
    prefill = (
        len(demo.named("long-prompt")) * demo_traffic.LONG_PROMPT * demo_traffic.TOKEN_US / 1e6
    )
    assert cost["documents"] == approx(prefill, rel=0.2)
    documents = shown("The chosen tenants' time, by cause", tenant="documents")
    assert max(documents, key=documents.get) == "own_prefill"


def test_preemptions(shown, demo):
    preemptions = demo.vllm_counter("num_preemptions_total")
    assert shown("Preemptions") == preemptions > 0
    tokens = sum(request["usage"]["total_tokens"] for request in demo.served)
    most = preemptions * demo.named("preempted")[-1]["usage"]["total_tokens"]
    assert 0 < shown("Tokens computed twice") * tokens <= most


def test_a_freeze_shows_and_fires_only_if_a_client_saw_one(shown, demo, victoria):
    silence = longest_silence(demo)
    query = shipped.ALERTS["VllmEngineFrozen"]["expr"].replace("[1m]", "[1h]")
    firing = [labels["service_name"] for labels, _ in victoria.instant(query, demo.ended)]
    froze = silence >= FROZEN_AFTER
    assert (demo.service in firing) == (shown("Freezes and crashes", "freezes") > 0) == froze
    assert froze * (FROZEN_AFTER - SLACK) <= shown("Longest freeze") <= froze * (silence + SLACK)


def test_tokens_and_the_cache(shown, demo):
    prompt = sum(request["usage"]["prompt_tokens"] for request in demo.served)
    received = sum(request["usage"]["completion_tokens"] for request in demo.served)
    # Only a stream's last chunk tells its cached tokens, and one client left before that.
    cached = shown("Tokens per second", "cached")
    told = sum(map(cached_tokens, demo.completed))
    untold = sum(request["usage"]["prompt_tokens"] for request in demo.named("hang-up"))
    assert 0 < told <= cached <= told + untold
    assert shown("Tokens per second", "prompt") == prompt
    assert shown("Cache hit rate") == approx(cached / prompt)
    # Each further choice computes the end of its prompt again.
    again = sum(
        r["usage"]["prompt_tokens"] * (len(r["finish_reasons"]) - 1) for r in demo.completed
    )
    missed = sum(shown("Cache misses, by reason").values())
    assert 1 - cached / prompt <= missed <= 1 - cached / (prompt + again)
    # The client that hung up did not read its last few tokens.
    made = demo.vllm_counter("generation_tokens_total")
    assert received <= shown("Tokens per second", "generated") <= made


def test_the_spans_sent_are_those_stored(shown, demo, phoenix):
    assert shown("Spans sent")["otlp"] == len(phoenix.spans(demo.service))


def test_health(shown, demo, victoria):
    assert set(shown("Spans dropped, by cause").values()) == {0}
    assert shown("Records dropped") == shown("Faults in tracing") == 0
    query = shipped.interpolate(
        shipped.PROMQL["Requests in flight, and replicas", "in flight"], service=demo.service
    )
    in_flight = victoria.graph(query, demo.started, demo.ended + 1)
    assert 1 <= max(in_flight) <= demo_traffic.SLOTS + 1
    assert in_flight[-1] == 0


def test_the_filters_offer_what_ran(victoria, demos):
    end = max(demo.ended for demo in demos.values())
    services = victoria.instant(
        shipped.interpolate(shipped.listing("service"), window="1h"), at=end
    )
    assert {labels["service"] for labels, _ in services} == set(demos)

    def offered(variable):
        selector, label = shipped.label_filter(variable)
        return victoria.label_values(shipped.interpolate(selector), label)

    (model,) = offered("model")
    assert model in demos["direct"].model_names
    assert set(offered("tenant")) == {request["tenant"] for request in demos["direct"].requests}


def test_the_alerts_run_and_see_healthy_tracing(victoria, demo):
    holding = {
        name for name, rule in shipped.ALERTS.items() if victoria.instant(rule["expr"], demo.ended)
    }
    assert not {name for name in holding if name.startswith("VllmTracing")}
    assert not holding & {"VllmRequestsFailing", "VllmEngineCrashed", "VllmSheddingLoad"}
    silent = victoria.instant(shipped.ALERTS["VllmTracingSilent"]["expr"], demo.ended + 900)
    assert demo.service in [labels["service_name"] for labels, _ in silent]


def test_every_counter_starts_from_zero_and_names_its_process(victoria, demo):
    """Prometheus' increase() cannot see the value that a series is born with."""
    counters = victoria.samples(f'{{__name__=~".+_(total|bucket)", service_name="{demo.service}"}}')
    assert counters
    assert [series["metric"] for series in counters if series["values"][0]] == []
    assert len({series["metric"]["service_instance_id"] for series in counters}) == 1
