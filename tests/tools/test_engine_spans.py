"""What `explain` and `compare` make of the timeline, starts, freezes and crashes."""

import random

import pytest

from tests.tools.busy import on
from tests.tools.test_investigating import offsets, traffic
from tests.tools.tracefile import decided, engine_span, span
from vllm_tracing import timeline
from vllm_tracing.schema import names
from vllm_tracing.schema.steps import EngineSecond


def timeline_of(seconds, start=0):
    return engine_span(names.TIMELINE_SPAN, start, start + len(seconds), timeline.encode(seconds))


def second(gap, **more):
    return EngineSecond(running=40, gaps={timeline.bucket_of(int(gap * 1e9)): 900}, **more)


def test_itl_is_within_two_percent_of_the_gaps_themselves(explain):
    rng, seconds = random.Random(0), [EngineSecond() for _ in range(10)]
    gaps = sorted(rng.lognormvariate(-3.5, 0.8) for _ in range(5000))
    for gap in gaps:
        rng.choice(seconds).add(EngineSecond(gaps={timeline.bucket_of(int(gap * 1e9)): 1}))
    spans = [decided("r"), *[timeline_of(seconds)] * 2]
    found = explain(spans, "--json").json["latency"]["token_gap"]
    expected = {"samples": 5000, "p50": gaps[2499], "p90": gaps[4499], "p99": gaps[4949]}
    assert found == pytest.approx(expected | {"max": gaps[-1]}, rel=0.02)
    assert "token gaps (ITL)" in explain(spans).prose


def test_itl_is_not_given_for_a_tenant_that_shares_its_engine(explain):
    spans = [*traffic(10), timeline_of([second(0.02)] * 10)]
    assert "token_gap" not in explain(spans, "--where", "tenant=chat", "--json").json["latency"]
    [engine] = explain(spans, "--by", "engine", "--json").json["groups"]
    assert engine["latency"]["token_gap"]["p50"] == pytest.approx(0.02, rel=0.02)


def test_slow_steps_are_the_cause_of_the_queue_behind_them(explain):
    lost = {"lost": {"slow_step_gc": 1, "queue_token_budget": 5}}
    requests = traffic(trouble=lambda t: 100 < t < 120 and dict(lost))
    # The steps are found to be slow only later, so those seconds come in two parts.
    late = timeline_of(
        [EngineSecond(slow_step_times={"slow_step_gc": 0.6}, waiting=30)] * 20, start=100
    )
    spans = [*requests, timeline_of([second(0.02)] * 300), late]
    [period] = explain(spans, "--json").json["bad_periods"]
    assert offsets(period) == pytest.approx([100, 123], abs=4) and period["cause"] == "slow_step_gc"
    rest = explain(spans, "--since=8:01:40", "--until=8:02", "--json").json["against_the_rest"]
    state = rest["period"]["engine"]
    assert (state["running"], state["waiting"], rest["rest"]["engine"]["waiting"]) == (40, 30, 0)
    assert state["slow_step_share"] == pytest.approx(0.6)


def test_a_second_in_parts_keeps_one_holder_with_its_own_share_and_wait():
    whole = EngineSecond()
    whole.add(EngineSecond(wait_reason="kv_cache", holder="batch", holder_share=0.9))
    whole.add(EngineSecond(wait_reason="max_num_seqs", holder="chat", holder_share=0.4))
    assert whole == EngineSecond(wait_reason="kv_cache", holder="batch", holder_share=0.9)


def test_the_timeline_finds_a_period_that_sampling_left_few_requests_of(explain):
    seconds = [second(0.09 if 200 <= at < 230 else 0.02) for at in range(300)]
    [period] = explain([*traffic()[::100], timeline_of(seconds)], "--json").json["bad_periods"]
    assert offsets(period) == [200, 230]


def test_a_days_rise_and_fall_of_load_is_no_incident(explain):
    seconds = [second(0.012 + 0.03 * (1 - abs(at - 300) / 300)) for at in range(600)]
    assert explain([decided("r"), timeline_of(seconds)], "--json").json["bad_periods"] == []


def test_a_damaged_timeline_is_a_warning(explain):
    broken = engine_span(names.TIMELINE_SPAN, 0, 2, {"vllm.timeline.gaps": ["99999:1", "x"]})
    assert "skipped 1 malformed span" in explain([decided("r"), broken]).err


def started(**settings):
    values = {f"vllm.config.{name}": value for name, value in settings.items()}
    return engine_span(names.STARTUP_SPAN, -5000, -4960, values | {"vllm.version": "0.35.0"})


def test_compare_lists_the_settings_that_differ(tool, tmp_path):
    before = on(tmp_path, "a", [started(max_num_seqs=8, block_size=16), decided("r")])
    after = on(tmp_path, "b", [started(max_num_seqs=64, block_size=16), decided("r")])
    changed = tool("compare", before, after, "--json").json["settings"]
    assert changed == [{"name": "max_num_seqs", "before": 8, "after": 64}]
    assert "max_num_seqs 8 64" in tool("compare", before, after).prose
    assert "Settings that differ None." in tool("compare", before, before).prose
    assert tool("explain", before).out.startswith("1 request in 2.11 s")


def test_a_failed_start_is_explained_with_no_request(explain):
    failure = {"error.type": "OutOfMemoryError", "vllm.startup.failed_stage": "load_model"}
    result = explain([engine_span(names.STARTUP_SPAN, 0, 31, failure)])
    assert "failed to start (OutOfMemoryError) in the stage load_model after 31.0 s" in result.prose


