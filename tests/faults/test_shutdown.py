"""Each way to stop a server: finished requests are delivered, and the rest closed as `shutdown`."""

import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

from tests.faults import staging
from tests.faults.staging import NEW_PID_NAMESPACE
from tests.support.waiting import eventually
from vllm_tracing.schema import names

# No timer sends anything, so all that arrives was sent on the way out.
ONLY_AT_EXIT = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_METRIC_EXPORT_INTERVAL": "600000"}


def assert_stops_cleanly(server, stop):
    finished = server.complete(staging.PROMPT)
    calls = staging.fill_slots_and_queue(server)
    stop()
    try:
        server.process.wait(5)
    except subprocess.TimeoutExpired:
        # Older releases wait for their clients, whom the stopped engine will never answer.
        for call in calls:
            call.reply.hang_up()
        server.process.wait(60)
        received = Counter()
    else:
        received = staging.read_to_the_end(calls)
    staging.assert_nothing_left(server)

    assert server.trace(finished).usage == finished.usage
    for call in calls:
        staging.assert_cut_off(server, call, received, "shutdown")
    points = server.receiver.latest(names.REQUESTS.name)
    counted = {point.attributes["vllm.outcome"]: point.value for point in points}
    assert counted == {"success": 1, "shutdown": len(calls)}


def test_sigterm_with_a_spawned_core_and_a_stopped_export_process(tmp_path):
    with staging.small_server(tmp_path, start="spawn", env=ONLY_AT_EXIT) as server:

        def stop():
            os.kill(server.status()["export_pid"], signal.SIGSTOP)
            server.process.terminate()

        assert_stops_cleanly(server, stop)


def test_ctrl_c_with_a_full_disk(tmp_path):
    env = {**ONLY_AT_EXIT, "TRACE_VLLM_FILE": "/dev/full"}
    with staging.small_server(tmp_path, env=env) as server:
        assert_stops_cleanly(server, lambda: os.killpg(server.pid, signal.SIGINT))
    (warning,) = server.warnings()
    assert "No space left on device" in warning


def test_sigterm_as_the_first_process_of_a_container(tmp_path):
    """The kernel kills the export process the moment that vLLM exits."""
    with staging.small_server(tmp_path, env=ONLY_AT_EXIT, prefix=NEW_PID_NAMESPACE) as server:
        children = Path(f"/proc/{server.pid}/task/{server.pid}/children")
        (first,) = eventually(lambda: children.read_text().split(), "the first process")
        assert 1 in [process["pid"] for process in server.status()["processes"]]
        assert_stops_cleanly(server, lambda: os.kill(int(first), signal.SIGTERM))
    assert server.warnings() == []
