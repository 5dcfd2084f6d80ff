"""One server outlives the faults of its collector and its export process. Then its device fails."""

import os
import re
import signal
import time

import pytest

from tests.faults import staging
from tests.faults.staging import BACK_WITHIN, PROMPT, kill_export_process, otlp_health
from tests.support import incidents
from tests.support.waiting import eventually
from vllm_tracing.schema import names

SPANS_EACH = 5  # llm_request, llm_core, and queue, prefill and decode.


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "2000"}
    directory = tmp_path_factory.mktemp("outages")
    with staging.small_server(directory, protocol="http/protobuf", env=env) as server:
        # The first export process sends it, so that it is in none of the later ones' counts.
        incidents.wait_for_one(server, "vllm.engine.startup")
        yield server


@pytest.fixture
def server(_server):
    """With a new export process, whose counts are zero and whose log holds back nothing."""
    eventually(lambda: not otlp_health(_server)["queued"], "earlier spans to leave")
    kill_export_process(_server)
    _server.log_before = len(_server.log)
    yield _server
    _server.receiver.heal()


def wait_for_log(server, pattern):
    return eventually(
        lambda: re.search(pattern, server.log[server.log_before :]),
        lambda: f"{pattern!r} in {server.warnings()}",
    )


def serve_some(server, count=5):
    replies = [server.complete(PROMPT, max_tokens=3) for _ in range(count)]
    assert [reply.usage for reply in replies] == [(len(PROMPT), 3)] * count
    return replies


def assert_whole(server, replies, timeout=30):
    for reply in replies:
        trace = server.trace(reply, timeout=timeout)
        assert trace.usage == reply.usage
        assert len(trace.spans) == SPANS_EACH and "vllm.partial" not in trace.attributes


def attempts(server):
    return [call.at for call in list(server.receiver.calls) if call.signal == "traces"]


def test_a_hanging_collector_holds_up_no_request(server):
    server.receiver.hang()
    replies = serve_some(server)
    wait_for_log(server, r"Cannot send traces to .*no answer within 2 s.* 0 spans dropped")
    replies += serve_some(server)
    assert not any(server.traces(reply) for reply in replies)
    server.receiver.heal()
    assert_whole(server, replies)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_collector_gets_everything_later_and_no_sooner_than_it_asked(server, status):
    server.receiver.fail(status, retry_after=1)
    earlier = len(attempts(server))
    replies = serve_some(server)
    wait_for_log(server, rf"Cannot send traces to .*{status}.*retried; 0 spans dropped")
    eventually(lambda: len(attempts(server)) >= earlier + 2, "a retry")
    first, second = attempts(server)[earlier:][:2]
    assert second - first >= 1
    server.receiver.heal()
    assert_whole(server, replies)
    assert otlp_health(server)["dropped"] == 0


def test_spans_refused_with_404_are_counted_and_not_retried(server):
    server.receiver.fail(404, signal="traces")
    refused = serve_some(server)
    wait_for_log(server, r"Cannot send traces to .*404.* [1-9]\d* spans dropped")
    eventually(lambda: otlp_health(server)["dropped"] == len(refused) * SPANS_EACH, "the count")
    server.receiver.heal()
    assert_whole(server, serve_some(server))
    assert not any(server.traces(reply) for reply in refused)
    wait_for_log(server, rf"again; {len(refused) * SPANS_EACH} spans dropped")


def test_nothing_is_lost_when_the_collector_returns_after_30_s_at_20_requests_a_second(server):
    sent = 600 * SPANS_EACH
    server.receiver.stop()
    try:
        replies, start = [], time.monotonic()
        for number in range(600):
            time.sleep(max(start + number / 20 - time.monotonic(), 0))
            replies.append(server.complete(PROMPT, max_tokens=2, wait=False))
        assert {reply.usage for reply in replies} == {(len(PROMPT), 2)}
    finally:
        server.receiver.start()
    wait_for_log(server, r"Cannot send traces to .*refused")
    eventually(lambda: otlp_health(server)["sent"] == sent, "the backlog", interval=0.5)
    wanted = {reply.trace_id for reply in replies}
    arrived = [trace.check() for trace in server.traces() if trace.request.trace_id in wanted]
    assert sorted(trace.request.trace_id for trace in arrived) == sorted(wanted)
    assert {len(trace.spans) for trace in arrived} == {SPANS_EACH}


def test_a_killed_export_process_is_replaced_and_what_it_held_is_counted(server):
    assert_whole(server, serve_some(server))
    time.sleep(1)  # For the receipt; without it the count is only an upper bound.
    server.receiver.fail(503)
    held = serve_some(server, 7)
    eventually(lambda: otlp_health(server)["queued"] == len(held) * SPANS_EACH, "them to queue")
    running = staging.begin(server, stream=True, queued=False)
    server.log_before = len(server.log)
    kill_export_process(server)
    server.receiver.heal()

    assert_whole(server, serve_some(server), BACK_WITHIN)
    wait_for_log(server, rf"Up to {len(held)} traces of finished requests were dropped")
    assert server.status()["records_dropped"] == len(held)
    metric = names.RECORDS_DROPPED.name
    eventually(lambda: len(held) in [p.value for p in server.receiver.latest(metric)], metric)
    assert not any(server.traces(reply) for reply in held)

    assert running.reply.next_event()["choices"]
    running.reply.hang_up()
    survivor = server.trace(running.reply)
    assert survivor.attributes["vllm.outcome"] == "client_disconnect"
    assert survivor.attributes["vllm.partial"] and survivor.cores
    server.assert_no_state_left()


def test_requests_served_while_there_is_no_export_process_are_traced(server):
    staging.kill_and_wait(server.status()["export_pid"])
    assert_whole(server, serve_some(server, 10), BACK_WITHIN)


def test_a_stopped_export_process_is_woken_and_nothing_is_lost(server):
    before = server.status()
    os.kill(before["export_pid"], signal.SIGSTOP)
    assert_whole(server, serve_some(server), BACK_WITHIN)
    wait_for_log(server, "The export process is silent; waking it")
    after = server.status()
    assert after["export_pid"] == before["export_pid"]
    assert after["records_dropped"] == before["records_dropped"]


def test_a_device_exception_during_an_outage_fails_every_request_in_flight(server):
    """The last of this module, as the server does not survive it."""
    assert_whole(server, serve_some(server, 1))
    *running, placeholder = staging.fill(server, queued=False, count=staging.SLOTS)
    fatal = staging.begin(server, stream=True, queued=True, vllm_xargs={"sim_crash_after": 4})
    queued = staging.fill(server, queued=True, count=2)
    server.receiver.fail(503)
    placeholder.reply.hang_up()
    calls = [*running, fatal._replace(queued=False), *queued]
    received = staging.read_to_the_end(calls)
    time.sleep(8)
    server.receiver.heal()
    server.process.wait(60)
    staging.assert_nothing_left(server)

    assert len(incidents.named(server.receiver.spans, names.CRASH_SPAN)) == 1
    for call in calls:
        trace = staging.assert_cut_off(server, call, received, "engine_error")
        assert trace.core.attributes["error.type"] == "RuntimeError"
        status = trace.attributes["http.response.status_code"]
        assert status == call.reply.status == (200 if call.stream else 500)
    assert b"simulated device fault" not in server.receiver.raw
