"""What the client saw, and why, when the engine was not the cause. The forward pass is simulated.

The clients share overloaded cores with the server, so times are compared loosely here.
`benchmarks/accuracy_api.py` holds them to 20 ms.
"""

import threading
import time

import pytest

from tests.journeys.scripts.middleware import PAUSE
from tests.journeys.staging import (
    HAS_RENDERER,
    TimedStream,
    huge_chat,
    other_traffic,
    stream_tool_call,
)
from tests.journeys.traffic import new_id
from tests.support.traces import Caller, seconds
from tests.support.waiting import eventually
from vllm_tracing.schema import names


def about(seconds):
    return pytest.approx(seconds, abs=0.1, rel=0.25)


def parts_of(trace):
    found = {
        part: trace.attributes.get(f"vllm.preprocess.{part}") for part in names.PREPROCESS_PARTS
    }
    return {part: time for part, time in found.items() if time is not None}


def test_a_huge_body_stalls_other_streams_and_is_named(gateway):
    # Releases with no warm-up compile the chat template on the loop, for the first chat.
    gateway.trace(gateway.chat("Hello", stream=True))
    body = huge_chat(gateway, 60_000)
    with other_traffic(gateway) as streams:
        huge = gateway.post("/v1/chat/completions", body, headers={"x-request-id": new_id()})
    blocker = gateway.trace(huge).attributes
    assert blocker["http.request.body.size"] == len(body)
    assert blocker["vllm.preprocess.read"] > 0.05
    for stream in streams:
        trace = gateway.trace(stream.reply)
        victim = trace.attributes
        assert huge.trace_id in {link.trace_id for link in trace.request.links}
        assert blocker["gen_ai.request.id"] in victim["vllm.cause.text"]
        assert victim["vllm.stream.longest_gap"] == about(stream.longest_gap)
        assert victim["vllm.stream.held.by"] == "api_busy"
        assert victim["vllm.api.blocked.by"] == "request"
        assert victim["vllm.api.blocked.route"] == "/v1/chat/completions"
        assert "vllm.api.blocking.time" not in victim
        assert blocker["vllm.api.blocking.time"] > stream.longest_gap / 2


def test_a_route_that_runs_no_model_is_named_by_its_route(gateway):
    body = huge_chat(gateway, 40_000)
    with other_traffic(gateway, streams=1) as (stream,):
        tokenize = gateway.post("/tokenize", body)
    victim = gateway.trace(stream.reply)
    assert victim.attributes["vllm.api.blocked.route"] == "/tokenize"
    assert "POST /tokenize" in victim.attributes["vllm.cause.text"]
    assert tokenize.trace_id not in {link.trace_id for link in victim.request.links}


@pytest.mark.parametrize(("fault", "by"), [("gc", "gc"), ("sleep", "unknown")])
def test_a_block_that_no_request_caused_names_none(gateway, fault, by):
    with other_traffic(gateway) as streams:
        blocked_for = gateway.get(f"/staged/{fault}").json["seconds"]
    for stream in streams:
        victim = gateway.trace(stream.reply).attributes
        assert victim["vllm.stream.longest_gap"] == about(stream.longest_gap)
        assert victim["vllm.api.blocked.time"] > blocked_for - 0.05
        assert (victim["vllm.stream.held.by"], victim["vllm.api.blocked.by"]) == ("api_busy", by)
        assert by == "gc" or "--api-server-count" not in victim.get("vllm.cause.advice", "")
        assert "vllm.api.blocking.time" not in victim


def test_a_request_that_came_during_a_block_is_timed_from_when_it_came(gateway):
    with other_traffic(gateway, streams=1) as (stream,):
        block = gateway.get("/staged/sleep", wait=False)
        eventually(lambda: time.monotonic() - stream.times[-1] > 0.1, "a block", 30, 0.01)
        late = TimedStream(gateway, max_tokens=20).finish(hang_up=False)
        assert block.text
    trace = gateway.trace(late.reply)
    assert trace.attributes["gen_ai.response.time_to_first_chunk"] == about(late.first_chunk)


