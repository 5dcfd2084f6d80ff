"""`vllm-tracing status` on an engine whose device stands still."""

import json
import time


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
