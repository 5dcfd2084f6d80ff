"""How the two sides' records become one trace."""

from typing import get_args

import pytest

from tests.unit.scenario import MS, START, Script, World
from vllm_tracing.daemon.journeys import table
from vllm_tracing.daemon.journeys.source import _OF_LOOP, _OF_REQUEST, _OF_SOURCE
from vllm_tracing.schema import records as r


def finished(core):
    return core.events[-1].attributes


def sides(script, side):
    return [note for note in script.notes if note[0] == side]


@pytest.fixture
def whole():
    script = Script()
    script.finish(script.streaming(tokens=3))
    return script


@pytest.mark.parametrize("order", [("api", "core"), ("core", "api")])
def test_either_socket_may_be_read_first(whole, order):
    world = World().hear([note for side in order for note in sides(whole, side)])
    request = world.one("llm_request").attributes
    parts = {k.removeprefix("vllm.time."): v for k, v in request.items() if "vllm.time." in k}
    assert parts == {"preprocess": 0.002, "prefill": 0.01, "decode": 0.02, "respond": 0.001}
    assert "vllm.partial" not in request
    assert not world.table.open


def test_each_record_has_one_handler_unless_it_is_for_another_part():
    """The join passes over a record that has none, so a mistyped parameter would be silent."""
    handled = [*table._HANDLERS, *_OF_SOURCE, *_OF_LOOP, *_OF_REQUEST]
    for_parts = [r.Flush, r.LiveSettings, r.Query, *get_args(r.EngineRecord)]
    assert sorted(map(repr, handled + for_parts)) == sorted(map(repr, get_args(r.Record)))


def test_a_stop_string_is_no_abort_and_its_surplus_tokens_do_not_count():
    script = Script()
    request = script.streaming(tokens=3)
    script.api_ends(request, "stop")
    script.step([request])
    script.core_ends(request, "core_abort")
    world = script.world()
    core, span = world.one("llm_core"), world.one("llm_request")
    assert (finished(core)["finish.status"], finished(core)["decode.done_tokens"]) == ("stopped", 3)
    assert core.end_ns > span.end_ns
    assert span.attributes["vllm.time.decode"] == 0.02


def test_end_records_alone_give_a_partial_trace_with_true_figures(whole):
    ends = [n for n in whole.notes if isinstance(n[1], r.CallEnd | r.ApiEnd | r.CoreEnd)]
    world = World().hear(ends).wait()
    assert world.one("llm_request").attributes["vllm.partial"]
    assert world.one("vllm.decode").end_ns - world.one("vllm.decode").start_ns == 20 * MS
    assert world.one("llm_core").attributes.get("vllm.stall.longest_gap") is None


def test_a_silent_core_is_awaited_and_then_no_phases_are_made_up(whole):
    world = World().hear(sides(whole, "api"))
    assert not world.spans
    assert [span.name for span in world.wait().spans] == ["llm_request", "llm_core"]
    assert "vllm.time.decode" not in world.one("llm_request").attributes


def test_a_request_given_up_behind_a_frozen_step_only_queued():
    script = Script()
    script.streaming()
    script.core(r.Plan(1, 9, script.now, 1, 1, 1, 0, 0.5, None, (), ()))
    request = script.arrive()
    script.notes.pop()  # The core never reads it.
    script.now += 300 * MS
    script.api_ends(request, "client_disconnect")
    world = script.world().wait()
    assert world.one("vllm.queue").attributes == {"vllm.wait.reason": "running_step"}
    assert world.one("llm_request").attributes["vllm.time.queue"] == 0.3


def test_a_core_that_reports_elsewhere_gets_no_second_span_here(whole):
    world = World().hear([("api", r.ApiInfo("model", remote_cores=True)), *sides(whole, "api")])
    assert [span.name for span in world.wait().spans] == ["llm_request"]


def test_a_core_alone_cannot_confirm_an_abort():
    script = Script()
    request = script.streaming(origin="elsewher")
    script.core_ends(request, "core_abort")
    core = World().hear(sides(script, "core")).one("llm_core")
    assert core.attributes["vllm.abort.unconfirmed"]
    assert core.parent_id == request.join_key[r.REQUEST_SPAN_ID]


def test_a_late_api_side_does_not_repeat_the_core(whole):
    world = World().hear(sides(whole, "core")).wait().hear(sides(whole, "api")).wait(120)
    assert len(world.named("llm_core")) == len(world.named("llm_request")) == 1


@pytest.mark.parametrize("stopped, outcome", [(False, "engine_error"), (True, "shutdown")])
def test_end_of_file_is_a_failure_unless_the_server_was_being_stopped(stopped, outcome):
    script = Script()
    script.streaming()
    if stopped:
        script.api(r.Stopping(script.now, leaving=False))
    world = script.world()
    for source in world.sources.values():
        world.table.source_gone(source, script.now + MS)
    request = world.wait().one("llm_request")
    assert request.attributes["vllm.outcome"] == outcome
    assert request.failed == world.one("llm_core").failed == (not stopped)


def test_the_clean_up_after_a_crash_is_no_shutdown():
    script = Script()
    request = script.streaming()
    world = script.world()
    world.table.source_gone(world.sources["core"], script.now)
    script.notes.clear()
    script.api(r.Stopping(script.now + MS, leaving=False))
    script.api_ends(request, "shutdown")
    assert world.hear(script.notes).wait().one("llm_request").failed


def test_a_request_that_its_processes_no_longer_hold_is_forgotten_and_counted():
    script = Script()
    script.streaming()
    empty = r.Snapshot(START + 5000 * MS, 0, [], complete=True)
    world = script.world().hear([("api", empty), ("core", empty)])
    assert world.table.open, "one snapshot may have raced with its end record"
    world.hear([("api", empty), ("core", empty)])
    assert not world.table.open and not world.sources["core"].core_requests
    assert world.table.abandoned == 1


def test_past_the_cap_requests_are_traced_from_their_end_records(monkeypatch):
    monkeypatch.setattr(table, "MAX_OPEN", 2)
    script = Script()
    requests = [script.arrive() for _ in range(5)]
    assert len(script.world().table.open) == 2
    script.step(prefill=dict.fromkeys(requests, 10))
    script.finish(*requests)
    partial = [s.attributes.get("vllm.partial") for s in script.world().wait().named("llm_request")]
    assert partial == [None, None, True, True, True]
