"""A stopped export process, and more records than a sender may keep. This needs no engine."""

import os
import signal
import tempfile

import pytest

from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from vllm_tracing import records as r
from vllm_tracing.transport import sender as sending
from vllm_tracing.transport.query import running_servers

REQUESTS = 3000


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as receiver, tempfile.TemporaryDirectory(dir="/tmp") as directory:
        monkeypatch.setenv("TRACE_VLLM_RUNTIME_DIR", directory)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.grpc_endpoint)
        yield receiver


def test_the_sender_never_waits_and_counts_what_it_drops(receiver, monkeypatch):
    monkeypatch.setattr(sending, "MAX_BACKLOG", 64 << 10)
    monkeypatch.setattr(sending, "WAKE_AFTER_TICKS", 10**9)  # Nothing ends a blocked write.
    sender = sending.Sender()
    sender.start()
    try:
        assert sender.wait_for_delivery(30)
        pid = running_servers(10)[0]["export_pid"]
        os.kill(pid, signal.SIGSTOP)
        for number in range(1, REQUESTS + 1):
            request_key = f"{sender.origin}{r.SAMPLED}{number:032x}{number:016x}"
            start = r.CallStart(request_key, None, 1, None, None, None, None, {"a": "b" * 4096})
            sender.note(r.CallEnd(start, 2, 400, "validation_error"))
            sender.send()
        os.kill(pid, signal.SIGCONT)

        dropped = eventually(lambda: running_servers(10)[0]["records_dropped"], "the count")
        assert sender.wait_for_delivery(30)
        assert 0 < len(receiver.spans) == REQUESTS - dropped
    finally:
        sender.stop()
    assert running_servers() == []
