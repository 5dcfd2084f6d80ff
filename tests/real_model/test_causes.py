"""Verdicts on a real forward pass. Run with `-s` to see each figure beside the client's."""

import random
import signal
import statistics
import time

import psutil
import pytest

from tests.real_model.support import RealServer, Stream

SLOTS = 4
STOPPED_SECONDS = 6
# A CPU's steps are far noisier than a GPU's, and the client's clock is only an estimate.
TOLERANCE = 0.3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = (f"--max-num-seqs={SLOTS}", "--max-num-batched-tokens=512", "--max-model-len=2048")
    with RealServer(tmp_path_factory.mktemp("chat"), *limits) as server:
        # Ordinary traffic, from which the tracer learns what a step costs. No prompt is long.
        rng, streams = random.Random(1), []
        for _ in range(12):
            stream = Stream(server, "chat", rng.randint(20, 150), rng.randint(20, 50))
            streams.append(stream.wait_for_tokens(rng.randint(8, 18)))
        for stream in streams:
            stream.verdict()
        yield server
        assert server.warnings() == []


def compare(what, said, truth):
    print(f"\n{what}: the trace says {said:.2f} s, the client {truth:.2f} s")
    assert said == pytest.approx(truth, rel=TOLERANCE)


def time_in(verdict, *prefixes):
    names = tuple(f"vllm.cause.time.{prefix}" for prefix in prefixes)
    return sum(seconds for name, seconds in verdict.items() if name.startswith(names))


@pytest.fixture(scope="module")
def long_prompt(server):
    """It arrives beside a stream, and a short request follows it."""
    stream = Stream(server, "chat", 30, 50).wait_for_tokens(15)
    culprit = Stream(server, "documents", 1500, 1)
    stream.wait_for_tokens(17)
    short = Stream(server, "chat", 70, 2)
    for each in (stream, culprit, short):
        print(f"\n{each.verdict().get('vllm.cause.text')}")
    return stream, culprit, short


def test_a_stream_names_the_long_prompt(long_prompt):
    stream, culprit, _ = long_prompt
    verdict = stream.verdict()
    assert verdict["vllm.cause.name"] == "others_prefill"
    assert verdict["vllm.culprit.request_id"] == culprit.id
    assert verdict["vllm.culprit.tenant"] == "documents"
    usual = statistics.median(stream.gaps)
    lost = sum(gap - usual for gap in stream.gaps if gap > 3 * usual)
    compare("A stream lost to others' prefill", time_in(verdict, "others_prefill"), lost)


def test_a_short_request_is_not_told_that_its_own_prompt_was_slow(long_prompt):
    _, culprit, short = long_prompt
    verdict = short.verdict()
    assert verdict["vllm.cause.name"] in ("others_prefill", "queue_token_budget")
    assert verdict["vllm.culprit.request_id"] == culprit.id
    assert time_in(verdict, "own_prefill") < 0.25 * short.time_to_first_token


def test_the_long_prompt_is_its_own_cause(long_prompt):
    _, culprit, _ = long_prompt
    verdict = culprit.verdict()
    assert verdict["vllm.cause.name"] == "own_prefill"
    assert "vllm.culprit.time" not in verdict
    compare("Its own prompt", time_in(verdict, "own_prefill"), culprit.time_to_first_token)


def test_a_queued_request_names_the_tenant_that_held_the_slots(server):
    holders = [Stream(server, "batch", 20, 60) for _ in range(SLOTS)]
    for holder in holders:
        holder.wait_for_tokens(1)
    queued = Stream(server, "chat", 20, 3)
    verdict, *_ = [stream.verdict() for stream in (queued, *holders)]
    print(f"\n{verdict.get('vllm.cause.text')}")
    assert verdict["vllm.cause.name"] == "queue_max_num_seqs"
    assert verdict["vllm.culprit.tenant"] == "batch"
    assert "vllm.culprit.request_id" not in verdict  # Each holder's share is under a third.
    waited = min(holder.token_times[-1] for holder in holders) - queued.sent
    compare("A wait for a slot", time_in(verdict, "queue_max_num_seqs"), waited)


def test_a_stopped_worker_is_nobodys_fault(server):
    family = psutil.Process(server.pid).children(recursive=True)
    worker = max(
        family, key=lambda process: process.cpu_times().user * ("Worker" in process.name())
    )
    assert "Worker" in worker.name()
    stream = Stream(server, "chat", 30, 40).wait_for_tokens(10)
    bystander = Stream(server, "documents", 40, 2)
    # The step that holds its prompt is the next but one at the latest, and is the longest.
    stream.wait_for_tokens(len(stream.token_times) + 1)
    worker.send_signal(signal.SIGSTOP)
    try:
        time.sleep(STOPPED_SECONDS)
    finally:
        worker.send_signal(signal.SIGCONT)
    verdict = stream.verdict()
    print(f"\n{verdict.get('vllm.cause.text')}")
    assert verdict["vllm.cause.name"].startswith("slow_step")
    compare("A stopped worker", time_in(verdict, "slow_step"), STOPPED_SECONDS)
    # Its prefill did cost the stream something, but never the stop.
    assert verdict.get("vllm.culprit.time", 0) < STOPPED_SECONDS / 4
    assert bystander.verdict()["vllm.delayed_others.time"] < STOPPED_SECONDS / 4
