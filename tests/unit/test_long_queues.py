"""Journeys past the number that are kept as objects, and past the number that are followed."""

import pytest

from tests.unit.busy import Busy
from tests.unit.scenario import MS, Script, World
from vllm_tracing.daemon.journeys import open_journeys, table
from vllm_tracing.schema import records as r


def offline_batch(size):
    """As `LLM.generate` goes: every prompt is added before any result is read."""
    busy = Busy(slots=16)
    for number in range(size):
        busy.arrive(20 + number % 50, 1 + number % 7, http=False)
    busy.drain()
    return sorted(busy.script.notes, key=lambda note: isinstance(note[1], r.ApiEnd))


def comparable(world):
    """Phase spans get random ids, and the step model's last digits depend on when it is fitted."""
    timing = [(s.trace_id, s.name, s.start_ns, s.end_ns, repr(s.events)) for s in world.spans]
    return sorted(timing), sorted(repr(s.attributes.get("vllm.partial")) for s in world.spans)


def test_packed_journeys_give_the_same_traces(monkeypatch):
    notes = offline_batch(300)
    expected = World().hear(notes)
    monkeypatch.setattr(open_journeys, "MAX_UNPACKED", 20)
    world = World().hear([note for note in notes if not isinstance(note[1], r.ApiEnd)])
    assert len(world.table.open) == 300 and len(world.table.open.unpacked()) <= 40
    world.hear([note for note in notes if isinstance(note[1], r.ApiEnd)])
    assert comparable(world) == comparable(expected) and not world.table.open
    for name in ("vllm.device.time", "vllm.delayed_others.time"):
        packed, plain = (
            sum(s.attributes[name] for s in w.named("llm_request")) for w in (world, expected)
        )
        assert packed == pytest.approx(plain, rel=0.02)


def test_waiting_is_not_unusual_all_through_a_batch():
    busy = Busy(slots=64)
    for number in range(2500):
        busy.arrive(8, 1 + number % 16, http=False)
    late = list(busy.verdicts().values())[1500:]
    assert {verdict["vllm.cause.name"] for verdict in late} == {"queue_max_num_seqs"}
    assert sum("vllm.cause.text" in verdict for verdict in late) < len(late) / 2


def test_a_stop_closes_packed_journeys_too(monkeypatch):
    monkeypatch.setattr(open_journeys, "MAX_UNPACKED", 20)
    script = Script()
    for _ in range(300):
        script.arrive(http=False)
    world = script.world()
    for source in world.sources.values():
        world.table.source_gone(source, script.now + MS, on_purpose=True)
    outcomes = [span.attributes["vllm.outcome"] for span in world.wait().named("llm_request")]
    assert outcomes == ["shutdown"] * 300 and len(world.named("llm_core")) == 300


@pytest.mark.parametrize("generation", [10_000, 40], ids=["remembered", "forgotten"])
def test_past_every_limit_no_span_id_comes_twice(monkeypatch, generation):
    """The cores' ends come long before the API side's, and more of them than are remembered."""
    monkeypatch.setattr(table, "MAX_OPEN", 50)
    monkeypatch.setattr(open_journeys, "_RECENT", 10)
    monkeypatch.setattr(open_journeys, "_GENERATION", generation)
    notes = offline_batch(300)
    world = World().hear([note for note in notes if not isinstance(note[1], r.ApiEnd)]).wait()
    world.hear([note for note in notes if isinstance(note[1], r.ApiEnd)]).wait(120)
    span_ids = [span.span_id for span in world.spans]
    assert len(span_ids) == len(set(span_ids)) and world.table.unfollowed == 250
    assert len(world.named("llm_request")) + world.table.abandoned == 300
    assert bool(world.table.abandoned) == (generation == 40)


def test_an_engine_that_has_exited_does_not_hide_a_later_ones_freeze():
    script = Script()
    script.core(r.EngineInfo(7, 0, "an earlier model"))
    script.core(r.EngineGone(7))
    script.streaming()
    script.core(r.Plan(1, 9, script.now, 1, 1, 1, 0, 0.5, None, (), ()))
    request = script.arrive()
    script.notes.pop()  # The core never reads it.
    script.now += 300 * MS
    script.api_ends(request, "client_disconnect")
    assert script.world().wait().one("vllm.queue").attributes == {
        "vllm.wait.reason": "running_step"
    }
