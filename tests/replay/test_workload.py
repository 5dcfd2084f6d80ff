"""`workload`, and the prompts that it shares with `whatif`."""

import json

import pytest

from tests.replay.support import coverage, request, tenant
from tests.tools import tracefile


@pytest.fixture
def workload(tool, tmp_path):
    def run(journeys, *words):
        result = tool("workload", tracefile.write(tmp_path / "t.jsonl", journeys), *words)
        assert result.code == 0, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    return run


def shared_tokens(one, other, block=16):
    return block * sum(a == b for a, b in zip(one["hash_ids"], other["hash_ids"], strict=False))


def test_each_line_has_mooncakes_fields(workload):
    requests = [request(10, 1100, 7, parts="1-4"), request(11.5, 600, 3, parts="1-2", cached=512)]
    refused = tracefile.journey("refused", 11, (), outcome="validation_error")
    assert workload([*requests, refused]) == [
        {"timestamp": 0, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 2]},
        {"timestamp": 1500, "input_length": 600, "output_length": 3, "hash_ids": [0, 3]},
    ]


def test_a_prefix_is_shared_even_if_it_had_been_evicted(workload):
    requests = [request(0, 900, parts="1-3"), request(1, 900, parts="4-6")]
    first, other, again = workload([*requests, request(2, 900, parts="1-2,7")], "--block-tokens=16")
    assert (shared_tokens(first, again), shared_tokens(other, again)) == (512, 0)


def test_a_system_prompt_shorter_than_a_part_comes_from_the_cache_hit(workload):
    requests = [request(0, 200, **tenant("a")), request(1, 200, **tenant("b"))]
    requests.append(request(2, 200, cached=96, **tenant("a")))
    first, other, again = workload(requests, "--block-tokens=16")
    assert (shared_tokens(first, again), shared_tokens(other, again)) == (96, 0)


def test_sharing_outlives_the_request_that_began_it(workload):
    requests = [request(0, 600, parts="1-2", **tenant("gone"))]
    requests += [request(t, 600, parts=f"1,{t + 2}", cached=304, **tenant("a")) for t in (1, 2)]
    one, other = workload(requests, "--where", "tenant=a", "--block-tokens=16")
    assert shared_tokens(one, other) == 304


def test_a_period_holds_what_arrived_in_it(workload):
    requests = [request(t, 100 + t, 200) for t in range(0, 30, 2)]
    lines = workload(requests, "--since=8:00:09", "--until=8:00:13")
    assert [(line["timestamp"], line["input_length"]) for line in lines] == [(0, 110), (2000, 112)]


@pytest.mark.parametrize("parts", ["x", "1-99999999999999", "5-1", "-", "1," * 200])
def test_damaged_parts_leave_the_lengths_right(workload, parts):
    lines = workload([request(t, 600, parts=parts) for t in (0, 1)])
    assert [(line["input_length"], len(line["hash_ids"])) for line in lines] == [(600, 2)] * 2


@pytest.mark.parametrize("path", tracefile.RECORDINGS, ids=lambda path: path.name)
def test_files_of_the_first_release_give_a_workload(tool, path):
    lines = [json.loads(line) for line in tool("workload", path).out.splitlines()]
    assert lines and all(len(x["hash_ids"]) == -(-x["input_length"] // 512) for x in lines)


def test_it_warns_of_sampling_and_never_overwrites_the_traces(tool, tmp_path):
    path = tracefile.write(tmp_path / "t.jsonl", [coverage(-1, -1, ratio=0.05), request(0)])
    result = tool("workload", path, "-o", tmp_path / "w.jsonl")
    assert "sampled at 5%" in result.err and "--num-prompts 1" in result.err
    assert json.loads((tmp_path / "w.jsonl").read_text())["input_length"] == 100
    assert (tmp_path / "w.jsonl").stat().st_mode & 0o777 == 0o600
    assert tool("workload", path, "-o", tmp_path / "w.jsonl").code == 0
    before = (tmp_path / "t.jsonl").read_text()
    assert tool("workload", path, "-o", path).code == 1
    assert (tmp_path / "t.jsonl").read_text() == before
