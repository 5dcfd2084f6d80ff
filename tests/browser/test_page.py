"""The lanes and the panel in Chromium, driven by mouse and keyboard, and read from pixels."""

import pytest
from playwright.sync_api import expect

from tests.browser.driving import (
    click_lane,
    drag_over,
    extent,
    fits_sideways,
    lanes,
    rows,
    runs,
    title,
    wait_until_open,
)
from tests.tools import tracefile
from tests.tools.tracefile import (
    EPOCH_NS,
    FIXTURES,
    HOSTILE_IDS,
    RECORDINGS,
    decided,
    engine_span,
    incidents,
    journey,
)
from vllm_tracing.analysis.wording import escape
from vllm_tracing.schema import names


@pytest.fixture
def page(open_report):
    return open_report(incidents().values())


@pytest.mark.parametrize("options", [{}, {"color_scheme": "dark", "device_scale_factor": 2}])
def test_a_lane_is_coloured_by_phase_and_to_scale(open_report, options):
    phases = [("queue", 1), ("prefill", 2), ("decode", 1), ("preempted", 3), ("recompute", 1)]
    page = open_report([journey("r", 0, phases, edges=(0, 0))], **options)
    found = runs(page, 0)
    second = (found[-1][2] - found[0][1]) / 8
    assert second > 50
    assert [(name, round((right - left) / second, 1)) for name, left, right in found] == phases


def test_the_summary_says_when_the_device_was_simulated(open_report, page):
    expect(page.locator("#simulated")).to_be_hidden()
    expect(page.locator("#latency")).to_contain_text("7 requests2 unsuccessful1 preempted")
    assert rows(page, "causes")["queue: max_num_seqs"][-1] == "29%"
    simulated = open_report([journey("r")], resource={"vllm.device.simulated": "true"})
    expect(simulated.get_by_text("The device was simulated")).to_be_visible()


def test_a_click_leads_from_victim_to_culprit_and_back(page):
    click_lane(page, 0)
    expect(page.locator(".sentence")).to_contain_text("It lost 1.10 s (55%)")
    expect(page.locator(".advice")).to_contain_text("--max-num-batched-tokens")
    page.click("#to-culprit")
    expect(title(page)).to_have_text("big-prompt")
    page.go_back()
    expect(title(page)).to_have_text("victim")
    page.reload()
    wait_until_open(page)
    expect(title(page)).to_have_text("victim")


def test_the_stall_lies_over_the_culprits_prefill_and_leads_there(page):
    left, right = extent(page, 0, "stall")
    assert (left, right) == pytest.approx(extent(page, 1, "prefill"), abs=2)
    click_lane(page, 0)
    page.hover("#scroller", position={"x": left + 20, "y": 11})
    expect(page.locator("#tooltip")).to_contain_text("Stalled by big-prompt")
    click_lane(page, 0, left + 20)
    expect(title(page)).to_have_text("big-prompt")


def test_a_culprit_that_a_filter_hides_is_brought_back(page):
    page.select_option("#role", "victim")
    click_lane(page, 0)
    page.click("#to-culprit")
    expect(title(page)).to_have_text("big-prompt")
    assert lanes(page) == ["victim", "big-prompt"]
    expect(page.locator("#shown")).to_have_text("1 of 7 requests, and the selected one")


