"""The charts, their marks, and the summary of a period or a tenant."""

import itertools
import math
import statistics

import pytest
from playwright.sync_api import expect

from tests.browser.driving import (
    address,
    drag_over,
    lanes,
    period,
    point_on_charts,
    read_chart,
    rows,
    seconds,
    title,
)
from tests.browser.recording import LONG_PROMPTS, SLOW_DEVICE
from tests.tools import tracefile
from tests.tools.tracefile import EPOCH_NS, decided, engine_span
from vllm_tracing import timeline
from vllm_tracing.schema import names
from vllm_tracing.schema.steps import EngineSecond

EPOCH = EPOCH_NS / 1e9


def nearest_ranks(values):
    ordered = sorted(values)
    return [ordered[math.ceil(len(ordered) * p / 100) - 1] for p in (50, 90, 99)]


def shown(value):
    """As close as the page's two or three digits allow."""
    return pytest.approx(value, rel=0.01, abs=0.001)


def test_the_charts_show_what_the_engine_did(busy, recording):
    calm, queued, slow = (recording.origin + at for at in (40, 107, 208))
    assert seconds(read_chart(busy, "ttft", calm)["p99"]) < 0.5
    late = [r.first_token for r in recording.requests if 104 < r.start < 110]
    assert min(late) * 0.99 < seconds(read_chart(busy, "ttft", queued)["p50"]) < max(late) * 1.01
    assert seconds(read_chart(busy, "itl", calm)["p50"]) == pytest.approx(0.016, rel=0.15)
    assert seconds(read_chart(busy, "duration", slow)["p50"]) > 2

    steps = [step for step in recording.steps if abs(step[0] - 208) < 3]
    times, running, waiting, kv_usage = zip(*steps, strict=True)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert 0.07 < min(gaps) * 0.98 < seconds(read_chart(busy, "itl", slow)["p50"]) < max(gaps)
    load = read_chart(busy, "load", slow)
    assert min(running) <= float(load["running"]) <= max(running)
    assert 0 < min(waiting) <= float(load["waiting"]) <= max(waiting)
    used = float(read_chart(busy, "kv", slow)["used"].rstrip("%")) / 100
    assert used == pytest.approx(statistics.mean(kv_usage), abs=0.015)
    lost = float(read_chart(busy, "slow", slow)["time lost"].rstrip("%"))
    assert lost == pytest.approx(80, abs=5), "steps took five times as long"
    assert read_chart(busy, "slow", calm) == {"time lost": "0%"}


def test_each_incident_is_marked_and_a_click_chooses_it(busy, recording):
    found = busy.locator(".incident b").all_text_contents()
    assert len(found) == 2 and found[1].startswith("slow steps")
    for index, (start, end) in enumerate([LONG_PROMPTS, SLOW_DEVICE]):
        band = busy.locator(".band.bad").nth(index).bounding_box()
        x, y = point_on_charts(busy, recording.origin + (start + end) / 2)
        assert band["x"] < x < band["x"] + band["width"]
        busy.mouse.click(x, y)
        first, last = (time - recording.origin for time in period(busy))
        assert first == pytest.approx(start, abs=3) and end - 3 < last < end + 15, (
            "the queue drains"
        )
        expect(busy.locator(".incident").nth(index)).to_have_attribute("aria-pressed", "true")
        busy.click("#whole")


def test_a_period_and_a_tenant_recompute_the_summary(busy, recording):
    drag_over(busy, *(recording.origin + time for time in LONG_PROMPTS))
    inside = recording.in_flight(*(time - recording.origin for time in period(busy)))
    tenants = rows(busy, "tenants")
    *_, p99, usual = rows(busy, "latency")["TTFT"]
    assert seconds(usual) < 0.5 < 3 < seconds(p99), "the other incident is not what is usual"
    assert next(iter(tenants)) == "batch", "it costs others most"
    for tenant, (count, *_) in tenants.items():
        assert int(count) == pytest.approx(sum(r.tenant == tenant for r in inside), abs=1)
    for tenant in (None, "code"):
        if tenant:
            busy.locator("#tenants").get_by_text(tenant).click()
        listed = set(lanes(busy))
        own = [each for each in recording.requests if each.id in listed]
        assert {each.tenant for each in own} == ({tenant} if tenant else set(tenants))
        latency = {name: list(map(seconds, row[:3])) for name, row in rows(busy, "latency").items()}
        assert latency["TTFT"] == shown(nearest_ranks(each.first_token for each in own))
        assert latency["Duration"] == shown(nearest_ranks(each.end - each.start for each in own))
        # The engine's gaps are those of all tenants together.
        assert ("ITL" in latency) == busy.locator("#chart-itl").is_visible() == (tenant is None)
    assert address(busy)["tenant"] == "code" and rows(busy, "tenants") == tenants


