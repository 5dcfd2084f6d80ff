"""Stalls in one of four workers. The truth is that worker's own clock. The last test kills one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.waiting import eventually
from tests.workers.stage import KINDS, RANK, slow_steps
from vllm_tracing import simulator

DETAILS = {
    "compile": "fused_staged_kernel",
    "tuning": "fused_staged_kernel",
    "other_compiler": "fused_staged_kernel",
    "torch_compile": "fused_staged_kernel",
    "kv_load": "load",
    "kv_save": "save",
}


def assert_lost(attributes, cause, seconds):
    assert attributes["vllm.cause.name"] == cause, attributes.get("vllm.cause.text")
    assert slow_steps(attributes)[cause] == pytest.approx(seconds, rel=0.25)


def spans_named(server, name):
    return [span.attributes for span in list(server.receiver.spans) if span.name == name]


@pytest.mark.parametrize(("index", "kind"), list(enumerate(KINDS)), ids=list(KINDS))
def test_a_stall_gets_its_cause_and_its_rank(server, index, kind):
    rank = index % 4
    reply = server.stall(kind, 0.6, rank, tokens=12)
    attributes = server.trace(reply).attributes
    assert_lost(attributes, KINDS[kind], server.stalled_for(reply.json["id"]))
    assert attributes[RANK] == rank and f"(rank {rank}" in attributes["vllm.cause.text"]
    assert attributes.get("vllm.slow_step.detail") == DETAILS.get(kind)


def test_a_kernel_that_triton_really_compiles(server):
    reply = server.stall("real_compile", 0.8, 1, tokens=10)
    attributes = server.trace(reply).attributes
    assert attributes[RANK] == 1 and "slow_step_compile" in slow_steps(attributes)


def test_no_rank_is_named_for_what_all_of_them_do(server):
    reply = server.stall("compile", 0.6, tokens=12)
    attributes = server.trace(reply).attributes
    assert_lost(attributes, "slow_step_compile", server.stalled_for(reply.json["id"]))
    assert RANK not in attributes


def test_no_rank_is_named_for_a_device_that_stands_still(server):
    reply = server.generate(12, vllm_xargs={"sim_freeze_after": 5, "sim_freeze_seconds": 1.5})
    attributes = server.trace(reply).attributes
    lost = slow_steps(attributes)
    # On a crowded host, the core that polls meanwhile also waits for a CPU.
    assert lost.keys() <= {"slow_step_unexplained", "slow_step_cpu"} and RANK not in attributes
    assert sum(lost.values()) == pytest.approx(1.5, rel=0.25)


def test_only_the_operator_learns_an_adapters_name(server):
    hidden = server.trace(server.stall("lora", 0.6, 3, tokens=12))
    assert not [span for span in hidden.spans if "sql-adapter" in str(span.proto)]
    reply = server.stall("lora", 0.6, 3, tokens=12, headers={"traceparent": None})
    assert "(rank 3: sql-adapter)" in server.trace(reply.json["id"]).attributes["vllm.cause.text"]


def load_adapter(server, name):
    path = simulator.make_adapter(server.directory / name)
    reply = server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
    assert reply.status == 200, reply.text


def test_an_adapter_that_is_loaded_between_steps(server):
    stream = server.generate(40, stream=True, wait=False)
    stream.next_event()
    load_adapter(server, "slow-1.5")
    assert stream.text
    attributes = server.trace(stream).attributes
    assert_lost(attributes, "slow_step_lora", server.stalled_for("slow-1.5"))
    assert "--lora-modules" in attributes["vllm.cause.advice"]


def test_an_adapter_that_an_idle_core_is_loading(server):
    with ThreadPoolExecutor() as pool:
        pool.submit(load_adapter, server, "slow-2.5")
        time.sleep(1)
        attributes = server.trace(server.generate(3)).attributes
    assert attributes["vllm.cause.name"] == "slow_step_lora"


def test_slow_steps_that_come_and_go_with_a_request_and_then_with_its_adapter(server):
    load_adapter(server, "heavy")
    texts, ids = [], []
    for _ in range(2):
        stream = server.generate(80, stream=True, wait=False, headers={"traceparent": None})
        name = [stream.next_event() for _ in range(10)][0]["id"]
        # Were a batch of two always slow, the step model would learn that it is.
        server.generate(26)
        reply = server.stall("sleep", 0.15, tokens=12, after=0, steps=12, model="heavy")
        assert stream.text
        ids.append(reply.json["id"])
        texts.append(server.trace(name).attributes["vllm.cause.text"])
    assert f"they came and went with request {ids[0]}." in texts[0]
    assert "they came and went with the requests with the adapter heavy." in texts[1]


def test_a_freeze_names_the_rank_that_never_came(server):
    server.stall("sleep", 12.5, 2, tokens=12)
    eventually(lambda: len(spans_named(server, "vllm.engine.freeze")) == 2, "the freeze's end")
    freeze = spans_named(server, "vllm.engine.freeze")[0]
    assert "waiting for rank 2. Rank 2's main thread is at" in freeze["vllm.freeze.text"]
    assert "stall_sleep" in freeze["vllm.freeze.text"] and list(freeze["vllm.freeze.ranks"]) == [2]
    stacks = [stack for stack in freeze["vllm.freeze.stacks"] if stack.startswith("rank ")]
    assert [stack.partition(":")[0] for stack in stacks] == [f"rank {n}" for n in range(4)]
    assert ["stall_sleep" in stack for stack in stacks] == [False, False, True, False]


def test_explain_shows_the_workers_of_that_freeze(server, tmp_path):
    server.tool("dump", "-o", tmp_path / "dump.jsonl")
    prose = " ".join(server.tool("explain", tmp_path / "dump.jsonl").split())
    assert "Its other workers waited for rank 2." in prose
    assert "stall_sleep" in prose.partition("rank 2:")[2]


def test_the_metric_has_each_cause(server):
    def causes():
        points = server.receiver.latest("vllm.slow_step.time")
        return {point.attributes["vllm.cause.name"] for point in points}

    eventually(lambda: causes() >= set(KINDS.values()), lambda: f"all causes, not {causes()}")


def test_a_worker_that_dies_costs_no_trace(server):
    server.assert_no_state_left()
    assert all("frozen" in line or "freeze" in line for line in server.warnings())
    stream = server.generate(1000, stream=True, wait=False)
    stream.next_event()
    family = psutil.Process(server.pid).children(recursive=True)
    next(p for p in family if p.cmdline()[0].endswith("Worker_TP2")).send_signal(signal.SIGKILL)
    server.process.wait(120)
    server.wait_until_gone()
    assert server.trace(stream).request.attributes["vllm.outcome"] == "engine_error"
    assert len(spans_named(server, "vllm.engine.crash")) == 1
