"""The admission rules that only some models and settings meet."""

import pytest

from tests.support.traces import causes, seconds


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("hybrid-victim", "kv_cache"),
        ("passed-over", "priority"),
        ("behind-the-holder", "max_num_seqs"),
        ("deferred", "prefill_interval"),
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