@pytest.mark.parametrize("one_in", [20, 0])
def test_the_summary_of_a_sampled_file_is_that_of_the_whole(open_report, tmp_path, one_in):
    def summary(page):
        return [rows(page, section) for section in ("latency", "causes", "tenants")]

    every = tracefile.two_tenants()
    whole = summary(open_report(every))
    exported = every[3::one_in] if one_in else []
    page = open_report(tracefile.logged(tmp_path, every, exported))
    assert summary(page) == whole and "600 requests" in page.inner_text("#latency")
    assert len(rows(page, "culprits")) == 5 and page.locator("canvas").first.is_visible()
    assert not one_in or len(lanes(page)) == 30


def test_a_freeze_and_a_crash_are_marked_and_lead_to_their_requests(open_report):
    batch = {"vllm.batch.size": 2, "vllm.batch.request_ids": ["r19", "r20"]}
    batch["vllm.batch.joined_request_ids"] = ["r20"]
    stacks = ["MainThread\nworker.py:7 execute_model"]
    frozen = {"vllm.freeze.id": "f", "vllm.freeze.state": "recovered", "vllm.freeze.stacks": stacks}
    page = open_report(
        [
            engine_span(names.STARTUP_SPAN, -900, -800, {}),
            *(decided(f"r{n}", n) for n in range(100)),
            engine_span(names.FREEZE_SPAN, 20, 35, frozen | batch),
            engine_span(names.CRASH_SPAN, 80, 80, {"error.type": "OutOfMemoryError"}),
        ]
    )
    expect(page.locator("#period")).to_contain_text("08:00:00 UTC to 08:01:42 UTC")
    freeze, crash = (page.locator(f".band.{kind}").bounding_box() for kind in ("freeze", "crash"))
    edges = [freeze["x"], freeze["x"] + freeze["width"], crash["x"]]
    assert edges == pytest.approx(
        [point_on_charts(page, EPOCH + t)[0] for t in (20, 35, 80)], abs=1
    )
    expect(page.locator("#incidents")).to_contain_text("died of an exception (OutOfMemoryError)")
    page.click("#flags .freeze")
    assert period(page) == [EPOCH + 20, EPOCH + 35]
    page.click("summary")
    expect(page.locator("#incidents pre")).to_contain_text("worker.py:7 execute_model")
    page.get_by_role("button", name="r20 had just joined").last.click()
    expect(title(page)).to_have_text("r20")


def test_a_failed_start_needs_no_request(open_report):
    failure = {"error.type": "OutOfMemoryError", "vllm.startup.failed_stage": "load_model"}
    page = open_report([engine_span(names.STARTUP_SPAN, 0, 31, failure)])
    expect(page.get_by_text("failed to start (OutOfMemoryError) in the stage")).to_be_visible()
    expect(page.locator("#summary")).to_be_hidden()


def test_engines_add_up_and_a_server_can_be_chosen(open_report, tmp_path):
    def server(host, running):
        engine = timeline.encode([EngineSecond(running=running, steps=9)] * 10)
        spans = [decided(host, 3), engine_span(names.TIMELINE_SPAN, 0, 10, engine)]
        return tracefile.text_of(spans, {"host.name": host})

    bare = tracefile.text_of([decided("north", 3)], {"host.name": "north"})  # It has no timeline.
    (path := tmp_path / "two.jsonl").write_text(server("east", 30) + server("west", 12) + bare)
    page = open_report(path=path)
    expect(page.locator("#notes")).to_contain_text("3 servers (east, north, west), read as one.")
    assert read_chart(page, "load", EPOCH + 5.5)["running"] == "42"
    page.select_option("#server", "west")
    assert read_chart(page, "load", EPOCH + 4.5)["running"] == "12" and lanes(page) == ["west"]
    assert page.evaluate("plots[3].plot.scales.y.max") == 30, "the scale of the busiest"
    page.select_option("#server", "north")
    titles = page.locator(".chart h2").all_text_contents()
    assert titles[1:] == ["Per token (TPOT)", "Duration", "Requeststraced only"]
    assert read_chart(page, "load", EPOCH + 4.5)["running"] == "1"
