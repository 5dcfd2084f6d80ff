"""Three live replicas: one as it should be, one on a slower card, and one with more load."""

import contextlib
import json
import random
import subprocess
import time

import pytest

from benchmarks import workload
from tests.support.process import BIN
from tests.support.server import Server
from vllm_tracing import simulator

SECONDS, RATE = 30, 3
# Each one's speed and load.
REPLICAS = {"healthy": (1, 1), "hot": (1.3, 1), "liked": (1, 1.5)}


def tool(*words):
    return subprocess.run([BIN / "vllm-tracing", *words], capture_output=True, text=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("replicas"), random.Random(1)
    paths = {name: directory / f"{name}.jsonl" for name in REPLICAS}
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, (slow, _) in REPLICAS.items():
            env = {
                **simulator.device(scale=3 * slow, seed=len(servers)),
                "OTEL_RESOURCE_ATTRIBUTES": f"service.instance.id={name}",
                "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
                "OTEL_TRACES_SAMPLER_ARG": "0.05",
                "TRACE_VLLM_FILE": str(paths[name]),
                "VLLM_WORKER_MULTIPROC_METHOD": "fork",
            }
            servers[name] = stack.enter_context(Server(directory / name, env=env, wait=False))
        for server in servers.values():
            server.wait_until_ready()
        arrivals = sorted(
            ((number + rng.random()) / (RATE * load), name)
            for name, (_, load) in REPLICAS.items()
            for number in range(round(SECONDS * RATE * load))
        )
        start, replies = time.monotonic(), []
        for at, name in arrivals:
            time.sleep(max(start + at - time.monotonic(), 0))
            prompt = workload.token_ids(rng, rng.randint(50, 900))
            options = {"max_tokens": rng.randint(10, 60), "headers": {"traceparent": None}}
            replies.append(servers[name].complete(prompt, wait=False, **options))
        assert {reply.status for reply in replies if reply.text} == {200}
        for server in servers.values():
            server.stop()
    return paths


def test_each_replica_is_named_for_what_it_is(files):
    found = json.loads(tool("explain", *files.values(), "--json").stdout)
    slow, busy = (
        {each["server"].rpartition("/")[2]: each["factor"] for each in found[f"{kind}_servers"]}
        for kind in ("slow", "busy")
    )
    assert slow == {"hot": pytest.approx(1.3, rel=0.06)}
    assert busy == {"liked": pytest.approx(1.5, rel=0.06)}


@pytest.mark.parametrize(("after", "code"), [("hot", 3), ("liked", 0)])
def test_a_slower_card_is_a_regression_and_more_load_is_none(files, after, code):
    result = tool("compare", files["healthy"], files[after], "--check")
    assert result.returncode == code, result.stdout + result.stderr
