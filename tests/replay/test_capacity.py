"""`capacity`'s search, on a stand-in for the replay whose capacity is known. No vLLM runs here."""

from collections import Counter

import pytest

from tests.replay.support import coverage, engine, replace_the_replay, request
from tests.tools import tracefile
from vllm_tracing.cli import terminal
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.replay import stretches
from vllm_tracing.replay.jobs import Result, Served
from vllm_tracing.schema.slo import SLO_ATTRIBUTE

SLO = "--slo=ttft=1s,tpot=50ms"
CALM = [request(t) for t in range(30)]


def serve(job):
    """A request takes 0.44 s, and one runs for every four of `max_num_seqs`."""
    free_at, served, misses = [0.0] * (job.settings["max_num_seqs"] // 4), [], 0
    for each in job.arrivals:
        start = max(each.time, free_at.pop(0))
        free_at.append(start + 0.44)
        before = {"queue_max_num_seqs": start - each.time, "own_prefill": 0.04}
        served.append(Served(start, start + 0.04, start + 0.44, 0.04, 11, before=before))
        misses += each.is_counted and start + 0.04 - each.time > (job.slo.ttft or 1e9)
    steps = Counter([Work(job.settings["max_num_seqs"], 100, 0, 0, True)])
    return Result(served, Counter({0.04: 10}), steps, gave_up=misses > job.most_misses)


FULL = 4 / 0.44  # Requests a second.


@pytest.fixture
def jobs(monkeypatch):
    return replace_the_replay(monkeypatch, serve)


@pytest.fixture
def capacity(tool, tmp_path, jobs):
    def run(requests, *words, resource=None, **settings):
        path = tracefile.write(tmp_path / "t", [*engine(**settings), *requests], resource)
        return tool("capacity", path, *words)

    return run


def test_it_finds_the_load_that_can_be_held_and_what_gives_way(capacity):
    """Thirty requests would all get through at any load, so they must be repeated."""
    answer = capacity(CALM, SLO, "--json").json
    assert answer["max_load"] == pytest.approx(FULL, rel=0.035)
    assert answer["requests_a_second"] == pytest.approx(answer["max_load"])
    low, high = answer["max_load_range"]
    assert 0.85 * FULL < low < FULL < high < 1.15 * FULL
    assert (answer["replicas"], answer["tuned"]) == (1, None)
    limited_by = answer["limited_by"]
    assert (limited_by["limit"], limited_by["cause"]) == ("ttft", "queue_max_num_seqs")
    for point in answer["curve"]:
        is_met = bool(point["slo"]) and point["slo"]["attainment"] >= 0.95
        assert is_met == (point["load"] <= answer["max_load"])


def test_the_text_has_the_curve_and_the_answer(capacity):
    prose = capacity(CALM, SLO, "--load=20").prose
    for words in (
        "Attainment against load",
        "<75%",
        "TTFT gives way first. A typical miss waited too long because every",
        "A higher --max-num-seqs (now 16)",
        "20x the recorded peak needs 3 replicas",
        "With only 30 requests",
    ):
        assert words in prose


def test_a_burst_that_met_the_slo_but_could_not_last_says_so(capacity):
    prose = capacity([request(n / 10) for n in range(8)], SLO).prose
    assert "There is no headroom" in prose and "The recording met the SLO, but" in prose
    assert "The recording met" not in capacity(CALM, SLO).prose


def test_a_fleets_figures_are_for_one_replica_and_its_count_for_all(tool, tmp_path, jobs):
    paths = [
        tracefile.write(tmp_path / host, [*engine(), *map(request, range(30))], {"host.name": host})
        for host in "abc"
    ]
    answer = tool("capacity", *paths, SLO, "--load=20", "--json").json
    assert answer["requests_a_second"] == pytest.approx(FULL, rel=0.035)
    assert answer["replicas"] == 7


def test_a_server_that_was_restarted_is_one_replica(tool, tmp_path, jobs):
    paths = [
        tracefile.write(
            tmp_path / str(start),
            [*engine(), *map(request, range(start, start + 30))],
            {"service.instance.id": str(start)},
        )
        for start in (0, 200)
    ]
    answer = tool("capacity", *paths, SLO, "--json").json
    assert answer["replay"]["settings"]["replicas"] == 1
    assert answer["requests_a_second"] == pytest.approx(answer["max_load"], rel=0.1)


def test_a_limit_on_tpot_alone_does_not_let_the_queue_grow_for_ever(capacity):
    answer = capacity(CALM, "--slo=tpot=50ms", "--json").json
    assert answer["max_load"] == pytest.approx(FULL, rel=0.1)
    assert "TTFT gets a limit of 10.0 s" in " ".join(answer["notes"])


def test_an_slo_that_no_load_meets_gets_no_replicas(capacity):
    answer = capacity(CALM, "--json", resource={SLO_ATTRIBUTE: "ttft=20ms"}).json
    assert (answer["max_load"], answer["replicas"]) == (0, None)
    assert answer["limited_by"]["cause"] == "own_prefill"
    assert "more replicas do not help" in capacity(CALM, "--slo=ttft=20ms", "--tune").prose


def test_tuning_names_the_flags_that_help_and_only_those(capacity):
    tuned = capacity(CALM[:10], SLO, "--tune", "--json", max_num_batched_tokens=64).json["tuned"]
    assert tuned["flags"] == "--max-num-seqs 64" and tuned["extrapolated"]
    assert tuned["max_load"] == pytest.approx(4 * FULL, rel=0.035)
    prose = capacity(CALM, SLO, "--tune", max_num_batched_tokens=16).prose
    assert "No setting that was tried carries 5% more load" in prose


def test_a_long_file_is_replayed_in_stretches_and_its_peak_sets_the_replicas(
    capacity, jobs, monkeypatch
):
    """A twenty-fifth of the requests come twice as fast, and may all miss."""
    monkeypatch.setattr(stretches, "_BUDGET", 0.1)
    monkeypatch.setattr(stretches, "_FEWEST_REQUESTS", 100)
    times = [*range(1000), *(1000 + n / 2 for n in range(100)), *range(1050, 2450)]
    answer = capacity(map(request, times), "--slo=ttft=100ms", "--load=7", "--json").json
    busiest, *others = answer["stretches"]
    assert (busiest["since"], busiest["weight"]) == (tracefile.EPOCH_NS / 1e9 + 1000, 1)
    assert sum(each["weight"] for each in others) == 24
    assert max(len(job.arrivals) for job in jobs) < 300
    assert answer["max_load"] == pytest.approx(FULL, rel=0.035)
    assert answer["peak_max_load"] == pytest.approx(FULL / 2, rel=0.035)
    assert answer["replicas"] == 2
    assert "08:16:40 to 08:17:29, the busiest" in " ".join(answer["notes"])


def test_a_loose_limit_is_not_met_by_a_stretch_that_ends_before_its_queue_shows(
    capacity, monkeypatch
):
    monkeypatch.setattr(stretches, "_BUDGET", 0.1)
    monkeypatch.setattr(stretches, "_FEWEST_REQUESTS", 100)
    answer = capacity(map(request, range(1000)), "--slo=ttft=30s", "--json").json
    assert len(answer["stretches"]) == 1
    assert "may be too high" in " ".join(answer["notes"])


def test_a_replay_that_is_off_ends_the_search_with_no_answer(capacity, jobs):
    slower = [request(t, slower=1.4) for t in range(30)]
    result = capacity(slower, SLO, "--tune", "--json")
    assert (result.code, result.json["max_load"], result.json["replicas"], len(jobs)) == (
        1,
        None,
        None,
        1,
    )
    assert "off by over 20%" in result.json["doubts"][0]
    assert "nothing is recommended" in capacity(slower, SLO).prose


def test_a_recording_that_missed_for_another_reason_is_not_said_to_have_room(capacity):
    frozen = [request(t, slower=9 if t in (7, 8) else 1) for t in range(25)]
    answer = capacity(frozen, SLO, "--json").json
    assert answer["max_load"] is None and "only 92% of the recorded" in answer["doubts"][0]


@pytest.mark.parametrize(
    ("requests", "words", "message"),
    [
        (CALM, [], "Capacity needs limits"),
        ([coverage(-9, -9, ratio=0.1), *CALM], [SLO], "sampled at 10%"),
        ([request(t, values={"vllm.request.images": 1}) for t in range(9)], [SLO], "images"),
    ],
)
def test_what_can_have_no_answer_is_refused_before_any_work(
    capacity, jobs, requests, words, message
):
    result = capacity(requests, *words, "--json")
    assert (result.code, jobs, result.json["max_load"]) == (1, [], None)
    assert message in result.err


def test_a_pipe_is_told_how_long_is_left(capacity, monkeypatch):
    monkeypatch.setattr(terminal, "_TELL_A_PIPE_EVERY", 0)
    lines = capacity(CALM, SLO).err.splitlines()
    shares = [int(line.split("(")[1].split("%")[0]) for line in lines if "Searching" in line]
    assert len(shares) > 5 and shares == sorted(shares) and "left" in lines[-1]
