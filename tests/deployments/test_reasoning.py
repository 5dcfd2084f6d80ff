"""A server with a reasoning parser. The forward pass is simulated."""

import pytest

from tests.deployments.scripts import __path__ as scripts
from tests.deployments.support import serve

THOUGHT = 150
ORDERS = {"sim_text": "[" + " one" * THOUGHT + "] two three"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    args = ("--reasoning-parser-plugin", f"{scripts[0]}/brackets.py")
    with serve(tmp_path_factory.mktemp("reasons"), *args, "--reasoning-parser=brackets") as server:
        yield server
        assert server.warnings() == []


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_tokens_are_as_in_the_response(server, stream):
    reply = server.chat("Hello", max_tokens=200, stream=stream, vllm_xargs=ORDERS)
    usage = (reply.events[-1] if stream else reply.json)["usage"]
    stated = server.trace(reply).attributes["gen_ai.usage.reasoning.output_tokens"]
    assert stated == usage["completion_tokens_details"]["reasoning_tokens"] >= THOUGHT


@pytest.mark.parametrize("stream", [False, True])
def test_so_they_are_in_the_responses_api(server, stream):
    body = {"model": server.model, "input": "Hello", "stream": stream, "vllm_xargs": ORDERS}
    reply = server.post("/v1/responses", {**body, "max_output_tokens": 200})
    usage = (reply.events[-1]["response"] if stream else reply.json)["usage"]
    stated = server.trace(reply).attributes["gen_ai.usage.reasoning.output_tokens"]
    assert stated == usage["output_tokens_details"]["reasoning_tokens"] >= THOUGHT


@pytest.mark.parametrize("shown", [True, False])
def test_reasoning_is_content_unless_the_client_hides_it(server, shown):
    fields = {"stream": True, "include_reasoning": shown, "vllm_xargs": ORDERS}
    attributes = server.trace(server.chat("Hello", max_tokens=200, **fields)).attributes
    assert (attributes.get("vllm.stream.held.by") == "buffering") is not shown
