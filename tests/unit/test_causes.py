"""The arithmetic of stalls, waits and recomputation, on steps of known length."""

import pytest
from msgspec.structs import replace

from tests.support.traces import causes
from tests.unit.scenario import MS, Script
from vllm_tracing.daemon.causes import step_history
from vllm_tracing.daemon.export.otlp.model import Link
from vllm_tracing.daemon.journeys import progress
from vllm_tracing.schema import records as r


def test_the_larger_prefill_is_the_culprit_though_its_chunks_are_no_slower():
    script = Script()
    victim = script.streaming(tokens=12)
    small, large = script.arrive(prompt=500), script.arrive(prompt=1000)
    script.step([victim], {small: 500}, ms=60)
    script.finish(small)
    for _ in range(2):
        script.step([victim], {large: 500}, ms=60)
    script.finish(victim, large)
    world = script.world()
    request = world.request_of(victim)
    assert world.core_of(victim).attributes["vllm.stall.longest_gap"] == 0.06
    assert causes(request)["others_prefill"] == pytest.approx(3 * 0.05, rel=0.03)
    assert request.attributes["vllm.culprit.request_id"] == large.name
    assert request.attributes["vllm.culprit.prefill_tokens"] == 1000
    assert request.links == [Link(large.join_key[r.TRACE_ID], large.join_key[r.REQUEST_SPAN_ID])]


def test_a_hiccup_in_a_step_with_a_tiny_prefill_blames_nobody():
    script = Script()
    victim, other = script.streaming(tokens=12), script.arrive(prompt=10)
    script.step([victim], {other: 10}, ms=200)
    script.finish(victim, other)
    assert not script.world().request_of(victim).links


def test_steps_that_left_a_request_out_are_part_of_its_gap():
    script = Script()
    request, other = script.streaming(), script.arrive()
    script.step([request], {other: 10})
    script.step([other], left_out=[request])
    script.step([other], left_out=[request])
    script.step([request, other])
    script.finish(request, other)
    assert script.world().core_of(request).attributes["vllm.stall.longest_gap"] == 0.03


def test_with_no_calm_step_to_compare_with_the_time_lost_is_left_out():
    script = Script()
    victim, other = script.streaming(tokens=1), script.arrive(prompt=500)
    script.step([victim], {other: 500}, ms=80)
    script.finish(victim, other)
    assert "others_prefill" not in causes(script.world().request_of(victim))


def test_a_request_that_outlasts_the_detailed_history_keeps_its_figures():
    script = Script()
    request = script.streaming(tokens=20)
    script.step([request], ms=500)
    for _ in range(20_000):
        script.step([request])
    script.finish(request)
    world = script.world()
    assert world.core_of(request).attributes["vllm.stall.longest_gap"] == 0.5
    attributes = world.one("llm_request").attributes
    assert attributes["vllm.cause.time.slow_step_unexplained"] == pytest.approx(0.49)
    assert world.sources["core"].engines[1].history.totals._sums._count < 16_384


def test_the_wait_reason_is_the_one_that_held_longest():
    script = Script()
    running, waiting = script.streaming(), script.arrive()
    script.step([running], ms=20, reason="token_budget")
    script.step([running], ms=15, reason="kv_cache")
    script.step([running], ms=15, reason="kv_cache")
    script.step([running], {waiting: 10})
    script.finish(waiting)
    assert script.world().one("vllm.queue").attributes == {"vllm.wait.reason": "kv_cache"}


@pytest.mark.parametrize("cached, again", [(0, 104), (96, 8)])
def test_only_tokens_below_the_high_water_mark_are_recomputed(cached, again):
    script = Script()
    other, request = script.streaming(), script.streaming(tokens=5, prompt=100)
    script.preempt(request, cached)
    script.step([other], ms=40, reason="kv_cache")
    script.step([other], {request: 105 - cached})
    script.step([other, request])
    script.finish(request)
    world = script.world()
    assert world.one("llm_core").attributes["vllm.preemption.recomputed_tokens"] == again
    assert world.one("llm_core").attributes["vllm.stall.longest_gap"] == 0.05
    phases = [span.name.removeprefix("vllm.") for span in world.spans[2:]]
    assert phases == ["queue", "prefill", "decode", "preempted", "recompute", "decode"]


def test_a_request_preempted_in_prefill_returns_to_it_after_catching_up():
    script = Script()
    request = script.arrive(prompt=300)
    script.step(prefill={request: 100})
    script.preempt(request)
    for _ in range(3):
        script.step(prefill={request: 100})
    script.step([request])
    script.finish(request)
    world = script.world()
    phases = [span.name.removeprefix("vllm.") for span in world.spans[2:]]
    assert phases == ["queue", "prefill", "preempted", "recompute", "prefill", "decode"]
    done = [event.attributes["prefill.done_tokens"] for event in world.one("llm_core").events]
    assert done == [0, 0, 100, 100, 300, 300]


def test_an_endless_series_of_preemptions_stays_bounded_and_keeps_its_totals(monkeypatch):
    monkeypatch.setattr(progress, "MAX_PHASES", 64)
    monkeypatch.setattr(step_history, "REMEMBERED", 64)
    script = Script()
    request = script.streaming(tokens=20, prompt=100)
    for _ in range(500):
        script.preempt(request)
        script.now += 5 * MS
        script.step(prefill={request: request.prompt + request.tokens})
        script.step([request])
    world = script.world()
    world.table.tick(script.now + 60_000 * MS)
    (running,) = world.sources["core"].core_requests.values()
    assert max(len(running.phases.all), len(running.usage.allocations)) <= 70
    script.notes.clear()
    script.finish(request)
    attributes = world.hear(script.notes).one("llm_request").attributes
    assert attributes["vllm.time.preempted"] == pytest.approx(500 * 0.005)
    assert attributes["vllm.time.recompute"] == pytest.approx(500 * 0.01)
    assert attributes["vllm.device.time"] == pytest.approx(1020 * 0.01, rel=0.01)


def test_time_that_the_device_made_up_for_a_late_core_is_not_lost():
    """With async scheduling, the step after one that was seen late seems that much shorter."""
    script = Script()
    request = script.arrive()
    script.step(prefill={request: 10}, ms=50)
    for lengths in [(50, 50)] * 10 + [(90, 10)] * 10:
        for ms in lengths:
            script.step([request], ms=ms)
            side, plan = script.notes[-2]
            script.notes[-2] = side, replace(plan, time=plan.time - MS)
    script.finish(request)
    attributes = script.world().one("llm_request").attributes
    assert attributes["vllm.cause.time.own_decode"] == pytest.approx(40 * 0.05, rel=0.02)
