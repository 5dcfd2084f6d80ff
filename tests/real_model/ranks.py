"""A real forward pass on two tensor-parallel ranks, and what must hold whatever the model."""

import contextlib
import fcntl
import json
import random
import signal
import time

import psutil

from benchmarks import workload
from tests.real_model.support import RealServer, Stream
from tests.support.waiting import eventually
from tests.workers.stage import RANK, slow_steps

SECONDS = 3.0  # Of a stall: far more than a busy host adds.


@contextlib.contextmanager
def two_ranks(directory, *args, model):
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(directory / "kv")}
    args += ("--tensor-parallel-size=2", "--max-model-len=512", "--max-num-seqs=4")
    args += ("--max-num-batched-tokens=512", "--no-enable-prefix-caching")
    args += ("--disable-hybrid-kv-cache-manager", f"--kv-transfer-config={json.dumps(connector)}")
    args += ("--worker-extension-cls=tests.real_model.extension.Stalls",)
    # With torch.compile, the first step would take minutes.
    env = {"TORCHDYNAMO_DISABLE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    with RealServer(directory, *args, model=model, env=env) as server:
        # The step model learns from these.
        for stream in [Stream(server, "chat", 8 + n, 12 + 6 * (n % 4)) for n in range(8)]:
            stream.verdict()
        yield server
        assert all("frozen" in line or "freeze" in line for line in server.warnings())


def call(server, method, *args):
    body = {"method": method, "args": list(map(str, args))}
    assert server.post("/collective_rpc", body).status == 200


@contextlib.contextmanager
def slow_disk(path):
    """Whoever opens the file waits until `SECONDS` after the first began to."""
    with path.open() as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # Unlike the default, it is harmless.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
        eventually(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK, "a reader")
        time.sleep(SECONDS)


def running(server):
    return Stream(server, "chat", 8, 24).wait_for_tokens(2)


def assert_held_up(stream, cause, rank, detail=None):
    verdict = stream.verdict()
    print(f"\n{verdict.get('vllm.cause.text')} The client's longest gap: {max(stream.gaps):.2f} s")
    # A crowded host also keeps the workers from the CPU in the other steps.
    most = sum(stream.gaps) if cause == "slow_step_cpu" else 1.1 * max(stream.gaps)
    assert 0.7 * SECONDS < slow_steps(verdict)[cause] < most
    # The rank and the detail are those of most of the slow time, which may then be the host's.
    found = verdict.get(RANK), verdict.get("vllm.slow_step.detail")
    is_most = sum(slow_steps(verdict).values()) < 1.5 * SECONDS
    assert found == (rank, detail) or (not is_most and found[0] in (rank, None))


class OnTwoRanks:
    def test_a_trace_has_the_usage_of_the_response(self, server):
        reply = server.complete("The capital of France is", max_tokens=6, ignore_eos=True)
        assert server.trace(reply).usage == reply.usage
        server.assert_no_state_left()

    def test_a_rank_that_collects_garbage(self, server):
        stream = running(server)
        call(server, "stall_next_step", 0, "gc", SECONDS)
        assert_held_up(stream, "slow_step_gc", 0)

    def test_a_rank_that_is_stopped(self, server):
        family = psutil.Process(server.pid).children(recursive=True)
        worker = next(process for process in family if "Worker_TP1" in process.cmdline()[0])
        stream = running(server)
        worker.suspend()
        time.sleep(SECONDS)
        worker.resume()
        assert_held_up(stream, "slow_step_cpu", 1)

    def test_a_call_between_steps(self, server):
        stream = running(server)
        call(server, "stall_now", SECONDS)
        assert_held_up(stream, "slow_step_call", None, "collective_rpc")

    def test_a_kv_load_from_a_slow_disk(self, server):
        prompt = workload.token_ids(random.Random(2), 140)
        server.complete(prompt, max_tokens=1)
        files = (server.directory / "kv").glob("*/*.safetensors")
        with slow_disk(max(files, key=lambda file: file.stat().st_size)):
            stream = running(server)
            reply = server.complete(prompt, max_tokens=1, wait=False)
        assert reply.text and reply.status == 200
        assert_held_up(stream, "slow_step_kv_transfer", None, "load")

    def test_a_hung_collective_names_the_rank_that_never_came(self, server):
        stream = running(server)
        call(server, "stall_next_step", 1, "sleep", 13)
        stream.verdict()
        spans = [span for span in list(server.receiver.spans) if span.name == "vllm.engine.freeze"]
        freeze = spans[-1].attributes
        print(
            f"\n{freeze['vllm.freeze.text']}",
        )
        assert list(freeze["vllm.freeze.ranks"]) == [1]
        assert "extension.py" in freeze["vllm.freeze.text"]
