"""The wheel's `vllm-rs` is the API server, so the core alone reports each request."""

import json
import time

import pytest

from tests.deployments.support import isolated, serve
from tests.support.traces import check_spans, seconds
from tests.support.waiting import eventually


def check_answers(server):
    """Returns the replies."""
    text = server.complete("Count", max_tokens=20, temperature=0.5, seed=7)
    chat = server.chat("Count", max_tokens=5)
    for reply, operation in ((text, "text_completion"), (chat, "chat")):
        trace = server.trace(reply.json["id"])
        assert trace.usage == reply.usage and trace.phase_names() == ["queue", "prefill", "decode"]
        assert trace.request.parent_id == "", "it now forwards traceparent: update the docs"
        expected = {
            "vllm.core_only": True,
            "vllm.outcome": "success",
            "gen_ai.operation.name": operation,
            "gen_ai.request.model": reply.json["model"],
            "gen_ai.response.id": reply.json["id"],
            "gen_ai.response.finish_reasons": [reply.json["choices"][0]["finish_reason"]],
        }
        assert {name: trace.attributes.get(name) for name in expected} == expected
        assert not {"http.route", "vllm.partial"} & set(trace.attributes)
    asked = server.trace(text.json["id"]).attributes
    assert (asked["gen_ai.request.temperature"], asked["gen_ai.request.seed"]) == (0.5, 7)
    return [text, chat]


def check_culprit(server):
    """A long prompt stalls a stream. Returns the replies."""
    began = time.monotonic()
    victim = server.complete("Count", max_tokens=150, stream=True, wait=False)
    victim_id = victim.next_event()["id"]
    culprit = server.complete(list(range(1000, 3000)), max_tokens=1)
    assert victim.usage[1] == 150
    took = time.monotonic() - began
    trace, blamed = server.trace(victim_id), server.trace(culprit.json["id"])
    assert trace.attributes["vllm.culprit.request_id"] == culprit.json["id"]
    assert trace.attributes["vllm.culprit.span_id"] == blamed.request.span_id
    assert trace.attributes["vllm.cause.time.others_prefill"] == pytest.approx(1.0, rel=0.3)
    assert 0.8 * took < seconds(trace.request) < took
    return [victim, culprit]


@isolated()
def test_requests_have_all_that_the_core_knows(tmp_path):
    file = tmp_path / "traces.jsonl"
    env = {"VLLM_USE_RUST_FRONTEND": "1", "TRACE_VLLM_FILE": file}
    with serve(tmp_path, env=env, token_us=500) as server:
        replies = check_answers(server) + check_culprit(server)
        check_spans(list(server.receiver.spans))
        stopped = server.complete("Count", max_tokens=500, stop=["five"])
        trace = server.trace(stopped.json["id"], check=False)
        assert trace.core.attributes["vllm.abort.unconfirmed"]
        unknown = {"vllm.outcome", "gen_ai.response.finish_reasons", "gen_ai.usage.output_tokens"}
        assert not unknown & set(trace.attributes)

        def counted(name):
            points = server.receiver.latest(f"gen_ai.server.{name}")
            return sum(point.count for point in points if "error.type" not in point.attributes)

        wanted = {"request.duration": 5, "time_to_first_token": 5, "time_per_output_token": 4}
        eventually(lambda: {name: counted(name) for name in wanted} == wanted, "the metrics")
        server.assert_no_state_left()
        server.stop_before_the_core_can_say_so()
        server.wait_until_gone()
        summary = json.loads(server.tool("explain", file, "--json"))
    assert summary["requests"] == len(replies) + 1
    (notice,) = server.warnings()
    assert "Rust frontend" in notice and "vllm.core_only" in notice
