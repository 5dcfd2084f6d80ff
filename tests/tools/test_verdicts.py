"""A span's own verdict is shown as it is. A request of format 1 is given one, warily."""

import pytest

from tests.replay.support import engine
from tests.tools import tracefile
from tests.tools.tracefile import CALM, decided, journey

SENTENCE = "It waited 3.00 s for a slot, which batch-1 held."
ADVICE = "Raise --max-num-active-seqs, which is 8."


@pytest.fixture
def blamed():
    holder = decided("batch-1", values={"vllm.tenant": "batch", "vllm.delayed_others.time": 2.5})
    said = {"vllm.cause.text": SENTENCE, "vllm.cause.advice": ADVICE, "vllm.tenant": "chat"}
    said |= {"vllm.culprit.tenant": "batch", "vllm.cause.unusual": True}
    lost = {"queue_max_num_seqs": 3.0, "others_prefill": 0.2}
    return [holder, decided("victim", 0.1, lost=lost, culprit=(holder, 2.0), values=said)]


def test_the_spans_verdict_is_what_is_shown(explain, blamed):
    blamed += engine(max_num_active_seqs=8)
    found = explain(blamed, "-r", "victim", "--json").json
    assert found["explanation"] == SENTENCE
    assert found["settings"] == [{"setting": "--max-num-active-seqs", "effect": ADVICE}]
    assert (found["cause"], found["tenant"]) == ("queue_max_num_seqs", "chat")
    assert sum(found["verdict"]["ledger"].values()) == pytest.approx(found["duration"])
    assert not found.keys() & {"main_cause", "culprit", "victims", "stall_time", "bottleneck"}
    assert found["verdict"]["culprit"] == {
        "id": "batch-1",
        "request_id": "batch-1",
        "prefill_tokens": None,
        "tenant": "batch",
        "trace_id": blamed[0].trace_id,
        "span_id": blamed[0].span_id,
        "seconds": 2.0,
        "cause": "queue_max_num_seqs",
        "in_file": True,
    }
    text = explain(blamed, "-r", "victim").prose
    assert SENTENCE in text and ADVICE in text and "queue: max_num_seqs 3.00 s 56%" in text
    assert "Culprit: batch-1 (tenant batch, its share 2.00 s" in text and "0.1.0" not in text
    assert "victim 2.00 s" in explain(blamed, "-r", "batch-1").prose


def test_an_ordinary_request_on_a_busy_server_is_quiet(explain):
    request = decided("r", lost={"others_prefill": 0.4})
    found = explain([request], "-r", "r", "--json").json
    assert found["explanation"].startswith("It spent 2.00 s (80%)")
    assert "It lost 400 ms (16%) in steps shared with other" in found["explanation"]
    assert (found["settings"], found["verdict"]["culprit"]) == ([], None)


@pytest.mark.parametrize(
    ("lost", "opening", "ending"),
    [
        (0.2, "Nothing unusual held it up. It spent", "tokens."),
        (3.0, "It spent 2.00 s (25%)", "Routine sharing of steps took 6.00 s (74%)."),
    ],
)
def test_a_request_that_names_no_loss_says_one_thing(explain, lost, opening, ending):
    shared = {"others_prefill": lost, "others_decode": lost}
    request = decided("r", lost=shared, values={"vllm.cause.name": "own_decode"})
    said = explain([request], "-r", "r", "--json").json["explanation"]
    assert said.startswith(opening) and said.endswith(ending)


def test_routine_sharing_of_steps_makes_no_worst_culprit(explain):
    prompt = decided("prompt")
    victims = [decided("v", lost={"others_prefill": 0.4}, culprit=(prompt, 0.3)) for _ in range(5)]
    assert "Worst culprits None caused more than the routine" in explain([prompt, *victims]).prose


