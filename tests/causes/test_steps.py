"""Step events against the device's own record of the same batches."""

import time

import pytest

from tests.causes import incidents
from tests.causes.stage import KV_TOKENS
from vllm_tracing.schema import names


def step_spans(stage):
    return [span for span in list(stage.server.receiver.spans) if span.name == names.STEPS_SPAN]


def tokens(step):
    return step["batch.prefill_tokens"] + step["batch.decode_tokens"]


def record(stage, incident):
    """The incident's steps as (event attributes, device line) pairs, and its result."""
    began, first = time.time_ns(), len(stage.device.steps)
    result = incident()
    stage.clear()
    lines = stage.device.steps[first:]

    def all_events():
        found = [event for span in step_spans(stage) for event in span.events]
        steps = [event.attributes for event in found if event.time_ns > began]
        steps = sorted((step for step in steps if tokens(step)), key=lambda step: step["step.id"])
        return len(steps) >= len(lines) and steps

    return list(zip(stage.until(all_events, "the step events"), lines, strict=True)), result


def test_each_batch_has_its_event(overlapped):
    pairs, (victim, _) = record(overlapped, lambda: incidents.stall(overlapped, 2500, tokens=40))
    for step, line in pairs:
        counts = [count for _, count in line["requests"].values()]
        assert step["batch.prefill_tokens"] == sum(count for count in counts if count > 1)
        assert step["batch.decode_tokens"] == counts.count(1)
        assert step["queue.running"] >= len(counts) and step["queue.waiting"] == 0
        held = sum(computed + count for computed, count in line["requests"].values())
        assert held / KV_TOKENS - 0.01 <= step["kv.usage"] <= 1
        assert step["batch.preempted"] == 0
        if sum(counts) > 1000:
            assert step["step.duration"] == pytest.approx(line["end"] - line["start"], rel=0.1)
    assert sum(step["batch.finished"] for step, _ in pairs) == 2

    scheduled = overlapped.server.trace(victim).core.events[1]
    assert scheduled.name == "journey.SCHEDULED"
    assert scheduled.attributes["scheduler.step"] == pairs[0][0]["step.id"]


def test_a_preemption_shows_in_its_step(overlapped):
    pairs, victim = record(overlapped, lambda: incidents.preempt_in_decode(overlapped, seconds=0.1))
    ((before, _),) = overlapped.device.interruptions(victim.name)
    after_its_last = [line for _, line in pairs].index(before.step) + 1
    preempted = [step["batch.preempted"] for step, _ in pairs]
    assert sum(preempted) == 1
    # With a KV connector, vLLM may leave it out for a step until its blocks can be freed.
    assert preempted.index(1) in (after_its_last, after_its_last + 1)
    assert pairs[preempted.index(1)][0]["queue.waiting"] == 1
    assert pairs[after_its_last - 1][0]["kv.usage"] > 0.99
    assert max(len(span.events) for span in step_spans(overlapped)) <= 100


def test_steps_are_not_traced_by_default(discreet):
    """Step spans leave at most 2 s after their steps, so wait for a trace that is later still."""
    incidents.calm(discreet)
    discreet.server.trace(incidents.calm(discreet, sim_freeze_after=1, sim_freeze_seconds=3))
    assert not step_spans(discreet)
