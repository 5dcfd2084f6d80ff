import json
import tracemalloc

import pytest

from tests.content.support import CHAT, LIMIT, answer, as_bytes, call, delta, exchange, sse, text
from vllm_tracing.probe.content import stream
from vllm_tracing.probe.content.capture import HttpCapture
from vllm_tracing.schema.messages import output_messages

WEATHER = call("c1", "weather", {"city": "Oslo"})
FULL = answer("tool_call", text("Hm.", "reasoning"), "Snø ☃", WEATHER)
ARGUMENTS = '{"city": "Oslo"}'
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
ERROR = {"error": {"message": "it echoes the prompt", "code": 400}}

WHOLE = {
    "chat": {
        "object": "chat.completion",
        "choices": [
            {
                "message": {"role": "assistant", "content": "Snø ☃", "reasoning_content": "Hm."}
                | {"tool_calls": [{"id": "c1", "function": FUNCTION}]},
                "finish_reason": "tool_calls",
            }
        ],
    },
    "responses": {
        "created_at": 1,
        "instructions": "long " * 2000,
        "object": "response",
        "output": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Snø ☃"}]},
            {"type": "function_call", "call_id": "c1", **FUNCTION},
        ],
        "status": "completed",
    },
    "anthropic": {
        "type": "message",
        "content": [
            {"type": "thinking", "thinking": "Hm."},
            {"type": "text", "text": "Snø ☃"},
            {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
        ],
        "stop_reason": "tool_use",
    },
}
# In each, the last event holds the finish reason.
STREAMS = {
    "chat": [
        delta(role="assistant", content=""),
        delta(reasoning="Hm."),
        delta(content="Snø"),
        delta(content=" ☃"),
        delta(tool_calls=[{"index": 0, "id": "c1", "function": {"name": "weather"}}]),
        delta(tool_calls=[{"index": 0, "function": {"arguments": ARGUMENTS[:5]}}]),
        delta(tool_calls=[{"index": 0, "function": {"arguments": ARGUMENTS[5:]}}]),
        delta(finish="tool_calls"),
    ],
    "responses": [
        {"type": "response.created", "response": {"status": "in_progress"}},
        {"type": "response.reasoning_text.delta", "output_index": 0, "delta": "Hm."},
        {"type": "response.output_text.delta", "output_index": 1, "delta": "Snø ☃"},
        {"type": "response.output_text.done", "output_index": 1, "text": "Snø ☃"},
        {"type": "response.output_item.added", "output_index": 2}
        | {"item": {"type": "function_call", "call_id": "c1", "name": "weather"}},
        {"type": "response.function_call_arguments.delta", "output_index": 2, "delta": ARGUMENTS},
        {"type": "response.completed", "response": WHOLE["responses"]},
    ],
    "anthropic": [
        {"type": "message_start", "message": {"content": []}},
        {"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm."}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 1, "delta": {"text": "Snø ☃"}},
        {"type": "content_block_start", "index": 2}
        | {"content_block": {"type": "tool_use", "id": "c1", "name": "weather", "input": {}}},
        {"type": "content_block_delta", "index": 2, "delta": {"partial_json": ARGUMENTS}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
    ],
}


@pytest.mark.parametrize("chunk", [1, 13, 1 << 20])
@pytest.mark.parametrize("api", WHOLE)
def test_every_api_gives_the_same_message_whole_or_streamed(api, chunk):
    assert exchange(CHAT, WHOLE[api], chunk=chunk)[1] == [FULL]
    for end in (b"\n\n", b"\r\n\r\n"):
        body = b": keep-alive" + end + sse(*STREAMS[api], end=end) + b"data: [DONE]" + end
        assert exchange(CHAT, body, chunk=chunk)[1] == [FULL]


@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_that_is_cut_off_or_fails_keeps_its_text_and_says_so(api):
    *events, last = STREAMS[api]
    assert exchange(CHAT, sse(*events) + sse(last)[:-9])[1] == [FULL | {"finish_reason": "abort"}]
    assert exchange(CHAT, sse(*events, ERROR))[1] == [FULL | {"finish_reason": "error"}]


def test_one_message_for_each_choice_in_their_order():
    def chunk(index, text, finish=None):
        return {"choices": [{"index": index, "text": text, "finish_reason": finish}]}

    events = [chunk(1, "b"), chunk(0, "a"), chunk(2, "", "stop"), chunk(1, "b", "length")]
    expected = [answer("abort", "a"), answer("length", "bb"), answer("stop")]
    # The prompt is token ids, which is no reason to lose the output.
    assert exchange({"prompt": [1]}, sse(*events, {"choices": []})) == [None, expected]
    offline = output_messages([("a", None), ("bb", "length"), ("", "stop")], LIMIT)
    assert json.loads(offline) == expected


@pytest.mark.parametrize(
    "response",
    [
        ERROR,
        {"object": "error", "message": "too long"},
        {"type": "error", "error": {"message": "too long"}},
        sse(delta(role="assistant", content=""), ERROR),
        {"created_at": 1, "object": "response", "status": "queued", "output": []},
        b"Internal Server Error",
        b"",
    ],
)
def test_errors_give_the_input_but_no_output(response):
    captured_input, output = exchange(CHAT, response)
    assert captured_input and output is None


def test_the_response_to_an_unknown_request_is_not_read():
    assert exchange(b"--multipart", sse(delta(content="a transcript"))) == [None, None]


def bytes_held(request, chunks):
    capture = HttpCapture(LIMIT)
    tracemalloc.start()
    try:
        capture.request_chunk(as_bytes(request))
        for chunk in chunks:
            capture.stream_chunk(chunk)
        del chunk
        return tracemalloc.get_traced_memory()[0], capture.result()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("choices", [1, 64])
def test_a_long_stream_holds_about_the_limit_and_no_longer_the_request(choices):
    image = {"type": "image_url", "image_url": {"url": "x" * 1_000_000}}
    request = {"messages": [{"role": "user", "content": [image]}]}
    chunks = (sse(delta(step % choices, content="word " * 100)) for step in range(4000))
    held, output = bytes_held(request, chunks)
    assert held < 3 * LIMIT + 500 * choices
    assert len(json.loads(output)) == choices and len(output) > 0.9 * LIMIT


def test_an_endless_line_is_skipped_and_the_stream_goes_on():
    endless = [b"data: ", *[b"x" * 65536] * 64]
    assert bytes_held(CHAT, endless)[0] < stream.MAX_UNFINISHED_LINE
    _, output = bytes_held(CHAT, [*endless, b"\n\n", sse(delta(content="a", finish="stop"))])
    assert json.loads(output) == [answer("stop", "a")]
