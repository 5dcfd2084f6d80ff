"""Advice names the limit in force, and never a setting that is already on."""

import re

import pytest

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
        ("others_prefill", {"enable_chunked_prefill": False}, "--enable-chunked-prefill", "lower"),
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
