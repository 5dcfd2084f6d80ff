"""What `whatif` asks of the replay, and what it says of the answer. No vLLM runs here."""

import copy
import importlib.metadata
from collections import Counter

import pytest

from tests.replay.support import coverage, engine, replace_the_replay, request, tenant
from tests.tools import tracefile
from vllm_tracing import timeline
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.replay import process
from vllm_tracing.replay.goals import Goal, parse_goal
from vllm_tracing.replay.jobs import Result, Segment, Served
from vllm_tracing.replay.suggestion import whatif_command
from vllm_tracing.schema import names
from vllm_tracing.schema.slo import SLO_ATTRIBUTE
from vllm_tracing.schema.steps import EngineSecond

CALM = [request(t) for t in range(30)]


@pytest.fixture
def jobs(monkeypatch):
    """In place of the replay: first tokens take 40 ms, times 2048 over the token budget."""

    def serve(job):
        budget, served = job.settings["max_num_batched_tokens"], []
        for each in job.arrivals:
            first = each.time + 0.04 * 2048 / budget
            end = first + 0.04 * (each.output_tokens - 1)
            served.append(Served(each.time, first, end, 0.04, each.output_tokens))
            served[-1].before = {"own_prefill": 0.04, "others_prefill": first - each.time - 0.04}
        return Result(served, Counter({0.04: 10}), Counter([Work(1, budget, 0, 0, True)]))

    return replace_the_replay(monkeypatch, serve)


@pytest.fixture
def whatif(tool, tmp_path, jobs):
    return lambda spans, *words: tool("whatif", tracefile.write(tmp_path / "t", spans), *words)


def test_every_combination_is_a_candidate_and_none_is_run_twice(whatif, jobs):
    words = "--max-num-batched-tokens=1024,1x", "--load=1,2", "--json"
    answer = whatif([*engine(), *CALM], *words).json
    settings = [each["settings"] for each in answer["candidates"]]
    found = [(each["max_num_batched_tokens"], each["load"]) for each in settings]
    assert found == [(1024, 1), (1024, 2), (2048, 1), (2048, 2)] and len(jobs) == 4
    assert jobs[2].arrivals[10].time == pytest.approx(5.005)
    latency = answer["candidates"][0]["latency"]
    assert latency["first_token"] == pytest.approx(
        {"samples": 30, "p50": 0.085, "p90": 0.085, "p99": 0.085, "max": 0.085}
    )
    assert latency["duration"]["p50"] == pytest.approx(0.49) and answer["doubts"] == []


def test_a_small_multiple_is_not_rounded_to_nothing(whatif):
    words = "--max-num-seqs=0.01x", "--long-prefill-token-threshold=2x", "--json"
    [candidate] = whatif([*engine(), *CALM], *words).json["candidates"]
    assert candidate["changes"] == {"max_num_seqs": 1, "long_prefill_token_threshold": 0}


def test_the_halves_of_split_requests_are_not_taken_for_whole_ones(whatif):
    halves = [request(t, values={"vllm.split.role": "prefill"}) for t in range(30)]
    assert "half of a split request" in whatif([*engine(), *halves]).prose
    assert "half of a split request" not in whatif([*engine(), *CALM]).prose


def test_goals_mark_the_candidates_that_meet_them(whatif):
    spans, budgets = [*engine(), *CALM], "--max-num-batched-tokens=512,1024"
    answer = whatif(spans, budgets, "--goal=ttft.p99=100ms,itl=1s", "--json").json
    assert [each["meets_goal"] for each in answer["candidates"]] == [False, True]
    assert ": --max-num-batched-tokens 1024." in whatif(spans, budgets, "--goal=ttft=0.1s").prose
    assert "No candidate meets" in whatif(spans, budgets, "--goal=ttft=50ms").prose


def test_the_figures_of_a_goal_are_columns(whatif):
    prose = whatif([*engine(), *CALM], "--goal=ttft.p90=1s,tpot.p90=50ms").prose
    assert "TTFT ITL TPOT duration" in prose and "p50 p90 p99 p50 p99 p90 p50 p99" in prose


def test_an_slo_gives_each_rows_attainment_goodput_and_misses_by_cause(whatif):
    spans = [*engine(), *CALM]
    words = "--max-num-batched-tokens=512,1024", "--load=2", "--slo=ttft=100ms,tpot=50ms"
    answer = whatif(spans, *words, "--json").json
    missed, met = (each["slo"] for each in answer["candidates"])
    assert missed == {
        "attainment": 0,
        "goodput": 0,
        "misses": {"ttft": {"others_prefill": 30}, "tpot": {}},
    }
    assert (met["attainment"], met["goodput"]) == (1, pytest.approx(2))
    assert [each["meets_goal"] for each in answer["candidates"]] == [False, True]
    assert (answer["slo"]["attainment"], answer["slo"]["goodput"]) == (1, pytest.approx(1))
    assert "Most misses are of TTFT, from others' prefill" in whatif(spans, *words).prose


