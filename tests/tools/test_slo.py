"""`--slo` on explain, compare and report, with traffic whose misses are scripted."""

import gzip
import json
import random

import pytest
from pytest import approx

from tests.tools import tracefile
from tests.tools.tracefile import decided, journey
from vllm_tracing.schema.slo import SLO_ATTRIBUTE

LIMITS = "ttft=1s,tpot=300ms"


def request(number, tenant, before=None, after=None, own=(0.1, 2.0)):
    """It lost `before` until its first token, and `after` in the ten gaps that follow."""
    early = {"own_prefill": own[0], **(before or {})}
    values = {f"vllm.cause.ttft.{cause}": seconds for cause, seconds in early.items()}
    values["vllm.tenant"] = tenant
    lost = (before or {}) | (after or {})
    return decided(f"r{number}", number / 10, lost=lost, own=own, values=values)


def traffic():
    """Ten a second for 40 s. 40 miss TTFT and 20 TPOT, all but ten of them in the last 10 s."""
    made = [request(number, "chat") for number in range(400)]
    for number in range(300, 330):  # Their largest loss came after the first token.
        made[number] = request(number, "batch", {"queue_kv_cache": 0.95}, {"others_decode": 0.98})
    for number in range(330, 350):  # And theirs before it.
        made[number] = request(
            number, "chat", {"queue_grammar": 0.8}, {"slow_step_gc": 0.7}, (0.1, 2.5)
        )
    for number in range(5, 105, 10):  # These would have missed without any loss.
        made[number] = request(number, "chat", {"queue_grammar": 0.2}, own=(1.5, 2.0))
    return made


MISSES = {"ttft": {"queue_kv_cache": 30, "own_prefill": 10}, "tpot": {"slow_step_gc": 20}}


@pytest.mark.parametrize("exported", [None, 20, 0])
def test_each_limits_misses_have_their_own_causes_at_any_sampling(explain, tmp_path, exported):
    made = traffic()
    if exported is not None:
        made = tracefile.logged(tmp_path, made, made[300 : 300 + exported])
    slo = explain(made, "--slo", LIMITS, "--json").json["slo"]
    assert (slo["attainment"], slo["goodput"]) == approx((0.85, 8.5))
    assert slo["misses"] == MISSES
    assert {t["value"]: t["attainment"] for t in slo["tenants"]} == {"batch": 0, "chat": 340 / 370}
    assert sum(tenant["goodput"] for tenant in slo["tenants"]) == approx(8.5)
    assert [each["missed"] for each in slo["over_time"]] == [2] * 5 + [0] * 10 + [20, 20, 10, 0, 0]
    assert slo["over_time"][8]["goodput"] == approx(10)


def test_the_text_leads_with_it(explain):
    text = explain(traffic(), "--slo", LIMITS).prose
    assert "85% met it (TTFT within 1.00 s, TPOT within 300 ms): 60 of 400 requests missed" in text
    assert "TTFT 40 queue: kv_cache 75%, own prefill 25% TPOT 20 slow steps: GC 100%" in text
    assert "batch 30 30 0% 0.00 TTFT, queue: kv_cache" in text
    assert "That at 08:00:30 has the most misses: 20 of 20" in text


def test_it_follows_the_selection(explain):
    def slo(*words):
        return explain(traffic(), "--slo", LIMITS, "--json", *words).json["slo"]

    assert slo("--where", "tenant=chat")["missed"] == 30
    calm = slo("--since", "08:00:15", "--until", "08:00:25")
    assert (calm["attainment"], calm["goodput"]) == approx((1, 10), rel=0.02)
    assert slo("--by", "cause")["groups"][0]["value"] == "others_decode"


def test_failures_miss_and_a_callers_mistake_does_not_count(explain):
    made = [
        journey("fine"),
        journey("shed", 1, (), outcome="overloaded"),
        journey("refused", 2, (), outcome="validation_error"),
        journey("gave-up", 3, [("queue", 5, "kv_cache")], outcome="client_disconnect"),
    ]
    slo = explain(made, "--slo", "ttft=1s", "--json").json["slo"]
    assert slo["attainment"] == approx(1 / 3)
    assert slo["misses"] == {"ttft": {"queue_kv_cache": 1}, "failed": {"overloaded": 1}}
    assert explain(made[2:3], "--slo", "ttft=1s", "--json").json["slo"] is None


