"""Reports of what stock vLLM 0.36.0 wrote on the simulated device. See recordings/README.md."""

import gzip
import json
import os
import statistics
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from playwright.sync_api import expect

from tests.browser.driving import click_lane, cut_texts, drag_over, lanes, rows, seconds
from tests.browser.explained import assert_agrees_with_explain
from tests.faults.rig import running_rig
from vllm_tracing.cli.main import main

RECORDINGS = Path(__file__).with_name("recordings")
REPLICAS, RESTART, SPLIT = (RECORDINGS / f"{n}.jsonl.gz" for n in ("replicas", "restart", "split"))


def clients(name):
    return json.loads(gzip.decompress((RECORDINGS / f"{name}-client.json.gz").read_bytes()))


def drag_over_the_middle(page):
    first, last = page.evaluate("WHOLE.map(time => overview.originMs / 1e3 + time / 1e6)")
    drag_over(page, first + (last - first) * 0.3, first + (last - first) * 0.7)


def test_sampled_replicas_stand_side_by_side_with_their_clients_figures(open_report):
    page, sent = open_report(path=REPLICAS), clients("replicas")
    assert 0 < len(lanes(page)) < len(sent) / 5
    servers = rows(page, "servers")
    assert next(iter(servers)) == "vm/slow"
    for name, size in Counter(each["replica"] for each in sent).items():
        requests, met, load, step_time, tpot, *_ = servers[f"vm/{name}"]
        own = [each for each in sent if each["replica"] == name]
        in_time = sum(each["first_token"] <= 0.6 and each["per_token"] <= 0.075 for each in own)
        assert int(requests) == size
        assert float(met.rstrip("%")) == pytest.approx(100 * in_time / size, abs=4)
        assert float(load[1:]) == pytest.approx(1.5 if name == "busy" else 1, abs=0.05)
        assert float(step_time[1:]) == pytest.approx(1.3 if name == "slow" else 1, abs=0.05)
        median = statistics.median_low(each["per_token"] for each in own)
        assert seconds(tpot) == pytest.approx(median, rel=0.05)
    assert_agrees_with_explain(page, REPLICAS)
    page.get_by_text("vm/slow is slow").click()
    assert assert_agrees_with_explain(page, REPLICAS)["requests"] == 60
    assert rows(page, "servers") == servers, "its peers stay beside it"
    drag_over_the_middle(page)
    page.select_option("#tenant", "web")
    assert_agrees_with_explain(page, REPLICAS)


def test_a_restart_is_marked_and_each_run_has_its_times(open_report):
    page = open_report(path=RESTART)
    expect(page.locator("#notes")).to_contain_text("2 runs of a server")
    expect(page.locator("#flags .startup")).to_have_count(1)
    expect(page.locator("#incidents")).to_contain_text("The engine started in")
    first, second = sorted(page.locator("#servers small").all_text_contents())
    assert first.split(" to ")[1] < second.split(" to ")[0]
    assert_agrees_with_explain(page, RESTART)
    page.locator("#servers button").first.click()
    assert_agrees_with_explain(page, RESTART)


def test_a_split_request_is_one_and_each_node_has_its_half(open_report):
    page, sent = open_report(path=SPLIT, words=["--slo", "ttft=500ms"]), clients("split")
    assert assert_agrees_with_explain(page, SPLIT)["requests"] == len(sent)
    median = statistics.median_low(each["first_token"] for each in sent)
    assert seconds(rows(page, "latency")["TTFT"][0]) == pytest.approx(median, rel=0.05)
    assert "hand-over" in rows(page, "first-token")
    assert all(name.startswith("cmpl-") for name in lanes(page))
    click_lane(page, 0)
    expect(page.locator(".fall").last).to_contain_text("prefill node")
    page.locator("#servers tr", has_text="prefill node").get_by_role("button").click()
    assert assert_agrees_with_explain(page, SPLIT)["requests"] == len(sent) and lanes(page)
    expect(page.locator("#slo")).to_contain_text("Clients wait for both")


def test_a_real_servers_recorder_shows_who_took_its_slo(open_report):
    page = open_report(path=(path := RECORDINGS / "live.jsonl.gz"))
    assert sorted(lanes(page)) == sorted(f"cmpl-live-{n}" for n in range(40))
    assert rows(page, "slo")["TTFT"][1] == "queue: max_num_seqs 100%"
    assert_agrees_with_explain(page, path)
    page.locator("#culprits").get_by_text("tenant batch").click()
    assert lanes(page)[0] == "cmpl-live-16"
    assert rows(page, "sent")["Output tokens, p50"] == ["400", "20"]


def test_live_reads_a_running_export_process(open_page, tmp_path):
    with mock.patch.dict(os.environ), running_rig(TRACE_VLLM_FILE=tmp_path / "t.jsonl") as rig:
        names = rig.serve(3)
        assert rig.flush()
        assert main(["report", "--live", "-o", str(tmp_path / "live.html")]) == 0
    page = open_page(tmp_path / "live.html")
    assert sorted(lanes(page)) == sorted(names)
    expect(page.locator("#about")).to_contain_text("The recorder of server")


@pytest.mark.parametrize("size", [(1024, 640), (1920, 1080), (360, 740)], ids=str)
@pytest.mark.parametrize("path", [REPLICAS, SPLIT], ids=lambda path: path.name)
def test_no_text_is_cut(open_report, path, size):
    page = open_report(path=path, size=size)
    click_lane(page, 1)
    assert cut_texts(page) == []
