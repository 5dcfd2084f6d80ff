"""What the export process notices between two reads."""

import signal
import socket
import subprocess
import time
from unittest import mock

from tests.support.waiting import eventually
from vllm_tracing.daemon.cpu_watch import CpuWatch
from vllm_tracing.daemon.intake import Intake
from vllm_tracing.transport import procfs


def test_the_end_of_a_process_ends_a_nap(tmp_path):
    """A core's death is dated by its end-of-file, and must come before the stop that it causes."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        listener = mock.Mock(path=str(tmp_path / "server.sock"), peers=[mock.Mock(connection=ours)])
        intake = Intake(listener, mock.Mock(), mock.Mock(), mock.Mock())
        theirs.sendall(b"its last records")
        theirs.shutdown(socket.SHUT_WR)
        intake.nap(24 * 3600)
        assert ours.recv(100) == b"its last records"


def test_a_stopped_process_is_without_a_cpu():
    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            eventually(lambda: procfs.state_of(process.pid) in procfs.STOPPED, "the stop")
            watch, start = CpuWatch(process.pid), time.monotonic_ns()
            time.sleep(0.1)
            watch.tick(end := time.monotonic_ns())
            assert watch.time_without_cpu(start, end) > 0.09
        finally:
            process.kill()
