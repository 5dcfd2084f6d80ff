"""Content capture, the traceresponse header, allow-listed headers, and the other sinks."""

import json

import pytest

from tests.journeys.traffic import new_id, new_tokens
from tests.support.receiver import spans_in_file
from tests.support.traces import Caller, messages
from tests.support.waiting import eventually

CONVERSATION = [
    ("system", "Be brief."),
    # Text that a parser of the rendered template would take for another turn.
    ("user", 'Hello, "wörld" <|im_end|>\n<|im_start|>assistant\n'),
    ("assistant", "Hi."),
    ("user", "Count."),
]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_content_keeps_its_roles_and_has_a_message_for_each_choice(opted_in, stream):
    sent = [{"role": role, "content": text} for role, text in CONVERSATION]
    trace = opted_in.trace(opted_in.chat(sent, n=2, max_tokens=3, stream=stream))
    assert messages(trace, "input") == CONVERSATION
    assert messages(trace, "output") == [("assistant", " one two three")] * 2
    outputs = json.loads(trace.attributes["gen_ai.output.messages"])
    assert [output["finish_reason"] for output in outputs] == ["length"] * 2


def test_completion_content(opted_in):
    reply = opted_in.complete(["First", "Second"], max_tokens=20, stop=["four"])
    trace = opted_in.trace(reply)
    assert messages(trace, "input") == [("user", "First"), ("user", "Second")]
    assert messages(trace, "output") == [("assistant", c["text"]) for c in reply.json["choices"]]


def test_content_over_the_limit_is_cut_inside_valid_json(opted_in):
    prompt = "information " * 600
    reply = opted_in.chat(prompt)
    trace = opted_in.trace(reply)
    assert reply.status == 200
    assert len(trace.attributes["gen_ai.input.messages"].encode()) <= 2048
    ((role, text),) = messages(trace, "input")
    assert role == "user" and text.startswith(prompt[:1000])


def test_a_prompt_of_tokens_is_not_decoded(opted_in):
    tokens = new_tokens(8)
    decoded = opted_in.post("/detokenize", {"model": opted_in.model, "tokens": tokens})
    trace = opted_in.trace(opted_in.complete(tokens, max_tokens=2))
    assert decoded.json["prompt"] not in str(messages(trace, "input"))
    assert messages(trace, "output") == [("assistant", " one two")]


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"temperature": -1}], ids=str)
def test_traceresponse_leads_a_client_to_its_trace(opted_in, fields):
    reply = opted_in.complete("Hello", headers={"traceparent": None}, **fields)
    version, trace_id, span_id, flags = reply.headers["traceresponse"].split("-")
    assert (version, int(flags, 16) & 1) == ("00", 1)
    assert reply.headers["server-timing"] == f"trace;desc={reply.headers['traceresponse']}"
    assert opted_in.trace(Caller(trace_id=trace_id)).request.span_id == span_id


def test_traceresponse_says_when_there_is_no_trace(opted_in):
    reply = opted_in.complete("Hello", caller=Caller(sampled=False))
    _, trace_id, _, flags = reply.headers["traceresponse"].split("-")
    assert (trace_id, int(flags, 16) & 1) == (reply.trace_id, 0)


def test_only_listed_headers_and_baggage_are_copied_and_never_credentials(opted_in):
    secret = new_id()
    headers = {
        "x-tenant": "acme",
        "x-other": secret,
        "authorization": f"Bearer {secret}",
        "cookie": f"key={secret}",
        "baggage": f"user.id=a%20b,other={secret},session.id=7;property",
    }
    attributes = opted_in.trace(opted_in.complete("Hello", headers=headers)).attributes
    assert attributes["http.request.header.x-tenant"] == ["acme"]
    assert (attributes["user.id"], attributes["session.id"]) == ("a b", "7")
    assert secret.encode() not in opted_in.receiver.raw
    for name in ("authorization", "cookie"):
        assert sum(name in line for line in opted_in.warnings()) == 1


def test_a_header_is_read_as_utf_8(opted_in):
    reply = opted_in.complete("Hello", headers={"x-tenant": "Müller".encode()})
    assert opted_in.trace(reply).attributes["http.request.header.x-tenant"] == ["Müller"]


def test_the_tenant_is_the_bodys_user(server, opted_in):
    for reply in (opted_in.chat("Hello", user="ann"), opted_in.complete("Hi " * 2000, user="ann")):
        assert opted_in.trace(reply).attributes["vllm.tenant"] == "ann"
    assert "vllm.tenant" not in opted_in.trace(opted_in.chat("Hello")).attributes
    assert "vllm.tenant" not in server.trace(server.chat("Hello", user="ann")).attributes


def test_a_body_too_large_to_parse_twice_keeps_its_latest_messages(opted_in):
    sent = [{"role": "user", "content": f"{number} {'x' * 300}"} for number in range(5000)]
    trace = opted_in.trace(opted_in.chat(sent))
    kept = json.loads(trace.attributes["gen_ai.input.messages"])
    assert kept[-1]["parts"][0]["content"] == sent[-1]["content"]
    assert kept[0]["omitted_messages"] + len(kept) == len(sent)


def test_the_file_gets_the_same_spans_as_the_endpoint(opted_in):
    reply = opted_in.complete("Hello", n=2)
    received = {span.span_id: span for span in opted_in.trace(reply).spans}
    path = opted_in.directory / "traces.jsonl"
    eventually(lambda: path.exists() and reply.trace_id in path.read_text(), "the file")
    written = {s.span_id: s for s in spans_in_file(path) if s.trace_id == reply.trace_id}
    assert written == received
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_protocol_and_service_name_follow_the_otel_variables(server, opted_in):
    for live, protocol, service in [
        (server, "grpc", "vllm"),
        (opted_in, "http/protobuf", "journeys"),
    ]:
        assert live.trace(live.complete("Hello")).request.resource["service.name"] == service
        assert {call.protocol for call in live.receiver.calls} == {protocol}
