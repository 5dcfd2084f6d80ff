"""A stream that shares steps with other clients' prefills, and streams that do not."""

import pytest

from tests.causes import incidents
from tests.support.traces import causes, longest_part

CULPRIT = "vllm.culprit.request_id"


def assert_times_match_the_device(stage, victim, trace):
    gap, lost = stage.device.longest_gap(victim.name), stage.device.stall_time(victim.name)
    assert trace.core.attributes["vllm.stall.longest_gap"] == pytest.approx(gap, rel=0.1)
    assert causes(trace.request)["others_prefill"] == pytest.approx(lost, rel=0.1)


def test_the_larger_prefill_is_the_culprit(overlapped):
    victim, (_, large) = incidents.stall(overlapped, 1500, 6000)
    (large_id, shared), (_, smaller) = overlapped.device.foreign_prefill(victim.name).most_common()
    assert large.name in large_id and (shared, smaller) == (6000, 1500)

    trace, culprit = overlapped.server.trace(victim), overlapped.server.trace(large).request
    assert_times_match_the_device(overlapped, victim, trace)
    assert trace.attributes[CULPRIT] == large.events[0]["id"]
    assert trace.attributes[CULPRIT] == culprit.attributes["gen_ai.request.id"]
    assert trace.attributes["vllm.culprit.prefill_tokens"] == shared
    assert trace.attributes["vllm.culprit.span_id"] == culprit.span_id
    links = [(link.trace_id, link.span_id) for link in trace.request.links]
    assert links == [(large.trace_id, culprit.span_id)]
    assert longest_part(trace.request) == "decode"


def test_a_callers_trace_says_nothing_of_another_tenant(overlapped):
    victim, (other,) = incidents.stall(overlapped, 4321, headers={"X-Tenant": "theirs"})
    trace, culprit = overlapped.server.trace(victim), overlapped.server.trace(other).request
    assert trace.attributes["vllm.culprit.span_id"] == culprit.span_id
    assert "vllm.culprit.prefill_tokens" not in trace.attributes
    for span in trace.spans:
        assert not span.links
        assert not [s for s in (other.name, "theirs", "4,321") if s in str(span.proto)]


def test_a_shared_server_can_keep_the_culprit_to_itself(discreet):
    victim, (culprit,) = incidents.stall(discreet, 4000)
    trace = discreet.server.trace(victim)
    assert_times_match_the_device(discreet, victim, trace)
    assert CULPRIT not in trace.attributes and "4,000" not in trace.attributes["vllm.cause.text"]
    for span in trace.spans:
        assert not span.links
        assert culprit.name not in str(span.proto)


@pytest.mark.parametrize("neighbours", [0, 3], ids=["alone", "among_decodes"])
def test_a_calm_request_blames_no_one(overlapped, neighbours):
    request = incidents.calm(overlapped, neighbours, prompt=1500)
    assert not overlapped.device.foreign_prefill(request.name)
    trace = overlapped.server.trace(request)
    assert CULPRIT not in trace.attributes and not trace.request.links
    assert "others_prefill" not in causes(trace.request)


def test_a_slow_step_without_prefill_is_a_gap_with_no_culprit(overlapped):
    request = incidents.calm(overlapped, 2, sim_freeze_after=5, sim_freeze_seconds=1.0)
    trace = overlapped.server.trace(request)
    gap = overlapped.device.longest_gap(request.name)
    assert trace.core.attributes["vllm.stall.longest_gap"] == pytest.approx(gap, rel=0.1)
    assert CULPRIT not in trace.attributes and not trace.request.links
    assert "others_prefill" not in causes(trace.request)