def test_culprits_and_tenants_rank_by_their_own_share(explain):
    def of(tenant, cost):
        return decided(tenant, values={"vllm.tenant": tenant, "vllm.delayed_others.time": cost})

    small, large = of("small", 3.0), of("large", 6.0)
    victims = [decided("v", lost={"others_prefill": 3}, culprit=(small, 1)) for _ in range(3)]
    victims.append(decided("v", lost={"others_prefill": 6}, culprit=(large, 6)))
    summary = explain([small, large, *victims], "--json").json
    assert [(c["id"], c["victims"], c["seconds"]) for c in summary["worst_culprits"]] == [
        ("large", 1, 6),
        ("small", 3, 3),
    ]
    assert [tenant["value"] for tenant in summary["tenants"]] == ["large", "small", None]
    assert (summary["causes"][0]["cause"], summary["causes"][0]["seconds"]) == (
        "others_prefill",
        15,
    )


def test_a_tenant_can_be_the_culprit(explain):
    values = {"vllm.culprit.tenant": "batch", "vllm.culprit.time": 2.0}
    request = decided("r", lost={"queue_kv_cache": 3}, values=values)
    assert "tenant batch 1 2.00 s" in explain([request]).prose
    assert "Culprit: tenant batch (its share 2.00 s)" in explain([request], "-r", "r").prose


FORMAT_1 = {"vllm.tracing.format": None}


def old(request_id, start, phases, *, suspect=None, stall=None, its_tokens=None, **options):
    """As 0.1.0 wrote it: with no verdict, and the stall on `llm_core`."""
    request = journey(request_id, start, phases, verdict={"vllm.bottleneck": "decode"}, **options)
    if suspect:
        core = request.spans[1]
        core["links"] = [{"traceId": suspect.trace_id, "spanId": suspect.span_id}]
        core["attributes"] += tracefile.attributes(
            {
                "vllm.stall.time": stall,
                "vllm.stall.culprit.request_id": suspect.id,
                "vllm.stall.culprit.prefill_tokens": its_tokens,
            }
        )
    return request


def old_traffic():
    """Every request loses a fifth of its time to forty prompts, and names one."""
    journeys, phases = [], [CALM[0], ("prefill", 0.05), ("decode", 4.0)]
    for index in range(200):
        blame = {"suspect": journeys[-1], "stall": 0.8, "its_tokens": 1000} if journeys else {}
        journeys.append(old(f"r{index}", index / 10, phases, tokens=(1000, 99), **blame))
    return journeys


def test_an_old_files_culprits_are_not_believed_on_busy_traffic(explain):
    summary = explain(old_traffic(), "--json", resource=FORMAT_1).json
    assert (summary["with_culprit"], summary["worst_culprits"]) == (0, [])
    assert "has no verdict" in summary["notes"][0]
    found = explain(old_traffic(), "-r", "r50", "--json", resource=FORMAT_1).json
    assert "r49" not in found["explanation"] and (found["settings"], found["others"]) == ([], {})
    ledger = found["verdict"]["ledger"]
    assert (ledger["own_decode"], ledger["others_prefill"]) == pytest.approx((3.2, 0.8))


@pytest.mark.parametrize(("tokens", "is_named"), [(300, False), (40_000, True)])
def test_an_old_files_culprit_must_be_able_to_have_cost_that_much(explain, tokens, is_named):
    suspect = old("suspect", 30.5, [("prefill", 2.06), CALM[2]], tokens=(tokens, 9))
    phases = [CALM[1], ("decode", 3)]
    victim = old("victim", 30, phases, suspect=suspect, stall=2.06, its_tokens=tokens)
    spans = [*old_traffic(), suspect, victim]
    found = explain(spans, "-r", "victim", "--json", resource=FORMAT_1).json
    assert bool(found["verdict"]["culprit"]) == is_named == ("suspect" in found["explanation"])


@pytest.mark.parametrize("marked", [True, None])
def test_the_waterfall_follows_the_core_that_the_span_does(explain, marked):
    """The other choice met a stop string, and its core ran on after the response had ended."""
    request = journey(
        "r", 0, [("queue", 1, "kv_cache"), *CALM[1:]], core_values={"vllm.followed": marked}
    )
    request.spans += tracefile.core_spans(
        request.spans[0], "1_r", 0.005, [CALM[1], ("decode", 1.5)]
    )
    prose = explain([request], "-r", "r").prose
    assert "queue 1.00 s" in prose and "decode 400 ms" in prose