def test_a_ledger_that_is_not_split_at_the_first_token_is_split_by_the_phases(explain):
    phases = [("queue", 1.2, "max_num_seqs"), ("prefill", 0.1), ("decode", 4.0)]
    slo = explain([journey("a", 0, phases, stall=2.0)], "--slo", LIMITS, "--json").json["slo"]
    assert slo["misses"] == {"ttft": {"queue_max_num_seqs": 1}, "tpot": {"others_prefill": 1}}


@pytest.mark.parametrize("name", ["format-1-demo", "format-2-demo"])
def test_old_files_agree_with_their_clients_clocks(tool, name):
    with gzip.open(tracefile.FIXTURES / f"{name}-client.jsonl.gz") as file:
        seen = list(map(json.loads, file))
    served = [each["seconds"] for each in seen if each["status"] == 200]
    path = tracefile.FIXTURES / f"{name}.jsonl.gz"
    slo = tool("explain", path, "--slo", "duration=1s,ttft=200ms,tpot=20ms", "--json").json["slo"]
    assert slo["requests"] == len(served)
    assert sum(slo["misses"]["duration"].values()) == sum(seconds > 1 for seconds in served) > 0
    assert "queue_max_num_seqs" in slo["misses"]["ttft"].keys() - slo["misses"]["tpot"].keys()


def test_the_option_comes_before_the_environment_and_that_before_the_server(explain, monkeypatch):
    def limits(*words):
        result = explain([journey("a")], "--json", *words, resource={SLO_ATTRIBUTE: "ttft=1s"})
        return result.json["slo"]["limits"], result.err

    assert limits() == ({"ttft": 1}, "")
    monkeypatch.setenv("TRACE_VLLM_SLO", "ttft=2s")
    assert limits() == ({"ttft": 2}, "")
    assert limits("--slo", "tpot=3s") == ({"tpot": 3}, "")
    monkeypatch.setenv("TRACE_VLLM_SLO", "fast")
    found, warning = limits()
    assert found == {"ttft": 1} and "TRACE_VLLM_SLO is ignored: expected limits such as" in warning


def test_servers_that_disagree_give_no_default(tool, tmp_path):
    paths = [
        tracefile.write(tmp_path / host, [journey(host)], {"host.name": host, SLO_ATTRIBUTE: slo})
        for host, slo in (("a", "ttft=1s"), ("b", "ttft=50ms"))
    ]
    result = tool("explain", *paths, "--json")
    assert result.json["slo"] is None and "different SLOs" in result.err
    assert "different SLOs" in tool("compare", *paths).err
    assert tool("explain", *paths, "--where", "server=b", "--json").json["slo"]["attainment"] == 0


@pytest.mark.parametrize("command", ["explain", "report", "compare"])
def test_a_bad_slo_shows_the_right_form(tool, capsys, command):
    with pytest.raises(SystemExit):
        tool(command, "a", "b", "--slo", "ttft=1")
    assert "such as ttft=1s,tpot=50ms" in capsys.readouterr().err


@pytest.mark.parametrize(("late", "code"), [(0.005, 0), (0.08, 3)])
def test_a_fall_in_attainment_fails_the_check(tool, tmp_path, late, code):
    """Too few are late to move a p90, and by too little to move the p99 beyond noise."""

    def side(seed, share):
        rng = random.Random(seed)
        waits = [0.93 if rng.random() < share else rng.uniform(0.1, 0.7) for _ in range(1000)]
        made = [decided("r", n / 10, lost={"queue_grammar": w}) for n, w in enumerate(waits)]
        return tracefile.write(tmp_path / str(seed), made)

    result = tool("compare", side(1, 0.005), side(2, late), "--slo", "ttft=1s", "--check", "--json")
    assert result.code == code and ("attainment" in result.json["regressions"]) == bool(code)
    assert result.json["after"]["slo"]["attainment"] == approx(1 - late, abs=0.02)
    swapped = tool("compare", tmp_path / "2", tmp_path / "1", "--slo", "ttft=1s", "--json")
    assert "attainment" not in swapped.json["regressions"]


def test_a_period_has_its_attainment_beside_the_comparison_with_the_rest(explain):
    prose = explain(traffic(), "--slo", LIMITS, "--since", "08:00:25").prose
    assert "50 of " in prose and "requests missed" in prose and "The rest The period" in prose
