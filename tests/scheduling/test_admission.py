"""The admission rules that only some models and settings meet."""

import pytest

from tests.support.traces import causes, seconds

ADVICE = "vllm.cause.advice"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("hybrid-victim", "kv_cache"),
        ("passed-over", "priority"),
        ("behind-the-holder", "max_num_seqs"),
        ("deferred", "prefill_interval"),
        ("held", "prefill_hold"),
        ("hit-deferred", "prefix_in_flight"),
        ("over-the-limit", "kv_load_limit"),
        ("capped", "microbatch_cap"),
    ],
)
def test_the_rule_that_held_is_named(run, name, reason):
    trace = run.by_name[name].check()
    queue = trace.phases()[0]
    assert queue.attributes["vllm.wait.reason"] == reason, trace
    assert causes(trace.request)[f"queue_{reason}"] > 0.5 * seconds(queue), trace


def test_counting_tokens_would_have_missed_the_full_hybrid_cache(run):
    assert run.results["hybrid_free_tokens"] > 1900


def test_a_hold_between_two_chunks_is_not_its_own_prefill(run):
    first, second = (turn.step for turn in run.device.turns("held-between-chunks")[:2])
    ledger = causes(run.by_name["held-between-chunks"].check().request)
    assert ledger["queue_prefill_hold"] == pytest.approx(second["start"] - first["end"], rel=0.3)
    assert "--prefill-hold-ttft-weight (now 1.0)" in run.by_name["held"].attributes[ADVICE]


@pytest.mark.parametrize(
    ("victim", "holder", "words"),
    [
        ("behind-the-load", "large-load", "by holding KV blocks for a remote load."),
        ("behind-the-kept", "kept", "by holding KV blocks that a connector kept after its end."),
        ("behind-the-next-holder", "holder-after-the-kept", "by holding KV blocks."),
    ],
)
def test_whoever_holds_the_blocks_is_the_culprit_though_it_does_not_run(run, victim, holder, words):
    attributes = run.by_name[victim].check().attributes
    assert attributes["vllm.culprit.request_id"] == holder
    assert attributes["vllm.culprit.cause"] == "queue_kv_cache"
    assert attributes["vllm.culprit.time"] > 0.8 * attributes["vllm.cause.time.queue_kv_cache"]
    assert words in attributes["vllm.cause.text"]


@pytest.mark.parametrize(("victim", "holder"), [("the-load", "large-load"), ("the-kept", "kept")])
def test_a_holder_that_does_not_run_is_told_what_it_cost_the_queue(run, victim, holder):
    waited = causes(run.by_name[f"behind-{victim}"].request)["queue_kv_cache"]
    assert run.by_name[holder].attributes["vllm.delayed_others.time"] > 0.8 * waited


@pytest.mark.parametrize("name", ["sync-load-failed", "async-load-failed"])
def test_a_failed_load_is_no_lack_of_memory(run, name):
    trace = run.by_name[name].check()
    assert causes(trace.request).keys() & {"kv_load_failed", "preempted"} == {"kv_load_failed"}
    if name == "sync-load-failed":
        assert trace.attributes["vllm.cause.advice_for"] == "kv_load_failed"
        assert "preempted" not in trace.attributes["vllm.cause.text"]


def test_a_preemption_by_a_reset_gets_no_advice_on_memory(run):
    attributes = run.by_name["thrashed"].attributes
    assert "by a reset of the prefix cache" in attributes["vllm.cause.text"]
    assert "KV cache" not in attributes.get(ADVICE, "")


def test_a_hybrid_caches_window_is_known(run):
    settings = run.results["hybrid_settings"]
    assert (settings["sliding_window"], settings["windowed_share"]) == (256, 0.5)
    assert settings["kv_cache_kinds"] == "FullAttentionSpec,SlidingWindowSpec"


def test_a_request_that_was_passed_over_is_told_by_whom(run):
    attributes = run.by_name["passed-over"].attributes
    assert attributes["vllm.culprit.request_id"] == "urgent-long"
    assert attributes["vllm.cause.name"] == attributes["vllm.culprit.cause"] == "queue_priority"
    assert "--max-num" not in attributes["vllm.cause.advice"]


def test_advice_names_the_limit_in_force_with_its_value(run):
    attributes = run.by_name["behind-the-holder"].attributes
    assert attributes["vllm.culprit.request_id"] == "slot-holder"
    assert "--max-num-active-seqs (now 1)" in attributes["vllm.cause.advice"]


def test_900_preemptions_keep_their_totals_and_state_the_cut(run):
    trace = run.by_name["thrashed"]
    core, parts = trace.core.attributes, trace.attributes
    assert core["vllm.preemption.count"] == run.results["preemptions"] >= 900
    assert core["vllm.preemption.recomputed_tokens"] == run.device.recomputed_tokens("thrashed")
    assert "vllm.partial" not in parts and "vllm.partial" not in core
    assert len(trace.phases()) + core["vllm.phases.omitted"] > 2 * 900
    total = sum(value for name, value in parts.items() if name.startswith("vllm.time."))
    assert total == pytest.approx(seconds(trace.request)) and parts["vllm.time.recompute"] > 0


def test_accepted_drafts_are_counted_with_no_flag(run):
    rounds = [pair for step in run.device.steps for pair in step["drafts"].values()]
    accepted = sum(accepted for _, accepted in rounds)
    assert (
        run.by_name["drafted"].core.attributes["vllm.spec_decode.accepted_tokens"] == accepted > 0
    )
