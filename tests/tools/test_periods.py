"""What a bad period says has changed, and who it names, on made-up traffic."""

import random

import pytest

from tests.tools.busy import on, serve, timeline_of
from tests.tools.test_investigating import offsets, traffic, with_a_queue
from tests.tools.tracefile import decided
from vllm_tracing.schema.steps import EngineSecond

CACHED, ACCEPTED = "gen_ai.usage.cache_read.input_tokens", "vllm.spec_decode.accepted_tokens"


def only_period(explain, journeys):
    [period] = explain(journeys, "--json").json["bad_periods"]
    return period


def test_figures_are_for_each_request(explain):
    period = only_period(explain, with_a_queue())
    assert 3 < period["lost_by_each"] < 4.1 and period["unfinished"] == 0
    assert "s each more than usual: queue: max_num_seqs (9" in period["explanation"]


def test_longer_answers_are_never_the_cause(explain):
    trouble = {"lost": {"queue_max_num_seqs": 4, "others_decode": 5}, "own": (0.1, 30)}
    period = only_period(explain, traffic(trouble=lambda t: 100 < t < 140 and dict(trouble)))
    assert [each["cause"] for each in period["causes"]] == ["queue_max_num_seqs", "others_decode"]
    assert period["explanation"].endswith("Culprit: no one stands out.")


def test_victims_name_a_tenant_whose_own_requests_are_not_in_the_file(explain):
    named = {"vllm.culprit.tenant": "batch", "vllm.culprit.time": 3.5}
    trouble = {"lost": {"queue_max_num_seqs": 4}, "values": named}
    period = only_period(explain, traffic(trouble=lambda t: 100 < t < 140 and dict(trouble)))
    assert period["culprit_tenant"] == "batch"


def test_a_queue_is_explained_while_no_one_in_it_has_ended(explain):
    full = {"wait_reason": "max_num_seqs", "holder": "batch", "holder_share": 1.0, "busy": 1}
    seconds = [EngineSecond(running=5, busy=1)] * 105
    seconds += [EngineSecond(running=16, waiting=2 * n, **full) for n in range(1, 21)]
    period = only_period(explain, [*traffic(100), timeline_of(seconds)])
    assert (period["cause"], period["culprit_tenant"]) == ("queue_max_num_seqs", "batch")
    assert period["unfinished"] == 56 and "(56 still in flight)" in period["explanation"]


def test_a_slow_card_lists_no_bystander(explain):
    bystander = {"vllm.culprit.tenant": "search", "vllm.culprit.time": 0.02}
    trouble = {"lost": {"slow_step_unexplained": 6}, "values": bystander}
    journeys = traffic(trouble=lambda t: 200 < t < 230 and dict(trouble))
    prose = explain(journeys, "--since", "8:03:20", "--until", "8:03:50").prose
    assert "Culprit: no one." in prose and "Worst culprits No one" in prose


def prompts(cached_at, *, seed=0, seconds_to_compute=1.4):
    rng, journeys = random.Random(seed), []
    for n in range(600):
        tenant = rng.choice(["chat", "search"])
        cached = cached_at(n / 3, tenant, rng)
        own = 0.1 + seconds_to_compute * (1 - cached / 512), 2.0
        values = {"vllm.tenant": tenant, CACHED: cached}
        journeys.append(decided(f"r{n}", n / 3, own=own, tokens=(600, 101), values=values))
    return journeys


def timestamp_from(start):
    return lambda time, tenant, _: 0 if tenant == "search" and time > start else 512


@pytest.mark.parametrize("start", [40, 150])
def test_the_hit_rate_fell_and_for_whom(explain, start):
    period = only_period(explain, prompts(timestamp_from(start)))
    assert offsets(period)[0] == pytest.approx(start, abs=3)
    assert (period["cause"], period["culprit_tenant"]) == ("cache_hit_rate", None)
    assert "fell from 85% to 0% for tenant search." in period["explanation"]


@pytest.mark.parametrize(
    "journeys",
    [
        lambda: prompts(timestamp_from(100), seconds_to_compute=0.01),
        lambda: prompts(lambda time, *_: 512 * (time > 60)),
        *(lambda s=s: prompts(lambda *a: a[2].choice([0, 512]), seed=s) for s in range(3)),
    ],
    ids=["harmless", "warming up", "chance 0", "chance 1", "chance 2"],
)
def test_not_every_miss_is_a_bad_period(explain, journeys):
    assert explain(journeys(), "--json").json["bad_periods"] == []


def test_draft_acceptance_fell(explain):
    good, bad = ({"own": (0.1, s), "core_values": {ACCEPTED: n}} for s, n in ((0.6, 75), (2.2, 0)))
    period = only_period(explain, traffic(200, trouble=lambda t: dict(bad if t > 120 else good)))
    assert period["title"] == "draft acceptance fell"
    assert period["lost_by_each"] == pytest.approx(1.6, rel=0.15)


@pytest.mark.parametrize("curve", ["stairs", "roofline"])
@pytest.mark.parametrize("over", [1, 70, 250])
def test_the_device_slowed_at_once_or_by_degrees(explain, curve, over):
    def slow(time):
        return 1 + 2 * min(max(time - 40, 0) / over, 1)

    period = only_period(explain, serve(1, 70 + over, rate=0.8, slow=slow, curve=curve))
    [speed] = [each for each in period["symptoms"] if each["kind"] == "speed"]
    assert (period["title"], speed["value"]) == ("device slowed", pytest.approx(3, rel=0.15))


@pytest.mark.parametrize("curve", ["stairs", "roofline"])
def test_ten_times_the_load_is_no_slower_device(explain, curve):
    journeys = serve(1, 60, rate=0.6, curve=curve) + serve(2, 40, rate=6, start=70, curve=curve)
    periods = explain(journeys, "--json").json["bad_periods"]
    assert "speed" not in [each["kind"] for period in periods for each in period["symptoms"]]


def test_a_small_server(explain):
    waits = [0.5] * 14 + [27] * 4 + [0.5] * 4
    journeys = [decided(f"r{n}", 5 * n, lost={"queue_kv_cache": s}) for n, s in enumerate(waits)]
    assert only_period(explain, journeys)["cause"] == "queue_kv_cache"


def test_a_short_file_beside_a_longer_one_is_not_called_calm(tool, tmp_path):
    files = on(tmp_path, "long", traffic(100)), on(tmp_path, "short", traffic(10))
    assert tool("explain", *files, "--json").json["too_little_traffic"] == ["short"]
    assert (
        "Too little traffic to tell on short. None on the others" in tool("explain", *files).prose
    )