def test_a_panel_has_the_ledger_the_sentence_the_advice_and_the_culprit(open_report):
    holder = decided("holder", own=(0.1, 9), values={"vllm.tenant": "batch"})
    verdict = {
        "vllm.cause.text": "It waited for a slot.",
        "vllm.cause.advice": "Raise --max-num-seqs.",
        "vllm.culprit.tenant": "batch",
    }
    lost = {"queue_max_num_seqs": 6, "slow_step_gc": 1.9}
    page = open_report([holder, decided("r", 1, lost=lost, culprit=(holder, 4), values=verdict)])
    click_lane(page, 1)
    assert rows(page, "ledger") == {
        "queue: max_num_seqs": ["", "6.00 s", "60%"],
        "own decode": ["", "2.00 s", "20%"],
        "slow steps: GC": ["", "1.90 s", "19%"],
        "own prefill": ["", "100 ms", "1%"],
        "the rest": ["", "10 ms", "<1%"],
    }
    expect(page.locator(".sentence")).to_have_text("It waited for a slot.")
    expect(page.locator(".advice")).to_contain_text("Raise --max-num-seqs.")
    expect(page.locator("#panel")).to_contain_text(
        "Its own share was 4.00 s, through queue: max_num_seqs. Its tenant is batch."
    )
    assert "stall" not in [name for name, *_ in runs(page, 1)], "no prefill was to blame"
    page.click("#to-culprit")
    expect(page.locator("#panel .link")).to_have_text("rlost 4.00 s")


def test_a_culprit_that_was_not_sampled_is_named(open_report):
    page = open_report([journey("victim", culprit=journey("elsewhere"), stall=0.1)])
    click_lane(page, 0)
    expect(page.locator("#to-culprit")).to_have_text("Culprit: elsewhereno trace here")
    expect(page.locator("#to-culprit")).to_be_disabled()


def test_filters(open_report):
    journeys = incidents()
    journeys["lora"] = journey("lora", 4, values={"gen_ai.request.model": "adapter"})
    page = open_report(journeys.values())
    for control, value, expected in [
        ("search", "VICT", ["victim", "evicted"]),
        ("search", journeys["calm"].trace_id, ["calm"]),
        ("slower", "1.6", ["victim", "queued"]),
        ("role", "culprit", ["big-prompt"]),
        ("role", "preempted", ["evicted"]),
        ("cause", "queue: max_num_seqs", ["queued"]),
        ("outcome", "client_disconnect", ["gone"]),
    ]:
        (page.fill if control in ("search", "slower") else page.select_option)(f"#{control}", value)
        assert lanes(page) == expected
        expect(page.locator("#shown")).to_have_text(f"{len(expected)} of 8 requests")
        assert runs(page, 0) and not runs(page, len(expected))
        page.click("#reset")
    page.select_option("#model", "adapter")
    assert lanes(page) == ["lora"]
    page.fill("#search", "nothing")
    expect(page.locator("#empty")).to_be_visible()


def test_slowest_first_lines_the_starts_up(page):
    page.select_option("#order", "slowest")
    assert lanes(page)[:3] == ["queued", "victim", "evicted"]
    assert runs(page, 0)[0][1] == runs(page, 2)[0][1]


def test_zoom_keeps_the_point_under_the_mouse_and_a_drag_pans(page):
    page.locator("main").scroll_into_view_if_needed()
    left, right = whole = extent(page, 3, "recompute")

    def recompute():
        return extent(page, lanes(page).index("evicted"), "recompute")

    page.hover("#scroller", position={"x": left, "y": 200})
    page.keyboard.down("Control")
    for _ in range(3):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    zoomed = recompute()
    assert zoomed[0] == pytest.approx(left, abs=4) and zoomed[1] - zoomed[0] > 2 * (right - left)
    page.mouse.down()
    page.hover("#scroller", position={"x": left - 100, "y": 200})
    page.mouse.up()
    assert recompute()[0] == pytest.approx(zoomed[0] - 100, abs=2)
    expect(title(page)).to_have_count(0)
    page.click("#follow")
    assert extent(page, 3, "recompute") == whole
    click_lane(page, 3, click_count=2)
    found = runs(page, lanes(page).index("evicted"))
    assert found[-1][2] - found[0][1] > 500


def test_the_keyboard_reaches_the_culprit(page):
    page.focus("#scroller")
    page.keyboard.press("ArrowDown")
    expect(title(page)).to_have_text("victim")
    page.keyboard.press("c")
    expect(title(page)).to_have_text("big-prompt")
    page.keyboard.press("ArrowDown")
    expect(title(page)).to_have_text("queued")
    page.keyboard.press("Escape")
    expect(page.locator("#panel")).to_contain_text("Slowest of these")


