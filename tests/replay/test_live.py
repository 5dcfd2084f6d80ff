"""Both commands on the file of a live server, whose device is simulated."""

import json
import random
import subprocess
import time
from statistics import median

import pytest

from benchmarks import workload
from tests.support.process import BIN
from tests.support.server import Server
from tests.support.waiting import eventually
from vllm_tracing import simulator

REQUESTS, SYSTEM_PROMPT = 12, 1024


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The server, its trace file, and each request's usage and seconds on the client's clock."""
    directory, rng = tmp_path_factory.mktemp("replay"), random.Random(0)
    path, system = directory / "traces.jsonl", workload.token_ids(rng, SYSTEM_PROMPT)
    env = {"TRACE_VLLM_FILE": str(path), **simulator.device("stairs", scale=6)}
    with Server(directory, "--max-num-batched-tokens=2048", env=env) as server:
        usages, seconds = [], []
        for index in range(REQUESTS):
            prompt, sent = system + workload.token_ids(rng, 100 + 90 * index), time.monotonic()
            usages.append(server.complete(prompt, max_tokens=10 + index).usage)
            seconds.append(time.monotonic() - sent)
        eventually(lambda: path.read_text().count('"llm_request"') == REQUESTS, "the traces")
        yield server, path, usages, seconds


def test_vllm_bench_serve_sends_the_same_traffic_again(recorded, tool, tmp_path):
    server, path, usages, _ = recorded
    dump = tmp_path / "first.jsonl"
    dump.write_bytes(path.read_bytes())
    advice = tool("workload", dump, "-o", tmp_path / "workload.jsonl").err
    words = advice.partition("  vllm ")[2].replace("\\", "").replace("MODEL", server.model).split()
    hits = server.counter("vllm:prefix_cache_hits_total")
    words += ["--base-url", server.url, "--save-result", "--save-detailed"]
    words += ["--result-filename", str(tmp_path / "result.json")]
    subprocess.run([BIN / "vllm", *words], env=server.environment(), check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert list(zip(result["input_lens"], result["output_lens"], strict=True)) == usages
    assert hits == (REQUESTS - 1) * SYSTEM_PROMPT
    assert server.counter("vllm:prefix_cache_hits_total") == 2 * hits
    last = json.loads((tmp_path / "workload.jsonl").read_text().splitlines()[-1])
    assert result["duration"] > last["timestamp"] / 1000 > 5


def test_the_replay_takes_as_long_as_the_client_waited(recorded, tool):
    server, path, _, seconds = recorded
    server.stop()
    answer = tool("whatif", path, "--no-enable-prefix-caching", "--json").json
    replayed, uncached = answer["replay"]["latency"], answer["candidates"][0]["latency"]
    assert replayed["duration"]["p50"] == pytest.approx(median(seconds), rel=0.3)
    # On this device, the system prompt takes about 250 ms.
    assert uncached["first_token"]["p50"] - replayed["first_token"]["p50"] > 0.12
