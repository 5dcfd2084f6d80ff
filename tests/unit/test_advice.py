"""Advice names the limit in force, and never a setting that is already on."""

import re

import pytest

from tests.unit.busy import Busy
from vllm_tracing.schema.advice import flag_of
from vllm_tracing.schema.causes import OWN_WORK, advice_for

DEFAULTS = {
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "gpu_memory_utilization": 0.9,
}


@pytest.mark.parametrize(
    ("cause", "settings", "says", "does_not_say"),
    [
        ("queue_max_num_seqs", {}, "--max-num-seqs (now 256)", "active"),
        ("queue_max_num_seqs", {"max_num_active_seqs": 64}, "-active-seqs (now 64)", "256"),
        (
            "queue_token_budget",
            {"max_num_scheduled_tokens": 512},
            "-scheduled-tokens (now 512)",
            "8,192",
        ),
        ("queue_token_budget", {"long_prefill_token_threshold": 512}, "(now 8,192)", "threshold"),
        ("others_prefill", {"enable_chunked_prefill": False}, "-prefill with a lower", "higher"),
        ("queue_kv_cache", {"kv_cache_dtype": "fp8"}, "utilization (now 0.9)", "fp8"),
        ("queue_kv_cache", {"num_gpu_blocks_override": 500}, "override (now 500)", "utilization"),
    ],
)
def test_it_follows_the_settings(cause, settings, says, does_not_say):
    advice = advice_for(cause, DEFAULTS | settings)
    assert says in advice.text and does_not_say not in advice.text
    assert re.search("--[a-z-]+", advice.text)[0] == flag_of(advice.setting)


@pytest.mark.parametrize("cause", [*OWN_WORK, "unknown", "new"])
def test_there_is_none_when_no_setting_got_in_the_way(cause):
    assert advice_for(cause, DEFAULTS) is None


@pytest.mark.parametrize(
    ("budget", "prompt", "subject"), [(64, 60, "queue_token_budget"), (4096, 700, "capacity")]
)
def test_a_higher_budget_is_advised_only_if_prompts_leave_the_device_room(budget, prompt, subject):
    busy = Busy(budget=budget)
    busy.chat(5, rate=2)
    busy.drain()
    for _ in range(60):
        busy.arrive(prompt, 1)
    victim = busy.arrive(20, 1)
    verdict = busy.verdicts()[victim.name]
    assert verdict["vllm.cause.name"] == "queue_token_budget"
    assert verdict["vllm.cause.advice_for"] == subject


def test_none_is_about_a_budget_that_no_step_came_near():
    busy = Busy(budget=16384)
    busy.chat(60, rate=4)
    victim = busy.arrive(20, 100)
    for _ in range(100):
        busy.arrive(900, 1)
        busy.step()
    verdict = busy.verdicts()[victim.name]
    assert verdict["vllm.cause.text"].startswith("It lost")
    assert verdict["vllm.cause.name"] == "others_prefill" and not verdict.get("vllm.cause.advice")
