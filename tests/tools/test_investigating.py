"""The questions that start an investigation, on made-up traffic whose truth is known."""

import random
import time

import pytest

from tests.tools import tracefile
from tests.tools.busy import on
from tests.tools.tracefile import EPOCH_NS, Journey, decided, journey
from vllm_tracing.analysis.clock import parse_time, period_meant
from vllm_tracing.analysis.errors import BadSelection

EIGHT = EPOCH_NS  # 2027-01-15 08:00:00 UTC


def traffic(seconds=300, *, trouble=None, rate=2, seed=0, prompt=100):
    """Poisson arrivals with heavy-tailed losses. `trouble(start)` gives more options, or None."""
    rng, start, journeys = random.Random(seed), 0.0, []
    while (start := start + rng.expovariate(rate)) < seconds:
        lost = {"queue_running_step": rng.expovariate(20), "others_prefill": rng.expovariate(3)}
        if rng.random() < 0.02:
            lost["queue_token_budget"] = rng.uniform(0.5, 3)
        tenant = "chat" if rng.random() < 0.8 else "search"
        more = (trouble and trouble(start)) or {}
        values = {"vllm.tenant": tenant, "vllm.delayed_others.time": 0.4} | more.pop("values", {})
        options = {"lost": lost | more.pop("lost", {}), "tokens": (prompt, 101), **more}
        journeys.append(decided(f"r{len(journeys)}", start, values=values, **options))
    return journeys


def with_a_queue():
    hog = {"vllm.tenant": "batch", "vllm.delayed_others.time": 30.0}
    hogs = [decided(f"hog{n}", 100, own=(0.1, 40), values=hog) for n in range(8)]
    return hogs + traffic(trouble=lambda t: 100 < t < 140 and {"lost": {"queue_max_num_seqs": 4}})


def offsets(period):
    return [(period[f"{edge}_unix_nano"] - EPOCH_NS) / 1e9 for edge in ("start", "end")]


@pytest.mark.parametrize("seed", range(3))
def test_calm_traffic_has_no_bad_period(explain, seed):
    assert explain(traffic(seed=seed), "--json").json["bad_periods"] == []


def test_too_little_traffic_is_not_called_calm(explain):
    assert explain(traffic(20), "--json").json["bad_periods"] is None
    assert "Too little traffic to tell" in explain(traffic(20)).prose


def test_a_bad_period_comes_first_with_its_cause_and_culprit(explain):
    [period] = explain(with_a_queue(), "--json").json["bad_periods"]
    assert offsets(period) == pytest.approx([100, 144], abs=5)
    assert (period["cause"], period["culprit_tenant"]) == ("queue_max_num_seqs", "batch")
    prose = explain(with_a_queue()).prose
    assert prose.index("Bad periods 08:01:4") < prose.index("Latency")
    assert "Culprit: tenant batch." in prose


def test_the_largest_tenant_is_not_the_culprit_for_being_the_largest(explain):
    costly = {"vllm.delayed_others.time": 4.0, "vllm.culprit.time": 3.2}
    costly["vllm.culprit.tenant"] = "chat"
    journeys = traffic(
        trouble=lambda t: 100 < t < 140 and {"lost": {"queue_kv_cache": 4}, "values": costly}
    )
    [period] = explain(journeys, "--json").json["bad_periods"]
    assert (period["cause"], period["culprit_tenant"]) == ("queue_kv_cache", None)


@pytest.mark.parametrize(
    ("trouble", "title"),
    [
        ({"lost": {"slow_step_cpu": 6}}, "slow steps: no CPU"),
        ({"edges": (3, 0.005), "values": {"vllm.cause.time.preprocess": 3.0}}, "preprocess"),
        ({"outcome": "engine_error"}, "failures"),
    ],
)
def test_other_kinds_of_trouble(explain, trouble, title):
    journeys = traffic(trouble=lambda t: 200 < t < 230 and dict(trouble))
    [period] = explain(journeys, "--json").json["bad_periods"]
    assert offsets(period) == pytest.approx([200, 230], abs=8) and period["title"] == title


def test_a_period_is_set_against_the_rest(explain):
    words = ("--since", "8:01:40", "--until", "08:02:20")
    found = explain(with_a_queue(), *words, "--json").json
    rows = {row["key"]: row for row in found["against_the_rest"]["rows"]}
    assert offsets(found["period"]) == [100, 140] and len(found["bad_periods"]) == 1
    assert rows["first_token.p50"]["rest"] < 0.2 and rows["first_token.p50"]["period"] > 4
    assert rows["arrivals_a_second"]["rest"] == pytest.approx(2, rel=0.15)
    assert rows["batch"]["rest"] == 0 < rows["batch"]["period"]
    assert "Change queue: max_num_seqs 0 ms 3." in explain(with_a_queue(), *words).prose
    assert explain(with_a_queue(), "--since", "8:04", "--json").json["bad_periods"] == []


