"""Offline `LLM` under fork, spawn and an in-process core, and the ways to switch tracing."""

import functools
from pathlib import Path

import pytest

from tests.support.script import run_script
from tests.support.traces import Caller, check_spans, finish, messages
from vllm_tracing import simulator
from vllm_tracing.daemon.export.otlp.model import KIND_INTERNAL

SCRIPTS = Path(__file__).parent / "scripts"
# Too slow to deliver anything: only the exit can.
NO_TIMER = {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
CAPTURE = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
RUNS = {
    "fork": ("offline.py", "launcher", {"VLLM_WORKER_MULTIPROC_METHOD": "fork", **CAPTURE}),
    "spawn": ("offline.py", None, {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}),
    "in-process": ("switches.py", None, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}),
}
NOTHING = {"wrappers": [], "threads": [], "files": []}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @functools.cache
    def attempt(mode):
        script, activation, env = RUNS[mode]
        args = [] if activation else ["patch"]
        directory, env = tmp_path_factory.mktemp(mode), {**NO_TIMER, **env}
        try:
            return run_script(SCRIPTS / script, directory, *args, activation=activation, env=env)
        except AssertionError as error:
            return f"The script failed: {error}"  # Kept, so that each test does not run it again.

    def run(mode):
        assert not isinstance(attempt(mode), str), attempt(mode)
        return attempt(mode)

    return run


@pytest.mark.parametrize(
    ("mode", "cores"), [("fork", ["ForkProcess"]), ("spawn", ["SpawnProcess"]), ("in-process", [])]
)
def test_the_core_starts_as_asked_and_stats_stay_off(runs, mode, cores):
    assert runs(mode).results["cores"] == cores
    assert runs(mode).results["stats"] is False
    assert runs(mode).warnings() == []


@pytest.mark.parametrize(
    "call", ["two_prompts", "cache_hit", "three_choices", "stop_string", "chat"]
)
@pytest.mark.parametrize("mode", RUNS)
def test_each_prompt_is_a_request_under_the_callers_current_span(runs, mode, call):
    run = runs(mode)
    caller, outputs = Caller(**run.results[call]["caller"]), run.results[call]["outputs"]
    for trace, output in zip(run.traces(caller), outputs, strict=True):
        attributes = trace.check().attributes
        assert (trace.request.parent_id, trace.request.kind) == (caller.span_id, KIND_INTERNAL)
        assert attributes["gen_ai.request.id"] == output["id"]
        assert attributes["gen_ai.request.model"] == simulator.MODEL
        assert attributes["gen_ai.response.finish_reasons"] == output["reasons"]
        assert attributes["vllm.outcome"] == "success"
        assert list(trace.usage) == output["usage"]
        assert attributes["gen_ai.usage.cache_read.input_tokens"] == output["cached"]
        assert not [name for name in attributes if name.startswith("http.")]
        statuses = [{"stop": "stopped", "length": "length"}[reason] for reason in output["reasons"]]
        assert [finish(core)["finish.status"] for core in trace.cores] == statuses
        for core in trace.cores:
            assert trace.phase_names(core) == ["queue", "prefill", "decode"]
    assert call != "cache_hit" or outputs[0]["cached"] > 0


@pytest.mark.parametrize("mode", RUNS)
def test_the_last_spans_of_a_short_script_arrive(runs, mode):
    last = check_spans(runs(mode).receiver.spans)[-1]
    assert list(last.usage) == runs(mode).results["last"]["usage"]
    assert last.request.parent_id == ""
    assert last.phase_names() == ["queue", "prefill", "decode"]


@pytest.mark.parametrize("mode", RUNS)
def test_a_refused_prompt_has_a_span(runs, mode):
    traces = runs(mode).traces(Caller(**runs(mode).results["refused"]["caller"]))
    (refused,) = [trace.check() for trace in traces if not trace.cores]
    assert refused.attributes["vllm.outcome"] == "validation_error"
    assert refused.attributes["vllm.refusal.kind"] == "too_long"
    # vLLM aborts the prompts before it, or in old releases lets them run.
    (earlier,) = [trace for trace in traces if trace.cores]
    assert earlier.attributes["vllm.outcome"] in ("abort", "success")
    direct = runs(mode).trace("too-long", timeout=0)
    assert direct.attributes["vllm.refusal.kind"] == "too_long"


def test_a_request_that_waits_for_its_first_step_is_whole(runs):
    trace = runs("fork").trace("early", timeout=0)
    assert trace.phase_names() == ["queue", "prefill", "decode"]
    assert "vllm.partial" not in trace.attributes


def test_offline_content_is_captured_when_asked_for(runs):
    run = runs("fork")
    choices, chat = (run.results[call] for call in ("three_choices", "chat"))
    trace = run.trace(Caller(**choices["caller"]))
    assert messages(trace, "input") == [("user", "Hello")]
    assert messages(trace, "output") == [("assistant", t) for t in choices["outputs"][0]["texts"]]
    trace = run.trace(Caller(**chat["caller"]))
    assert messages(trace, "input") == [("system", "Be brief."), ("user", "Count.")]


def test_offline_content_is_not_captured_by_default(runs):
    for text in (b"quick brown fox", b"Be brief", b"one two"):
        assert text in runs("fork").receiver.raw
        assert text not in runs("spawn").receiver.raw


@pytest.mark.parametrize("stage", ["off", "killed"])
def test_when_off_or_killed_nothing_is_patched_or_started(runs, stage):
    run = runs("in-process")
    seen = run.results[stage]
    assert {sign: seen[sign] for sign in NOTHING} == NOTHING
    assert run.traces(Caller(**seen["caller"])) == []


def test_patch_and_unpatch_can_be_repeated(runs):
    run = runs("in-process")
    patched, unpatched = run.results["patched"], run.results["unpatched"]
    assert patched["wrappers"] and patched["files"]
    assert len(run.trace(Caller(**patched["caller"])).cores) == 1
    assert run.results["flushed"] is True
    assert unpatched["wrappers"] == []
    assert run.traces(Caller(**unpatched["caller"])) == []
    assert patched["text"] == unpatched["text"] == run.results["off"]["text"]


def test_the_kill_switch_beats_the_launcher(tmp_path):
    run = run_script(SCRIPTS / "plugins.py", tmp_path, env={"TRACE_VLLM_ENABLED": "false"})
    assert run.results == NOTHING
    assert run.receiver.calls == []
