"""`AsyncLLM` with no HTTP server around it, switched on by the toggle."""

from pathlib import Path

import pytest

from tests.support.script import run_script
from tests.support.traces import Caller, check_spans, finish
from vllm_tracing.daemon.export.otlp.model import KIND_INTERNAL


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    script = Path(__file__).parent / "scripts" / "async_llm.py"
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    return run_script(script, tmp_path_factory.mktemp("async"), activation="toggle", env=env)


@pytest.mark.parametrize("name", ["task-a", "task-b", "headers"])
def test_the_parent_is_the_tasks_current_span_unless_trace_headers_are_passed(run, name):
    caller = Caller(**run.results[name]["caller"])
    trace = run.trace(caller, timeout=0)
    assert (trace.request.parent_id, trace.request.kind) == (caller.span_id, KIND_INTERNAL)
    assert trace.attributes["gen_ai.request.id"] == name
    assert list(trace.usage) == run.results[name]["usage"]
    assert trace.phase_names() == ["queue", "prefill", "decode"]


@pytest.mark.parametrize(
    ("name", "outcome"), [("cancelled", "client_disconnect"), ("aborted", "abort")]
)
def test_a_call_that_is_cut_short_says_how(run, name, outcome):
    trace = run.trace(name, timeout=0)
    assert trace.attributes["vllm.outcome"] == outcome
    assert finish(trace.core)["finish.status"] == "aborted"
    assert 1 <= trace.usage[1] <= run.device_tokens(name)


@pytest.mark.parametrize("name", ["unsent-1", "unsent-2"])
def test_a_request_that_cannot_be_sent_to_the_core_is_one_refusal(run, name):
    assert run.results[name]
    trace = run.trace(name, timeout=0)
    assert trace.attributes["vllm.outcome"] == "validation_error"
    assert trace.cores == [] and "vllm.partial" not in trace.attributes


def test_each_sampled_call_has_one_trace_and_the_unsampled_one_has_none(run):
    traced = sorted(t.attributes["gen_ai.request.id"] for t in check_spans(run.receiver.spans))
    assert traced == ["aborted", "cancelled", "headers", "task-a", "task-b", "unsent-1", "unsent-2"]
    assert run.results["unsampled"]["reasons"] == ["length"]


def test_the_applications_global_provider_is_left_alone(run):
    assert run.results["global_provider"] == "ProxyTracerProvider"
    assert run.warnings() == []