def test_a_short_request_that_waited_for_a_huge_body_has_it_as_its_culprit(gateway):
    # It is refused once it has been read, so that nobody waits for the tokenizer instead.
    body = huge_chat(gateway, 60_000).replace(gateway.model.encode(), b"unknown")
    with other_traffic(gateway, streams=1) as (stream,):
        huge = gateway.post("/v1/chat/completions", body, wait=False)
        eventually(lambda: time.monotonic() - stream.times[-1] > 0.1, "a block", 30, 0.01)
        late = TimedStream(gateway, max_tokens=20).finish(hang_up=False)
        assert huge.status == 404
    victim = gateway.trace(late.reply).attributes
    assert victim["vllm.culprit.span_id"] == gateway.trace(huge).request.span_id
    assert victim["vllm.culprit.cause"] == "api_blocked"


def test_an_engine_that_stands_still_is_not_blamed_on_the_api_side(gateway):
    orders = {"sim_freeze_after": 10, "sim_freeze_seconds": 1.0}
    stream = TimedStream(gateway, max_tokens=30, vllm_xargs=orders).finish(hang_up=False)
    attributes = gateway.trace(stream.reply).attributes
    assert attributes["vllm.stream.longest_gap"] == about(stream.longest_gap)
    assert attributes["gen_ai.response.time_to_first_chunk"] == about(stream.first_chunk)
    assert stream.longest_gap > 0.8
    assert attributes.get("vllm.stream.held.time", 0) < 0.5


def test_a_tool_parser_holds_the_first_chunk_and_changes_the_finish_reason(gateway):
    with other_traffic(gateway):
        caller, first_chunk, reasons = stream_tool_call(gateway, padding=200)
    attributes = gateway.trace(caller).attributes
    assert attributes["gen_ai.response.time_to_first_chunk"] == about(first_chunk)
    held = first_chunk - attributes["gen_ai.latency.time_to_first_token"]
    assert held > 0.8
    assert [attributes[f"vllm.stream.held.{name}"] for name in ("by", "at")] == [
        "buffering",
        "first_chunk",
    ]
    assert attributes["vllm.response.finish_reasons"] == reasons == ["tool_calls"]
    assert attributes["gen_ai.response.finish_reasons"] == ["stop"]
    assert (attributes["vllm.request.tools"], attributes["vllm.request.tool_choice"]) == (2, "auto")
    assert attributes["vllm.tenant"] == "key-2"


def test_a_client_that_does_not_read_holds_its_own_stream(gateway):
    # Each chunk repeats the id, so a long one soon fills the socket's buffers.
    headers = {"x-request-id": "x" * 30_000}
    with other_traffic(gateway, streams=1) as (other,):
        stream = TimedStream(gateway, reading=False, max_tokens=400, headers=headers)
        other.wait_for_chunks(600)
        stream.reading.set()
        stream.finish(hang_up=False)
    attributes = gateway.trace(stream.reply).attributes
    assert attributes["vllm.stream.held.by"] == "client"
    assert 0.5 < attributes["vllm.stream.held.time"] < stream.first_chunk + 1
    assert gateway.trace(other.reply).attributes.get("vllm.stream.held.by") != "client"


def test_preprocess_is_split_and_a_queue_for_threads_is_told_from_work(gateway):
    ordinary = gateway.trace(gateway.chat("Hello"))
    if not HAS_RENDERER:  # A part that has no hook is left out, and no other takes its time.
        assert "read" in parts_of(ordinary)
        assert (
            sum(parts_of(ordinary).values()) <= ordinary.attributes["vllm.time.preprocess"] + 1e-6
        )
        return
    assert parts_of(ordinary).keys() - {"wait"} == {"read", "render", "tokenize"}

    began = time.monotonic()
    gateway.get("/staged/threads")
    reply = gateway.chat("Hello", wait=False)
    sent = time.monotonic()
    assert reply.text
    waiting = gateway.trace(reply)
    parts, blocked = parts_of(waiting), waiting.attributes.get("vllm.api.blocked.time", 0)
    assert parts["wait"] > 3 * PAUSE - (sent - began) - blocked - 0.3
    assert parts["render"] + parts["tokenize"] < parts["wait"] / 2
    for trace in (ordinary, waiting):
        assert sum(parts_of(trace).values()) <= trace.attributes["vllm.time.preprocess"] + 1e-6


