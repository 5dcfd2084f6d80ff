"""What the export process notices between two reads."""

import signal
import socket
import subprocess
import time
from unittest import mock

import pytest
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from tests.support.waiting import eventually
from tests.unit.scenario import ORIGIN, Script
from vllm_tracing.daemon import process as export_process
from vllm_tracing.daemon.cpu_watch import CpuWatch
from vllm_tracing.daemon.intake import Intake, Sender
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


turns = []  # What the export process's loop has done.


class Plugin(SpanProcessor):
    """A sampler too."""

    def __init__(self, argument=None):
        pass

    def on_end(self, span):
        if span.name == "llm_core":
            turns.append("call")

    def should_sample(self, *arguments):
        turns.append("call")
        return ALWAYS_ON.should_sample(*arguments)


@pytest.mark.parametrize("variable", ["TRACE_VLLM_SPAN_PROCESSOR", "OTEL_TRACES_SAMPLER"])
def test_the_sockets_are_read_between_two_calls_of_a_plugin(variable, tmp_path, monkeypatch):
    """Each may take seconds. Heartbeats and the samples of the engine's CPU go with the reads."""
    monkeypatch.setenv(variable, f"{__name__}:Plugin")
    monkeypatch.setenv("TRACE_VLLM_FILE", str(tmp_path / "traces.jsonl"))
    start = time.monotonic_ns()  # By the loop's clock, a call takes a second and all else no time.
    monkeypatch.setattr(export_process, "monotonic_ns", lambda: start + turns.count("call") * 10**9)
    listener = mock.Mock(path=str(tmp_path / "server.sock"), peers=[])
    listener.read.side_effect = lambda timeout: turns.append("read") or []
    script, senders = Script(), {"api": Sender(mock.Mock()), "core": Sender(mock.Mock())}
    script.finish(*[script.streaming() for _ in range(10)])
    process = export_process.ExportProcess(listener, ORIGIN)
    turns.clear()
    for side, record in script.notes:
        process._feed(senders[side], [record])
    process.finish()
    assert turns.count("call") == 10
    assert "call call" not in " ".join(turns)
