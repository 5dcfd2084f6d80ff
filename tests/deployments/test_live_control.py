"""`set`, `dump` and `status` on a server with two engines and two API servers."""

import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.deployments.support import isolated, serve
from tests.faults.rig import request_lines, requests_in
from tests.faults.staging import kill_export_process
from tests.support.traces import check_spans
from tests.support.waiting import eventually
from vllm_tracing.transport.query import RunningServer as ExportProcess

NO_CALLER = {"traceparent": None}
PROCESSES = 7  # The parent, two API servers, and two cores with a worker each.


def serve_some(server, count=12, **headers):
    """Returns their ids. They are sent together, so that both API servers and cores get some."""
    names = [secrets.token_hex(8) for _ in range(count)]
    replies = [
        server.complete("Count", headers={"x-request-id": name, **NO_CALLER, **headers}, wait=False)
        for name in names
    ]
    assert {reply.usage[1] for reply in replies} == {8}
    return names


def traced(server, names):
    """A later request that its caller sampled shows that the others are not merely late."""
    server.assert_no_state_left()
    server.trace(server.complete("Count"))
    return [trace for name in names for trace in server.traces(name)]


def sampled(server, names):
    """On a busy machine any request may be kept for an unusual loss, whatever the ratio."""
    return [trace for trace in traced(server, names) if "vllm.kept_for" not in trace.attributes]


def change_the_sampler(server, tmp_path):
    ratio = "OTEL_TRACES_SAMPLER=parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG=0"
    assert f"{PROCESSES} of {PROCESSES} processes" in server.tool("set", *ratio)
    left_out = serve_some(server)
    assert sampled(server, left_out) == []

    server.tool("dump", "-o", tmp_path / "dump.jsonl")
    dumped = requests_in((tmp_path / "dump.jsonl").read_bytes().splitlines())
    assert all(any(name in each["gen_ai.request.id"] for each in dumped) for name in left_out)

    kill_export_process(server)
    assert "OTEL_TRACES_SAMPLER_ARG=0" in server.tool("status")
    assert sampled(server, serve_some(server)) == []

    server.tool("set", "TRACE_VLLM_KEEP_SLOWER_THAN=1ms")
    for name in serve_some(server):
        assert server.trace(name).attributes["vllm.kept_for"] == "slow"
    server.tool("set", "--reset")


def write_a_file_with_steps(server, tmp_path):
    path = tmp_path / "later.jsonl"
    server.tool("set", f"TRACE_VLLM_FILE={path}", "TRACE_VLLM_STEP_SAMPLE_RATE=1")
    names = serve_some(server, 24)
    eventually(lambda: len(request_lines(path)) == len(names), "the file")

    def engines_with_steps():
        steps = [span for span in list(server.receiver.spans) if span.name == "scheduler_steps"]
        return {span.attributes["vllm.engine.index"] for span in steps}

    eventually(lambda: engines_with_steps() == {0, 1}, "steps of both engines")
    server.tool("set", "--reset")


def pause_with_requests_in_flight(server):
    calls = [server.complete("Count", max_tokens=300, stream=True, wait=False) for _ in range(4)]
    for call in calls:
        call.next_event()
    server.tool("set", "TRACE_VLLM_ENABLED=false")
    untraced = serve_some(server)
    for call in calls:
        usage, trace = call.usage, server.trace(call)
        assert trace.usage == usage and "vllm.partial" not in trace.attributes
        assert trace.phase_names() == ["queue", "prefill", "decode"]
    assert json.loads(server.tool("status", "--json"))[0]["paused"]
    server.tool("set", "TRACE_VLLM_ENABLED=false", "--for", "1s", "--reset")
    eventually(lambda: not server.status()["paused"], "the pause to end")
    assert traced(server, untraced) == []


def switch_a_hundred_times(server):
    def answer(**fields):
        reply = server.complete(["One", "Two"], n=2, max_tokens=6, **fields)
        choices = sorted(reply.json["choices"], key=lambda choice: choice["index"])
        return reply, (reply.status, choices, reply.usage, sorted(reply.headers))

    (_, expected), done = answer(), threading.Event()

    def client():
        answers = []
        while not done.is_set():
            answers.append(answer())
        return answers

    (path,) = server.runtime_dir.glob("*.sock")
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(6)]
        try:
            for value in ("false", "true") * 100:
                changed = ExportProcess(str(path)).ask(
                    "set", {"values": {"TRACE_VLLM_ENABLED": value}}
                )
                assert (changed["processes"], changed["unconfirmed"]) == (PROCESSES, [])
                done.wait(0.05)
        finally:
            done.set()
        answers = [each for finished in clients for each in finished.result()]
    assert [got for _, got in answers if got != expected] == []
    server.assert_no_state_left()
    server.trace(server.complete("Count"))

    by_id = {}
    for span in list(server.receiver.spans):
        by_id.setdefault(span.trace_id, []).append(span)
    seen = [(reply, by_id[reply.trace_id]) for reply, _ in answers if reply.trace_id in by_id]
    assert 0 < len(seen) < len(answers)
    for reply, spans in seen:
        (trace,) = check_spans(spans)
        assert trace.usage == reply.usage and len(trace.cores) == 4, trace
        assert not any("vllm.partial" in span.attributes for span in spans), trace
    print(f"{len(seen)} of {len(answers)} requests were traced")


@isolated()
def test_two_engines_and_two_api_servers_follow_every_change(tmp_path):
    args = ("--data-parallel-size", "2", "--api-server-count", "2")
    with serve(tmp_path, *args, step_ms=10) as server:
        eventually(lambda: server.log.count("startup complete") == 2, "both API servers", 300)
        change_the_sampler(server, tmp_path)
        write_a_file_with_steps(server, tmp_path)
        pause_with_requests_in_flight(server)
        switch_a_hundred_times(server)
        unexpected = [line for line in server.warnings() if "export process" not in line]
        assert unexpected == []
