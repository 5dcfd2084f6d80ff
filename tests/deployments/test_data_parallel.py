"""Several cores and API servers, on one host and on two."""

import contextlib
import re

import pytest

from tests.deployments.support import children, isolated, named, other_host, serve
from tests.support.receiver import Receiver
from tests.support.traces import Caller, check_core, check_spans, finish
from tests.support.waiting import eventually


def ranks_on_the_device(server, request_id):
    steps = server.device_steps() if server.device_log_path.exists() else []
    return {step["engine"] for step in steps if any(request_id in r for r in step["requests"])}


def streams(server, count, **fields):
    """Each has begun before the next is sent, so the least busy core takes the next."""
    calls = []
    for _ in range(count):
        call = server.complete("Count", stream=True, wait=False, **fields)
        call.id = call.next_event()["id"]
        calls.append(call)
    return calls


@isolated()
def test_two_cores_and_two_api_servers(tmp_path):
    args = ("--data-parallel-size", "2", "--api-server-count", "2")
    with serve(tmp_path, *args, step_ms=20) as server:
        eventually(lambda: server.log.count("startup complete") == 2, "both API servers", 300)
        replies = [server.complete("Count", max_tokens=30, wait=False) for _ in range(24)]
        ranks = set()
        for reply in replies:
            usage, trace = reply.usage, server.trace(reply)
            assert trace.usage == usage and "vllm.partial" not in trace.attributes
            rank = trace.core.attributes["vllm.engine.index"]
            assert {rank} == ranks_on_the_device(server, reply.json["id"])
            ranks.add(rank)
        assert ranks == {0, 1}

        stopped = server.complete("Count", max_tokens=500, stop=["five"])
        assert finish(server.trace(stopped).core)["finish.status"] == "stopped"
        server.assert_no_state_left()

        in_flight = streams(server, 16, max_tokens=4000)
        assert sum(bool(process["open"]) for process in server.status()["processes"]) == 4
        last = server.complete("Goodbye")
        server.stop()
        server.wait_until_gone()
        assert not list(server.runtime_dir.iterdir())
    assert server.trace(last).usage == last.usage
    for call in in_flight:
        trace = server.trace(call)
        assert trace.attributes["vllm.outcome"] == "shutdown"
        assert trace.core.attributes["vllm.abort.reason"] == "shutdown"
        assert trace.phase_names() == ["queue", "prefill", "decode"]
    assert len(check_spans(server.receiver.spans)) == len(replies) + len(in_flight) + 2
    assert server.warnings() == []


@isolated()
def test_a_queue_on_one_rank_of_a_dense_model_beside_an_idle_one(tmp_path):
    args = ("--data-parallel-size", "2", "--api-server-count", "1", "--max-num-seqs", "2")
    env = {"TRACE_VLLM_FILE": tmp_path / "traces.jsonl"}
    with serve(tmp_path, *args, step_ms=20, env=env) as server:
        first_rank = {"headers": {"x-data-parallel-rank": "0"}}
        holders = streams(server, 2, max_tokens=100, **first_rank)
        waiter = server.complete("Count", **first_rank)
        trace = server.trace(waiter)
        assert {call.status for call in holders} == {200}
        assert ranks_on_the_device(server, waiter.json["id"]) == {0}
        waited = trace.attributes["vllm.time.queue"]
        assert waited > 0.5
        room = trace.core.attributes["vllm.wait.other_engine_had_room"]
        assert room == pytest.approx(waited, rel=0.05)
        assert trace.attributes["vllm.cause.advice"].startswith("Route requests by each engine")
        server.stop()
        server.wait_until_gone()
    sizes = re.findall(
        r'data_parallel_size","value":{"intValue":"?(\d+)', env["TRACE_VLLM_FILE"].read_text()
    )
    assert set(sizes) == {"2"}


@pytest.mark.parametrize("option", ["--api-server-count", "--data-parallel-size"])
@isolated()
def test_vllms_own_endpoint_is_the_default_whichever_process_starts_first(tmp_path, option):
    with Receiver() as receiver:
        args = (option, "2", "--otlp-traces-endpoint", receiver.grpc_endpoint)
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": None}
        with serve(tmp_path, *args, env=env, receiver=receiver) as server:
            reply = server.complete("Count")
            assert server.trace(reply).usage == reply.usage


@isolated()
def test_a_headless_core_on_another_host(tmp_path):
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(other_host())
        far_receiver = host.call(Receiver().start)
        stack.callback(far_receiver.stop)
        args = ["--data-parallel-size", "2", "--data-parallel-size-local", "1"]
        args += ["--data-parallel-address", host.HERE, "--data-parallel-rpc-port", "13345"]
        options = {"step_ms": 20, "wait": False}
        head = stack.enter_context(
            serve(tmp_path / "head", *args, "--api-server-count", "1", **options)
        )
        args += ["--headless", "--data-parallel-start-rank", "1"]
        far = stack.enter_context(
            serve(tmp_path / "far", *args, prefix=host.prefix, receiver=far_receiver, **options)
        )
        head.wait_until_ready()
        assert head.status()["export_pid"] != far.status()["export_pid"]

        whole = [head.complete("Count", max_tokens=30, wait=False) for _ in range(8)]
        usage = {reply: reply.usage for reply in whole}
        unsampled = Caller(sampled=False)
        hidden = [head.complete("Count", caller=unsampled, wait=False) for _ in range(8)]
        assert {reply.json["object"] for reply in hidden} == {"text_completion"}
        dropped = streams(head, 6, max_tokens=4000)
        for call in dropped:
            call.hang_up()
        for server in (head, far):
            server.assert_no_state_left()
        head.stop()
        far.stop_before_the_core_can_say_so()
        for server in (head, far):
            server.wait_until_gone()

    spans = [*head.receiver.spans, *far_receiver.spans]
    assert unsampled.trace_id not in {span.trace_id for span in spans}
    seen = set()
    for call in (*whole, *dropped):
        (request,), (core,) = named(spans, "llm_request", call), named(spans, "llm_core", call)
        assert core.parent_id == request.span_id
        check_core(core, children(spans, core))
        remote = bool(ranks_on_the_device(far, request.attributes["gen_ai.response.id"]))
        assert (core in far_receiver.spans) == remote
        assert core.attributes["vllm.engine.index"] == remote
        assert request.attributes.get("vllm.partial", False) == remote
        assert ("vllm.time.decode" in request.attributes) != remote
        if call in whole:
            tokens = [request.attributes[f"gen_ai.usage.{n}_tokens"] for n in ("input", "output")]
            assert tuple(tokens) == usage[call]
            assert finish(core)["finish.status"] == "length"
        else:
            assert request.attributes["vllm.outcome"] == "client_disconnect"
            assert finish(core)["finish.status"] == "aborted"
            assert core.attributes.get("vllm.abort.unconfirmed", False) == remote
        seen.add((call in whole, remote))
    assert len(seen) == 4, "each core must get both kinds of request"
    assert head.warnings() == far.warnings() == []
