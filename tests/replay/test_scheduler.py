"""vLLM's own scheduler on the virtual clock, in cases small enough to work out by hand."""

import pytest

from tests.replay.support import CURVE, SETTINGS
from vllm_tracing.replay.jobs import Arrival, Job, Segment
from vllm_tracing.replay.process import run_jobs


def job(*arrivals, cached_prompts=(), **settings):
    return Job(
        {**SETTINGS, "num_gpu_blocks_override": 4000, **settings}, CURVE, arrivals, cached_prompts
    )


def arrival(time, source, prompt=100, output=11, **more):
    return Arrival(time, [Segment(source, prompt)], output, answer_source=source, **more)


SHARING = arrival(0, 1, 1100), Arrival(5, [Segment(1, 1104), Segment(2, 1200)], 11, 2)
BUSY = [arrival(n * 0.013, n + 1, 50 + n * 37 % 900, 5 + n * 7 % 90) for n in range(60)]
GROWING = arrival(0, 1, 100, 300), arrival(0, 2, 100, 300)
JOBS = {
    "alone": job(arrival(3, 1, 1100)),
    "budget": job(arrival(0, 1, 1100), max_num_batched_tokens=100),
    "threshold": job(arrival(0, 1, 1100), arrival(0, 2, 1100), long_prefill_token_threshold=100),
    "one slot": job(arrival(0, 1), arrival(0.01, 2), max_num_seqs=1),
    "in turn": job(arrival(0, 1), arrival(0.05, 2, 50)),
    "overlapped": job(arrival(0, 1), arrival(0.05, 2, 50), async_scheduling=True),
    "cached": job(*SHARING),
    "not cached": job(*SHARING, enable_prefix_caching=False),
    "warm": job(arrival(0, 1, 1100), cached_prompts=[[Segment(1, 1024)]]),
    "hang-up": job(arrival(0, 1, output=999, hang_up_after=0.99), arrival(0, 2), max_num_seqs=1),
    "priority": job(
        *(arrival(0, 1), arrival(0.01, 2), arrival(0.02, 3, priority=-1)),
        max_num_seqs=1,
        scheduling_policy="priority",
    ),
    "preempting": job(*GROWING, num_gpu_blocks_override=41, max_model_len=512),
    "no room": job(*GROWING, num_gpu_blocks_override=20),
    "contradictory": job(arrival(0, 1), max_num_batched_tokens=8),
    "busy": job(*BUSY, async_scheduling=True, num_gpu_blocks_override=300),
    "busy again": job(*BUSY, async_scheduling=True, num_gpu_blocks_override=300),
}


@pytest.fixture(scope="module")
def results():
    return dict(zip(JOBS, run_jobs(list(JOBS.values()), lambda share: None), strict=True))


@pytest.mark.parametrize(
    ("name", "first_tokens"),
    [
        ("alone", [3.54]),
        ("budget", [0.44]),
        ("threshold", [0.99, 0.99]),  # Two, as newer releases lift the cap for a lone request.
        ("one slot", [0.04, 0.48]),
        ("in turn", [0.04, 0.12]),
        ("overlapped", [0.04, 0.16]),  # The third step was planned before it came.
        ("cached", [0.54, 5.04]),  # Its hit includes four tokens of the first one's answer.
        ("not cached", [0.54, 5.59]),
        ("warm", [0.04]),
        ("hang-up", [0.04, 1.04]),
        ("priority", [0.04, 0.92, 0.48]),
    ],
)
def test_first_tokens_come_when_the_settings_say(results, name, first_tokens):
    assert [each.first_token for each in results[name].served] == pytest.approx(first_tokens)


def test_each_later_token_takes_a_step(results):
    [served] = results["alone"].served
    assert (served.scheduled, served.end, served.output_tokens) == (3, pytest.approx(3.94), 11)
    assert results["alone"].token_gaps == {0.04: 10}
    assert (results["hang-up"].served[0].end, results["hang-up"].served[0].output_tokens) == (
        None,
        25,
    )


def test_a_full_cache_preempts_the_later_request(results):
    first, second = results["preempting"].served
    assert (first.preemptions, second.preemptions, second.output_tokens) == (0, 1, 300)
    assert second.longest_gap > 3 and second.end > first.end


def test_settings_that_cannot_serve_the_traffic_are_refused(results):
    assert results["no room"].refusal == "The KV cache holds 304 tokens, and a request has 399."
    assert "max_num_batched_tokens (8) must be" in results["contradictory"].refusal


def test_a_replay_is_repeatable(results):
    assert results["busy"] == results["busy again"]
    assert [each.output_tokens for each in results["busy"].served] == [
        each.output_tokens for each in BUSY
    ]
