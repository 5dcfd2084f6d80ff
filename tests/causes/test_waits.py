"""The reasons for which a request can queue on any server."""

import time

import pytest

from tests.causes import incidents
from tests.support.traces import longest_part, seconds

TIMED = "grammar kv_cache lora_slots max_num_seqs paused remote_kv running_step".split()


def assert_it_waited_for(stage, victim, reason):
    trace = stage.server.trace(victim)
    assert trace.phase_names()[:2] == ["queue", "prefill"]
    queue = trace.phases()[0]
    assert queue.attributes["vllm.wait.reason"] == reason, trace
    assert trace.attributes["vllm.time.queue"] == pytest.approx(seconds(queue), abs=1e-5)

    # The wait ends when its first batch is planned: with async scheduling, one step ahead.
    first = stage.device.turns(victim.name)[0]
    ahead = stage.device.steps[first.index - 1]
    assert ahead["start"] - 0.2 < queue.end_ns / 1e9 < first.step["start"] + 0.01
    return trace


@pytest.mark.parametrize("reason", TIMED)
def test_the_reason_is_named(either, reason):
    victim = getattr(incidents, f"wait_for_{reason}")(either, seconds=1.0)
    trace = assert_it_waited_for(either, victim, reason)
    assert trace.attributes["vllm.time.queue"] > 0.5
    assert longest_part(trace.request) == "queue"


def test_the_token_budget_is_named(either):
    assert_it_waited_for(either, incidents.wait_for_token_budget(either, 5), "token_budget")


def test_of_two_reasons_the_one_that_held_it_longer_is_named(overlapped):
    """While its cache loads, another request takes the last slot."""
    held = [overlapped.hold() for _ in range(3)]
    victim = overlapped.send(400, 3, sim_remote_tokens=400, sim_remote_seconds=1.0)
    incidents.until_queued(overlapped)
    held.append(overlapped.hold())
    incidents.keep_waiting(overlapped, victim, held, 2.8)
    assert_it_waited_for(overlapped, victim, "max_num_seqs")


def test_a_request_that_leaves_while_queued_still_has_its_reason(overlapped):
    overlapped.hold(model=incidents.ADAPTERS[0])
    victim = overlapped.send(24, 3, model=incidents.ADAPTERS[1])
    incidents.until_queued(overlapped)
    wanted = len(overlapped.device.steps) + 40
    overlapped.until(lambda: len(overlapped.device.steps) > wanted, "steps to pass")
    overlapped.release(victim)
    trace = overlapped.server.trace(victim)
    assert trace.phase_names() == ["queue"] and not overlapped.device.turns(victim.name)
    assert trace.phases()[0].attributes["vllm.wait.reason"] == "lora_slots"


def test_an_idle_engine_gives_no_limit_the_blame(either):
    trace = either.server.trace(incidents.calm(either))
    assert trace.phases()[0].attributes.get("vllm.wait.reason") in (None, "running_step", "unknown")


def test_a_request_that_a_paused_engine_turns_away_has_no_core(overlapped):
    server = overlapped.server
    overlapped.command("/pause?mode=abort&clear_cache=false")
    try:
        reply = server.complete("Hello", wait=False)
        time.sleep(1)
    finally:
        overlapped.command("/resume")
    trace = server.trace(reply)
    assert "vllm.partial" not in trace.attributes
    # Older releases hold it until they resume.
    assert (reply.status, len(trace.cores)) in ((503, 0), (200, 1))
    assert trace.attributes.get("error.type") == (None if trace.cores else "engine_paused")


def test_a_request_waits_as_paused_behind_a_sleep_that_aborted_another(overlapped):
    server, aborted = overlapped.server, overlapped.hold()
    overlapped.command("/sleep?level=0")
    try:
        server.trace(aborted)
        reply = server.complete("Hello", wait=False)
        time.sleep(1)
    finally:
        overlapped.command("/wake_up")
    trace = server.trace(reply)
    assert reply.status == 200
    assert trace.phases()[0].attributes["vllm.wait.reason"] == "paused", trace
