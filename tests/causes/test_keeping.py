"""What is kept when the sampling ratio is 0, and while tracing is paused."""

import pytest

from tests.causes import incidents
from tests.causes.conftest import KEEP_SLOWER_THAN
from tests.faults.rig import requests_in
from tests.support.traces import Caller

NO_CALLER = {"headers": {"traceparent": None}}


def assert_kept_whole(stage, reply, why, phases):
    trace = stage.server.trace(reply.name)
    assert trace.attributes["vllm.kept_for"] == why
    assert trace.phase_names() == phases
    assert "vllm.partial" not in trace.attributes
    return trace


def assert_dropped(stage, reply):
    """Traces leave in order, so a later one shows that this one is not merely late."""
    stage.server.assert_no_state_left()
    later = stage.server.trace(incidents.calm(stage, prompt=8, tokens=2))
    assert "vllm.kept_for" not in later.attributes
    assert not stage.server.traces(reply.name)
    assert not [span for span in stage.server.receiver.spans if span.trace_id == reply.trace_id]


def test_an_ordinary_request_is_dropped(discreet):
    assert_dropped(discreet, incidents.calm(discreet, prompt=8, tokens=2, **NO_CALLER))


def test_a_slow_request_is_kept(discreet):
    slow = {"sim_freeze_after": 2, "sim_freeze_seconds": KEEP_SLOWER_THAN}
    request = incidents.calm(discreet, prompt=8, tokens=4, **slow, **NO_CALLER)
    assert_kept_whole(discreet, request, "slow", ["queue", "prefill", "decode"])


def test_an_aborted_request_is_kept(discreet):
    request = discreet.hold(**NO_CALLER)
    discreet.release(request)
    assert_kept_whole(discreet, request, "aborted", ["queue", "prefill", "decode"])


def test_a_preempted_request_is_kept(discreet):
    request = discreet.send(8, 60, **NO_CALLER)
    request.next_event()
    discreet.preempt_all()
    discreet.finish(request)
    phases = ["queue", "prefill", "decode", "preempted", "recompute", "decode"]
    assert_kept_whole(discreet, request, "preempted", phases)


def test_a_failed_request_is_kept(discreet):
    request = discreet.send(400, 3, sim_remote_tokens=400, sim_remote_fails=1, **NO_CALLER)
    discreet.finish(request)
    assert assert_kept_whole(discreet, request, "error", ["queue", "prefill"]).request.failed


def test_a_callers_refusal_outweighs_an_abort(discreet):
    request = discreet.hold(caller=Caller(sampled=False))
    discreet.release(request)
    assert_dropped(discreet, request)


@pytest.fixture
def changeable(overlapped):
    """An engine that names culprits, and is changed with `vllm-tracing set`."""
    yield overlapped
    overlapped.server.tool("set", "--reset")


def test_a_stalled_request_is_kept_with_its_culprit(changeable, tmp_path):
    stage, server = changeable, changeable.server
    for _ in range(3):  # The step model needs to have seen both kinds of step.
        incidents.calm(stage, prompt=1500)
    server.tool("set", "OTEL_TRACES_SAMPLER=parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG=0")
    victim = stage.send(24, 60, **NO_CALLER)
    victim.next_event()
    hog = stage.send(6000, 1, **NO_CALLER)
    stage.finish(victim, hog)

    stalled, culprit = server.trace(victim.name), server.trace(hog.name)
    assert stalled.attributes["vllm.kept_for"] == "unusual_loss"
    assert hog.name in stalled.attributes["vllm.culprit.request_id"]
    assert culprit.attributes["vllm.kept_for"] == "culprit" and culprit.usage == (6000, 1)
    assert culprit.request.span_id in repr(stalled.request.links)

    ordinary = incidents.calm(stage, prompt=8, tokens=2, **NO_CALLER)
    assert_dropped(stage, ordinary)
    server.tool("dump", "-o", tmp_path / "dump.jsonl", "--last", "5m")
    dumped = requests_in((tmp_path / "dump.jsonl").read_bytes().splitlines())
    for reply in (victim, hog, ordinary):
        assert sum(reply.name in each["gen_ai.request.id"] for each in dumped) == 1


def test_a_pause_lets_running_requests_end_whole_and_takes_on_no_other(changeable):
    stage, server = changeable, changeable.server
    before = stage.hold()
    server.tool("set", "TRACE_VLLM_ENABLED=false")
    during = stage.hold()
    stage.release(before)
    assert server.trace(before).phase_names() == ["queue", "prefill", "decode"]
    assert "vllm.partial" not in server.trace(before).attributes
    server.assert_no_state_left()

    server.tool("set", "TRACE_VLLM_ENABLED=true")
    after = server.trace(incidents.calm(stage))
    assert after.usage == (200, 20) and "vllm.partial" not in after.attributes
    stage.release(during)
    assert_dropped(stage, during)