def test_rounds_in_turn_each_have_their_phases(explain):
    followed = {"vllm.followed": True}
    request = journey("r", 0, CALM, edges=(0.005, 0.505), core_values=followed)
    request.spans += tracefile.core_spans(request.spans[0], "r-1", 0.505, CALM, values=followed)
    for pair in request.spans[0]["attributes"]:
        if pair["key"] == "vllm.time.respond":
            pair["value"] = {"doubleValue": 0.005}
    prose = explain([request], "-r", "r").prose
    assert "prefill 160 ms" in prose and "decode 800 ms" in prose and "preprocess 15 ms" in prose


def test_the_wires_times_stand_beside_the_engines(explain):
    values = {
        "gen_ai.response.time_to_first_chunk": 2.0,
        "vllm.stream.held.by": "buffering",
        "vllm.stream.held.at": "first_chunk",
        "vllm.stream.held.time": 1.895,
        "vllm.response.finish_reasons": ["tool_calls"],
        "vllm.request.tools": 2,
        "vllm.request.custom_id": "row-7",
    }
    request = decided("r", values=values)
    prose = explain([request], "-r", "row-7").prose
    assert "first token (TTFT) 105 ms, 2.00 s as sent" in prose and "asked for tools=2 " in prose
    assert "finish tool_calls (the engine's: length)" in prose and "Nothing unusual" not in prose
    assert "Its first chunk was sent 1.90 s after it was ready: a parser" in prose
    assert "first chunk sent 2.00 s" in explain([request]).prose
    prompt = decided("r", values={"gen_ai.response.time_to_first_chunk": 0.107})
    assert "sent" not in explain([prompt]).prose + explain([prompt], "-r", "r").prose


def test_a_slow_preprocess_is_shown_in_parts(explain):
    parts = {"vllm.preprocess.read": 0.001, "vllm.preprocess.render": 2.9}
    request = journey("r", edges=(3, 0), values=parts | {"vllm.media.fetch_time": 2.8})
    prose = explain([request], "-r", "r").prose
    assert "render 2.90 s 2.80 s fetching media" in prose and "read 1" not in prose


def test_the_summary_has_the_hit_rate_and_the_misses(explain):
    def request(cached, **miss):
        hits = {"gen_ai.usage.cache_read.input_tokens": cached}
        about = {f"vllm.cache.miss.{name}": value for name, value in miss.items()}
        return decided(miss.get("reason", "hit"), values=hits, core_values=about)

    requests = [
        request(90),
        request(0, reason="new"),
        request(0, reason="evicted", tokens=96, age=42.0),
    ]
    summary = explain(requests, "--json").json
    assert summary["cache_hit_rate"] == pytest.approx(0.3)
    assert summary["cache_misses"][0] == {"reason": "evicted", "requests": 1, "tokens": 96}
    assert "It held 30% of the prompt tokens" in explain(requests).prose
    assert "evicted, 96 tokens last used 42.0 s before" in explain(requests, "-r", "evicted").prose


@pytest.mark.parametrize(
    ("outcome", "kind", "words", "settings"),
    [
        ("validation_error", "too_long", "too long together", ["--max-model-len"]),
        ("validation_error", "structured_output", "grammar was invalid (response_format)", []),
        ("overloaded", "queued_requests", "vLLM shed it", ["--max-num-queued-reqs"]),
        ("unauthorized", None, "no valid API key", []),
    ],
)
def test_a_refusal_gets_advice_for_its_kind_only(explain, outcome, kind, words, settings):
    values = {"vllm.refusal.kind": kind, "vllm.refusal.parameter": kind and "response_format"}
    requests = [journey("r", 0, (), outcome=outcome, values=values)]
    found = explain(requests, "-r", "r", "--json").json
    assert words in found["explanation"]
    assert [advice["setting"] for advice in found["settings"]] == settings
    assert explain(requests, "--json").json["latency"] == {}


def test_advice_leads_to_a_replay_and_ordinary_sharing_does_not(explain, blamed):
    for words in ([], ["-r", "victim"]):
        assert "vllm-tracing whatif" in explain([*engine(), *blamed], *words).out
    busy = decided("r", lost={"others_prefill": 0.9})
    assert explain([*engine(), busy], "--json").json["whatif"] is None
