"""Workers of a release that lacks some of what we attach to, such as vLLM's JIT monitor."""

import json
import time

import psutil
import pytest

from tests.support.server import Server
from tests.workers.stage import HEADS, RANK, slow_steps


def test_a_missing_target_costs_only_its_own_detail(tmp_path):
    args = ("--tensor-parallel-size=2", "--distributed-executor-backend=mp")
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    heads = f"--hf-overrides={json.dumps(HEADS)}"
    with Server(tmp_path, *args, heads, env=env, step_ms=20) as server:
        for tokens in (30, 60, 90):
            server.trace(server.complete("Hello", max_tokens=tokens, ignore_eos=True))
        family = psutil.Process(server.pid).children(recursive=True)
        worker = next(process for process in family if "Worker_TP1" in process.cmdline()[0])
        stream = server.complete("Hello", max_tokens=50, ignore_eos=True, stream=True, wait=False)
        stream.next_event()
        worker.suspend()
        time.sleep(2)
        worker.resume()
        assert stream.text
        verdict = server.trace(stream).attributes
        assert verdict[RANK] == 1
        assert slow_steps(verdict)["slow_step_cpu"] == pytest.approx(2, rel=0.3)
        assert server.warnings() == []
