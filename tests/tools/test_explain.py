import re

import pytest

from tests.tools import tracefile
from tests.tools.tracefile import CALM, journey
from vllm_tracing.schema.names import OUTCOMES

# The wait reasons of 0.1.0. Any later one comes with a verdict, which has its own words.
FIRST_REASONS = (
    "max_num_seqs token_budget kv_cache lora_slots grammar remote_kv paused running_step unknown"
).split()


def test_the_summary_splits_time_by_cause(tool, incident_file):
    summary = tool("explain", incident_file, "--json").json
    causes = {(c["phase"], c["wait_reason"]): c["seconds"] for c in summary["time_by_cause"]}
    assert causes == pytest.approx(
        {
            ("preprocess", None): 7 * 0.005,
            ("queue", "max_num_seqs"): 2.5,
            ("queue", "kv_cache"): 0.3,
            ("queue", "running_step"): 4 * 0.01,
            ("prefill", None): 1.2 + 4 * 0.08,
            ("decode", None): 1.9 - 1.1 + 0.08 + 3 * 0.4,
            ("stall", None): 1.1,
            ("preempted", None): 0.9,
            ("recompute", None): 0.1,
            ("respond", None): 7 * 0.005,
        }
    )
    assert [request["id"] for request in summary["slowest"][:3]] == ["queued", "victim", "evicted"]
    assert summary["outcomes"] == {"success": 5, "client_disconnect": 1, "validation_error": 1}


def test_the_summary_as_text(tool, incident_file):
    result = tool("explain", incident_file, "--top", 2)
    assert (result.code, result.err) == (0, "")
    assert "queue: max_num_seqs 2.50 s 29%" in result.prose
    assert "victim 2.00 s 1.11 s others' prefill success Worst culprits" in result.prose
    assert "big-prompt 1 1.10 s others' prefill" in result.prose
    assert "simulated" not in result.out


def test_percentiles_are_by_nearest_rank_and_leave_refusals_out(explain):
    served = [journey(f"r{n}", n, [("decode", n)], edges=(0, 0)) for n in range(1, 201)]
    refused = [journey(f"x{n}", n, (), outcome="validation_error") for n in range(50)]
    latency = explain(served + refused, "--json").json["latency"]
    assert latency["duration"] == {"samples": 200, "p50": 100, "p90": 180, "p99": 198, "max": 200}
    assert latency["per_token"]["p50"] == pytest.approx(100 / 10)
    assert "longest_gap" not in latency


def test_culprits_rank_by_what_their_victims_lost(explain):
    small, large, unsampled = journey("small"), journey("large"), journey("unsampled")
    stalls = [(small, 0.1), (small, 0.1), (large, 0.3), (unsampled, 0.05)]
    victims = [journey("victim", culprit=culprit, stall=stall) for culprit, stall in stalls]
    culprits = explain([small, large, *victims], "--json").json["culprits"]
    assert [(c["id"], c["victims"], c["victims_stall_time"], c["span_id"]) for c in culprits] == [
        ("large", 1, 0.3, large.span_id),
        ("small", 2, 0.2, small.span_id),
        ("unsampled", 1, 0.05, None),
    ]


def test_simulation_and_biased_sampling_are_disclosed(explain):
    kept = [journey("slow", values={"vllm.kept_for": "slow"})]
    simulated = {"vllm.device.simulated": "true"}
    summary = explain(kept, resource=simulated).prose
    assert "device was simulated" in summary and "Sampling kept 1 of these" in summary
    assert "device was simulated" in explain(kept, "-r", "slow", resource=simulated).prose


@pytest.mark.parametrize(
    ("name", "sentence", "settings"),
    [
        (
            "victim",
            "It lost 1.10 s (55%) in steps shared with other requests' prefill, above all that of "
            "big-prompt (6,000 tokens); its longest gap between tokens was 550 ms.",
            ["--max-num-batched-tokens"],
        ),
        (
            "big-prompt",
            "It spent 1.20 s (92%) in prefill, with a prompt of 6,000 tokens. "
            "Its prefill stalled 1 other request.",
            ["--max-num-batched-tokens"],
        ),
        (
            "queued",
            "It waited 2.50 s (84%) in the queue, mainly because every sequence slot was taken.",
            ["--max-num-seqs"],
        ),
        (
            "evicted",
            "It was preempted once with the KV cache full, which cost 1.00 s (67%) and "
            "120 tokens computed twice.",
            ["--gpu-memory-utilization"],
        ),
        ("calm", "It spent 400 ms (80%) generating 11 tokens.", []),
        (
            "gone",
            "The client hung up after 310 ms, still in the queue. "
            "It waited 300 ms (97%) in the queue, mainly because the KV cache was full.",
            ["--gpu-memory-utilization"],
        ),
        ("refused", "vLLM refused it with HTTP 400 after 10 ms.", []),
    ],
)
def test_each_incident_gets_its_sentence_and_setting(tool, incident_file, name, sentence, settings):
    found = tool("explain", incident_file, "--request", name, "--json").json
    assert found["explanation"] == sentence
    assert [advice["setting"] for advice in found["settings"]] == settings
    text = tool("explain", incident_file, "--request", name).prose
    assert sentence in text and re.findall(r"Setting: (\S+)", text) == settings


