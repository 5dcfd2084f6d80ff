"""A request with no API side, and the link between the halves of a split one."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.unit.scenario import MS, Script, World
from vllm_tracing.probe.extractors.shape import of_engine_request
from vllm_tracing.schema import records as r


def core_alone(script):
    """Its notes as they would be behind the Rust frontend."""
    handoffs = {n.join_key: n for _, n in script.notes if isinstance(n, r.Handoff)}
    return [
        (side, replace(n, stand_in=handoffs[n.join_key]) if isinstance(n, r.Queued) else n)
        for side, n in script.notes
        if side == "core"
    ]


def test_time_in_the_frontend_is_no_wait_for_the_steps_that_ran_meanwhile():
    script = Script()
    running = script.streaming(tokens=30, http=False)
    late = script.arrive(http=False, arrival=script.now - 200 * MS)
    script.step([running], prefill={late: 10})
    script.finish(running, late)
    times = World().hear(core_alone(script)).request_of(late).attributes
    assert times["vllm.core_only"] and times["gen_ai.usage.output_tokens"] == 1
    parts = [times[f"vllm.time.{part}"] for part in ("preprocess", "queue", "prefill")]
    assert parts == pytest.approx([0.19, 0.01, 0.01])


@pytest.mark.parametrize(("tokens", "outcome"), [(0, "abort"), (3, None)])
def test_an_abort_after_a_token_may_have_been_a_stop_string(tokens, outcome):
    script = Script()
    request = script.streaming(tokens, http=False) if tokens else script.arrive(http=False)
    script.core_ends(request, "core_abort")
    world = World().hear(core_alone(script)).wait()
    span = world.one("llm_request")
    assert span.attributes.get("vllm.outcome") == outcome
    # The response may count fewer than the engine generated.
    for name in ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"):
        assert span.attributes[name] == tokens
        assert span.for_back_ends().attributes[name] == (outcome and tokens)


def test_the_death_of_the_core_fails_its_requests():
    script = Script()
    script.streaming(http=False)
    world = World().hear(core_alone(script))
    world.table.source_gone(world.sources["core"], script.now)
    assert world.wait().one("llm_request").attributes["error.type"] == "process_died"


def test_an_api_side_whose_join_key_is_lost_has_the_only_llm_request():
    script = Script()
    script.finish(script.streaming(http=False))
    world = World().hear([("api", r.ApiInfo("model", remote_cores=True)), *core_alone(script)])
    assert not world.wait().named("llm_request") and world.one("llm_core").parent_id == ""


def split_of(request_id, **params):
    sampling = SimpleNamespace(extra_args={"kv_transfer_params": params})
    shape = of_engine_request(SimpleNamespace(sampling_params=sampling), request_id) or {}
    return shape.get("split_role"), shape.get("split_id")


def test_both_halves_get_the_same_link_and_it_holds_no_id():
    role, link = split_of("0_cmpl-secret-1a", do_remote_decode=True, remote_request_id="last turn")
    assert role == "prefill" and len(link) == 16 and "secret" not in link
    decode = split_of("other", do_remote_prefill=True, remote_request_id="2_cmpl-secret-1a")
    assert decode == ("decode", link)
    _, named = split_of("a", do_remote_decode=True, transfer_id="t")
    assert split_of("b", do_remote_prefill=True, transfer_id="t") == ("decode", named)
    assert named != link


def test_a_clients_odd_transfer_parameters_give_no_link():
    assert split_of("a", do_remote_prefill=True, remote_request_id=["x"]) == ("decode", None)
    assert split_of("a", remote_request_id="x") == (None, None)
    assert split_of("a", do_remote_prefill=True, remote_request_id="\ud800")[1]