def test_the_servers_slo_is_the_default(tool, tmp_path, jobs):
    path = tracefile.write(tmp_path / "t", [*engine(), *CALM], {SLO_ATTRIBUTE: "ttft=10ms"})
    assert tool("whatif", path, "--json").json["slo"]["limits"] == {"ttft": 0.01}
    assert tool("whatif", path, "--slo=ttft=1s", "--json").json["slo"]["attainment"] == 1


CHATS = [
    request(
        3 * turn + chat,
        300 + 256 * turn,
        parts=f"{10 * chat + 1}-{10 * chat + 1 + turn}",
        cached=256 * turn,
    )
    for turn in range(6)
    for chat in range(3)
]


@pytest.mark.parametrize(("routing", "chats_met"), [("round-robin", [3, 3]), ("prefix", [2, 1])])
def test_replicas_share_the_requests_in_turn_or_by_prefix(whatif, jobs, routing, chats_met):
    prose = whatif([*engine(), *CHATS], "--replicas=2", f"--routing={routing}").prose
    assert sum(len(job.arrivals) for job in jobs[1:]) == len(CHATS)
    assert [len({each.prompt[0].source for each in job.arrivals}) for job in jobs[1:]] == chats_met
    assert ("to the replicas in turn" in prose) == (routing == "round-robin")


@pytest.mark.parametrize("every", [1, 7])
def test_a_collectors_file_gives_the_same_replay_at_any_sampling(whatif, jobs, tmp_path, every):
    """Its traces lack their prefixes."""
    words = "--slo=ttft=100ms", "--json"
    whole = whatif([*engine(), *CHATS], *words).json
    spans = copy.deepcopy(tracefile.logged(tmp_path, CHATS, CHATS[::every]))
    for span in (span for each in spans for span in each.spans):
        span["attributes"] = [
            a for a in span.get("attributes", ()) if ".cache.prefix." not in a["key"]
        ]
    sampled = whatif([*engine(), coverage(-9, -9, ratio=1 / every), *spans], *words).json
    assert [each.prompt for each in jobs[1].arrivals] == [each.prompt for each in jobs[0].arrivals]
    assert (sampled["slo"], sampled["doubts"]) == (whole["slo"], whole["doubts"])


def test_fewer_replicas_each_get_more_load(tool, tmp_path, jobs):
    paths = [
        tracefile.write(
            tmp_path / host, [*engine(), *(request(t) for t in range(30))], {"host.name": host}
        )
        for host in "abc"
    ]
    assert (
        tool("whatif", *paths, "--replicas=2", "--json").json["replay"]["settings"]["replicas"] == 3
    )
    assert [round(job.arrivals[-1].time) for job in jobs] == [29] * 3 + [round(29 * 2 / 3)] * 3


def test_the_replay_is_given_what_the_deployment_uses(whatif, jobs):
    drafts = {"vllm.spec_decode.drafted_tokens": 12, "vllm.spec_decode.accepted_tokens": 6}
    loads = {"vllm.cache.external_tokens": 64}
    groups = "MLAAttention:16,SlidingWindow:16:128"
    settings = {"num_speculative_tokens": 3, "kv_cache_groups": groups, "max_loras": 1}
    settings |= {"is_moe": True, "data_parallel_size": 2, "launch": [[512, 0.03]]}
    requests = [
        request(0, core=drafts),
        request(1, engine=1, core=loads, values={"vllm.lora.name": "a"}),
    ]
    whatif([*engine(0, **settings), *engine(1, **settings), *requests])
    [job] = jobs
    assert job.settings["kv_cache_groups"] == "FullAttention:16,SlidingWindow:16:128"
    assert job.fit.launch == ((512, 0.03),)
    found = [(a.rank, a.adapter, a.drafted, a.accepted, a.loaded_tokens) for a in job.arrivals]
    assert found == [(0, 0, 3, 1.5, 0), (1, 1, 3, 1.5, 64)]


def test_a_rare_feature_is_only_noted(whatif):
    spans = [*engine(), *map(request, range(99)), request(99, values={"vllm.request.images": 1})]
    assert "Not replayed: images, audio or video, in 1 request." in whatif(spans).prose


@pytest.mark.parametrize("text", ["ttft.p90=1.5s", "p90 TTFT < 1500ms", "p90 TTFT under 1.5 s"])
def test_a_goal_can_be_written_as_it_is_said(text):
    assert parse_goal(text) == Goal("first_token", "p90", 1.5)


