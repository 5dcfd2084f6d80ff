"""Whatever the sampling, the commands agree with the clocks of a live server's clients."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.server import Server
from tests.support.traces import Caller
from tests.support.waiting import eventually

REQUESTS, A_SECOND = 80, 40


class Call(NamedTuple):
    tenant: str
    sent: float
    first_token: float
    duration: float
    usage: tuple[int, int]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {
        "TRACE_VLLM_TENANT": "header:x-tenant",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
    }
    # Few slots, so that a queue of seconds forms, and sampling keeps the slow requests.
    with Server(tmp_path_factory.mktemp("server"), "--max-num-seqs", "3", env=env) as server:
        server.complete("Hello")
        yield server


def call(server, number, began, callers_sample):
    rng, tenant = random.Random(number), "batch" if number % 6 == 0 else "chat"
    prompt = [rng.randrange(100, 9000) for _ in range(1200 if tenant == "batch" else 40)]
    headers = {"x-tenant": tenant} | ({} if callers_sample else {"traceparent": None})
    options = {"max_tokens": rng.randint(30, 60), "ignore_eos": True, "stream": True, "wait": False}
    time.sleep(max(began + number / A_SECOND - time.monotonic(), 0))
    sent = time.monotonic()
    reply = server.complete(prompt, headers=headers, caller=Caller(number % 10 == 0), **options)
    reply.next_event()
    first_token, usage = time.monotonic() - sent, reply.usage
    return Call(tenant, sent, first_token, time.monotonic() - sent, usage)


@pytest.mark.parametrize(("ratio", "callers_sample"), [(0.05, False), (0, False), (1, True)])
def test_counts_percentiles_and_the_workload(server, tmp_path, ratio, callers_sample):
    file = tmp_path / "traces.jsonl"
    server.tool("set", f"OTEL_TRACES_SAMPLER_ARG={ratio}", f"TRACE_VLLM_FILE={file}")
    with ThreadPoolExecutor(REQUESTS) as pool:
        began = time.monotonic()
        calls = list(pool.map(lambda n: call(server, n, began, callers_sample), range(REQUESTS)))
    server.assert_no_state_left()

    def whole():
        server.tool("dump", "-o", "/dev/null")  # This writes the log ahead of its time.
        summary = json.loads(server.tool("explain", file, "--json"))
        return summary["requests"] >= REQUESTS and summary

    summary = eventually(whole, "the log", interval=0.5)
    assert summary["requests"] == REQUESTS > summary["traces"]
    tenants = {each["value"]: each["requests"] for each in summary["tenants"]}
    assert tenants == Counter(each.tenant for each in calls)
    sent = [each.sent for each in calls]
    rate = (REQUESTS - 1) / (max(sent) - min(sent))
    assert summary["arrivals_a_second"] == pytest.approx(rate, rel=0.1)
    for measure in ("first_token", "duration"):
        for rank in (50, 90, 99):
            seen = [getattr(each, measure) for each in calls]
            truth, ours = (
                np.percentile(seen, rank, method="inverted_cdf"),
                summary["latency"][measure],
            )
            # On a crowded host, the client's threads are late by up to the absolute part.
            assert ours[f"p{rank}"] == pytest.approx(truth, rel=0.05, abs=0.1)
    lines = map(json.loads, server.tool("workload", file).splitlines())
    lengths = [(line["input_length"], line["output_length"]) for line in lines]
    assert sorted(lengths) == sorted(each.usage for each in calls)
