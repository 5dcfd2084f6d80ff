"""The page gives `explain`'s figures for any selection, and says where it has to estimate."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.driving import click_lane, drag_over, lanes, rows, seconds
from tests.browser.explained import assert_agrees_with_explain, explain
from tests.browser.recording import LONG_PROMPTS
from tests.tools import tracefile
from tests.tools.tracefile import EPOCH_NS, decided, journey

EPOCH = EPOCH_NS / 1e9


def test_everything_a_bad_period_and_a_tenant_agree_with_explain(busy, recording):
    whole = assert_agrees_with_explain(busy, recording.path)
    assert whole["slo"]["missed"] and whole["worst_culprits"]
    card = busy.locator(".incident").first
    card.click()
    inside = assert_agrees_with_explain(busy, recording.path)
    assert f"Its {inside['requests']:,} requests" in card.inner_text(), "the card counts alike"
    assert len(lanes(busy)) == inside["requests"]
    busy.select_option("#tenant", "chat")
    assert assert_agrees_with_explain(busy, recording.path)["requests"] < inside["requests"]


def test_the_first_tokens_causes_add_up_to_the_true_mean(busy, recording):
    drag_over(busy, *(recording.origin + time for time in LONG_PROMPTS))
    listed = set(lanes(busy))
    waits = [each.first_token for each in recording.requests if each.id in listed]
    causes = rows(busy, "first-token")
    assert next(iter(causes)).startswith("queue: ") and "own decode" not in causes
    mean = sum(seconds(row[1]) for row in causes.values())
    assert mean == pytest.approx(sum(waits) / len(waits), rel=0.02)


def test_the_slo_names_each_limits_causes_and_leads_to_those_that_missed(open_report):
    late = {"lost": {"queue_kv_cache": 3}, "values": {"vllm.cause.ttft.queue_kv_cache": 3.0}}
    journeys = [decided(f"fine-{n}", n) for n in range(7)]
    journeys += [decided("late", 8, **late), journey("failed", 9, outcome="engine_error")]
    journeys += [journey("refused", 10, (), outcome="validation_error")]
    page = open_report(journeys, words=["--slo", "ttft=1s"])
    expect(page.locator("#slo .met")).to_have_text("77.7% met itTTFT within 1.00 s")
    assert rows(page, "slo") == {
        "TTFT": ["1", "queue: kv_cache 100%"],
        "failed": ["1", "engine_error 100%"],
    }
    expect(page.locator("#chart-slo")).to_be_visible()
    page.get_by_text("2 of 9 missed").click()
    assert lanes(page) == ["late", "failed"]
    click_lane(page, 0)
    expect(page.locator(".missed")).to_have_text("Missed the SLO: TTFT (queue: kv_cache)")
    assert list(rows(page, "first-token-ledger")) == ["queue: kv_cache"]
    expect(open_report(journeys).locator("#slo")).to_be_hidden()


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kolkata"])
def test_the_headers_period_can_be_pasted(open_report, tmp_path, zone):
    path = tracefile.write(tmp_path / "t.jsonl", tracefile.two_tenants())
    page = open_report(path=path, timezone_id=zone)
    drag_over(page, EPOCH + 20.35, EPOCH + 41.65)
    since, until = page.evaluate("byId('period').firstChild.data").split(" to ")
    assert re.search(r":20\.\d{3} UTC[-+]", since)
    assert explain(path, "--since", since, "--until", until)["requests"] == len(lanes(page))


def test_a_tenants_name_stays_one_word_of_the_command(open_report, tmp_path):
    name = "it's $(id) `a b`"
    journeys = [decided(f"r{n}", n, values={"vllm.tenant": name if n else "b"}) for n in range(4)]
    path = tracefile.write(tmp_path / "t.jsonl", journeys)
    page = open_report(path=path)
    page.select_option("#tenant", name)
    assert assert_agrees_with_explain(page, path)["requests"] == 3


def test_traces_that_were_kept_for_being_slow_are_in_no_figure(open_report, tmp_path):
    every = tracefile.two_tenants(
        lambda number, is_slow: "slow" if is_slow and number % 4 > 1 else None
    )
    path = tracefile.write(tmp_path / "t.jsonl", every)
    page = open_report(path=path, words=["--slo", "ttft=1s"])
    assert assert_agrees_with_explain(page, path)["requests"] < len(lanes(page)) == 600


def test_a_large_report_is_exact_one_click_away_and_else_says_that_it_estimates(
    open_report, recording, monkeypatch
):
    monkeypatch.setattr("vllm_tracing.report.traffic.MOST_ROWS", 1500)
    monkeypatch.setattr("vllm_tracing.report.traffic.MOST_TRACES", 200)
    monkeypatch.setattr("vllm_tracing.cli.report.MOST_TRACES", 200)
    monkeypatch.setattr("vllm_tracing.report.overview.MOST_BLOCKS", 100)
    page = open_report(path=recording.path, words=["--slo", "ttft=1s"])
    size = f"{len(recording.requests):,}"
    notes = page.inner_text("#notes")
    assert f"lanes for 200 of {size} traces" in notes and f"of {size} requests, drawn" in notes
    slowest = max(recording.requests, key=lambda each: each.end - each.start)
    assert len(lanes(page)) == 200 and slowest.id in lanes(page)
    for choose in (
        lambda: None,
        lambda: page.select_option("#tenant", "batch"),
        page.locator(".incident").first.click,
    ):
        choose()
        expect(page.locator("#estimate")).to_have_count(0)
        assert_agrees_with_explain(page, recording.path)
    page.click("#whole")
    drag_over(page, recording.origin + 60, recording.origin + 240)
    expect(page.locator("#estimate")).to_be_visible()
    inside, summary = recording.in_flight(60, 240), page.evaluate("summaryOf(state)")
    assert summary["requests"] == pytest.approx(len(inside), rel=0.02)
    late = sum(each.first_token > 1 for each in inside)
    assert summary["slo"]["missed"] == pytest.approx(late, rel=0.1), "trouble is drawn more often"
