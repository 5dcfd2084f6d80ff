"""Two servers as a prefill node and a decode node, behind a proxy that passes on no header.

The connector is simulated: it answers with the parameters that NIXL's does, and moves no tensors.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from tests.deployments.support import serve
from tests.support.traces import check_spans
from vllm_tracing import simulator

NO_HEADERS = {"traceparent": None}
REQUESTS, RATE = 80, 5


class Seen(NamedTuple):
    """By the client."""

    id: str
    first_token: float
    duration: float
    usage: tuple[int, int]


def through_proxy(prefill, decode, rng):
    """The proxy's two calls, as vLLM's own example proxy makes them."""
    prompt = rng.choices(range(1000, 9000), k=rng.choice((200, 400, 800, 2000)))
    began = time.monotonic()
    asked = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
    first = prefill.complete(prompt, max_tokens=1, kv_transfer_params=asked, headers=NO_HEADERS)
    time.sleep(rng.uniform(0.05, 0.4))
    reply = decode.complete(
        prompt,
        max_tokens=rng.randint(10, 60),
        kv_transfer_params=first.json["kv_transfer_params"],
        vllm_xargs={"sim_remote_tokens": len(prompt), "sim_remote_seconds": len(prompt) / 10_000},
        headers=NO_HEADERS,
        stream=True,
        wait=False,
    )
    name = reply.next_event()["id"]
    first_token, usage = time.monotonic() - began, reply.usage
    return Seen(name, first_token, time.monotonic() - began, usage)


def under_load(prefill, decode):
    rng, calls = random.Random(1), []
    with ThreadPoolExecutor(REQUESTS) as threads:
        for number in range(REQUESTS):
            calls.append(threads.submit(through_proxy, prefill, decode, random.Random(number)))
            time.sleep(rng.expovariate(RATE))
    return [call.result() for call in calls]


def node(directory, role, ratio):
    env = {"TRACE_VLLM_FILE": directory / f"{role}.jsonl", "OTEL_SERVICE_NAME": role}
    env |= {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": ratio}
    options = {"env": env, "wait": False, "step_ms": 20, "token_us": 170}
    return serve(directory / role, *simulator.CONNECTOR_ARGS, **options)


@pytest.mark.parametrize("ratio", [1, 0.2])
def test_a_split_request_is_one_request_with_the_clients_times(tmp_path, ratio):
    with node(tmp_path, "prefill", ratio) as prefill, node(tmp_path, "decode", ratio) as decode:
        for server in (prefill, decode):
            server.wait_until_ready()
        seen = under_load(prefill, decode)
        for server in (prefill, decode):
            server.stop()
            server.wait_until_gone()
            assert server.warnings() == []
    (tmp_path / "client.json").write_text(json.dumps([each._asdict() for each in seen]))
    if ratio == 1:
        links = [
            {
                trace.attributes["vllm.split.id"]
                for trace in check_spans(server.receiver.spans)
                if trace.attributes["vllm.split.role"] == role
            }
            for server, role in ((prefill, "prefill"), (decode, "decode"))
        ]
        assert links[0] == links[1] and len(links[0]) == REQUESTS

    files = tmp_path / "prefill.jsonl", tmp_path / "decode.jsonl"
    summary = json.loads(decode.tool("explain", *files, "--json"))
    assert summary["requests"] == REQUESTS
    for name in ("first_token", "duration"):
        for rank in (50, 90):
            expected = np.percentile([getattr(each, name) for each in seen], rank)
            assert summary["latency"][name][f"p{rank}"] == pytest.approx(expected, rel=0.05)
