"""The join's side of a core that dies under a silent API side."""

from tests.unit.scenario import MS, Script
from vllm_tracing.schema import records as r


def test_requests_close_after_the_grace_and_a_late_end_adds_nothing():
    script = Script()
    running = script.streaming(tokens=7, http=False)
    unread = script.arrive(http=False)
    script.notes.remove(("core", unread.queued))
    world = script.world()
    world.table.source_gone(world.sources["core"], script.now)
    script.now += MS
    snapshot = r.Snapshot(script.now, 2, [(running.join_key, 7), (unread.join_key, 0)], True)
    for_another_engine = script.arrive(http=False)
    world.hear([("api", snapshot), ("api", for_another_engine.handoff)])
    assert world.wait(1).journeys == []

    world.wait(10).wait(20)
    script.notes.clear()
    script.api_ends(running, "engine_error")
    requests = world.hear(script.notes).wait(30).named("llm_request")
    assert [span.attributes["error.type"] for span in requests] == ["process_died"] * 2
    assert [span.attributes["gen_ai.usage.output_tokens"] for span in requests] == [7, 0]
    assert len(world.named("llm_core")) == 2
    assert [journey.key for journey in world.table.open.unpacked()] == [
        for_another_engine.join_key[r.REQUEST_SPAN_ID]
    ]
