"""vLLM's own scheduler on the virtual clock, in cases small enough to work out by hand."""

import contextlib
import dataclasses
import random

import pytest

from tests.replay.support import CURVE, SETTINGS, engine, request
from tests.tools import tracefile
from vllm_tracing.daemon.causes.step_curve import Fit
from vllm_tracing.replay import process
from vllm_tracing.replay.jobs import Arrival, Job, Segment
from vllm_tracing.schema.slo import Slo

FIT = Fit(CURVE)


def job(*arrivals, fit=FIT, **settings):
    return Job({**SETTINGS, "num_gpu_blocks_override": 4000, **settings}, fit, arrivals)


def arrival(time, source, prompt=100, output=11, **more):
    return Arrival(time, [Segment(source, prompt)], output, answer_source=source, **more)


SHARING = arrival(0, 1, 1100), Arrival(5, [Segment(1, 1104), Segment(2, 1200)], 11, 2)
BUSY = [arrival(n * 0.013, n + 1, 50 + n * 37 % 900, 5 + n * 7 % 90) for n in range(60)]
GROWING = arrival(0, 1, 100, 300), arrival(0, 2, 100, 300)
JUMPING = Fit(dataclasses.replace(CURVE, jumps=((512, 0.1),)))
LAUNCHING = Fit(CURVE, launch=((512, 0.3),))
ONE_PROMPT_AHEAD = {"async_scheduling": True, "max_num_batched_tokens": 520}
DRAFTING = arrival(0, 1, 100, 31, drafted=3, accepted=2)
LONG = arrival(0, 1, 500, 50), arrival(0.3, 2, 500, 50)
SMALL = {"num_gpu_blocks_override": 60, "max_model_len": 600}
_rng = random.Random(0)
MIXED = [
    arrival(
        n * 0.2,
        n + 1,
        _rng.randrange(20, 900),
        _rng.randrange(1, 150),
        hang_up_after=2.5 if n % 9 == 4 else None,
    )
    for n in range(60)
]
COASTING = {
    "two sizes": {"kv_cache_groups": "FullAttention:32,SlidingWindow:16:128"},
    "in step": {},
    "ahead": {"async_scheduling": True, "max_num_batched_tokens": 256},
    "full": {"num_gpu_blocks_override": 300, "long_prefill_token_threshold": 128},
    "hybrid": {
        "kv_cache_groups": "FullAttention:16,SlidingWindow:16:128",
        "sliding_window": 128,
        "windowed_share": 0.5,
    },
}
BY_CONTEXT = Fit(dataclasses.replace(CURVE, per_context=1e-6))
JOBS = {
    "alone": job(arrival(3, 1, 1100)),
    "budget": job(arrival(0, 1, 1100), max_num_batched_tokens=100),
    "threshold": job(arrival(0, 1, 1100), arrival(0, 2, 1100), long_prefill_token_threshold=100),
    "one slot": job(arrival(0, 1), arrival(0.01, 2), max_num_seqs=1),
    "in turn": job(arrival(0, 1), arrival(0.05, 2, 50)),
    "overlapped": job(arrival(0, 1), arrival(0.05, 2, 50), async_scheduling=True),
    "cached": job(*SHARING),
    "not cached": job(*SHARING, enable_prefix_caching=False),
    "warm": job(arrival(0, 1, 1100, cached_before=1024)),
    "loaded": job(arrival(0, 1, 1100, loaded_tokens=1024)),
    "jump": job(arrival(0, 1, 512), arrival(5, 2, 513), fit=JUMPING),
    "launch": job(arrival(0, 1, 520), arrival(0, 2, 520), fit=LAUNCHING, **ONE_PROMPT_AHEAD),
    "continued": job(
        arrival(0, 1, 300), fit=Fit(CURVE, continued=0.01), max_num_batched_tokens=100
    ),
    "lock step": job(arrival(0, 1), arrival(0, 2, 1100, rank=1)),
    "pipeline": job(arrival(0, 1, 200), pipeline_parallel_size=2, max_num_batched_tokens=100),
    "one adapter": job(arrival(0, 1, adapter=1), arrival(0, 2, adapter=2), max_loras=1),
    "drafts": job(DRAFTING, num_speculative_tokens=3),
    "overlapped drafts": job(DRAFTING, num_speculative_tokens=3, async_scheduling=True),
    "whole cache": job(*LONG, **SMALL),
    "windowed cache": job(*LONG, **SMALL, kv_cache_groups="SlidingWindow:16:64"),
    "hang-up": job(arrival(0, 1, output=999, hang_up_after=0.99), arrival(0, 2), max_num_seqs=1),
    "priority": job(
        *(arrival(0, 1), arrival(0.01, 2), arrival(0.02, 3, priority=-1)),
        max_num_seqs=1,
        scheduling_policy="priority",
    ),
    "preempting": job(*GROWING, num_gpu_blocks_override=41, max_model_len=512),
    "no room": job(*GROWING, num_gpu_blocks_override=20),
    "vast": job(arrival(0, 1), num_gpu_blocks_override=10**9),
    "contradictory": job(arrival(0, 1), max_num_batched_tokens=8),
    "busy": job(*BUSY, async_scheduling=True, num_gpu_blocks_override=300),
    "busy again": job(*BUSY, async_scheduling=True, num_gpu_blocks_override=300),
}
MAMBA = {"kv_cache_groups": "FullAttention:528,Mamba:528,Mamba:528", "block_size": 528}
JOBS["mamba"] = job(*SHARING, **MAMBA, async_scheduling=True)
JOBS["slower"] = JOBS["alone"]._replace(pace=2)
JOBS["hopeless"] = JOBS["busy"]._replace(slo=Slo(ttft=0.1), most_misses=3)
for _name, _settings in COASTING.items():
    JOBS[_name] = job(*MIXED, fit=BY_CONTEXT, **_settings)
    JOBS[_name, "every step"] = JOBS[_name]._replace(coasts=False)


