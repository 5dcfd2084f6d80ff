"""Traces to a real receiver, in good times and bad."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tests.export.samples import error_of_the_test_span, eventually, numbers, sink, trace, warnings
from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.clients import backoff
from vllm_tracing.daemon.export.otlp.diagnosis import TEST_SPAN

SECRET = "s3cr3t-t0ken"
NO_TIMER = {"OTEL_BSP_SCHEDULE_DELAY": "10m"}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf", "http/json"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_timer_delivers(start, receiver, protocol, compression, logged):
    exporter = start(
        protocol,
        OTEL_BSP_SCHEDULE_DELAY=20,
        OTEL_EXPORTER_OTLP_COMPRESSION=compression,
        OTEL_EXPORTER_OTLP_HEADERS="X-Key=a%20b",
    )
    exporter.export(trace(7), important=False)
    assert numbers(receiver.wait_for(lambda spans: spans)) == [7] * 5
    [call] = receiver.calls
    assert (call.protocol, call.headers["x-key"]) == (protocol, "a b")
    if protocol != "grpc":
        assert call.headers.get("content-encoding", "none") == compression
    assert exporter.flush(10)
    assert sink(exporter).items() >= {"sent": 5, "dropped": 0, "queued": 0}.items()
    assert logged == []


def test_batches_and_huge_traces_stay_under_the_grpc_limit(start, receiver):
    exporter = start(**NO_TIMER)
    for number in range(60):
        exporter.export(trace(number, padding=20_000), important=False)
    receiver.wait_for(lambda spans: spans)  # A full batch does not wait for the timer.
    exporter.export(trace(60, padding=2_000_000), important=False)
    assert exporter.flush(30)
    assert numbers(receiver.spans) == sorted(list(range(61)) * 5)


def test_the_batch_limit_keeps_traces_whole(start, receiver):
    exporter = start(OTEL_BSP_MAX_EXPORT_BATCH_SIZE=12, **NO_TIMER)
    for number in range(6):
        exporter.export(trace(number), important=False)
    assert exporter.flush(10)
    assert (len(receiver.calls), len(receiver.spans)) == (3, 30)


def test_flush_from_many_threads(start, receiver):
    exporter = start(**NO_TIMER)
    one_at_a_time = threading.Lock()

    def export_and_flush(number):
        with one_at_a_time:
            exporter.export(trace(number), important=False)
        return exporter.flush(20) and number in numbers(receiver.spans)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(export_and_flush, range(40)))


@pytest.mark.parametrize("status", [429, 503])
def test_a_retry_waits_as_long_as_the_server_asks(start, receiver, protocol, status):
    receiver.fail(status, retry_after=0.4, times=1)
    exporter = start(protocol)
    exporter.export(trace(0), important=False)
    assert not exporter.flush(10)
    assert exporter.flush(10)
    first, second = receiver.calls
    assert second.at - first.at >= 0.39
    assert (len(receiver.spans), sink(exporter)["dropped"]) == (5, 0)


@pytest.mark.parametrize(
    "protocol, status, retried",
    [("http", status, status in (429, 502, 504)) for status in (400, 401, 404, 429, 500, 502, 504)]
    # gRPC's RESOURCE_EXHAUSTED is final unless it comes with a RetryInfo.
    + [("grpc", status, status == 503) for status in (400, 401, 404, 429, 500, 503)],
)
def test_only_retryable_answers_are_retried(start, receiver, protocol, status, retried, logged):
    receiver.fail(status, message="the reason", times=1)
    exporter = start(protocol, OTEL_BSP_SCHEDULE_DELAY=1)
    exporter.export(trace(0), important=False)
    eventually(lambda: not sink(exporter)["queued"] and logged)
    assert (len(receiver.calls), sink(exporter)["dropped"]) == ((2, 0) if retried else (1, 5))
    [warning] = warnings(logged)
    assert "the reason" in warning and f"{0 if retried else 5} spans dropped" in warning


def test_backoff_grows_has_jitter_and_is_capped():
    assert backoff(1) <= 0.1 < backoff(3) <= 0.4
    late = {backoff(100_000) for _ in range(50)}
    assert len(late) > 1 and 2 <= min(late) and max(late) <= 4


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf", "http/json"])
def test_partial_success_is_counted_and_not_retried(start, receiver, protocol, logged):
    receiver.reject(2, "too old")
    exporter = start(protocol)
    exporter.export(trace(0), important=False)
    assert not exporter.flush(10)
    assert (sink(exporter)["sent"], sink(exporter)["dropped"], len(receiver.calls)) == (3, 2, 1)
    assert "rejected 2 spans (too old)" in logged[0]


def test_five_minutes_of_traffic_outlast_an_outage(start, receiver, protocol, logged):
    exporter = start(protocol)
    exporter.export(trace(0, spans=1), important=False)
    assert exporter.flush(10)
    receiver.stop()
    for number in range(1, 20 * 300):
        exporter.export(trace(number, spans=1, padding=4000), important=False)
    assert not exporter.flush(600) and not exporter.flush(600)
    assert "refused" in sink(exporter)["last_error"].lower()
    receiver.start()
    assert numbers(receiver.wait_for(lambda spans: len(spans) >= 6000)) == list(range(6000))
    assert exporter.flush(10) and sink(exporter)["last_error"] is None
    assert len(warnings(logged)) == 1 and "again; 0 spans dropped" in logged[-1]


@pytest.mark.parametrize(
    "limit", [{"TRACE_VLLM_QUEUE_SIZE": "54KB"}, {"OTEL_BSP_MAX_QUEUE_SIZE": 50}]
)
def test_a_full_queue_sheds_whole_traces_unimportant_ones_first(start, receiver, limit, logged):
    receiver.fail(503, retry_after=1, times=1)
    exporter = start(**limit)
    exporter.export(trace(0, padding=1000), important=True)
    assert not exporter.flush(10)
    for number in range(1, 40):
        exporter.export(trace(number, padding=1000), important=number < 3)
    assert exporter.flush(10)
    assert numbers(receiver.spans) == sorted([0, 1, 2, *range(33, 40)] * 5)
    assert sink(exporter)["dropped"] == 150
    assert sum("is full" in line for line in logged) == 1
    exporter.shutdown(5)
    assert "150 spans dropped in all" in logged[-1]


def test_important_traces_stay_in_order_through_retries_until_only_they_are_left(start, receiver):
    receiver.fail(503)
    exporter = start(OTEL_BSP_MAX_QUEUE_SIZE=4, OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1, **NO_TIMER)
    for number in range(20):
        exporter.export(trace(number, spans=1), important=number % 3 == 0)
        assert not exporter.flush(10)
    receiver.heal()
    assert exporter.flush(10, retry=True)
    assert numbers(receiver.spans) == [9, 12, 15, 18]
    assert sink(exporter)["dropped_by"] == {"queue_full": 16}


def test_an_attempt_times_out_and_is_retried(start, receiver, protocol):
    receiver.hang()
    exporter = start(protocol, OTEL_EXPORTER_OTLP_TIMEOUT=300)
    exporter.export(trace(0), important=False)
    assert not exporter.flush(600)
    assert "answer within 0.3 s" in sink(exporter)["last_error"]
    receiver.heal()
    receiver.wait_for(lambda spans: len(spans) >= 5)


def test_shutdown_rides_out_a_blip(start, receiver, protocol):
    receiver.fail(503, times=2)
    exporter = start(protocol, **NO_TIMER)
    exporter.export(trace(0), important=False)
    exporter.shutdown(20)
    assert len(receiver.spans) == 5


def test_shutdown_gives_up_early_on_a_dead_collector(start, receiver, logged):
    exporter = start(**NO_TIMER)
    receiver.stop()
    exporter.export(trace(0), important=False)
    exporter.shutdown(3600)
    assert "5 spans dropped in all" in logged[-1] and "refused" in logged[-1]
    exporter.export(trace(1), important=False)
    assert sink(exporter).items() >= {"dropped": 10, "queued": 0}.items()


def test_a_process_exits_although_the_collector_hangs(start, receiver, protocol):
    start(protocol, OTEL_EXPORTER_OTLP_TIMEOUT="50m")
    receiver.hang()
    script = """
