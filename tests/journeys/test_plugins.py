"""A live engine with a plug-in exporter, sampler and span processor, driven by async tests."""

from pathlib import Path

import pytest

from tests.support import example_plugins as examples
from tests.support import logs
from tests.support.process import START_TIMEOUT
from tests.support.receiver import spans_in_file
from tests.support.script import Script
from tests.support.traces import traces_in


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugins")
    tests = Path(__file__).parent / "scripts" / "async_paths.py"
    arguments = (tests, "-q", "-s", "--noconftest", "--assert=plain", "-p", "no:cacheprovider")
    with examples.zipkin_server() as (url, zipkin_spans):
        env = {
            "PYTHONPATH": str(examples.install_examples(directory / "site")),
            "OTEL_TRACES_EXPORTER": "otlp,zipkin_json,raising",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": url,
            "OTEL_TRACES_SAMPLER": "example",
            "OTEL_TRACES_SAMPLER_ARG": "declined",
            "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "process",
            "TRACE_VLLM_SPAN_PROCESSOR": examples.REDACTOR,
            "TRACE_VLLM_FILE": directory / "traces.jsonl",
            "TRACE_VLLM_TRACERESPONSE": "true",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        }
        with Script("pytest", directory, *arguments, python_args=["-m"], env=env) as run:
            run.process.wait(START_TIMEOUT + 120)
            run.wait_until_gone()
    run.zipkin_spans = zipkin_spans
    return run


def test_the_async_tests_pass(run):
    assert run.process.returncode == 0, logs.tail(run.log_path, 120)


def test_each_working_destination_has_the_same_requests(run):
    traces = traces_in(run.receiver.spans)
    assert len(traces) == 15
    assert {span["id"] for span in run.zipkin_spans} == {s.span_id for s in run.receiver.spans}
    in_file = traces_in(spans_in_file(run.directory / "traces.jsonl"))
    assert [trace.spans for trace in in_file] == [trace.spans for trace in traces]
    assert any("the exporter raising" in line for line in run.warnings())


def test_the_sampler_decides(run):
    assert run.results["declined"] not in {span.trace_id for span in run.receiver.spans}
    assert {t.attributes["sampler.type"] for t in traces_in(run.receiver.spans)} == {"example"}


def test_the_processor_redacts_and_a_trace_that_it_fails_on_is_dropped(run):
    everything = run.receiver.spans + spans_in_file(run.directory / "traces.jsonl")
    assert {span.attributes.get("team") for span in everything} == {"search"}
    assert {span.attributes.get("gen_ai.request.model") for span in everything} == {"hidden", None}
    assert run.results["raise"] not in {span.trace_id for span in everything}
    assert any("span processor" in line for line in run.warnings())
    assert examples.PROMPT not in run.log


def test_the_resource_describes_the_server(run):
    assert {span.resource["process.pid"] for span in run.receiver.spans} == {run.pid}
