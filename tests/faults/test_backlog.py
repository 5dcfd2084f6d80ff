"""More records than the export process can take: what waits, what goes, and what is counted."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.rig import (
    SlowReader,
    is_running,
    names_in,
    request_lines,
    requests_in,
    running_rig,
)
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from vllm_tracing.schema import records as r
from vllm_tracing.transport import link, outbox

REQUESTS = 3000
SMALL_SPOOL = 2 << 20


def refuse_many(rig):
    """Each is one record of 4 KB, and one span."""
    for number in range(1, REQUESTS + 1):
        request_key = f"{rig.sender.origin}{r.SAMPLED}{number:032x}{number:016x}"
        start = r.CallStart(request_key, None, 1, None, None, None, "b" * 4096, None)
        rig.sender.note(r.CallEnd(start, 2, 400, "validation_error"))
        rig.sender.send()


def test_the_sender_never_waits_and_counts_what_it_drops(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BACKLOG", 64 << 10)
    monkeypatch.setattr(link, "WAKE_AFTER_TICKS", 10**9)  # Nothing ends a blocked write.
    with Receiver() as receiver:
        with running_rig(OTEL_EXPORTER_OTLP_ENDPOINT=receiver.grpc_endpoint) as rig:
            pid = rig.status()["export_pid"]
            os.kill(pid, signal.SIGSTOP)
            refuse_many(rig)
            os.kill(pid, signal.SIGCONT)

            dropped = eventually(lambda: rig.status()["records_dropped"], "the count")
            assert not rig.flush(), "it must report the loss"
            assert rig.flush(), "and only once"
            assert 0 < len(receiver.spans) == REQUESTS - dropped


def test_a_burst_waits_for_a_slow_destination_even_after_the_server_has_exited(tmp_path, capfd):
    reader = SlowReader(tmp_path / "pipe")
    with running_rig(TRACE_VLLM_FILE=reader.path, TRACE_VLLM_QUEUE_SIZE="256KB") as rig:
        pid = rig.status()["export_pid"]
        names = [name for _ in range(8) for name in rig.serve(150)]
        rig.sender.note(r.Stopping(rig.script.now, leaving=True))
        rig.sender.drain()
        log = []

        def has_said_so():
            log.append(capfd.readouterr().err)
            return f"Process {pid} goes on delivering" in "".join(log)

        reader.read_until(has_said_so, "the notice", interval=0.2)
        status = rig.status()
        assert status["server_has_exited"] and status["behind"] > 1
        reader.read_until(lambda: not is_running(pid), "the rest")
    assert names_in(reader.close()) == dict.fromkeys(names, 1)
    assert "dropped" not in "".join(log) + capfd.readouterr().err


def test_overload_sheds_whole_traces_counts_them_and_keeps_the_failed(tmp_path):
    path = tmp_path / "traces.jsonl"
    with running_rig(TRACE_VLLM_FILE=path, TRACE_VLLM_SPOOL_SIZE=SMALL_SPOOL) as rig:
        pid, failed, made = rig.status()["export_pid"], [], 0
        os.kill(pid, signal.SIGSTOP)  # So that the burst comes at once on any machine.
        while rig.bytes_sent < 0.9 * SMALL_SPOOL:
            failed += rig.serve(2, ending="error")
            made += len(rig.serve(20))
        os.kill(pid, signal.SIGCONT)
        assert not rig.flush()
        status = rig.status()
        assert status["traces_shed"]
        assert status["records_dropped"] == 0
    requests = requests_in(path.read_bytes().splitlines())
    outcomes = {request["gen_ai.request.id"]: request["vllm.outcome"] for request in requests}
    assert {name for name in outcomes if outcomes[name] == "engine_error"} == set(failed)
    assert len(requests) - len(failed) == made - status["traces_shed"]
    assert not any("vllm.partial" in request for request in requests)


@pytest.mark.parametrize("full", ["spool", "backlog"])
def test_a_sender_that_must_drop_records_keeps_the_failed_and_counts_the_rest(
    tmp_path, monkeypatch, full
):
    path, failed, made = tmp_path / "traces.jsonl", [], []
    monkeypatch.setattr(outbox, "MAX_BACKLOG", 256 << 10 if full == "backlog" else 16 << 20)
    monkeypatch.setattr(link, "WAKE_AFTER_TICKS", 10**9)
    spool_size = "64KB" if full == "spool" else ""
    with running_rig(TRACE_VLLM_FILE=path, TRACE_VLLM_SPOOL_SIZE=spool_size) as rig:
        pid, sent = rig.status()["export_pid"], rig.sender._outbox

        def overflow():
            rig.script.now = time.monotonic_ns()
            made.extend(rig.serve(500))
            return sent.refused or sent.is_full

        if full == "backlog":
            os.kill(pid, signal.SIGSTOP)
        eventually(overflow, "it to overflow", 60)
        os.kill(pid, signal.SIGSTOP)  # So that it stays full on any machine.
        for _ in range(3):
            overflow()
            failed += rig.serve(7, ending="error")
        os.kill(pid, signal.SIGCONT)
        eventually(lambda: rig.status()["records_dropped"], "the count")
        assert not rig.flush()
        eventually(lambda: not (sent.refused or sent.dropped), "it to recover")
        made += rig.serve()
        assert made[-1] in names_in(tail(rig, path))
        status = rig.status()
        assert bool(status["spool"]["times_full"]) == (full == "spool")
    requests = requests_in(request_lines(path))
    outcomes = {request["gen_ai.request.id"]: request["vllm.outcome"] for request in requests}
    assert {name for name in outcomes if outcomes[name] != "success"} == set(failed)
    assert len(requests) - len(failed) == len(made) - status["traces_shed"]


def tail(rig, path):
    rig.flush()
    return request_lines(path)[-5:]


def test_flush_waits_for_a_collector_that_comes_back_within_its_timeout():
    with Receiver() as receiver:
        with running_rig(OTEL_EXPORTER_OTLP_ENDPOINT=receiver.grpc_endpoint) as rig:
            receiver.fail(503, signal="traces")
            rig.serve()
            assert not rig.flush(0.5)
            attempts = len(receiver.calls)

            def heal_after_another_failure():
                eventually(lambda: len(receiver.calls) > attempts, "another attempt")
                receiver.heal()

            with ThreadPoolExecutor() as pool:
                pool.submit(heal_after_another_failure)
                assert rig.flush(60)
            assert [span.name for span in receiver.spans].count("llm_request") == 1
