"""Starts that fail, and freezes and a killed core with two engines and two API servers."""

import os
import signal
import time

import pytest

from tests.deployments.support import isolated, serve
from tests.support import incidents
from tests.support.receiver import spans_in_file
from tests.support.server import Server
from tests.support.traces import check_spans, seconds
from tests.support.waiting import eventually
from vllm_tracing.schema import names


def stream(server, **fields):
    call = server.complete("Count", stream=True, wait=False, max_tokens=8000, **fields)
    call.id = call.next_event()["id"]
    return call


def engine_of(server, call):
    steps = server.device_steps()
    (engine,) = {step["engine"] for step in steps if any(call.id in r for r in step["requests"])}
    return engine


def pids(server, title):
    def has_title(pid):
        with open(f"/proc/{pid}/cmdline") as command:
            return title in command.read()

    return [process["pid"] for process in server.status()["processes"] if has_title(process["pid"])]


@isolated()
def test_two_engines_and_two_api_servers(tmp_path):
    args = ("--data-parallel-size", "2", "--api-server-count", "2")
    env = {"TRACE_VLLM_FILE": tmp_path / "traces.jsonl", "TRACE_VLLM_NAME_CULPRITS": "false"}
    with serve(tmp_path, *args, step_ms=20, env=env) as server:
        eventually(lambda: server.log.count("startup complete") == 2, "both API servers", 300)
        for rank in (0, 1):
            startup = incidents.wait_for_one(server, names.STARTUP_SPAN, engine_index=rank)
            assert {"imports", "workers"} <= set(
                incidents.stages_of(startup, server.receiver.spans)
            )
        calls = [stream(server) for _ in range(16)]
        engines = {call.id: engine_of(server, call) for call in calls}
        assert set(engines.values()) == {0, 1}
        time.sleep(2)  # Each process has then answered a probe.

        (core,), api_server = pids(server, "EngineCore_DP1"), pids(server, "APIServer")[0]
        stopped_at = time.monotonic()
        for pid in (core, api_server):
            os.kill(pid, signal.SIGSTOP)
        try:
            frozen = {
                of: incidents.wait_for_one(server, names.FREEZE_SPAN, freeze_of=of).attributes
                for of in ("step", "event_loop")
            }
            assert time.monotonic() - stopped_at < 15
        finally:
            length = time.monotonic() - stopped_at
            for pid in (core, api_server):
                os.kill(pid, signal.SIGCONT)
        assert (frozen["step"]["process.pid"], frozen["step"]["vllm.engine.index"]) == (core, 1)
        assert frozen["event_loop"]["process.pid"] == api_server
        for of, attributes in frozen.items():
            assert "stopped by a signal" in attributes["vllm.freeze.text"]
            assert "vllm.batch.request_ids" not in attributes
            # A stopped process gives no stack, but its workers do.
            assert all(s.startswith("rank ") for s in attributes.get("vllm.freeze.stacks", ()))
            over = incidents.wait_for_one(
                server, names.FREEZE_SPAN, freeze_of=of, freeze_state="recovered"
            )
            assert seconds(over) == pytest.approx(length, abs=2) and not over.links

        os.kill(core, signal.SIGKILL)
        server.process.wait(120)
        server.wait_until_gone()

    crash = incidents.wait_for_one(server, names.CRASH_SPAN)
    assert crash.attributes["vllm.engine.index"] == 1 and not crash.links
    assert crash.attributes["vllm.crash.kind"] == "killed"
    assert crash.attributes["vllm.crash.signal"] == "SIGKILL"
    for call in calls:
        role = server.trace(call).attributes.get("vllm.crash.role")
        assert role in (("in_step", "running") if engines[call.id] else ("other_engine", None))
    check_spans(server.receiver.spans)
    in_file = spans_in_file(tmp_path / "traces.jsonl")
    for rank in (0, 1):
        running = max(second.running for second in incidents.seconds_of(in_file, rank).values())
        assert running == list(engines.values()).count(rank)


@pytest.mark.parametrize(
    ("args", "stage"),
    [
        (("--max-model-len", "100000000"), "configure"),
        (("--worker-cls", "no_such_module.Worker"), "worker_init"),
    ],
)
def test_a_start_that_fails_is_one_trace(tmp_path, args, stage):
    with Server(tmp_path, *args, wait=False) as server:
        assert server.process.wait(600) != 0
        server.wait_until_gone()
    startup = incidents.wait_for_one(server, names.STARTUP_SPAN)
    assert startup.failed and startup.attributes["error.type"] in server.log
    assert startup.attributes["vllm.startup.failed_stage"] == stage
    assert incidents.stages_of(startup, server.receiver.spans)[stage][0].failed
    assert not incidents.named(server.receiver.spans, names.CRASH_SPAN)
