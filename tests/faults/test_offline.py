"""An offline `LLM` whose device fails, whose core is killed, or whose user presses Ctrl-C."""

import json
from pathlib import Path

import pytest

from tests.faults.scripts.offline import QUEUED, RUNNING
from tests.support import incidents
from tests.support.script import run_script
from tests.support.traces import Caller, finish
from vllm_tracing.schema import names

SCRIPT = Path(__file__).parent / "scripts" / "offline.py"


def run(tmp_path_factory, *faults, env):
    directory = tmp_path_factory.mktemp("offline")
    script = run_script(SCRIPT, directory, *faults, "ctrl_c", exit_code=1, env=env)
    assert script.results["interrupted"]
    # One line for each engine that died, and none for the one that Ctrl-C stopped.
    assert ["Engine 0" in line for line in script.warnings()] == [True] * len(faults)
    return script


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    return run(tmp_path_factory, "device_fault", "killed_core", env=env)


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    return run(tmp_path_factory, "device_fault", env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})


@pytest.mark.parametrize(
    ("core", "fault", "error"),
    [
        ("forked", "device_fault", "RuntimeError"),
        ("forked", "killed_core", "process_died"),
        ("forked", "ctrl_c", None),
        ("in_process", "device_fault", "RuntimeError"),
        ("in_process", "ctrl_c", None),
    ],
)
def test_every_request_is_closed_with_the_cause_and_its_progress(request, core, fault, error):
    script = request.getfixturevalue(core)
    if fault == "device_fault":
        raised = "EngineDeadError" if core == "forked" else "RuntimeError"
        assert script.results[f"{fault} raised"] == raised
    steps = map(json.loads, (script.directory / f"{fault}.jsonl").read_text().splitlines())
    answered = [name.partition("-")[0] for step in steps for name in step["answered"]]
    traces = [trace.check() for trace in script.traces(Caller(**script.results[fault]))]

    assert len(traces) == RUNNING + QUEUED
    assert len(set(answered)) == RUNNING
    for trace in traces:
        assert trace.attributes["vllm.outcome"] == ("engine_error" if error else "shutdown"), trace
        assert trace.request.failed == trace.core.failed == bool(error), trace
        assert trace.core.attributes.get("error.type") == error
        made = answered.count(trace.attributes["gen_ai.request.id"])
        role = trace.attributes.get("vllm.crash.role")
        assert role in ((("in_step", "running") if made else ("waiting",)) if error else (None,))
        assert trace.phase_names() == (["queue", "prefill", "decode"] if made else ["queue"]), trace
        assert min(made, 1) <= finish(trace.core)["decode.done_tokens"] <= made


@pytest.mark.parametrize(
    ("core", "errors"),
    [("forked", ["RuntimeError", "process_died"]), ("in_process", ["RuntimeError"])],
)
def test_each_start_and_each_crash_is_a_trace(request, core, errors):
    spans = request.getfixturevalue(core).receiver.spans
    crashes = incidents.named(spans, names.CRASH_SPAN)
    assert [crash.attributes["error.type"] for crash in crashes] == errors
    startups = incidents.named(spans, names.STARTUP_SPAN)
    assert len(startups) == len(errors) + 1 and not any(startup.failed for startup in startups)
    for startup in startups:
        assert {"workers", "prepare_model"} <= set(incidents.stages_of(startup, spans))
