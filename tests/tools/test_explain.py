import re

import pytest

from tests.tools import tracefile
from tests.tools.tracefile import CALM, journey
from vllm_tracing.schema.causes import WAIT_REASONS
from vllm_tracing.schema.names import OUTCOMES


def test_the_summary_splits_time_by_cause(tool, incident_file):
    summary = tool("explain", incident_file, "--json").json
    assert {each["cause"]: each["seconds"] for each in summary["causes"]} == pytest.approx(
        {
            "preprocess": 7 * 0.005,
            "queue_max_num_seqs": 2.5,
            "queue_kv_cache": 0.3 + 0.9,
            "queue_running_step": 4 * 0.01,
            "own_prefill": 1.2 + 4 * 0.08,
            "own_decode": 1.9 - 1.1 + 0.08 + 3 * 0.4,
            "others_prefill": 1.1,
            "preempted": 0.1,
            "respond": 7 * 0.005,
        }
    )
    assert not summary.keys() & {"time_by_cause", "stalled", "culprits"}
    assert [request["id"] for request in summary["slowest"][:3]] == ["queued", "victim", "evicted"]
    assert summary["outcomes"] == {"success": 5, "client_disconnect": 1, "validation_error": 1}


def test_the_summary_as_text(tool, incident_file):
    result = tool("explain", incident_file, "--top", 2)
    assert (result.code, result.err) == (0, "")
    assert "queue: max_num_seqs 2.50 s 29%" in result.prose
    assert "victim 08:00:00 2.00 s 1.11 s others' prefill success Worst culprits" in result.prose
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
    culprits = explain([small, large, *victims], "--json").json["worst_culprits"]
    assert [(c["id"], c["victims"], c["seconds"], c["span_id"]) for c in culprits] == [
        ("large", 1, 0.3, large.span_id),
        ("small", 2, 0.2, small.span_id),
        ("unsampled", 1, 0.05, None),
    ]


def test_a_culprits_cause_is_the_one_that_cost_most(explain):
    culprit, waited = journey("culprit"), {"vllm.culprit.cause": "queue_running_step"}
    first = journey("first", 0, culprit=culprit, stall=0.1, values=waited)
    later = journey("later", 1, culprit=culprit, stall=0.3)
    (found,) = explain([culprit, first, later], "--json").json["worst_culprits"]
    assert (found["cause"], found["victims"]) == ("others_prefill", 2)


def test_simulation_and_biased_sampling_are_disclosed(explain):
    kept = [journey("slow", values={"vllm.kept_for": "slow"})]
    simulated = {"vllm.device.simulated": "true"}
    summary = explain(kept, resource=simulated).prose
    assert "device was simulated" in summary and "Sampling kept 1 more" in summary
    assert "device was simulated" in explain(kept, "-r", "slow", resource=simulated).prose


@pytest.mark.parametrize(
    ("name", "sentence", "settings"),
    [
        ("victim", "big-prompt cost it 1.10 s with 6,000 prompt", ["--max-num-batched-tokens"]),
        ("big-prompt", "prompt of 6,000 tokens. It is the culprit for 1 request.", []),
        ("queued", "It waited 2.50 s (84%) because every sequence slot", ["--max-num-seqs"]),
        ("calm", "It spent 400 ms (80%) generating 11 tokens.", []),
        ("gone", "hung up after 310 ms, still in the queue.", ["--gpu-memory-utilization"]),
        ("refused", "vLLM refused it with HTTP 400 after 10 ms.", []),
    ],
)
def test_each_incident_gets_its_sentence_and_setting(tool, incident_file, name, sentence, settings):
    found = tool("explain", incident_file, "--request", name, "--json").json
    assert sentence in found["explanation"]
    assert [advice["setting"] for advice in found["settings"]] == settings
    text = tool("explain", incident_file, "--request", name).prose
    assert sentence in text and re.findall(r"Setting: (\S+)", text) == settings


def test_every_wait_reason_and_outcome_has_its_own_words(explain):
    def words(*args, **options):
        return explain([journey("r", 0, *args, **options)], "-r", "r", "--json").json["explanation"]

    waits = {words([("queue", 5, reason), *CALM[1:]]) for reason in WAIT_REASONS}
    assert len(waits) == len(WAIT_REASONS)
    assert len({words(outcome=outcome) for outcome in OUTCOMES}) == len(OUTCOMES)


def test_a_stall_with_no_name_blames_nobody(explain):
    found = explain([journey("r", stall=0.3)], "-r", "r", "--json").json
    assert found["verdict"]["culprit"] is None
    assert "It lost 300 ms (60%) in steps shared with other" in found["explanation"]


def test_the_json_of_many_tenants_is_bounded(explain):
    requests = [journey("r", values={"vllm.tenant": f"t{number}"}) for number in range(120)]
    for words, shown in (([], 100), (["--top", 3], 3)):
        found = explain(requests, "--by", "tenant", "--json", *words).json
        assert (len(found["tenants"]), found["tenants_omitted"]) == (shown, 120 - shown)
        assert (len(found["groups"]), found["groups_omitted"]) == (shown, 120 - shown)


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
    result = explain(twins, "-r", "retry")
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
    assert "matches none of the 7 traces" in result.err


def test_warnings_go_to_stderr_and_leave_the_json_whole(tool, incident_file):
    with open(incident_file, "a") as file:
        file.write('{"resourceSpans":[{"res')
    result = tool("explain", incident_file, "--json")
    assert (result.code, result.json["requests"]) == (0, 7)
    assert result.err.startswith("warning: ") and "cut off" in result.err


def test_the_finish_and_a_callers_trace_are_named(explain):
    child, root = journey("child"), journey("root")
    child.spans[0]["parentSpanId"] = "1" * 16
    assert f"caller's trace {child.trace_id}" in explain([child, root], "-r", "child").prose
    alone = explain([child, root], "-r", "root").prose
    assert "finish length" in alone and "caller" not in alone


def test_an_unknown_outcome_is_no_failure_and_routine_sharing_no_own_work(explain):
    verdict = {"vllm.cause.name": "own_decode"}
    shared = tracefile.decided("a", lost={"others_decode": 5}, values=verdict, outcome="unknown")
    assert "5.00 s routine sharing" in explain([shared]).prose
    assert "tiny-model 1 105 ms" in explain([shared], "--by", "model").prose


def test_too_little_memory_is_an_error_and_no_traceback(explain, monkeypatch):
    def exhaust(*_, **__):
        raise MemoryError

    monkeypatch.setattr("vllm_tracing.cli.explain.investigate", exhaust)
    result = explain([tracefile.decided("a")])
    assert result.code == 1 and "more memory" in result.err


def test_json_has_no_infinity(explain):
    made = tracefile.decided("a")
    made.spans[0]["attributes"] += [
        {"key": "gen_ai.request.temperature", "value": {"doubleValue": "Infinity"}}
    ]
    assert explain([made], "--request", "a", "--json").json["temperature"] is None
