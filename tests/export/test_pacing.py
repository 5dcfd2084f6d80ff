"""A burst that is larger than the queues, and a console that takes no more."""

import os
import subprocess
import sys

import pytest

from tests.export.samples import eventually, numbers, sink, trace
from tests.support.receiver import Receiver, spans_in_file
from vllm_tracing.daemon.export.otlp import sink as sink_module


def export_as_room_allows(exporter, count):
    for number in range(count):
        eventually(exporter.has_room)
        exporter.export(trace(number, spans=1, padding=1000), important=False)


@pytest.fixture
def patient(monkeypatch):
    """A busy test machine must not make a healthy destination look stuck."""
    monkeypatch.setattr(sink_module, "PROGRESS_SECONDS", 60)


def test_a_paced_burst_arrives_whole(start, receiver, tmp_path, patient):
    exporter = start(TRACE_VLLM_FILE=tmp_path / "t", TRACE_VLLM_QUEUE_SIZE="64Ki")
    export_as_room_allows(exporter, 1000)
    assert exporter.flush(60)
    assert numbers(receiver.spans) == numbers(spans_in_file(tmp_path / "t")) == list(range(1000))


@pytest.mark.parametrize("fault", ["stop", "hang"])
def test_a_broken_collector_does_not_hold_the_file_back(start, receiver, tmp_path, fault):
    getattr(receiver, fault)()
    exporter = start(
        TRACE_VLLM_FILE=tmp_path / "t",
        TRACE_VLLM_QUEUE_SIZE="64Ki",
        OTEL_EXPORTER_OTLP_TIMEOUT="1h",
    )
    export_as_room_allows(exporter, 300)
    eventually(lambda: not sink(exporter, "file")["queued"])
    exporter.shutdown(1, longest=3600)
    assert numbers(spans_in_file(tmp_path / "t")) == list(range(300))
    dropped_by = sink(exporter)["dropped_by"]
    assert dropped_by.keys() == {"queue_full", "closed"} and sum(dropped_by.values()) == 300


@pytest.mark.parametrize("longest, whole", [(600, True), (1, False)])
def test_shutdown_goes_on_while_traces_are_taken(start, longest, whole, patient):
    exporter = start(
        OTEL_TRACES_EXPORTER="tests.support.example_plugins:SlowExporter",
        OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1,
    )
    for number in range(15):
        exporter.export(trace(number, spans=1), important=False)
    eventually(lambda: exporter.health()["sinks"][0]["sent"])
    exporter.shutdown(0.1, longest=longest)
    [health] = exporter.health()["sinks"]
    assert health["sent"] + health["dropped"] == 15 and (health["sent"] == 15) == whole


def test_a_flush_can_outlast_failed_attempts(start, receiver):
    receiver.fail(503, times=2)
    exporter = start()
    exporter.export(trace(0), important=False)
    assert exporter.flush(60, retry=True) and len(receiver.spans) == 5


def test_a_full_stderr_stops_neither_the_file_nor_the_health_report(receiver, tmp_path):
    script = """
import os
from tests.export.samples import eventually, sink, trace
from vllm_tracing.daemon.export.otlp.exporter import Exporter
from vllm_tracing import guard
guard.log_only_from_a_thread()  # As the export process does.
exporter = Exporter()
exporter.export(trace(0, padding=100_000), important=False)  # More than the pipe holds.
eventually(lambda: sink(exporter)["last_error"] and sink(exporter, "console")["last_error"])
exporter.export(trace(1), important=False)
eventually(lambda: sink(exporter, "file")["sent"] == 10)
os._exit(0)
"""
    receiver.stop()
    variables = {
        "OTEL_TRACES_EXPORTER": "otlp,console",
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc_endpoint,
        "TRACE_VLLM_FILE": str(tmp_path / "t"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE) as child:
        try:
            assert child.wait(40) == 0
        finally:
            child.kill()


def test_a_unix_socket_as_the_endpoint(start, tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "s"
    with Receiver(unix_socket=path) as receiver:
        exporter = start("http", OTEL_EXPORTER_OTLP_ENDPOINT=f"unix://{path}")
        exporter.export(trace(0), important=False)
        assert exporter.flush(60) and len(receiver.spans) == 5
