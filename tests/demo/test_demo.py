"""One run of the demo, held against its client's notes and vLLM's own counters."""

import json
import re

import pytest

from tests.demo.support import Demo
from tests.support.receiver import Receiver, spans_in_file
from tests.support.traces import check_spans, events, finish, request_spans
from tests.tools.pages import readable
from vllm_tracing.demo.output import claimed
from vllm_tracing.demo.traffic import SCENES


def name_of(trace):
    return trace.attributes["gen_ai.request.id"].removeprefix("chat").removeprefix("cmpl-")


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def demo(tmp_path_factory, receiver):
    directory = tmp_path_factory.mktemp("demo")
    with claimed(directory / "vllm-tracing-demo"):
        (directory / "vllm-tracing-demo" / "traces.jsonl").write_text("from an earlier run\n")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc_endpoint, "VLLM_API_KEY": "for-production"}
    with Demo(directory, **env) as demo:
        assert demo.wait() == 0, demo.stderr
        demo.left_running = demo.still_running()
        yield demo


@pytest.fixture(scope="module")
def sent(demo):
    return [json.loads(line) for line in (demo.output / "requests.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def traces(demo):
    return check_spans(spans_in_file(demo.output / "traces.jsonl"))


@pytest.fixture(scope="module")
def named(sent, traces):
    """A request's notes and its trace; the last try, if it was staged again."""

    def named(name):
        *_, call = (call for call in sent if call["name"].partition("-try")[0] == name)
        (trace,) = (t for t in traces if name_of(t) == call["name"])
        return call, trace

    return named


def test_every_request_has_one_trace_with_its_status_and_usage(sent, traces):
    by_name = {name_of(trace): trace for trace in traces}
    assert len(traces) == len(sent) and set(by_name) == {call["name"] for call in sent}
    for call in sent:
        trace, usage = by_name[call["name"]], call["usage"]
        assert trace.attributes["http.response.status_code"] == call["status"]
        if call["status"] == 200:
            assert trace.attributes["gen_ai.request.id"] == call["request_id"]
        if usage and not call["hung_up"]:
            assert trace.usage == (usage["prompt_tokens"], usage["completion_tokens"])


def test_the_everyday_cases(named):
    call, trace = named("with-parent")
    assert trace.request.trace_id == call["trace_id"]
    assert trace.request.parent_id == call["parent_span_id"]
    call, trace = named("cache-hit")
    cached = call["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert trace.attributes["gen_ai.usage.cache_read.input_tokens"] == cached > 500
    call, trace = named("stop-string")
    assert call["finish_reasons"] == ["stop"] and finish(trace.core)["finish.status"] == "stopped"
    call, trace = named("four-choices")
    assert len(trace.cores) == len(call["finish_reasons"]) == 4
    call, trace = named("hang-up")
    assert call["hung_up"] and trace.attributes["vllm.outcome"] == "client_disconnect"
    call, trace = named("too-long")
    assert call["status"] == 400 and trace.attributes["vllm.outcome"] == "validation_error"


def test_the_stalled_stream_names_the_long_prompt(named):
    (_, victim), (call, culprit) = named("stalled-stream"), named("long-prompt")
    assert call["usage"]["prompt_tokens"] == 6000
    assert victim.attributes["vllm.culprit.request_id"] == call["request_id"]
    assert victim.attributes["vllm.culprit.tenant"] == call["tenant"]
    assert [link.span_id for link in victim.request.links] == [culprit.request.span_id]


def test_the_queued_request_waited_for_a_slot(named):
    _, trace = named("queued")
    assert trace.phases()[0].attributes["vllm.wait.reason"] == "max_num_seqs"
    assert trace.attributes["vllm.cause.name"] == "queue_max_num_seqs"
    assert trace.attributes["vllm.culprit.tenant"] == named("slot-holder-1")[0]["tenant"]


def test_the_freeze_is_reported_and_is_nobodys_fault(demo, named, receiver):
    call, trace = named("frozen-stream")
    assert trace.attributes["vllm.cause.name"] == "slow_step_unexplained"
    lost = trace.attributes["vllm.cause.time.slow_step_unexplained"]
    assert lost == pytest.approx(call["longest_gap_seconds"], rel=0.1)
    assert "vllm.culprit.time" not in trace.attributes
    freezes = [span for span in receiver.spans if span.name == "vllm.engine.freeze"]
    assert [span.attributes["vllm.freeze.state"] for span in freezes] == ["ongoing", "recovered"]
    assert "The engine stood still for" in demo.stdout
    assert len(list((demo.output / "dumps").iterdir())) == 1


def test_no_everyday_request_has_a_culprit(named):
    for scene in SCENES:
        if scene.fact:
            assert "vllm.culprit.time" not in named(scene.shows)[1].attributes


def test_the_preemptions_are_those_that_vllm_counted(demo, named, traces):
    metrics = (demo.output / "vllm-metrics.txt").read_text()
    (counted,) = re.findall(r"^vllm:num_preemptions_total\S* (\S+)$", metrics, re.MULTILINE)
    seen = [e for t in traces for core in t.cores for e in events(core, "journey.PREEMPTED")]
    assert len(seen) == float(counted) > 0
    _, trace = named("preempted")
    assert trace.phase_names()[-3:] == ["preempted", "recompute", "decode"]
    assert trace.core.attributes["vllm.preemption.recomputed_tokens"] > 0


def test_it_prints_each_scene_briefly_and_says_what_is_simulated(demo, named):
    assert all(scene.title in demo.stdout for scene in SCENES)
    for name in ("stalled-stream", "queued", "preempted", "frozen-stream"):
        assert re.search(rf"^{named(name)[0]['request_id']}  ", demo.stdout, re.MULTILINE)
    assert re.search(r"The client hangs up +client_disconnect", demo.stdout)
    assert len(demo.stdout.splitlines()) < 180
    assert demo.stdout.startswith("The forward pass is simulated")
    assert "importing vLLM" in demo.stderr and "warning" not in demo.stderr
    assert "\x1b" not in demo.stdout + demo.stderr
    assert (demo.output / "report.html").read_text().lower().startswith("<!doctype html>")


def test_it_ends_on_the_culprits_and_the_slo(demo, named, sent):
    ending = demo.stdout.partition("What went wrong, and who caused it")[2]
    for victim, culprit in {
        "stalled-stream": f"{named('long-prompt')[0]['request_id']} of tenant documents",
        "queued": "tenant batch",
        "frozen-stream": "no one",
    }.items():
        assert re.search(rf"{named(victim)[0]['request_id']} .*{culprit}$", ending, re.MULTILINE)
    missed, counted = re.search(r"(\d+) of (\d+) requests missed", ending).groups()
    assert int(counted) == sum(call["status"] == 200 for call in sent)
    late = sum((call["first_token_seconds"] or 0) > 1.2 for call in sent)
    assert int(missed) > late  # The frozen stream began in time, and missed the other limit.
    assert ending.index("Was the SLO met?") < ending.index("What to run next")
    assert "TTFT within 1.00 s" in readable((demo.output / "report.html").read_text())


def test_the_collector_has_the_same_spans_and_nothing_is_left_running(demo, receiver, traces):
    in_file = [span.span_id for trace in traces for span in trace.spans]
    assert sorted(span.span_id for span in request_spans(receiver.spans)) == sorted(in_file)
    assert sum(point.value for point in receiver.latest("vllm.requests")) == len(traces)
    assert demo.left_running == []