FROZEN = {
    "vllm.freeze.id": "f1",
    "vllm.freeze.state": "ongoing",
    "vllm.freeze.stacks": ["MainThread\nengine/core.py:9 step\nworker.py:7 execute_model"],
    "vllm.batch.size": 2,
    "vllm.batch.request_ids": ["cmpl-b", "cmpl-a"],
    "vllm.batch.joined_request_ids": ["cmpl-b"],
    "vllm.queue.waiting": 5,
}


def test_a_freeze_is_one_event_from_its_two_spans(explain):
    first = engine_span(names.FREEZE_SPAN, 20, 30, FROZEN)
    last = engine_span(names.FREEZE_SPAN, 20, 61, FROZEN | {"vllm.freeze.state": "recovered"})
    assert "10.0 s at least: its end is not in the file" in explain([first]).prose
    for spans in ([first, last], [last, first]):
        found = explain([decided("r"), *spans], "--json").json
        assert [event["explanation"] for event in found["events"]] == [
            "The engine stood still for 41.0 s, and then went on. The step held 2 requests: "
            "cmpl-b, cmpl-a. cmpl-b had just joined. 5 other requests only waited."
        ]
        assert [offsets(period) for period in found["bad_periods"]] == [[20, 61]]
    assert "worker.py:7 execute_model" in explain([first, last]).out


def test_a_freeze_shows_the_rank_that_never_came_before_those_that_wait(explain):
    places = ["dist.py:5 all_reduce"] * 4
    places[2] = "disk.py:8 read"
    workers = [f"rank {rank}: MainThread\n{place}" for rank, place in enumerate(places)]
    more = {"vllm.freeze.stacks": FROZEN["vllm.freeze.stacks"] + workers, "vllm.freeze.ranks": [2]}
    prose = explain([engine_span(names.FREEZE_SPAN, 20, 30, FROZEN | more)]).prose
    assert "Its other workers waited for rank 2." in prose
    assert "execute_model rank 2: disk.py:8 read ranks 0, 1, 3: dist.py:5 all_reduce" in prose


def crash(number, suspect):
    def ended(name, role, joined=False, **more):
        values = {"vllm.crash.id": f"c{number}", "vllm.crash.role": role, "vllm.tenant": "chat"}
        values |= {"vllm.crash.just_joined": joined, **more}
        tokens = (200 + len(name) + 10 * number, 5)
        return decided(
            f"{name}-{number}", 50 * number, outcome="engine_error", values=values, tokens=tokens
        )

    facts = {"vllm.crash.id": f"c{number}", "error.type": "IndexError", "vllm.batch.size": 2}
    return [
        engine_span(names.CRASH_SPAN, 50 * number + 2, 50 * number + 2, facts),
        ended("suspect", "in_step", True, **suspect),
        ended("old", "in_step"),
        ended("waiter", "waiting", **{"vllm.request.logprobs": 5}),
    ]


def test_a_crash_sets_its_steps_requests_apart(explain):
    spans = crash(1, {})
    assert "died of an exception (IndexError). The failing step held 2" in explain(spans).prose
    assert "engine crashed, and had just joined" in explain(spans, "-r", "suspect").prose
    assert "only waiting when the engine crashed" in explain(spans, "-r", "waiter").prose
    assert explain(spans, "--json").json["crash_traits"] is None


def test_several_crashes_say_what_their_suspects_share(explain):
    poison = {"vllm.request.structured_output": "regex"}
    spans = [*traffic(200, prompt=300), *crash(1, poison), *crash(2, poison), *crash(3, poison)]
    assert explain(spans, "--json").json["crash_traits"] == [
        {"text": "structured_output=regex", "just_joined": True, "crashes": 3, "usual_share": 0}
    ]
    assert "In 3 of 3 crashes, a request that had just joined had struct" in explain(spans).prose


def test_what_most_requests_have_is_not_held_against_the_suspects(explain):
    spans = [*traffic(200, prompt=300), *crash(1, {}), *crash(2, {})]
    assert "2 failing steps share nothing beyond chance" in explain(spans).prose


@pytest.mark.parametrize("sent", [0.05, 1.5])
def test_itl_says_so_where_the_clients_saw_worse(explain, sent):
    gaps = {"values": {"vllm.stream.longest_gap": sent}}
    request = decided("r", core_values={"vllm.stall.longest_gap": 0.05}, **gaps)
    prose = explain([request, timeline_of([second(0.02)])]).prose
    assert ("Clients were sent longer gaps" in prose) == (sent > 1)


def test_a_few_slow_steps_do_not_take_the_blame_for_a_long_queue(explain):
    lost = {"slow_step_cpu": 1, "queue_max_num_seqs": 5}
    requests = traffic(trouble=lambda t: 100 < t < 160 and {"lost": lost})
    slow = timeline_of([EngineSecond(slow_step_times={"slow_step_cpu": 0.6})] * 8, start=100)
    [period] = explain([*requests, slow], "--json").json["bad_periods"]
    assert "slow_steps" in [symptom["kind"] for symptom in period["symptoms"]]
    assert period["cause"] == "queue_max_num_seqs"


def test_a_start_shows_where_its_time_went(explain):
    start = engine_span(names.STARTUP_SPAN, -20, -10, {})
    trace_id, root = start.spans[0]["traceId"], start.spans[0]
    outer = span("vllm.startup.prepare_model", trace_id, root, -17, -10)
    start.spans.append(span("vllm.startup.imports", trace_id, root, -20, -17))
    start.spans += (
        outer,
        span("vllm.startup.warm_up", trace_id, outer, -16, -10),
    )
    expected = (
        "in 10.0 s. Its longest stages: imports 3.00 s, prepare_model 1.00 s, warm_up 6.00 s."
    )
    assert expected in explain([start, decided("one")]).prose
