"""Advice names the limit in force, and never a setting that is already on."""

import pytest

from vllm_tracing.daemon.causes import wording
from vllm_tracing.daemon.causes.advice import advice_for
from vllm_tracing.schema import names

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
    assert says in advice and does_not_say not in advice


@pytest.mark.parametrize("cause", [*names.OWN_WORK, "unknown", "new"])
def test_there_is_none_when_no_setting_got_in_the_way(cause):
    assert advice_for(cause, DEFAULTS) is None


def test_every_cause_has_its_words():
    assert set(wording._CLAUSES) == set(names.CAUSES)