DOUBTFUL = {
    "off by over 20%": [*engine(), *(request(t, slower=1.4) for t in range(30))],
    "sampled at 10%": [*engine(), coverage(-9, -9, ratio=0.1), *CALM],
    "lacks 3 requests": [*engine(), coverage(0, 10, unsampled_requests=3), *CALM],
    "paused": [*engine(), coverage(5, 6, paused=True), *CALM],
    "dropped": [*engine(), coverage(5, 6, dropped_spans=2), *CALM],
    "poor fit": [*engine(problem="poor_fit"), *CALM],
}


@pytest.mark.parametrize("reason", DOUBTFUL)
def test_with_a_doubt_nothing_is_recommended(whatif, reason):
    words = DOUBTFUL[reason], "--max-num-seqs=8", "--goal=ttft=10s"
    answer, prose = whatif(*words, "--json").json, whatif(*words).prose
    [doubt] = answer["doubts"]
    assert reason in doubt and answer["candidates"][0]["meets_goal"] is None
    assert reason in prose and "nothing is recommended" in prose and "meet" not in prose


def test_sampling_at_another_time_is_no_doubt(whatif):
    notes = [coverage(-9, -9, ratio=0.1), coverage(-1, -1, ratio=1.0), coverage(99, 99, ratio=0.1)]
    assert whatif([*engine(), *notes, *CALM], "--json").json["doubts"] == []


def test_a_candidate_with_larger_steps_than_were_seen_is_marked(whatif):
    words = [*engine(), *CALM], "--max-num-batched-tokens=1024,8192"
    assert [c["extrapolated"] for c in whatif(*words, "--json").json["candidates"]] == [False, True]
    assert "steps of 8,192 tokens; the most seen is 2,048" in whatif(*words).prose


def test_without_a_tenant_is_a_candidate_and_the_check_keeps_that_tenant(whatif, jobs):
    others = [request(t + 0.5, **tenant("batch")) for t in range(10)]
    answer = whatif([*engine(), *CALM, *others], "--where", "tenant!=batch", "--json").json
    assert [len(job.arrivals) for job in jobs] == [40, 30]
    rows = answer["measured"], answer["replay"], *answer["candidates"]
    assert [row["latency"]["duration"]["samples"] for row in rows] == [30, 30, 30]


def test_a_period_is_replayed_with_what_was_in_flight_around_it(whatif, jobs):
    spans = [*engine(), *(request(t, output=40) for t in range(30))]
    answer = whatif(spans, "--since=8:00:10", "--until=8:00:12", "--json").json
    assert answer["replay"]["latency"]["duration"]["samples"] == 3
    assert len(jobs[0].arrivals) == len(range(8, 14))


def test_a_period_of_steady_traffic_has_that_traffics_throughput(whatif):
    """One request arrives each second, and its 400 tokens take 16 s."""
    spans = [*engine(), *(request(t, output=400) for t in range(55))]
    answer = whatif(spans, "--since=8:00:20", "--until=8:00:30", "--json").json
    rates = [answer[row]["output_tokens_a_second"] for row in ("measured", "replay")]
    assert rates == pytest.approx([400, 400], rel=0.01)


def test_a_burst_has_the_throughput_of_the_time_that_it_took(whatif):
    """Twenty requests arrive within 0.2 s, and each gets 25 tokens a second, as does one other."""
    burst = [request(20 + t / 100, output=400) for t in range(20)]
    spans = [*engine(), request(0, output=1000), *burst]
    answer = whatif(spans, "--since=8:00:19", "--json").json
    assert answer["measured"]["output_tokens_a_second"] == pytest.approx(21 * 25, rel=0.02)


def test_a_hang_up_keeps_its_delay_and_stays_out_of_the_percentiles(whatif, jobs):
    gone = request(40, output=3, outcome="client_disconnect", values={"vllm.request.priority": -2})
    answer = whatif([*engine(), *CALM, gone], "--json").json
    last = jobs[0].arrivals[-1]
    assert (last.hang_up_after, last.output_tokens, last.priority) == (pytest.approx(0.12), 11, -2)
    assert answer["replay"]["latency"]["duration"]["samples"] == 30


def test_a_chats_next_turn_holds_the_last_answer_and_older_hits_are_cached_first(whatif, jobs):
    turns = [request(0, 300, 400, parts="1"), request(20, 900, parts="1-3", cached=688)]
    whatif([*engine(), *turns, request(21, 1000, parts="7-9", cached=800)])
    first, second, third = jobs[0].arrivals
    assert second.prompt[-2] == Segment(first.answer_source, 688)
    assert (first.cached_before, second.cached_before, third.cached_before) == (0, 0, 800)