def test_hostile_ids_stay_text(open_report):
    journeys = []
    for start, text in enumerate(HOSTILE_IDS):
        fields = dict.fromkeys(("gen_ai.request.model", "http.route", "vllm.tenant"), text)
        blame = {"culprit": journeys[-1], "stall": 0.1} if journeys else {}
        phases = [("queue", 2, text), ("decode", 2)]
        journeys.append(journey(text, start, phases, outcome=text, values=fields, **blame))
    batch = {"vllm.batch.size": 6, "vllm.batch.request_ids": HOSTILE_IDS}
    crash = {"error.type": HOSTILE_IDS[1], "vllm.crash.stack": HOSTILE_IDS[2], **batch}
    page = open_report([*journeys, engine_span(names.CRASH_SPAN, 3, 3, crash)])
    page.click("summary")
    for lane, text in enumerate(HOSTILE_IDS):
        click_lane(page, lane)
        assert title(page).text_content() == escape(text)
        assert page.locator("#tooltip b").text_content() == escape(text)
        assert (
            "".join(page.locator("header, #panel, #incidents, td, option").all_text_contents())
            .replace("\n", "")
            .isprintable()
        )
    assert page.evaluate("[window.pwned, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]
    assert fits_sideways(page)


def test_ten_thousand_requests_draw_only_what_is_in_view(open_report):
    journeys = list(tracefile.traffic(10_000))
    page = open_report(journeys)
    expect(page.locator("#shown")).to_have_text("10,000 requests")
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    page.evaluate("scroller.scrollTop = 9001 * 22")
    left, right = extent(page, 0, "stall")
    assert right - left > 30, "the axis follows the lanes"
    assert page.evaluate("requests.filter(request => request.phases).length") < 100
    click_lane(page, 0)
    expect(title(page)).to_have_text(journeys[9001].id)
    page.click("#to-culprit")
    expect(title(page)).to_have_text(journeys[9000].id)

    drag_over(page, EPOCH_NS / 1e9 + 125, EPOCH_NS / 1e9 + 135)
    click_lane(page, 0)
    assert 2400 < [each.id for each in journeys].index(title(page).text_content()) < 2600


FIRST_RELEASE = [path for path in RECORDINGS if path.name.startswith("format-1")]


@pytest.mark.parametrize("path", sorted({*RECORDINGS} - {*FIRST_RELEASE}), ids=lambda p: p.name)
def test_a_later_recording_opens_with_its_verdicts(open_report, path):
    page = open_report(path=path)
    assert lanes(page) and "This trace has no verdict" not in page.locator("#notes").text_content()


@pytest.mark.parametrize("path", FIRST_RELEASE, ids=lambda path: path.name)
def test_a_file_of_the_first_release_opens_and_says_what_it_cannot_tell(open_report, path):
    page = open_report(path=path)
    expect(page.locator("#notes")).to_contain_text("This trace has no verdict")
    expect(page.locator("#notes")).to_contain_text("no engine timeline")
    assert page.locator(".chart h2").all_text_contents() == [
        "First token (TTFT)",
        "Per token (TPOT)",
        "Duration",
        "Requeststraced only",
    ]
    assert list(rows(page, "latency")) == ["TTFT", "TPOT", "Duration"]
    page.focus("#scroller")
    for request in lanes(page):
        page.keyboard.press("ArrowDown")
        assert title(page).text_content() == request


def test_a_real_trace_leads_from_a_culprit_to_its_victim(open_report):
    page = open_report(path=FIXTURES / "format-2-demo.jsonl.gz")
    expect(page.locator("#simulated")).to_be_visible()
    page.locator("#culprits").get_by_text("cmpl-long-prompt").click()
    expect(title(page)).to_have_text("cmpl-long-prompt")
    expect(title(page)).to_be_in_viewport()
    page.locator("#panel .link").first.click()
    expect(title(page)).to_have_text("chatcmpl-stalled-stream")
