"""Whether a victim's link leads to an exported trace. The records are made up."""

import pytest
from msgspec.structs import replace

from tests.faults.rig import request_lines, requests_in, running_rig, spans_in
from tests.support.waiting import eventually
from vllm_tracing.schema import records as r


def stall(rig, *, victim=r.OUTSIDE_RATIO, culprit=r.OUTSIDE_RATIO, culprit_ends_first=True):
    """Two streams share steps with one long prompt, on an engine that has been calm."""
    script = rig.script
    for _ in range(80):
        calm = rig.arrive(prompt=(prompt := 20 + 7 * (script.steps % 9)), decision=r.OUTSIDE_RATIO)
        script.step(prefill={calm: prompt}, ms=10 + prompt // 5)
        for _ in range(4):
            script.step([calm])
        script.finish(calm)
    victims = [rig.arrive(decision=victim) for _ in range(2)]
    script.step(prefill=dict.fromkeys(victims, 10), ms=14)
    hog = rig.arrive(prompt=6000, decision=culprit)
    for _ in range(6):
        script.step(victims, prefill={hog: 1000}, ms=210)
    if culprit_ends_first:
        script.finish(hog)
    for _ in range(3):
        script.step(victims + [hog] * (not culprit_ends_first))
    script.finish(*victims, *[hog] * (not culprit_ends_first))
    rig.send()
    assert rig.flush()
    return victims, hog


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traces.jsonl"


def exported(file):
    lines = request_lines(file)
    spans = list(spans_in(lines))
    ids = [span["spanId"] for span in spans]
    links = {link["spanId"] for span in spans for link in span.get("links", ())}
    assert len(ids) == len(set(ids)) and links <= set(ids)
    return {request["gen_ai.request.id"]: request for request in requests_in(lines)}, links


@pytest.mark.parametrize("culprit_ends_first", [True, False])
def test_an_unusual_loss_is_kept_with_its_culprit_once(file, culprit_ends_first):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        victims, hog = stall(rig, culprit_ends_first=culprit_ends_first)
        assert rig.status()["sampling"]["kept"] == {"unusual_loss": 2, "culprit": 1}
    requests, links = exported(file)
    assert {name: request["vllm.kept_for"] for name, request in requests.items()} == {
        **{victim.name: "unusual_loss" for victim in victims},
        hog.name: "culprit",
    }
    assert links == {hog.join_key[r.REQUEST_SPAN_ID]}


def test_a_sampled_victim_brings_its_culprit_too(file):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        victims, hog = stall(rig, victim=r.SAMPLED)
    requests, links = exported(file)
    assert links and requests[hog.name]["vllm.kept_for"] == "culprit"
    assert "vllm.kept_for" not in requests[victims[0].name]


@pytest.mark.parametrize(
    ("decision", "variables"),
    [
        (r.REFUSED_BY_CALLER, {}),
        (r.OUTSIDE_RATIO, {"TRACE_VLLM_RECORDER_SIZE": 0}),
        (r.OUTSIDE_RATIO, {"TRACE_VLLM_KEEP_RATE": 0}),
    ],
    ids=["declined", "not in the recorder", "over the limit"],
)
def test_a_culprit_that_cannot_be_exported_is_named_without_a_link(file, decision, variables):
    with running_rig(TRACE_VLLM_FILE=file, **variables) as rig:
        victims, hog = stall(rig, victim=r.SAMPLED, culprit=decision)
    requests, links = exported(file)
    assert not links and set(requests) == {victim.name for victim in victims}
    assert {request["vllm.culprit.request_id"] for request in requests.values()} == {hog.name}


def test_status_sums_each_tenants_requests(file):
    with running_rig(TRACE_VLLM_FILE=file, TRACE_VLLM_TENANT="user") as rig:
        for tenant, step_ms in (("chat", 10), ("batch", 50), ("chat", 10)):
            request = rig.arrive()
            rig.script.step(prefill={request: request.prompt}, ms=step_ms)
            request.call = replace(request.call, tenant=tenant)
            rig.script.finish(request)
        rig.send()
        tenants = eventually(lambda: rig.flush() and rig.status()["tenants"], "the tenants")
    seen = [(each["tenant"], each["requests"], each["device_time"]) for each in tenants]
    assert seen == [("batch", 1, pytest.approx(0.05)), ("chat", 2, pytest.approx(0.02))]