def test_steps_take_what_they_really_took_apart_from_a_freeze(whatif, jobs):
    """A fifth of the time was lost without a CPU, and the model was 10% short of the rest."""
    lost = [1.0 if at == 13 else 0.2 for at in range(29)]
    seconds = [EngineSecond(steps=20, busy=1.0, slow_step_times={"slow_step_cpu": s}) for s in lost]
    line = tracefile.engine_span(names.TIMELINE_SPAN, 0, 29, timeline.encode(seconds))
    whatif([*engine(balance=0.9), line, *CALM])
    assert jobs[0].pace == pytest.approx(1 / 0.8 / 0.9)


def test_each_engine_gets_its_own_requests(whatif, jobs):
    spans = [*engine(0), *engine(1), *(request(t, engine=int(t % 3 == 0)) for t in range(30))]
    assert "Each of the 2 engines" in whatif(spans).prose
    assert sorted(len(job.arrivals) for job in jobs) == [10, 20]


def test_a_client_that_waits_for_each_answer_is_noted(whatif):
    assert (
        "fixed concurrency" in whatif([*engine(), *(request(t * 0.452) for t in range(40))]).prose
    )
    assert "fixed concurrency" not in whatif([*engine(), *CALM]).prose


@pytest.mark.parametrize(
    ("spans", "words", "message"),
    [
        (CALM, [], "too old"),
        ([engine()[0], *CALM], [], "lacks the step model"),
        ([*engine(runner="pooling"), *CALM], [], "pooling"),
        ([*engine(kv_cache_kinds="FullAttentionSpec,MambaSpec"), *CALM], [], "Mamba layers"),
        ([*engine(kv_cache_kinds="SlidingWindowSpec"), *CALM], [], "SlidingWindow layers"),
        ([*engine(kv_cache_groups="FullAttention:x"), *CALM], [], "damaged"),
        ([*engine(scheduler_cls="ours.Scheduler"), *CALM], [], "scheduler class"),
        ([*engine(is_moe=True, data_parallel_size=2), *CALM], [], "several hosts"),
        ([*engine(num_speculative_tokens=3), *CALM], [], "no record of what was accepted"),
        ([*engine(), *CALM, request(40, values={"vllm.request.images": 1})], [], "images"),
        ([*engine(enable_prefix_caching=False), *CALM], ["--enable-prefix-caching"], "caching on"),
        ([*engine(), *CALM], ["--load=" + ",".join(map(str, range(1, 99)))], "64 is the most"),
    ],
)
def test_what_cannot_be_replayed_is_refused_before_any_work(whatif, jobs, spans, words, message):
    result = whatif(spans, "--json", *words)
    assert not jobs
    assert result.code == 1 and message in result.err and message in result.json["error"]


@pytest.mark.parametrize(
    "word", "--load=0 --load=nan --max-num-seqs=0 --goal=fast --replicas=0 --attainment=95".split()
)
def test_a_bad_value_is_a_usage_error(whatif, capsys, word):
    with pytest.raises(SystemExit):
        whatif(CALM, word)
    assert "expected a" in capsys.readouterr().err


def test_without_vllm_it_says_where_to_run(tool, tmp_path, monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    result = tool("whatif", tracefile.write(tmp_path / "t", [*engine(), *CALM]))
    assert result.code == 1 and "has no vLLM" in result.err


def test_a_vllm_that_cannot_be_driven_gets_a_message(tool, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(process, "installed_release", lambda: "9.9.9")
    result = tool("whatif", tracefile.write(tmp_path / "t", [*engine(), *CALM]))
    assert result.code == 1 and "cannot run on this vLLM, 9.9.9 (Module" in result.err
    [log] = tmp_path.glob("whatif-*.log")
    assert str(log) in result.err and "Traceback" in log.read_text()


@pytest.mark.parametrize(
    ("cause", "settings", "words"),
    [
        ("others_prefill", {}, "--max-num-batched-tokens 512,1024"),
        ("others_prefill", {"max_num_seqs": 1024}, "--max-num-batched-tokens 1024"),
        ("others_prefill", {"enable_chunked_prefill": False}, None),
        (
            "long_prompt",
            {"long_prefill_token_threshold": 800},
            "--long-prefill-token-threshold 200,400",
        ),
        ("long_prompt", {}, "--long-prefill-token-threshold 256,512"),
        ("queue_max_num_seqs", {"max_num_active_seqs": 8}, None),
        ("queue_max_num_seqs", {}, "--max-num-seqs 24,32,64"),
        ("preempted", {}, "--num-gpu-blocks-override 5000,8000"),
        ("slow_step_gc", {}, None),
    ],
)
def test_the_command_that_is_suggested_for_a_cause_runs(
    tool, tmp_path, jobs, cause, settings, words
):
    path = tracefile.write(tmp_path / "t", [*engine(**settings), *CALM])
    command = whatif_command(["own_decode", cause], read_traces([path]).servers[0], [path])
    assert command == (words and f"vllm-tracing whatif {path} {words}")
    assert not command or tool(*command.split()[1:]).code == 0
