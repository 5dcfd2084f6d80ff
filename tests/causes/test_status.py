"""`vllm-tracing status` on an engine whose requests have not ended."""

import json
import time

from tests.causes.stage import SEQUENCES


def test_it_shows_what_a_frozen_engine_holds(discreet):
    stuck = discreet.send(40, 10, sim_freeze_after=5, sim_freeze_seconds=6)
    frozen = discreet.until(lambda: discreet.device.answers(stuck.name)[5:], "the freeze")[0].step
    behind = discreet.send(30, 3)
    discreet.until(lambda: discreet.server.status()["open_journeys"] == 2, "it to arrive")
    time.sleep(0.5)

    asked = time.time()
    (server,) = json.loads(discreet.server.tool("status", "--json"))
    answered, text = time.time(), discreet.server.tool("status")
    assert time.time() < frozen["end"], "the answers came after the freeze"

    (engine,) = server["engines"]
    for age in (engine["in_step_for"], engine["since_last_step"]):
        assert asked - frozen["start"] - 0.05 < age < answered - frozen["start"] + 0.2
    assert engine["running"] == 1
    first, second = sorted(server["requests"], key=lambda request: -request["age"])
    assert stuck.name in first["id"] and first["trace_id"] == stuck.trace_id
    assert (first["phase"], first["decode_done"], first["decode_max"]) == ("decode", 5, 10)
    assert first["prefill_done"] == first["prefill_total"] == 40
    assert behind.name in second["id"]
    assert (second["phase"], second["wait_reason"]) == ("queue", "running_step")
    assert stuck.name in text and "running_step" in text
    discreet.finish(stuck, behind)


def test_a_tenant_that_holds_most_slots_ranks_first_before_any_of_its_requests_end(overlapped):
    overlapped.finish(overlapped.send(1500, 2))
    for _ in range(SEQUENCES - 1):
        overlapped.hold(headers={"X-Tenant": "hoarder"})

    def first_row():
        (server,) = json.loads(overlapped.server.tool("status", "--json"))
        return server["tenants"][0]["running"] == SEQUENCES - 1 and server["tenants"][0]

    row = overlapped.until(first_row, "the streams to count")
    assert (row["tenant"], row["requests"]) == ("hoarder", SEQUENCES - 1)