@pytest.fixture(scope="module")
def run():
    with process.replayer() as run_jobs:
        yield run_jobs


@pytest.fixture(scope="module")
def results(run):
    return dict(zip(JOBS, run(list(JOBS.values()), lambda share: None), strict=True))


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
        ("loaded", [0.04]),
        ("slower", [4.08]),
        ("jump", [0.246, 5.3465]),
        ("launch", [0.3, 0.54]),  # The first ended at 0.25, while the second was being launched.
        ("continued", [0.14]),
        ("lock step", [0.54, 0.54]),
        ("pipeline", [0.06]),  # The second chunk follows the first by one stage.
        ("one adapter", [0.04, 0.48]),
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


@pytest.mark.parametrize("name", ["drafts", "overlapped drafts"])
def test_speculation_gives_the_recorded_tokens_in_each_step(results, name):
    [served] = results[name].served
    assert (served.end, served.output_tokens) == (pytest.approx(0.04 * 11), 31)
    assert {work.tokens for work in results[name].steps} == {100, 4}


def test_a_window_gives_back_the_blocks_behind_it(results):
    first, second = results["whole cache"].served
    assert second.scheduled >= first.end
    assert results["windowed cache"].served[1].scheduled < 0.35


@pytest.mark.parametrize("name", COASTING)
def test_coasting_changes_nothing(results, name):
    def figures(result):
        return [
            (s.first_token, s.end, s.end and s.longest_gap, s.preemptions) for s in result.served
        ]

    quick, plain = results[name], results[name, "every step"]
    assert figures(quick) == [pytest.approx(each) for each in figures(plain)]
    assert quick.token_gaps.total() == pytest.approx(plain.token_gaps.total(), abs=10)
    assert any(each.preemptions for each in quick.served) == (name == "full")


def test_the_ledger_names_the_wait_and_adds_up(results):
    for name, reason in [
        ("one slot", "max_num_seqs"),
        ("whole cache", "kv_cache"),
        ("one adapter", "lora_slots"),
    ]:
        before = results[name].served[1].before
        assert max(before, key=before.get) == f"queue_{reason}"
    for sent, served in zip(BUSY, results["busy"].served, strict=True):
        assert sum(served.before.values()) == pytest.approx(served.first_token - sent.time)
        assert sum(served.after.values()) == pytest.approx(served.end - served.first_token)


def test_a_job_is_given_up_once_it_has_failed(results):
    assert results["hopeless"].gave_up and not results["busy"].gave_up
    assert sum(each.end is not None for each in results["hopeless"].served) < 10


def test_mamba_layers_share_a_prefix_in_whole_blocks(results):
    if "from vLLM 0.36 on" not in (results["mamba"].refusal or ""):
        assert [each.cached_tokens for each in results["mamba"].served] == [0, 1056]


def test_a_full_cache_preempts_the_later_request(results):
    first, second = results["preempting"].served
    assert (first.preemptions, second.preemptions, second.output_tokens) == (0, 1, 300)
    assert second.longest_gap > 3 and second.end > first.end


def test_settings_that_cannot_serve_the_traffic_are_refused(results):
    assert results["no room"].refusal == "The KV cache holds 304 tokens, and a request has 399."
    assert results["vast"].refusal == "A replay holds at most 5,000,000 KV blocks."
    assert "max_num_batched_tokens (8) must be" in results["contradictory"].refusal


def test_capacity_is_what_the_slots_can_turn_over(run, tool, tmp_path, monkeypatch):
    """Two slots each serve a request in 11 steps of 40 ms, and prompts this short are free."""
    monkeypatch.setattr(process, "replayer", lambda: contextlib.nullcontext(run))
    spans = [*engine(max_num_seqs=2), *(request(t, prompt=40) for t in range(30))]
    path = tracefile.write(tmp_path / "t", spans)
    answer = tool("capacity", path, "--slo=ttft=1s", "--json").json
    assert answer["requests_a_second"] == pytest.approx(2 / 0.44, rel=0.04)
    assert answer["limited_by"]["cause"] == "queue_max_num_seqs"


def test_a_replay_is_repeatable(results):
    assert results["busy"] == results["busy again"]
    assert [each.output_tokens for each in results["busy"].served] == [
        each.output_tokens for each in BUSY
    ]
