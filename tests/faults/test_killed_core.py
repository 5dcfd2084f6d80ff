"""A server whose trace file is unwritable overflows a small queue. Then its core is killed."""

import os
import signal

import pytest

from tests.faults import staging
from tests.faults.staging import PROMPT, otlp_health
from tests.support import incidents
from tests.support.waiting import eventually

QUEUE_BYTES = 64 << 10


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed-core")
    (directory / "a-file").touch()  # Permissions would not stop root.
    env = {
        "TRACE_VLLM_FILE": directory / "a-file" / "traces.jsonl",
        "TRACE_VLLM_QUEUE_SIZE": QUEUE_BYTES,
    }
    with staging.small_server(directory, env=env) as server:
        yield server


def test_an_unwritable_trace_file_costs_one_warning(server):
    for _ in range(3):
        reply = server.complete(PROMPT)
        assert server.trace(reply).usage == reply.usage
    (warning,) = eventually(server.warnings, "the warning")
    assert "Cannot write the trace file" in warning and "a-file/traces.jsonl" in warning


def test_a_long_outage_keeps_the_newest_traces_and_counts_the_rest(server):
    server.receiver.stop()
    try:
        replies = [server.complete(PROMPT, max_tokens=2) for _ in range(60)]
        eventually(lambda: otlp_health(server)["dropped"], "the queue to overflow")
    finally:
        server.receiver.start()
    server.trace(replies[-1])
    eventually(lambda: not otlp_health(server)["queued"], "the queue to empty")

    kept = [trace.check() for reply in replies for trace in server.traces(reply)]
    assert {len(trace.spans) for trace in kept} == {5}
    assert otlp_health(server)["dropped"] == (len(replies) - len(kept)) * 5
    assert not server.traces(replies[0])
    assert any("is full" in line and "spans dropped" in line for line in server.warnings())


def test_a_killed_core_fails_every_request_in_flight(server):
    """The last of this module, as the server does not survive it."""
    calls = staging.fill_slots_and_queue(server)
    os.kill(staging.core_pid(server), signal.SIGKILL)
    received = staging.read_to_the_end(calls)
    server.process.wait(60)
    staging.assert_nothing_left(server)

    for call in calls:
        trace = staging.assert_cut_off(server, call, received, "engine_error")
        assert trace.core.attributes["error.type"] == "process_died"
        status = trace.attributes["http.response.status_code"]
        assert status == call.reply.status == (200 if call.stream else 500)
    assert sum("traces.jsonl" in line for line in server.warnings()) == 1

    crash = incidents.wait_for_one(server, "vllm.engine.crash", crash_kind="killed")
    assert crash.attributes["vllm.queue.running"] == staging.SLOTS
    for call in calls:
        role = server.trace(call.reply).attributes["vllm.crash.role"]
        assert role in (("waiting",) if call.queued else ("in_step", "running"))