def seconds_after_eight(since, until=None, hours=1):
    typed = [text and parse_time(text) for text in (since, until)]
    extent = EIGHT, EIGHT + hours * 3600 * 10**9
    return [(min(max(ns, EIGHT), extent[1]) - EIGHT) / 1e9 for ns in period_meant(*typed, extent)]


@pytest.mark.parametrize(
    "text",
    [
        "9:05",
        "09:05:00",
        "9:05am",
        " 9:05 AM CET",
        "08:05Z",
        "8:05 utc",
        "3:05-05:00",
        "13:35 +0530",
    ]
    + ["2027-01-15 09:05", "2027-01-15T08:05:00.000Z", "2027/01/15, 9:05", "01-15 09:05:00"]
    + ["1800000300", "1800000300000", "@1800000300.0", "today 9:05"]
    + ["10m", "10 min ago", "now-10m", "600s", "9m 60s", "10 minutes ago"],
)
def test_times_as_people_type_them(local_zone, monkeypatch, text):
    local_zone("CET-1")
    monkeypatch.setattr(time, "time_ns", lambda: EIGHT + 900 * 10**9)
    assert seconds_after_eight(text) == [300, 3600]


def test_a_period_may_cross_midnight_and_a_date_is_the_whole_day():
    assert seconds_after_eight("23:50", "0:10", hours=20) == [57000, 58200]
    assert seconds_after_eight("2027-01-15", "2027-01-15", hours=20) == [0, 57600]
    assert seconds_after_eight(None, "8:30") == [0, 1800]
    assert seconds_after_eight("7:00") == [0, 3600]


@pytest.mark.parametrize(
    ("since", "until", "hours", "message"),
    [
        ("14:05", "14:10", 1, "outside the traces, which run from 2027-01-15 08:00"),
        ("14:05", None, 1, "outside the traces"),
        ("8:30", "8:10", 1, "later than --until"),
        ("14:05", "14:10", 40, "on 2 days. Add one: '2027-01-16 14:05:00'"),
    ],
)
def test_an_unclear_period_is_refused(since, until, hours, message):
    with pytest.raises(BadSelection, match=message):
        seconds_after_eight(since, until, hours)


@pytest.mark.parametrize(
    "text", ["", "5", "25:00", "01/02 10:00", "01/02/2027", "9:05 PDQ", "soon"]
)
def test_an_unreadable_time_is_refused(text):
    with pytest.raises(ValueError, match="cannot read"):
        parse_time(text)


def test_by_tenant_says_who_costs_the_others_most(explain):
    batch, chat, _ = explain(with_a_queue(), "--by", "tenant", "--json").json["groups"]
    assert (batch["value"], batch["requests"], batch["delayed_others"]) == ("batch", 8, 240)
    assert (batch["device_time"], batch["time_lost"]) == (pytest.approx(8 * 2.1), 0)
    assert chat["latency"]["first_token"]["p99"] > 4
    assert "batch 16.8 s" in explain(with_a_queue(), "--by", "tenant").prose


@pytest.mark.parametrize(
    ("conditions", "names"),
    [
        (["tenant=a"], "a"),
        (["tenant=a", "tenant=b"], "ab"),
        (["tenant!=a"], "bc"),
        (["tenant="], "c"),
        (["vllm.request.priority=5", "gen_ai.request.temperature=1.0"], "b"),
        (["vllm.engine.index=1"], "c"),
        (["engine=1", "service.name=vllm"], "c"),
    ],
)
def test_where(explain, conditions, names):
    requests = [
        journey("a", values={"vllm.tenant": "a"}),
        journey("b", values={"vllm.tenant": "b", "vllm.request.priority": 5}),
        journey("c", core_values={"vllm.engine.index": 1}),
    ]
    found = explain(requests, *(f"--where={each}" for each in conditions), "--json").json
    assert sorted(request["id"] for request in found["slowest"]) == list(names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--by", "temperature"], "Did you mean gen_ai.request.temperature?"),
        (["--by", "tenant"], "set TRACE_VLLM_TENANT"),
        (["--where", "model=big"], "No request has model=big. They have tiny-model."),
    ],
)
def test_a_selection_of_nothing_says_what_there_is(explain, words, message):
    result = explain([journey("r")], *words)
    assert (result.code, result.out) == (1, "") and message in result.err