def test_every_wait_reason_and_outcome_has_its_own_words(explain):
    def found(*args, **options):
        return explain([journey("r", 0, *args, **options)], "-r", "r", "--json").json

    waits = {reason: found([("queue", 5, reason), *CALM[1:]]) for reason in FIRST_REASONS}
    assert len({each["explanation"] for each in waits.values()}) == len(FIRST_REASONS)
    no_advice = {why for why, each in waits.items() if not each["settings"]}
    assert no_advice == {"paused", "running_step", "unknown"}
    assert len({found(outcome=outcome)["explanation"] for outcome in OUTCOMES}) == len(OUTCOMES)


def test_an_incident_comes_before_ordinary_work(explain):
    victim = journey("r", culprit=journey("other"), stall=0.1)
    found = explain([victim], "-r", "r", "--json").json
    assert found["explanation"].startswith("It lost 100 ms (20%)")
    assert found["explanation"].endswith(
        "Besides that, it spent 300 ms (60%) generating 11 tokens."
    )
    assert [advice["setting"] for advice in found["settings"]] == ["--max-num-batched-tokens"]


def test_a_stall_with_no_name_blames_nobody(explain):
    found = explain([journey("r", stall=0.3)], "-r", "r", "--json").json
    assert found["culprit"] is None
    assert found["explanation"].startswith("It lost 300 ms (60%) in steps shared with other")


def test_the_waterfall_is_to_scale(explain, monkeypatch):
    monkeypatch.setenv("COLUMNS", "72")
    phases = [("queue", 1, "grammar"), ("decode", 0.5), ("preempted", 1.5), ("decode", 1)]
    out = explain([journey("r", 0, phases, edges=(0, 0))], "-r", "r").out
    assert out.split("\n\n")[1].splitlines() == [
        "  queue      1.00 s  █████···············  grammar",
        "  decode     1.50 s  ·····███·······█████  11 tokens",
        "  preempted  1.50 s  ········███████·····",
    ]


def test_many_cores_are_capped_and_the_last_is_shown(explain):
    request = journey("beam", 0, [("queue", 3, "lora_slots"), *CALM[1:]])
    for index in range(20):
        request.spans += tracefile.core_spans(request.spans[0], f"{index}_beam", 0.001, CALM)
    prose = explain([request], "-r", "beam").prose
    assert "core 21 3.48 s" in prose and "12 more" in prose and "core 9" not in prose
    assert "LoRA slot" in prose


def test_a_request_is_found_by_any_of_its_names(explain):
    wanted = journey("chatcmpl-Req-1")
    journeys = [journey("chatcmpl-req-10"), wanted, journey("chatcmpl-req-11")]
    for query in (
        "chatcmpl-Req-1",
        "req-1",
        "Req-1-0",
        "chat…q-1",
        wanted.trace_id.upper(),
        wanted.trace_id[:8],
        f" {wanted.span_id}\n",
        f"00-{wanted.trace_id}-{'1' * 16}-01",
    ):
        assert explain(journeys, "-r", query, "--json").json["span_id"] == wanted.span_id, query


def test_an_ambiguous_id_lists_span_ids_that_settle_it(explain):
    twins = [journey("retry", start, trace_id="ab" * 16) for start in (0, 1)]
    for query in ("retry", "ab" * 16):
        result = explain(twins, "-r", query)
        assert (result.code, result.out) == (1, "")
        assert "matches 2 requests" in result.err
        assert all(twin.span_id in result.err for twin in twins)
    matches = explain(twins, "-r", "retry", "--json").json["matches"]
    assert [match["span_id"] for match in matches] == [twin.span_id for twin in twins]
    assert explain(twins, "-r", twins[1].span_id).code == 0


@pytest.mark.parametrize("query", ["nobody", ""])
def test_an_unknown_id_is_an_error(tool, incident_file, query):
    result = tool("explain", incident_file, "-r", query)
    assert (result.code, result.out) == (1, "")
    assert "matches none of the 7 requests" in result.err


def test_warnings_go_to_stderr_and_leave_the_json_whole(tool, incident_file):
    with open(incident_file, "a") as file:
        file.write('{"resourceSpans":[{"res')
    result = tool("explain", incident_file, "--json")
    assert (result.code, result.json["requests"]) == (0, 7)
    assert result.err.startswith("warning: ") and "cut off" in result.err


@pytest.mark.parametrize(
    ("gap", "tokens", "stall", "stood_still"),
    [(14.0, 50, None, True), (0.4, 50, None, False), (8.0, 3, None, False), (7.5, 50, 7.4, False)],
)
def test_a_frozen_engine_is_not_blamed_on_the_answers_length(
    explain, gap, tokens, stall, stood_still
):
    phases, seen = [*CALM[:2], ("decode", 14.9)], {"vllm.stall.longest_gap": gap}
    request = journey("r", 0, phases, tokens=(100, tokens), stall=stall, core_values=seen)
    found = explain([request], "-r", "r", "--json").json
    assert ("One gap between two tokens took" in found["explanation"]) == stood_still
    assert found["settings"] == []


def test_the_finish_and_a_callers_trace_are_named(explain):
    child, root = journey("child"), journey("root")
    child.spans[0]["parentSpanId"] = "1" * 16
    assert f"caller's trace {child.trace_id}" in explain([child, root], "-r", "child").prose
    alone = explain([child, root], "-r", "root").prose
    assert "finish length" in alone and "caller" not in alone
