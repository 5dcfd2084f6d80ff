"""Requests that a proxy split between a prefill node and a decode node, with known times."""

import pytest

from tests.tools import tracefile
from tests.tools.tracefile import decided


def half(role, link, start, name=None, **options):
    """Each node has an id and a trace of its own for it."""
    values = {"vllm.split.role": role, "vllm.split.id": link}
    if role == "prefill":
        options = {"own": (0.5, 0), "tokens": (4000, 1), **options}
    else:
        options = {"lost": {"queue_remote_kv": 0.2}, "tokens": (4000, 50), **options}
    return decided(name or f"{role}-{link}", start, values=values, **options)


@pytest.fixture
def nodes(tmp_path):
    def write(prefills, decodes):
        both = (("p", prefills), ("d", decodes))
        return [tracefile.write(tmp_path / host, own, {"host.name": host}) for host, own in both]

    return write


def test_the_summary_counts_each_once_and_from_its_first_arrival(tool, nodes):
    files = nodes(
        [half("prefill", f"{n}", n) for n in range(8)],
        [half("decode", f"{n}", n + 2.01) for n in range(8)],
    )
    summary = tool("explain", *files, "--json").json
    assert summary["requests"] == 8
    assert summary["latency"]["first_token"]["p50"] == pytest.approx(2.315)
    assert summary["latency"]["duration"]["p50"] == pytest.approx(4.32)
    (between,) = (total for total in summary["causes"] if total["cause"] == "handover")
    assert (between["seconds"], between["main_cause_of"]) == (pytest.approx(12), 8)


def test_a_question_about_servers_has_each_nodes_own_half(tool, nodes):
    files = nodes([half("prefill", "a", 0)], [half("decode", "a", 1)])
    own = tool("explain", *files, "--where", "server=p", "--json").json
    assert own["latency"]["duration"]["p50"] == pytest.approx(0.51)
    assert "one half of a request" in " ".join(own["notes"])


@pytest.mark.parametrize("query", ["prefill-a", "decode-a"])
def test_either_nodes_id_finds_the_whole(tool, nodes, query):
    files = nodes([half("prefill", "a", 0)], [half("decode", "a", 1)])
    assert tool("explain", *files, "-r", query, "--json").json["duration"] == pytest.approx(3.31)


def test_time_on_both_nodes_at_once_counts_once(tool, nodes):
    decode = half("decode", "a", 0, lost={"queue_remote_kv": 0.6})
    found = tool("explain", *nodes([half("prefill", "a", 0)], [decode]), "-r", "a", "--json").json
    ledger = found["verdict"]["ledger"]
    assert sum(ledger.values()) == pytest.approx(found["duration"]) == pytest.approx(2.71)
    assert ledger["queue_remote_kv"] == pytest.approx(0.095) and "handover" not in ledger


def test_a_culprit_on_the_prefill_node_is_the_whole_request(tool, nodes):
    big = half("prefill", "big", 0, own=(3, 0))
    victim = half("prefill", "v", 0.1, lost={"queue_token_budget": 2.9}, culprit=(big, 2.9))
    files = nodes([big, victim], [half("decode", "big", 3.1), half("decode", "v", 3.6)])
    verdict = tool("explain", *files, "-r", "decode-v", "--json").json["verdict"]
    assert (verdict["cause"], verdict["culprit"]["in_file"]) == ("queue_token_budget", True)
    victims = tool("explain", *files, "-r", "decode-big", "--json").json["verdict"]["victims"]
    assert [each["id"] for each in victims] == ["decode-v"]


def test_a_link_that_repeats_pairs_the_nearest_and_a_lone_half_stays(tool, nodes):
    files = nodes(
        [half("prefill", "a", 0), half("prefill", "a", 20), half("prefill", "lone", 40)],
        [half("decode", "a", 1), half("decode", "a", 21)],
    )
    summary = tool("explain", *files, "--json").json
    assert summary["requests"] == 3
    assert summary["latency"]["duration"]["max"] == pytest.approx(3.31)


@pytest.mark.parametrize(
    ("slow", "server", "cause"),
    [
        ("prefill", "p", "queue_token_budget"),
        ("proxy", "d", "handover"),
        ("decode", "d", "queue_remote_kv"),
    ],
)
def test_a_bad_period_is_told_once_and_where_it_arose(tool, nodes, slow, server, cause):
    prefills, decodes = [], []
    for second in range(150):
        late = dict.fromkeys(("prefill", "proxy", "decode"), 0.01)
        late[slow] += 6 * (70 <= second < 100)
        link, arrives = str(second), second + 0.52 + late["prefill"] + late["proxy"]
        prefills.append(half("prefill", link, second, lost={"queue_token_budget": late["prefill"]}))
        decodes.append(half("decode", link, arrives, lost={"queue_remote_kv": late["decode"]}))
    (period,) = tool("explain", *nodes(prefills, decodes), "--json").json["bad_periods"]
    assert (period["server"], period["causes"][0]["cause"]) == (server, cause)


@pytest.fixture
def sampled(tmp_path, nodes):
    """Of 12 requests, the first has both traces, the next two have one each, and the rest none."""
    prefills = [half("prefill", f"{n}", n) for n in range(12)]
    decodes = [half("decode", f"{n}", n + 2.01) for n in range(12)]
    return nodes(
        tracefile.logged(tmp_path, prefills, prefills[:2]),
        tracefile.logged(tmp_path, decodes, [decodes[0], decodes[2]]),
    )


def test_sampling_changes_no_figure(tool, sampled):
    summary = tool("explain", *sampled, "--json").json
    assert summary["requests"] == summary["latency"]["first_token"]["samples"] == 12
    assert summary["latency"]["first_token"]["p90"] == pytest.approx(2.315)


@pytest.mark.parametrize("query", ["prefill-0", "prefill-1", "decode-2"])
def test_a_half_that_was_not_sampled_is_drawn_from_its_row(tool, sampled, query):
    found = tool("explain", *sampled, "-r", query, "--json").json
    assert (found["first_token"], found["duration"]) == pytest.approx((2.315, 4.32))
    parts = {"preprocess": 0.01, "queue": 0.2, "prefill": 0.6, "decode": 2, "respond": 0.01}
    assert found["times"] == pytest.approx(parts | {"handover": 1.5}, abs=1e-5)
    assert found["per_token"] == pytest.approx(2 / 49, abs=1e-5)


def test_a_request_is_sampled_if_either_half_is_and_has_the_attributes_of_both(
    tool, nodes, tmp_path
):
    prefills = [half("prefill", f"{n}", n) for n in range(4)]
    decodes = [half("decode", f"{n}", n + 1) for n in range(4)]
    decodes[0].spans[0]["attributes"] += tracefile.attributes({"vllm.kept_for": "slow"})
    files = nodes(
        tracefile.logged(tmp_path, prefills, prefills[:2]),
        tracefile.logged(tmp_path, decodes, decodes[:1]),
    )
    groups = tool("explain", *files, "--by", "gen_ai.request.top_p", "--json").json["groups"]
    assert [(group["value"], group["requests"]) for group in groups] == [("1", 2)]


def test_the_bill_is_the_same_by_node(tool, nodes):
    files = nodes(
        [half("prefill", f"{n}", n) for n in range(8)],
        [half("decode", f"{n}", n + 2.01) for n in range(8)],
    )
    whole, by_node = (
        tool("explain", *files, "--price", "2", "--json", *by).json["cost"]["total"]
        for by in ((), ("--by", "server"))
    )
    assert whole == pytest.approx(by_node)