def test_several_servers_are_said_so_and_judged_apart(tool, tmp_path):
    files = on(tmp_path, "gpu-1", traffic(seed=1)), on(tmp_path, "gpu-2", with_a_queue())
    summary = tool("explain", *files, "--json").json
    assert "2 servers (gpu-1, gpu-2), read as one" in summary["notes"][0]
    assert [period["server"] for period in summary["bad_periods"]] == ["gpu-2"]
    groups = tool("explain", *files, "--by", "engine", "--json").json["groups"]
    assert [group["value"] for group in groups] == ["gpu-2/0", "gpu-1/0"]


def test_compare_shows_what_changed(tool, tmp_path):
    before = on(tmp_path, "a", traffic(trouble=lambda _: {"lost": {"queue_kv_cache": 1}}))
    after = on(tmp_path, "b", traffic(seed=1))
    found = tool("compare", before, after, "--json").json
    [first, *_] = [row for row in found["rows"] if row["section"] == "causes"]
    assert (first["key"], first["before"], first["after"]) == ("queue_kv_cache", 1, 0)
    assert (found["warnings"], found["settings"]) == ([], None)
    assert "queue: kv_cache 1.00 s 0 ms -1.00 s" in tool("compare", before, after).prose


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"rate": 4}, "The traffic differs (arrivals a second"),
        ({"prompt": 900}, "prompt tokens, mean 100 against 900"),
        ({"seconds": 20}, "AFTER has only"),
    ],
)
def test_compare_warns_of_an_unfair_comparison(tool, tmp_path, options, warning):
    files = (
        on(tmp_path, "a", traffic(100)),
        on(tmp_path, "b", traffic(**{"seconds": 100, **options})),
    )
    assert warning in tool("compare", *files).prose


def test_a_request_is_shown_as_one_across_prefill_and_decode_nodes(tool, tmp_path):
    prefill = decided("cmpl-7", own=(0.5, 0), tokens=(4000, 1))
    loaded = {"vllm.cache.external_tokens": 3999}
    decode = decided(
        "cmpl-7", 0.55, lost={"queue_remote_kv": 0.2}, tokens=(4000, 50), core_values=loaded
    )
    files = on(tmp_path, "p", [prefill]), on(tmp_path, "d", [decode])
    for query in ("cmpl-7", prefill.span_id):
        handover = tool("explain", *files, "-r", query, "--json").json["handover"]
        assert (handover["prefill"]["server"], handover["decode"]["server"]) == ("p", "d")
        times = [handover[name] for name in ("between", "kv_load", "first_token", "duration")]
        assert times == pytest.approx([0.04, 0.2, 0.855, 2.86])
    prose = tool("explain", *files, "-r", "cmpl-7").prose
    assert "2.86 s across two nodes" in prose and "hand-over 40 ms" in prose
    assert "KV cache of 3,999 tokens in 200 ms" in prose and "their clocks" in prose


def test_a_retry_on_another_server_is_no_hand_over(tool, tmp_path):
    files = on(tmp_path, "a", [decided("cmpl-7")]), on(tmp_path, "b", [decided("cmpl-7", 3)])
    assert "matches 2 requests" in tool("explain", *files, "-r", "cmpl-7").err


def test_a_sampled_file_says_what_it_lacks_and_compares_by_the_whole_traffic(tool, tmp_path):
    def coverage(start, end, **facts):
        values = {f"vllm.coverage.{name}": value for name, value in facts.items()}
        return Journey(
            "", [tracefile.span("vllm.tracing.coverage", "a" * 32, None, start, end, values)]
        )

    top = coverage(0, 0, ratio=0.5)
    counted = coverage(0, 200, ratio=0.5, unsampled_requests=207)
    whole = on(tmp_path, "a", traffic(200))
    sampled = on(tmp_path, "b", [top, *traffic(200)[::2], top, counted, counted])
    summary = tool("explain", sampled, "--json").json
    assert summary["notes"] == [
        "This is not all of the traffic: sampling at 50% left out 207 requests."
    ]
    assert summary["spans"]["other"] == 0
    [warning] = tool("compare", whole, sampled, "--json").json["warnings"]
    assert warning.startswith("AFTER is not all of the traffic")


def test_time_that_could_not_be_priced_does_not_hide_a_known_cause(explain):
    lost = {"queue_max_num_seqs": 4, "unknown": 4.5}
    journeys = traffic(trouble=lambda t: 100 < t < 140 and {"lost": lost})
    [period] = explain(journeys, "--json").json["bad_periods"]
    assert [each["cause"] for each in period["causes"]] == ["queue_max_num_seqs", "unknown"]
