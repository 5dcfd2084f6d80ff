"""Each key, click and filter does what it says, and nothing is lost on the way."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.driving import (
    TWO_FRAMES,
    address,
    click_lane,
    cut_texts,
    lanes,
    point_on_charts,
    rows,
    title,
    wait_until_open,
)
from tests.tools import tracefile
from tests.tools.tracefile import EPOCH_NS, decided, engine_span, incidents, journey
from vllm_tracing.schema import names


def test_a_request_added_to_the_address_comes_into_view(busy, recording):
    busy.evaluate("id => (location.hash = `request=${id}`)", wanted := recording.requests[3000].id)
    for _ in range(2):
        expect(title(busy)).to_have_text(wanted)
        expect(title(busy)).to_be_in_viewport()
        assert busy.evaluate("lanesInView().includes(state.selected)")
        busy.evaluate("scrollTo(0, 0)")
        busy.reload()
        wait_until_open(busy)


def test_after_a_search_the_keys_act_on_the_request(open_report):
    page = open_report(incidents().values())
    page.fill("#search", "vict")
    page.keyboard.press("Enter")
    for key, expected in [("ArrowDown", "evicted"), ("ArrowUp", "victim"), ("c", "big-prompt")]:
        page.keyboard.press(key)
        expect(title(page)).to_have_text(expected)
    page.keyboard.press("Escape")
    expect(title(page)).to_have_count(0)
    expect(page.locator("#search")).to_have_value("vict")


def test_a_failed_search_does_not_pass_off_the_selected_request(open_report):
    page = open_report(incidents().values())
    click_lane(page, 0)
    page.fill("#search", "nobody")
    page.keyboard.press("Enter")
    expect(page.locator("#empty")).to_have_text("No request matches “nobody”.")
    assert lanes(page) == [] and title(page).count() == 0


def tenants_with_a_culprit():
    """`flood` is to blame for three requests, though eight other tenants cost others more."""
    blamed = {"vllm.culprit.tenant": "flood", "vllm.culprit.cause": "queue_max_num_seqs"}
    blamed |= {"vllm.culprit.time": 2.0, "vllm.tenant": "chat"}
    journeys = [
        decided(f"f{n}", n, values={"vllm.tenant": "flood"}, tokens=(900, 7)) for n in (0, 1)
    ]
    journeys += [
        decided(f"v{n}", n, lost={"queue_max_num_seqs": 3}, values=blamed) for n in (2, 3, 4)
    ]
    for n in range(8):
        values = {
            "vllm.tenant": f"a-team-with-a-long-name-{n}",
            "vllm.delayed_others.time": 1.0 + n,
        }
        journeys.append(decided(f"o{n}", 5 + n, values=values))
    return journeys


@pytest.mark.parametrize("way", ["summary", "panel", "tenant"])
def test_a_tenant_as_culprit_leads_to_its_victims_and_to_what_it_sent(open_report, way):
    page = open_report(tenants_with_a_culprit())
    if way == "panel":
        click_lane(page, 2)
        page.click("#to-culprit")
    elif way == "tenant":
        page.select_option("#tenant", "flood")
        page.get_by_text("This tenant is the culprit for 3 requests").click()
    else:
        page.locator("#culprits").get_by_text("tenant flood").click()
    assert lanes(page) == ["v2", "v3", "v4"]
    expect(title(page)).to_have_text("Tenant flood")
    expect(page.locator(".sentence")).to_contain_text("3 requests here. It cost each 2.00 s")
    sent = rows(page, "sent")
    assert (sent["Requests"], sent["Prompt tokens, p50"]) == (["2", "11"], ["900", "100"])
    page.get_by_text("List its own requests").click()
    assert sorted(lanes(page)) == ["f0", "f1"]


def test_the_tenants_table_shows_the_culprit_and_opens(open_report):
    page = open_report(tenants_with_a_culprit(), size=(1024, 640))
    assert "flood" in rows(page, "tenants") and cut_texts(page) == []
    page.get_by_text("and 3 more").click()
    assert len(rows(page, "tenants")) == 10


def test_show_all_undoes_every_choice_and_an_empty_view_names_them(open_report, tmp_path):
    crash = engine_span(names.CRASH_SPAN, 3, 3, {"error.type": "OutOfMemoryError"})
    east = [decided("e", 2, values={"vllm.tenant": "a"}), crash]
    west = [decided("w", 2, values={"vllm.tenant": "b"})]
    text = "".join(tracefile.text_of(own, {"host.name": own[0].id}) for own in (east, west))
    (path := tmp_path / "two.jsonl").write_text(text)
    page = open_report(path=path)
    page.locator(".incident").first.click()
    assert lanes(page) == ["e"]
    page.select_option("#tenant", "b")
    for part in ("#empty", "#latency"):
        expect(page.locator(part)).to_contain_text("the chosen period, tenant b, server e.")
    page.click("#whole")
    assert sorted(lanes(page)) == ["e", "w"] and address(page) == {}


def test_the_cause_filter_agrees_with_the_sentences(busy):
    sentences = dict(busy.evaluate("requests.map(request => [request.id, request.sentence])"))

    def saying(pattern):
        return {name for name, sentence in sentences.items() if re.search(pattern, sentence)}

    for label, pattern in [
        ("Any loss", r"\b(lost|waited) \d"),
        ("Queue, for any reason", r"\bwaited \d"),
        ("queue: max_num_seqs", "every sequence slot was taken"),
        ("others' prefill", "shared with other requests' prefill"),
    ]:
        busy.select_option("#cause", label=label)
        listed, said = set(lanes(busy)), saying(pattern)
        assert len(said) > 50 and said <= listed, label
        assert not listed & saying("Nothing unusual"), label


def test_no_wheel_or_zoom_shortens_the_list(busy, recording):
    busy.hover("#scroller")
    busy.mouse.wheel(3, 0)
    busy.evaluate(TWO_FRAMES)
    assert address(busy) == {}, "a touchpad's jitter"
    busy.click("#zoom-out")
    busy.focus("#scroller")
    busy.evaluate("pan(2 * plotWidth())")
    assert "axis" in address(busy) and len(lanes(busy)) == len(recording.requests)
    assert busy.evaluate("lanesInView().filter(each => overlaps(each, state.axis)).length") > 15


def test_the_keyboard_keeps_its_place_after_enter(busy):
    for target in (
        busy.locator("#tenants").get_by_role("button", name="code"),
        busy.locator("#flags button").first,
    ):
        target.press("Enter")
        expect(target).to_be_focused()
    assert "from" in address(busy)


@pytest.mark.parametrize("size", [(1024, 640), (1920, 1080)], ids=str)
def test_a_bad_period_its_summary_and_a_culprit_are_whole(open_page, recorded_report, size):
    page = open_page(recorded_report, size=size)
    page.locator(".incident").first.click()
    page.select_option("#role", "victim")
    click_lane(page, 0)
    expect(page.locator("#to-culprit")).to_be_in_viewport(ratio=1)
    assert cut_texts(page) == []


def test_a_phone_shows_values_on_a_tap_and_the_lane_beside_its_panel(
    open_page, recorded_report, recording
):
    page = open_page(recorded_report, size=(360, 740), has_touch=True)
    page.touchscreen.tap(*point_on_charts(page, recording.origin + 105))
    assert "from" in address(page) and cut_texts(page) == []
    expect(page.locator("#chart-ttft .key b").first).to_contain_text(" s")
    click_lane(page, 16)
    expect(page.locator(".sentence")).to_be_in_viewport()
    stage, panel = (page.locator(part).bounding_box() for part in ("#stage", "#panel"))
    assert stage["y"] >= 0 and stage["height"] > 150 and stage["y"] + stage["height"] <= panel["y"]
    assert page.evaluate("lanesInView().includes(state.selected)")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_p50_and_p99_look_different(open_report, scheme):
    page = open_report(incidents().values(), color_scheme=scheme)
    p50, p99 = page.evaluate("plots[0].plot.series.slice(1).map(s => [s.stroke(), s.fill()])")
    assert p50[1] and not p99[1], "only one is filled"
    colours = [bytes.fromhex(stroke[1:]) for stroke, _ in (p50, p99)]
    assert sum(abs(a - b) for a, b in zip(*colours, strict=True)) > 200


def test_no_flag_hides_another(open_report):
    starts = [100 + 2 * n for n in range(9)] + list(range(900, 998, 4))
    freezes = [engine_span(names.FREEZE_SPAN, t, t + 1, {"vllm.freeze.id": str(t)}) for t in starts]
    page = open_report([decided("first"), decided("last", 998), *freezes])
    flags = page.locator("#flags button").all()
    boxes = [flag.bounding_box() for flag in flags]
    assert all(a["x"] + a["width"] <= b["x"] for a, b in zip(boxes, boxes[1:], strict=False))
    marks = sum(1 + int(flag.inner_text().partition("+")[2] or 0) for flag in flags)
    assert marks == page.locator(".band").count() > len(starts)


def test_many_replicas_bands_at_one_time_are_one(open_report, tmp_path):
    def server(n):
        freeze = engine_span(names.FREEZE_SPAN, 20 + n, 40, {"vllm.freeze.id": str(n)})
        return tracefile.text_of([decided("r"), freeze], {"host.name": f"host-{n}"})

    (path := tmp_path / "fleet.jsonl").write_text("".join(map(server, range(12))))
    page = open_report(path=path)
    expect(page.locator(".band.freeze")).to_have_count(1)
    page.get_by_text("and 4 more").click()
    expect(page.locator(".incident")).to_have_count(24)


def test_an_hour_that_comes_twice_is_told_apart(open_report):
    change = 1_825_567_200 - EPOCH_NS // 10**9  # New York's clocks go from 02:00 back to 01:00.
    freezes = [
        engine_span(names.FREEZE_SPAN, t, t + 9, {"vllm.freeze.id": str(t)})
        for t in (change - 1800, change + 1800)
    ]
    edges = [journey(f"r{n}", change + 5000 * n) for n in (-1, 1)]
    page = open_report([*edges, *freezes], timezone_id="America/New_York")
    for text in ("01:30:00 UTC-4", "01:30:00 UTC-5"):
        expect(page.locator("#incidents")).to_contain_text(text)
    labels = [label for _, label in page.evaluate("clockTicks(...WHOLE, 8)")]
    assert labels == ["01:00", "01:30", "01:00 UTC-5", "01:30", "02:00"]
