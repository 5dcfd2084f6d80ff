"""The ledgers of requests that ended while their engine stood still."""

import pytest

from tests.unit.busy import Busy, Verdict
from tests.unit.scenario import MS
from vllm_tracing.schema import records as r


def one_runs_and_one_waits():
    busy = Busy(slots=1)
    requests = busy.arrive(20, 500), busy.arrive(20, 500)
    for _ in range(30):
        busy.step()
    return busy.script, requests


def verdicts_of(script, requests):
    world = script.world().wait(10**6)
    return [Verdict(world.request_of(request).attributes) for request in requests]


@pytest.mark.parametrize("ending", ["client_disconnect", "engine_error"])
def test_a_step_that_never_ended_is_neither_own_work_nor_a_lack_of_slots(ending):
    script, requests = one_runs_and_one_waits()
    script.core(r.Plan(1, script.steps + 1, script.now, 1, 1, 1, 1, 0.5, "max_num_seqs"))
    script.now += 30_000 * MS
    for request in requests:
        if ending == "engine_error":
            script.core_ends(request, "error")
        script.api_ends(request, ending)
    for verdict in verdicts_of(script, requests):
        assert verdict["vllm.cause.name"] == "unknown"
        assert verdict.time("unknown") == pytest.approx(30)
        assert not verdict.get("vllm.slowdown") and not verdict.get("vllm.cause.advice")


def test_a_request_given_up_during_a_pause_lost_that_time_to_the_pause():
    script, requests = one_runs_and_one_waits()
    script.core(r.Plan(1, script.steps, script.now, 0, 0, 1, 1, None, "paused"))
    for request in requests:
        script.now += 10_000 * MS
        script.core_ends(request, "core_abort")
        script.api_ends(request, "client_disconnect")
    paused = [verdict.time("queue_paused") for verdict in verdicts_of(script, requests)]
    assert paused == pytest.approx([10, 20])


def test_a_request_given_up_in_the_queue_has_no_work_to_compare_its_length_with():
    script, requests = one_runs_and_one_waits()
    for request in requests:
        script.core_ends(request, "core_abort")
        script.api_ends(request, "client_disconnect")
    ran, waited = verdicts_of(script, requests)
    assert ran["vllm.slowdown"] == pytest.approx(1, abs=0.1)
    assert waited.time("queue_max_num_seqs") and not waited.get("vllm.slowdown")
