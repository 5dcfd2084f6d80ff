"""The parameters that change a request's cost, and its ending as the client got it."""

import pytest

from tests.journeys.staging import KEYS, LIMITS_ITS_QUEUE, MAX_QUEUED, TOOLS, vllm_mentions
from tests.journeys.traffic import new_id, reasons, wait_for_fresh_metrics

# The oldest releases do not say which parameter they refused, so such a refusal has no kind.
INVALID = "invalid_parameter" if vllm_mentions("VLLMValidationError", "exceptions.py") else None
HAS_SESSIONS = vllm_mentions("session_id", "v1/engine/__init__.py")
RETRIES_TRANSCRIPTIONS = vllm_mentions("fallback", "entrypoints/speech_to_text/base/serving.py")
MESSAGES = [{"role": "user", "content": "Hello"}]
# For each route, a body and the word in which that API says that the output was cut short.
STREAMING_ROUTES = {
    "/v1/completions": ({"prompt": "Hello", "max_tokens": 20}, "length"),
    "/v1/chat/completions": ({"messages": MESSAGES, "max_tokens": 20}, "length"),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 20}, "max_tokens"),
    "/v1/responses": ({"input": "Hello", "max_output_tokens": 20}, "incomplete"),
}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def shape_of(trace):
    wanted = ("vllm.request.", "gen_ai.request.stream", "gen_ai.output.type")
    return {name: value for name, value in trace.attributes.items() if name.startswith(wanted)}


def offered(server, routes):
    """Releases add routes, so tests take those of these that the server lists."""
    return sorted(server.get("/openapi.json").json["paths"].keys() & routes)


def check_finish_reason_and_first_chunk(server, route, body, reason, stream):
    reply = server.post(route, {"model": server.model, "stream": stream, **body})
    attributes = server.trace(reply).attributes
    assert f'"{reason}"' in reply.text, route
    assert attributes["vllm.response.finish_reasons"] == [reason], route
    assert attributes.get("gen_ai.request.stream", False) is stream, route
    if stream:  # Some APIs send events before the engine has a token. They are no content.
        first_chunk = attributes["gen_ai.response.time_to_first_chunk"]
        assert attributes["gen_ai.latency.time_to_first_token"] <= first_chunk, route
    else:
        assert "gen_ai.response.time_to_first_chunk" not in attributes, route


def test_an_ordinary_request_has_no_shape(gateway):
    trace = gateway.trace(gateway.chat("Hello"))
    assert shape_of(trace) == {}
    assert not [
        name for name in trace.attributes if name.startswith(("vllm.stream", "vllm.refusal"))
    ]


def test_parameters_that_cost_are_named_and_their_content_is_not(gateway):
    secret = f"field{new_id()}"
    schema = {"type": "object", "properties": {secret: {"type": "boolean"}}}
    fields = {"priority": 3, "logprobs": True, "top_logprobs": 2, "stream": True}
    reply = gateway.chat("Hello", response_format=json_schema(schema), **fields)
    assert shape_of(gateway.trace(reply)) == {
        "gen_ai.request.stream": True,
        "gen_ai.output.type": "json",
        "vllm.request.priority": 3,
        "vllm.request.logprobs": 2,
        "vllm.request.structured_output": "json",
    }
    assert secret.encode() not in gateway.receiver.raw


def test_sampling_parameters_and_the_answering_model_have_the_conventions_names(gateway):
    sent = {"seed": 0, "top_k": 5, "frequency_penalty": -0.5, "presence_penalty": 1}
    reply = gateway.chat("Hello", n=2, temperature=1, repetition_penalty=1.25, **sent)
    attributes = gateway.trace(reply).attributes
    assert {name: attributes[f"gen_ai.request.{name}"] for name in sent} == sent
    assert attributes["vllm.request.repetition_penalty"] == 1.25
    assert attributes["gen_ai.response.model"] == reply.json["model"]
    plain = gateway.trace(gateway.chat("Hello")).attributes
    assert [name for name in sent if f"gen_ai.request.{name}" in plain] == []


def test_vllms_session_is_the_conversation(gateway):
    def conversation(prompt="Hello", **fields):
        return gateway.trace(gateway.chat(prompt, **fields)).attributes.get(
            "gen_ai.conversation.id"
        )

    assert conversation() is None
    if HAS_SESSIONS:
        assert conversation(session_id="s" * 1000) == "s" * 256
        assert conversation(headers={"x-session-id": "by-header"}) == "by-header"
        assert conversation("Too long " * 5000, session_id="refused") == "refused"


def test_a_transcription_has_the_usage_of_the_attempts_that_were_kept(gateway):
    loop = " la" * 60
    # A clip keeps its last attempt. A piece of long audio that fails in all keeps its first.
    cases = [([loop], 5, 1.0), ([loop, loop], 10, 0.0)] if RETRIES_TRANSCRIPTIONS else []
    for texts, retries, temperature in cases:
        reply = gateway.post("/staged/transcribe", {"texts": texts})
        trace = gateway.trace(reply)
        assert list(trace.usage) == reply.json["usage"]
        assert trace.attributes["vllm.response.retries"] == retries
        assert len(trace.cores) == len(texts) + retries
        assert trace.attributes["gen_ai.request.temperature"] == temperature
        assert len(trace.attributes["gen_ai.response.finish_reasons"]) == len(texts)
    assert "vllm.response.retries" not in gateway.trace(gateway.chat("Hello")).attributes


