"""What we make of a stream's chunks, most of which we never look at. The clock is staged."""

import json
import tracemalloc

import pytest

from vllm_tracing.probe import context
from vllm_tracing.probe.content.capture import HttpCapture
from vllm_tracing.probe.hooks import wire
from vllm_tracing.probe.hooks.calls import Call
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.schema.records import CallStart

KEEP_ALIVE, DONE = b": keep-alive\n\n", b"data: [DONE]\n\n"


def event(document, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(document, separators=(',', ':'))}\n\n".encode()


def token(text="a", index=0, reason=None):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": reason}
    return event({"id": 'x[{"index":7', "choices": [choice]})


class Stream:
    def __init__(self, monkeypatch, route="/v1/chat/completions", engine_requests=1):
        self.now, self.sent = 100.0, []
        monkeypatch.setattr(wire, "monotonic", lambda: self.now)
        self.call = Call(CallStart("k" * 57, None, 0, route), {}, TenantSource())
        self.call.wire = wire.Wire(self.call, None, self.sent.append, traceresponse=False)
        for _ in range(engine_requests):
            self.hand_off()
        headers = [(b"content-type", b"text/event-stream")]
        self.call.wire.send({"type": "http.response.start", "status": 200, "headers": headers})

    def hand_off(self):
        self.call.hand_off(context.Policy(), "id")

    def send(self, *chunks, after=1 / 64):
        for chunk in chunks:
            self.now += after
            self.call.wire.send(message := {"type": "http.response.body", "body": chunk})
            assert self.sent[-1] is message

    def finish(self):
        self.send(DONE, b"")
        return self.call.wire.finish(), self.call.wire.answer


def test_a_long_stream_has_its_first_content_longest_gap_and_reason(monkeypatch):
    stream = Stream(monkeypatch)
    stream.send(token(""), token(), after=1)
    stream.send(*[token()] * 64)
    stream.send(token(), after=2)
    stream.send(*[token()] * 64, token(reason="tool_calls"), event({"choices": [], "usage": {}}))
    times, answer = stream.finish()
    assert (times.first_content, times.gap_start, times.gap_end) == (102e9, 103e9, 105e9)
    assert (answer.finish_reasons(), answer.error_code) == (["tool_calls"], None)


def test_keep_alives_end_no_gap(monkeypatch):
    stream = Stream(monkeypatch)
    for silence in (3, 5):
        stream.send(*[token()] * 20)
        stream.send(*[KEEP_ALIVE] * (silence - 1), token(), after=1)
    times, _ = stream.finish()
    assert times.gap_end - times.gap_start == 5e9


def test_keep_alives_hide_no_gap_after_a_long_one_that_had_none(monkeypatch):
    """vLLM sends none while its loop is blocked, or while the client does not read."""
    stream = Stream(monkeypatch)
    stream.send(token(), token(), after=2)
    stream.send(*[KEEP_ALIVE] * 9, token(), after=1)
    times, _ = stream.finish()
    assert times.gap_end - times.gap_start == 10e9


@pytest.mark.parametrize("at_once", [2, 1, 0], ids=["together", "one is late", "none is seen"])
def test_a_choice_that_ends_long_before_another_keeps_its_reason(monkeypatch, at_once):
    stream = Stream(monkeypatch, engine_requests=at_once)
    stream.send(*[token(index=1)] * 20, token(index=1, reason="stop"))
    if at_once == 1:
        stream.hand_off()
    stream.send(*[token()] * 20, token(reason="length"))
    assert stream.finish()[1].finish_reasons() == ["length", "stop"]


def test_an_error_after_many_tokens_is_seen(monkeypatch):
    stream = Stream(monkeypatch)
    stream.send(*[token()] * 20, event(error := {"error": {"message": "no", "code": 400}}))
    _, answer = stream.finish()
    assert (answer.error_code, answer.error, answer.finish_reasons()) == (400, error, None)


@pytest.mark.parametrize(
    ("route", "content", "closing", "reason"),
    [
        (
            "/v1/messages",
            event({"delta": {"text": "a"}}, "content_block_delta"),
            [
                event({"delta": {"stop_reason": "end_turn"}}, "message_delta"),
                event({"type": "message_stop"}, "message_stop"),
            ],
            "end_turn",
        ),
        (
            "/v1/responses",
            event({"delta": "a"}, "response.output_text.delta"),
            [
                event(
                    {
                        "output": [{"status": "completed"}],
                        "status": "incomplete",
                        "usage": {"input_tokens_details": {}},
                    },
                    "response.completed",
                )
            ],
            "incomplete",
        ),
        (
            "/cohere/v2/chat",
            event({"type": "content-delta"}),
            [event({"delta": {"finish_reason": "COMPLETE"}, "type": "message-end"})],
            "COMPLETE",
        ),
    ],
)
def test_each_api_has_its_reason(monkeypatch, route, content, closing, reason):
    stream = Stream(monkeypatch, route)
    stream.send(*[content] * 20, *closing)
    times, answer = stream.finish()
    assert (times.first_content, answer.finish_reasons()) == ((100 + 1 / 64) * 1e9, [reason])


def test_vectors_are_not_held_for_content_capture():
    call = Call(CallStart("k" * 57, None, 0, "/v1/embeddings"), {}, TenantSource())
    watched = wire.Wire(call, None, len, traceresponse=False)
    watched.capture = HttpCapture(16 << 10)
    watched.capture.request_document({"input": "a"})
    headers = [(b"content-type", b"application/json")]
    watched.send({"type": "http.response.start", "status": 200, "headers": headers})
    tracemalloc.start()
    try:
        for start in (b'{"object":"list","data":[{"embedding":[', *[b""] * 100):
            watched.send({"type": "http.response.body", "body": start + b"0.25," * 2000})
        assert tracemalloc.get_traced_memory()[0] < 4096
    finally:
        tracemalloc.stop()
    assert watched.capture.result()[1] is None