import sys
from tests.export.samples import trace
from vllm_tracing.daemon.export.otlp.exporter import Exporter
exporter = Exporter()
exporter.export(trace(0), important=False)
sys.stdin.readline()
exporter.shutdown(0.5)
"""
    with subprocess.Popen(
        [sys.executable, "-W", "error::ResourceWarning", "-c", script],
        env={
            **os.environ,
            "OTEL_METRICS_EXPORTER": "otlp",
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            receiver.wait_for(lambda: receiver.calls)
            _, log = child.communicate("\n", timeout=60)
        finally:
            child.kill()
    assert child.returncode == 0
    [line] = log.splitlines()
    assert "5 spans dropped in all" in line and "no answer" in line


def test_shutdown_leaves_no_thread(start):
    exporter = start(OTEL_METRICS_EXPORTER="otlp")
    exporter.export(trace(0), important=False)
    exporter.shutdown(10)
    eventually(lambda: not [t for t in threading.enumerate() if t.name.startswith("vllm-tracing")])


@pytest.mark.guard_fires
def test_a_trace_that_cannot_be_encoded_spoils_no_other(start, receiver, logged):
    exporter = start()
    exporter.export([replace(trace(0)[0], trace_id="abcd"), *trace(0)], important=False)
    exporter.export(trace(1), important=False)
    assert exporter.flush(10)
    assert (numbers(receiver.spans), sink(exporter)["dropped"]) == ([1] * 5, 6)
    assert guard.FAILURE_MARK in logged[0]


def test_an_invalid_endpoint_costs_one_warning(start, logged):
    exporter = start(OTEL_EXPORTER_OTLP_ENDPOINT="no such thing", OTEL_METRICS_EXPORTER="otlp")
    exporter.export(trace(0), important=False)
    assert not exporter.flush(10)
    exporter.shutdown(5)
    assert len(warnings(logged)) == 1 and sink(exporter)["dropped"] == 5
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in error_of_the_test_span()


def test_a_server_cannot_echo_secrets_or_escapes_into_the_log(start, receiver, protocol, logged):
    receiver.fail(401, message=f"bad token {SECRET}\x1b[2J\nforged")
    exporter = start(protocol, OTEL_EXPORTER_OTLP_HEADERS=f"authorization=Bearer {SECRET}")
    exporter.export(trace(0), important=False)
    assert not exporter.flush(10)
    assert "(bad token *** [2J forged). Check OTEL_EXPORTER_OTLP_HEADERS" in logged[0]
    assert SECRET not in repr([logged, exporter.health()])


def test_credentials_in_the_url_are_sent_and_not_shown(start, receiver, logged):
    url = f"http://me:p%40ss@127.0.0.1:{receiver.http_port}?key={SECRET}"
    exporter = start("http", OTEL_EXPORTER_OTLP_ENDPOINT=url)
    exporter.export(trace(0), important=False)
    assert exporter.flush(10)
    assert receiver.calls[0].headers["authorization"] == "Basic bWU6cEBzcw=="
    assert receiver.calls[0].path == f"/v1/traces?key={SECRET}"
    receiver.stop()
    exporter.export(trace(1), important=False)
    assert not exporter.flush(10)
    assert logged and not any(secret in repr(logged) for secret in (SECRET, "p%40ss", "p@ss"))


def test_the_test_span(start, receiver, protocol):
    start(protocol)
    os.environ.update(OTEL_METRICS_EXPORTER="otlp", OTEL_METRIC_EXPORT_INTERVAL="1")
    assert error_of_the_test_span() is None
    assert [call.signal for call in receiver.calls] == ["traces"]
    assert [span.name for span in receiver.spans] == [TEST_SPAN]
    receiver.hang()
    assert "answer within 0.2 s" in error_of_the_test_span(0.2)


def test_common_mistakes_are_named(start, receiver):
    def error(protocol, url):
        start(protocol, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=url)
        return error_of_the_test_span()

    assert "PROTOCOL=http/protobuf" in error("grpc", receiver.http_endpoint)
    assert "PROTOCOL=grpc" in error("http", receiver.grpc_endpoint)
    assert "path may be wrong" in error("http", receiver.http_endpoint)
    for protocol, port in [("grpc", receiver.grpc_port), ("http", receiver.http_port)]:
        assert error(protocol, f"https://127.0.0.1:{port}/v1/traces")
    assert receiver.calls == []


def test_the_console(start, capfd):
    exporter = start(OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="console")
    exporter.export(trace(0), important=False)
    exporter.shutdown(10)
    lines = capfd.readouterr().err.splitlines()
    assert [line.split('"')[1] for line in lines] == ["resourceSpans", "resourceMetrics"]


def test_an_exit_waits_for_a_failure_only_while_it_is_recent(start, receiver, monkeypatch):
    monkeypatch.setattr("vllm_tracing.daemon.export.otlp.sink.FAILURE_WAIT", 4)
    exporter = start()
    exporter.export(trace(0), important=False)
    assert exporter.flush(10)
    receiver.stop()
    exporter.export([replace(trace(1)[0], failed=True)], important=True)
    exporter.shutdown(0.1, longest=3600)
    assert sink(exporter)["dropped_by"] == {"closed": 1}