def test_a_named_tool_is_counted_and_not_named(gateway):
    choice = {"type": "function", "function": {"name": "get_time"}}
    reply = gateway.chat("Hello", tools=TOOLS, tool_choice=choice, max_tokens=40)
    attributes = gateway.trace(reply).attributes
    assert (attributes["vllm.request.tools"], attributes["vllm.request.tool_choice"]) == (
        2,
        "named",
    )
    assert attributes["vllm.response.finish_reasons"] == reasons(reply)
    assert b"get_time" not in gateway.receiver.raw


@pytest.mark.parametrize("stream", [False, True])
def test_each_api_gives_its_own_finish_reason_and_first_chunk(gateway, stream):
    routes = offered(gateway, STREAMING_ROUTES)
    if "/v1/messages" not in routes:
        # Releases that old call a cut answer completed, and break off a stream with a new `openai`.
        routes.remove("/v1/responses")
    assert "/v1/chat/completions" in routes
    for route in routes:
        check_finish_reason_and_first_chunk(gateway, route, *STREAMING_ROUTES[route], stream)


def test_streamed_choices_keep_their_order(server):
    """Not on the gateway: under the priority policy, `n` > 1 crashes vLLM 0.10.2's own heap."""
    prompts, stop = ["Hello", "Hello"], ["zzz"]
    reply = server.complete(prompts, n=2, stream=True, stop=stop)
    ends = {c["index"]: c["finish_reason"] for event in reply.events for c in event["choices"]}
    got = server.trace(reply).attributes["vllm.response.finish_reasons"]
    assert got == [ends[index] for index in range(4)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"messages": "word " * 5000}, "too_long"),
        ({"response_format": json_schema({"type": "nonsense"})}, "structured_output"),
        ({"model": "another"}, "unknown_model"),
        ({"temperature": -1}, INVALID),
        ({"temperature": "an image grammar"}, INVALID),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_refusal_has_its_kind_and_parameter(gateway, fields, kind, stream):
    reply = gateway.chat(**{"messages": "Hello", "stream": stream, **fields})
    error = (reply.events[0] if reply.status == 200 else reply.json)["error"]
    attributes = gateway.trace(reply).attributes
    assert attributes["vllm.outcome"] == "validation_error"
    assert attributes.get("vllm.refusal.kind") == kind, error
    named = error["param"] and error["param"].removeprefix("body.").split(".")[0]
    assert attributes.get("vllm.refusal.parameter") == named


def test_a_body_that_is_not_json_is_malformed(gateway):
    trace = gateway.trace(gateway.post("/v1/chat/completions", b'{"messages": ['))
    assert trace.attributes["vllm.refusal.kind"] == "malformed_body"


def test_every_inference_route_has_a_span_when_it_refuses(gateway):
    for route in offered(gateway, {*STREAMING_ROUTES, "/v1/decisions", "/v1/systemone"}):
        attributes = gateway.trace(gateway.post(route, b"{")).attributes
        assert (attributes["http.route"], attributes["vllm.outcome"]) == (route, "validation_error")


def test_the_tenant_is_the_keys_position_and_a_wrong_key_is_unauthorized(gateway):
    for key, tenant in [*zip(KEYS, ("key-1", "key-2"), strict=True), ("wrong-key", None)]:
        reply = gateway.chat("Hello", headers={"authorization": f"Bearer {key}"})
        trace = gateway.trace(reply)
        assert trace.attributes.get("vllm.tenant") == tenant
        outcome = trace.attributes["vllm.outcome"]
        assert (reply.status, outcome) == ((200, "success") if tenant else (401, "unauthorized"))
        assert not trace.request.failed
        wait_for_fresh_metrics(gateway)
        assert key.encode() not in gateway.receiver.raw


@pytest.mark.parametrize("stream", [False, True])
def test_a_shed_request_is_overloaded_and_no_error(gateway, stream):
    choices = MAX_QUEUED if LIMITS_ITS_QUEUE else 1
    full = gateway.complete("Hello", n=choices, max_tokens=4000, stream=True, wait=False)
    full.next_event()
    shed = gateway.chat("Hello", stream=stream)
    half = gateway.chat("Hello", max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    full.hang_up()
    trace = gateway.trace(shed)
    assert gateway.trace(half).attributes["vllm.split.role"] == "prefill"
    assert half.status == shed.status and "vllm.split.role" not in trace.attributes
    if not LIMITS_ITS_QUEUE:  # Older releases queue without a limit.
        assert trace.attributes["vllm.outcome"] == "success"
        return
    assert shed.status == trace.attributes["http.response.status_code"] == 503
    assert trace.attributes["vllm.outcome"] == "overloaded"
    assert trace.attributes["vllm.refusal.kind"] == "queued_requests"
    assert not trace.request.failed
