"""The Rust frontend has no Python API server, so only the core is ours to trace."""

import pytest

from tests.deployments.support import children, isolated, named, serve
from tests.support.traces import check_core, finish
from tests.support.waiting import eventually


@isolated()
def test_the_core_is_traced_and_one_line_says_what_is_not(tmp_path):
    with serve(tmp_path, env={"VLLM_USE_RUST_FRONTEND": "1"}) as server:
        spans = server.receiver.spans
        replies = [server.complete("Count", max_tokens=tokens) for tokens in (5, 20)]
        server.complete("Count", max_tokens=500, stop=["five"])
        eventually(lambda: len(named(spans, "vllm.decode")) == 3, "the journeys")
        server.assert_no_state_left()
        server.stop()
        server.wait_until_gone()
    assert not named(spans, "llm_request")
    *whole, stopped = named(spans, "llm_core")
    assert stopped.attributes["vllm.abort.unconfirmed"]
    for reply, core in zip(replies, whole, strict=True):
        check_core(core, children(spans, core))
        progress = finish(core)
        assert (progress["prefill.total_tokens"], progress["decode.done_tokens"]) == reply.usage
        assert reply.json["id"] in core.attributes["vllm.request.id"]
        assert core.parent_id == "", "this frontend now forwards traceparent: update the docs"
    (notice,) = server.warnings()
    assert "Rust frontend" in notice and "no llm_request" in notice


@pytest.mark.parametrize(("activation", "frontend"), [(None, "rust"), ("launcher", "python")])
@isolated()
def test_auto_keeps_to_python_only_while_tracing_is_on(tmp_path, activation, frontend):
    with serve(tmp_path, activation=activation, env={"VLLM_USE_RUST_FRONTEND": "auto"}) as server:
        reply = server.complete("Count")
        assert reply.status == 200 and f"frontend={frontend} mode=auto" in server.log
        assert activation is None or server.trace(reply).usage == reply.usage
