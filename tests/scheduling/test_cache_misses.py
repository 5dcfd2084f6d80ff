"""Why the prefix cache missed. The device's log says which tokens were computed."""

import pytest

from tests.support.traces import causes

REASON, TOKENS, AGE = (f"vllm.cache.miss.{name}" for name in ("reason", "tokens", "age"))


def computed(run, name):
    return 3000 - run.device.turns(name)[0].computed


def test_a_hit_has_no_reason(run):
    assert computed(run, "cache-hit") < 16
    assert REASON not in run.by_name["cache-hit"].core.attributes


@pytest.mark.parametrize("name", ["cache-first", "cache-timestamped"])
def test_a_new_prefix_is_no_loss(run, name):
    trace = run.by_name[name].check()
    assert trace.core.attributes[REASON] == "new" and TOKENS not in trace.core.attributes
    assert "cache_miss" not in causes(trace.request)


@pytest.mark.parametrize("reason", ["evicted", "reset", "in_flight", "skipped"])
def test_a_prefix_that_was_here_before(run, reason):
    name = f"cache-{reason.replace('_', '-')}"
    trace = run.by_name[name].check()
    assert trace.core.attributes[REASON] == reason
    # A fingerprint covers 256 tokens.
    assert 0 <= computed(run, name) - trace.core.attributes[TOKENS] < 256


def test_a_chats_earlier_answer_was_here_before_too(run):
    attributes = run.by_name["second-turn"].check().core.attributes
    assert run.device.turns("second-turn")[0].computed == 0
    assert (attributes[REASON], attributes[TOKENS]) == ("evicted", 256)


def test_a_request_that_may_not_read_the_cache_loses_nothing(run):
    trace = run.by_name["cache-skipped"]
    assert "cache_miss" not in causes(trace.request)


def test_a_window_without_a_checkpoint_is_told_from_an_eviction(run):
    names = ("not-retained", "hit", "evicted")
    second, third, later = (run.by_name[f"window-{name}"].check() for name in names)
    hits = [run.device.turns(f"window-{name}")[0].computed for name in names]
    assert hits == [0, 1488, 0]
    assert (second.core.attributes[REASON], second.core.attributes[TOKENS]) == (
        "not_retained",
        1280,
    )
    assert third.core.attributes.get(REASON, "new") == "new"
    assert later.core.attributes[REASON] == "evicted"


def test_an_eviction_has_its_age_and_its_cost(run):
    trace = run.by_name["cache-evicted"]
    last_used = run.device.turns("cache-hit")[-1].step["end"]
    wanted_again = run.device.turns("cache-evicted")[0].step["submitted"]
    assert trace.core.attributes[AGE] == pytest.approx(wanted_again - last_used, abs=0.1)
    # Each token takes 50 us on this device.
    cost = 50e-6 * trace.core.attributes[TOKENS]
    assert causes(trace.request)["cache_miss"] == pytest.approx(cost, rel=0.25)