def test_a_wait_for_the_tokenizer_is_a_loss_and_has_its_culprit(gateway):
    alone = gateway.trace(gateway.chat("Hello"))
    if not HAS_RENDERER:  # It has no threads to wait for.
        assert "vllm.cause.time.queue_tokenizer" not in alone.attributes
        return
    # The template runs on the renderer's threads in every release that has them.
    slow = "{% for a in range(99999) %}{% for b in range(100) %}{% endfor %}{% endfor %}Hello"
    heavy = gateway.chat(
        "Hello", chat_template=slow, wait=False, headers={"x-request-id": new_id()}
    )
    time.sleep(0.2)
    word = gateway.trace(gateway.chat("Hello")).attributes
    assert heavy.status == 200, heavy.text
    holder = gateway.trace(heavy).attributes
    waited = word["vllm.cause.time.queue_tokenizer"]
    assert word["vllm.cause.name"] == word["vllm.culprit.cause"] == "queue_tokenizer"
    assert waited == pytest.approx(word["vllm.preprocess.wait"])
    assert word["vllm.culprit.request_id"] == holder["gen_ai.request.id"]
    assert "--renderer-num-workers (now 1)" in word["vllm.cause.advice"]
    assert holder["vllm.delayed_others.time"] > waited / 3
    assert "vllm.cause.time.queue_tokenizer" not in holder


def test_heavy_output_that_slows_every_stream_is_named(gateway):
    with other_traffic(gateway, streams=0):
        options = {"n": 40, "logprobs": True, "top_logprobs": 20, "stream": True}
        heavy = gateway.chat("Hello", max_tokens=200, wait=False, **options)
        reader = threading.Thread(target=heavy.response.read)
        reader.start()
        # It outlasts the heavy one, whose own turns can all come after the engine's last output.
        stream = TimedStream(gateway, max_tokens=400).finish(hang_up=False)
        reader.join()
    victim, blocker = gateway.trace(stream.reply).attributes, gateway.trace(heavy).attributes
    assert victim["vllm.api.blocked.by"] == "request"
    assert blocker["gen_ai.request.id"] in victim["vllm.cause.text"]
    # A stream that caught up lost no time, and so has no culprit.
    assert victim.get("vllm.culprit.request_id") in (None, blocker["gen_ai.request.id"])


def test_engine_requests_in_turn_each_get_their_phases(gateway):
    trace = gateway.trace(gateway.post("/staged/turns", {}))
    decoding = [p for core in trace.cores for p in trace.phases(core) if p.name == "vllm.decode"]
    assert len(decoding) == 2
    assert trace.attributes["vllm.time.decode"] == pytest.approx(sum(map(seconds, decoding)))
    assert trace.attributes["vllm.time.preprocess"] >= PAUSE
    assert trace.usage[1] == 45


def test_a_websocket_session_has_its_route_and_parent(gateway):
    from websockets.sync import client

    caller = Caller()
    url = f"ws://{gateway.host}:{gateway.port}/v1/realtime?staged"
    with client.connect(url, additional_headers={"traceparent": caller.traceparent}) as session:
        for _ in range(2):
            time.sleep(0.2)
            session.send("speech")
            assert session.recv() == "done"
    trace = gateway.trace(caller)
    assert trace.request.parent_id == caller.span_id
    assert (trace.attributes["http.route"], len(trace.cores)) == ("/v1/realtime", 2)
    assert trace.attributes["vllm.outcome"] == "success"
    assert trace.attributes["vllm.time.idle"] >= 0.3
