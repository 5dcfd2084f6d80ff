"""One server's life: it starts, serves, freezes, recovers and crashes."""

import gzip
import time
from importlib.metadata import version

import pytest

from tests.faults import staging
from tests.faults.staging import PROMPT
from tests.support import incidents
from tests.support.receiver import parse_json, spans_in_file, spans_of
from tests.support.traces import Caller, check_spans, seconds
from tests.support.waiting import eventually
from vllm_tracing.schema import names

FREEZE = 13


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("incidents")
    env = {
        "TRACE_VLLM_FILE": directory / "traces.jsonl",
        # Far longer than these tests wait, so whatever arrives was sent at once.
        "OTEL_METRIC_EXPORT_INTERVAL": "3600000",
    }
    with staging.small_server(directory, start="spawn", env=env) as server:
        yield server
    check_spans(server.receiver.spans)


def spans_in_dump(path):
    with gzip.open(path) as lines:
        return [span for line in lines for span in spans_of(parse_json(line))]


def test_the_start_is_a_trace_with_its_stages_and_settings(server):
    startup = incidents.wait_for_one(server, names.STARTUP_SPAN)
    assert not startup.failed
    assert startup.attributes["vllm.version"] == version("vllm")
    assert startup.attributes["vllm.config.max_num_seqs"] == staging.SLOTS
    assert startup.attributes["vllm.config.num_gpu_blocks"] > 0
    stages = incidents.stages_of(startup, server.receiver.spans)
    outer = [name for name, (_, parent) in stages.items() if parent == names.STARTUP_SPAN]
    assert outer == ["imports", "configure", "launch", "workers", "prepare_model"]
    assert stages["profile_memory"][1] == "vllm.startup.prepare_model"
    if tuple(map(int, version("vllm").split(".")[:2])) >= (0, 19):
        assert stages["worker_init"][1] == "vllm.startup.workers"  # One of vLLM's own marks.
    # The log was made just before the process.
    began = min(path.stat().st_mtime for path in server.directory.iterdir())
    assert startup.start_ns / 1e9 <= began + 0.1 and startup.end_ns < time.time_ns()


def test_a_freeze_is_reported_while_it_lasts_and_again_with_its_length(server):
    server.complete(PROMPT, max_tokens=40)
    bystander = staging.begin(server, stream=True, queued=False)
    declined = staging.begin(server, stream=True, queued=False, caller=Caller(sampled=False))
    orders = {"sim_freeze_after": 0, "sim_freeze_seconds": FREEZE}
    call = server.complete(
        PROMPT, vllm_xargs=orders, headers={"x-request-id": "newcomer"}, wait=False
    )
    first = incidents.wait_for_one(server, names.FREEZE_SPAN, freeze_state="ongoing")
    eventually(lambda: incidents.frozen_seconds(server, "step"), "the gauge")
    assert 10 <= seconds(first) < FREEZE and first.attributes["vllm.freeze.of"] == "step"
    assert first.attributes.get("vllm.freeze.expected", 0) < 1  # Absent if the machine is noisy.
    ids = " ".join(first.attributes["vllm.batch.request_ids"])
    assert "newcomer" in ids and bystander.name in ids and declined.name not in ids
    (joined,) = first.attributes["vllm.batch.joined_request_ids"]
    assert "newcomer" in joined and first.attributes["vllm.batch.size"] == 3
    assert {link.trace_id for link in first.links} == {call.trace_id, bystander.reply.trace_id}
    stacks = "\n".join(first.attributes["vllm.freeze.stacks"])
    assert "\nvllm/v1/engine/core.py:" in stacks and "\nvllm_tracing/simulator/" in stacks
    assert "\n/" not in stacks
    eventually(lambda: first.attributes["vllm.freeze.text"] in server.log, "the log")

    second = incidents.wait_for_one(server, names.FREEZE_SPAN, freeze_state="recovered")
    assert second.attributes["vllm.freeze.id"] == first.attributes["vllm.freeze.id"]
    assert seconds(second) == pytest.approx(FREEZE, abs=1)
    eventually(lambda: incidents.frozen_seconds(server, "step") == 0, "the gauge to fall")
    assert call.status == 200
    bystander.reply.hang_up()
    declined.reply.hang_up()
    server.assert_no_state_left()
    saved = {span.name for span in spans_in_dump(incidents.saved_dump(server, "freeze"))}
    assert {names.FREEZE_SPAN, names.STARTUP_SPAN, names.TIMELINE_SPAN, "llm_request"} <= saved


def test_a_crash_tells_those_in_the_step_from_those_that_waited(server):
    *decoding, placeholder = staging.fill(server, queued=False, count=staging.SLOTS)
    fatal = staging.begin(server, stream=True, queued=True, vllm_xargs={"sim_crash_after": 0})
    waiting = staging.fill(server, queued=True, count=2)
    placeholder.reply.hang_up()
    staging.read_to_the_end([*decoding, fatal, *waiting])
    server.process.wait(60)
    server.wait_until_gone()

    crash = incidents.wait_for_one(server, names.CRASH_SPAN, crash_kind="exception")
    (failing_step,) = [step for step in server.device_steps() if step.get("crashed")]
    assert crash.failed and crash.attributes["error.type"] == "RuntimeError"
    assert "vllm_tracing/simulator/clock.py" in crash.attributes["vllm.crash.stack"]
    assert crash.attributes["vllm.crash.text"] in server.log and len(crash.events) == 16
    assert b"simulated device fault" not in server.receiver.raw
    for call in (*decoding, fatal, *waiting):
        was_in_step = any(call.name in name for name in failing_step["requests"])
        assert was_in_step == (call not in waiting)
        assert was_in_step == (call.name in " ".join(crash.attributes["vllm.batch.request_ids"]))
        trace = server.trace(call.reply)
        for span in (trace.request, trace.core):
            assert span.attributes["vllm.crash.id"] == crash.attributes["vllm.crash.id"]
            assert span.attributes["vllm.crash.role"] == ("in_step" if was_in_step else "waiting")
            assert span.attributes.get("vllm.crash.just_joined", False) == (call is fatal)
            assert crash.span_id in [link.span_id for link in span.links]
    assert "vllm.crash.id" not in server.trace(placeholder.reply).attributes
    assert [point.value for point in server.receiver.latest(names.CRASHES.name)] == [1]
    saved = spans_in_dump(incidents.saved_dump(server, "crash"))
    assert incidents.named(saved, names.CRASH_SPAN)
    assert len(incidents.named(saved, "llm_request", crash_role="in_step")) == staging.SLOTS


def test_the_timeline_is_in_the_file_only_and_agrees_with_the_device(server):
    server.stop()
    server.wait_until_gone()
    assert not incidents.named(server.receiver.spans, names.TIMELINE_SPAN)
    spans = spans_in_file(server.directory / "traces.jsonl")
    timeline = incidents.seconds_of(spans).values()
    total = incidents.total_of(timeline)
    steps = [step for step in server.device_steps() if not step.get("crashed")]
    # With async scheduling, the step before the failing one never reports its end.
    assert len(steps) - 1 <= total.steps <= len(steps)
    frozen = [second for second in timeline if not second.steps and second.running > 2.99]
    assert FREEZE - 2 <= len(frozen) <= FREEZE + 1 and min(s.busy for s in frozen) > 0.99
    assert incidents.named(spans, names.STEP_MODEL_SPAN)[-1].attributes["vllm.step_model.steps"]
