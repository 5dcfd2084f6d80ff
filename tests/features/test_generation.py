"""LoRA, speculative decoding, structured output and beam search."""

import json

import pytest

from tests.causes.stage import ADAPTERS, has_option
from tests.features.conftest import DRAFT_METRICS
from tests.support.traces import causes, events, finish
from vllm_tracing import simulator
from vllm_tracing.schema import names

DRAFTED, ACCEPTED = "vllm.spec_decode.drafted_tokens", "vllm.spec_decode.accepted_tokens"


def test_the_log_and_the_trace_say_that_the_device_is_simulated(server):
    assert simulator.NOTICE in server.log
    assert server.trace(server.complete("Hi")).request.resource[names.SIMULATED_RESOURCE] == "true"


def test_an_adapter_is_named(server):
    reply = server.chat("Hello", model=ADAPTERS[0])
    trace = server.trace(reply)
    assert trace.attributes["vllm.lora.name"] == ADAPTERS[0]
    assert trace.attributes["gen_ai.request.model"] == reply.json["model"] == ADAPTERS[0]
    assert trace.usage == reply.usage
    assert "vllm.lora.name" not in server.trace(server.chat("Hello")).attributes


def test_an_unknown_adapters_name_is_not_exported(server):
    reply = server.chat("Hello", model="no-such-adapter")
    assert server.trace(reply).attributes["http.response.status_code"] == reply.status == 404
    assert b"no-such-adapter" not in server.receiver.raw


def drafts_on_the_device(server, request_id, rounds):
    """Async scheduling may run one more round, whose result vLLM throws away."""
    steps = server.device_steps()
    pairs = [pair for s in steps for name, pair in s["drafts"].items() if request_id in name]
    return tuple(map(sum, zip(*pairs[:rounds], strict=True)))


def test_drafted_and_accepted_tokens(server):
    """Verification yields 1, 2, 3 and 4 tokens in turn, so 41 tokens end on a whole round."""
    reply = server.complete("Count", max_tokens=41)
    assert reply.json["choices"][0]["text"] == simulator.SCRIPT * 4 + " one"
    trace = server.trace(reply)
    assert trace.usage == reply.usage
    assert finish(trace.core)["decode.done_tokens"] == 41
    assert len(events(trace.core, "journey.FIRST_TOKEN")) == 1
    assert trace.phase_names() == ["queue", "prefill", "decode"]

    drafted, accepted = drafts_on_the_device(server, reply.json["id"], rounds=16)
    assert drafted > accepted == 41 - 1 - 16
    # The first rounds have no drafts, so only vLLM's own count can give the drafted tokens.
    expected = drafted if has_option(DRAFT_METRICS) else None, accepted
    assert (trace.core.attributes.get(DRAFTED), trace.core.attributes.get(ACCEPTED)) == expected


def test_a_stop_string_among_accepted_drafts(server):
    reply = server.complete("Count", max_tokens=40, stop=["six"])
    trace = server.trace(reply)
    assert reply.json["choices"][0]["text"] == " one two three four five "
    assert trace.usage == reply.usage
    assert finish(trace.core)["finish.status"] == "stopped"


def test_a_neighbours_drafts_are_not_taken_for_prefill(server):
    neighbour = server.complete("Count", max_tokens=2000, stream=True, wait=False)
    neighbour.next_event()
    reply = server.complete("Count too", max_tokens=60)
    neighbour.hang_up()
    request = server.trace(reply).request
    assert "vllm.culprit.request_id" not in request.attributes
    assert "others_prefill" not in causes(request)


def test_structured_output(server):
    fields = {"marker_field": {"type": "string"}, "count": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    server.chat("The first grammar builds the compiler", response_format={"type": "json_object"})
    slow = {"sim_grammar_seconds": 0.5}
    reply = server.chat("Hello", max_tokens=80, response_format=wanted, vllm_xargs=slow)
    assert json.loads(reply.json["choices"][0]["message"]["content"]).keys() == fields.keys()
    trace = server.trace(reply)
    assert trace.usage == reply.usage
    assert trace.attributes["gen_ai.response.finish_reasons"] == ["stop"]
    assert trace.phases()[0].attributes["vllm.wait.reason"] == "grammar"
    assert b"marker_field" not in server.receiver.raw


@pytest.mark.parametrize(("width", "tokens"), [(2, 4), (4, 40)], ids=["few_cores", "capped"])
def test_beam_search(server, width, tokens):
    reply = server.complete("Hello there", use_beam_search=True, n=width, max_tokens=tokens)
    assert len(reply.json["choices"]) == width
    trace = server.trace(reply)
    assert trace.usage == reply.usage
    assert trace.attributes["vllm.outcome"] == "success"

    ran = {name for step in server.device_steps() for name in step["requests"]}
    cores = sum(reply.json["id"] in name for name in ran)
    assert cores == 1 + width * (tokens - 1)
    assert len(trace.cores) == min(cores, 128)
    assert trace.attributes.get("vllm.cores.omitted", 0) == cores - len(trace.cores)


@pytest.mark.parametrize(
    ("tokens", "name"), [(1, "short"), (4, "x" * 300)], ids=["step", "long_id"]
)
def test_a_beams_settings_are_not_given_as_the_clients(server, tokens, name):
    reply = server.complete("Hi", use_beam_search=True, n=2, max_tokens=tokens, request_id=name)
    trace = server.trace(reply)
    assert trace.usage == reply.usage
    assert not {"gen_ai.request.n", "gen_ai.request.max_tokens"} & trace.attributes.keys()
