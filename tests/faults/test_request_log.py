"""The request log, from a real export process to the commands. Its records are made up."""

import json
import time

import pytest

from tests.faults.rig import request_lines, running_rig
from tests.support import example_plugins
from tests.tools import processes
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.schema import records as r

UNSAMPLED = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traces.jsonl"


def explain(*words):
    done = processes.run("explain", *words, "--json", text=True)
    assert done.returncode == 0 and not done.stderr
    return json.loads(done.stdout)


def test_each_request_counts_once_however_it_was_sampled(file, tmp_path):
    with running_rig(TRACE_VLLM_FILE=file, **UNSAMPLED) as rig:
        rig.serve(3)
        unnamed = rig.serve(20, decision=r.OUTSIDE_RATIO)
        unnamed += rig.serve(7, decision=r.REFUSED_BY_CALLER)
        rig.serve(2, decision=r.OUTSIDE_RATIO, ending="error")
        assert rig.flush()
        (dump := tmp_path / "dump.jsonl").write_bytes(b"".join(rig.recorded()))
    assert len(request_lines(file)) == 5 and len(request_lines(dump)) == 25
    assert not [name for name in unnamed if f'"{name}' in file.read_text()]
    for files in ([file], [dump], [file, dump], [file, file]):
        summary = explain(*files)
        assert summary["outcomes"] == {"success": 30, "engine_error": 2}
        assert not [note for note in summary["notes"] if "not all" in note]


def test_a_file_says_until_when_its_server_was_up(file):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        assert rig.serve(1) and rig.flush()
        idle_ns = time.time_ns()
    assert read_traces([str(file)]).coverage[-1].end_ns > idle_ns - 10**7


def test_a_row_says_what_its_trace_says(file, tmp_path):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        rig.script.streaming(tokens=30)
        rig.serve(5)
        rig.serve(2, ending="client_disconnect")
        assert rig.flush()
        (bare := tmp_path / "bare").write_bytes(b"\n".join(request_lines(file)) + b"\n")
        logged, traced = read_traces([str(file)]), read_traces([str(bare)])
    assert logged.servers[0].is_logged and not traced.servers[0].is_logged
    ours, theirs = (each.table.rows(each.table["span_id"].argsort()) for each in (logged, traced))
    for name in theirs.keys() - {"server", "engine_server", "trace", "in_log"}:
        assert list(ours[name]) == pytest.approx(
            list(theirs[name]), abs=3000 if name.endswith("_ns") else 3e-6, nan_ok=True
        ), name


def test_what_a_span_processor_hides_is_hidden_in_the_log(file, tmp_path):
    variables = {
        "PYTHONPATH": example_plugins.install_examples(tmp_path / "site"),
        "TRACE_VLLM_SPAN_PROCESSOR": example_plugins.REDACTOR,
    }
    with running_rig(TRACE_VLLM_FILE=file, **variables) as rig:
        rig.serve(3, decision=r.REFUSED_BY_CALLER)
        assert rig.flush()
        (dump := tmp_path / "dump.jsonl").write_bytes(b"".join(rig.recorded()))
    for path in (file, dump):
        assert read_traces([str(path)]).table["model"].tolist() == ["hidden"] * 3


@pytest.mark.parametrize(
    ("tenant", "culprits", "shown"),
    [
        ("batch", "auto", ("batch", 0.75)),
        (example_plugins.PROMPT, "auto", ("", 0.75)),
        ("batch", "false", ("", 0)),
    ],
)
def test_the_timeline_names_who_holds_the_slots_unless_that_is_hidden(
    file, tmp_path, tenant, culprits, shown
):
    variables = {
        "TRACE_VLLM_NAME_CULPRITS": culprits,
        "PYTHONPATH": example_plugins.install_examples(tmp_path / "site"),
        "TRACE_VLLM_SPAN_PROCESSOR": example_plugins.REDACTOR,
    }
    with running_rig(TRACE_VLLM_FILE=file, **variables) as rig:
        requests = [rig.script.arrive(tenant=name) for name in (tenant, tenant, tenant, "chat")]
        rig.script.step(prefill={each: each.prompt for each in requests}, reason="max_num_seqs")
        rig.script.finish(*requests)
        rig.send()
        assert rig.flush()
        (dump := tmp_path / "dump.jsonl").write_bytes(b"".join(rig.recorded()))
    [timeline] = read_traces([str(dump)]).timelines
    held = [(s.wait_reason, s.holder, s.holder_share) for s in timeline.seconds if s.wait_reason]
    assert held == [("max_num_seqs", *shown)]
    assert example_plugins.PROMPT not in file.read_text()


@pytest.mark.parametrize("decision", [r.SAMPLED, r.OUTSIDE_RATIO])
def test_time_spent_on_another_file_is_named_and_left_out_of_the_rate(file, tmp_path, decision):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        rig.script.now -= 90 * 10**9
        for path in (file, tmp_path / "other", file):
            rig.set(TRACE_VLLM_FILE=str(path))
            for _ in range(60):
                began = rig.script.now
                rig.serve(decision=decision)
                rig.script.now = began + 10**9 // 2
            assert rig.flush()
    summary = explain(file)
    [hole] = summary["holes"]
    assert (summary["requests"], hole["requests"]) == (120, 60)
    assert hole["end_unix_nano"] / 1e9 == pytest.approx(time.time() - 30, abs=20)
    assert summary["arrivals_a_second"] == pytest.approx(2, rel=0.02)
    assert any("it lacks 60 requests from" in note for note in summary["notes"])
    assert not explain(file, tmp_path / "other")["holes"]
