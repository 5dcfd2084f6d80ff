"""Finding requests among thousands: filters, periods, the search, the address, a phone."""

import itertools
from datetime import datetime, timezone

import pytest
from playwright.sync_api import expect

from tests.browser.driving import (
    address,
    click_lane,
    drag_over,
    fits_sideways,
    lanes,
    period,
    runs,
    title,
    wait_until_open,
)
from tests.browser.recording import LONG_PROMPTS, LONGEST
from tests.tools import tracefile
from tests.tools.tracefile import CALM, EPOCH_NS, decided, incidents, journey
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.analysis.search import find_requests


def assert_lists_its_period(page, recording):
    """The truth's clock is good to a few milliseconds."""
    start, end = (time - recording.origin for time in period(page))
    surely, perhaps = (
        {each.id for each in recording.in_flight(start - slack, end + slack)}
        for slack in (-0.005, 0.005)
    )
    assert len(surely) > 15 and surely <= set(lanes(page)) <= perhaps
    # One that ends just as the period begins has a bar too thin to have its pure colour.
    assert sum(bool(runs(page, lane)) for lane in range(15)) >= 11


def test_one_list_has_all_that_failed(busy, recording):
    assert len(recording.requests) >= 5000
    failed = [each for each in recording.requests if each.outcome != "success"]
    assert len({each.outcome for each in failed}) == 2
    busy.select_option("#outcome", label="All unsuccessful")
    assert sorted(lanes(busy)) == sorted(each.id for each in failed)


def test_one_list_has_all_that_mostly_queued(open_report):
    causes = ["queue_kv_cache", "others_prefill", "queue_max_num_seqs", "slow_step_gc"]
    page = open_report([decided("calm"), *(decided(c, 1, lost={c: 3}) for c in causes)])
    page.select_option("#cause", label="Queue, for any reason")
    assert sorted(lanes(page)) == ["queue_kv_cache", "queue_max_num_seqs"]
    page.select_option("#cause", label="Any loss")
    assert sorted(lanes(page)) == sorted(causes)


def test_the_peak_in_flight_is_true_in_any_order(busy, recording):
    edges = sorted(edge for r in recording.requests for edge in ((r.start, 1), (r.end, -1)))
    peak = max(itertools.accumulate(change for _, change in edges))
    for order in ("", "slowest"):
        busy.select_option("#order", order)
        expect(busy.locator("#peak")).to_have_text(f"up to {peak} in flight")


def test_a_burst_in_a_day_long_file_keeps_its_height(open_report):
    calm = [journey(f"calm-{n}", n * 300) for n in range(288)]
    page = open_report([*calm, *(journey(f"burst-{n}", 40_000 + n / 1e3) for n in range(200))])
    expect(page.locator("#peak")).to_have_text("up to 200 in flight")
    assert page.evaluate("Math.max(...plots.at(-1).plot.data[1])") == 200


def test_a_drag_over_a_spike_lists_the_requests_of_that_period(busy, recording):
    start, end = (recording.origin + time for time in LONG_PROMPTS)
    drag_over(busy, start, end)
    assert period(busy) == pytest.approx([start, end], abs=1.5)
    assert lanes(busy)[0] == LONGEST
    assert_lists_its_period(busy, recording)


@pytest.mark.parametrize(
    ("zone", "name", "hour"),
    [
        ("UTC", "UTC", "08:"),
        ("America/New_York", "UTC-5", "03:"),
        ("Asia/Kolkata", "UTC+5:30", "13:"),
    ],
)
def test_the_axes_show_clock_time_and_its_zone(open_report, zone, name, hour):
    assert f"{datetime.fromtimestamp(EPOCH_NS / 1e9, timezone.utc):%T}" == "08:00:00"
    page = open_report([journey(f"r{n}", 70 + n * 10) for n in range(20)], timezone_id=zone)
    expect(page.locator("#period")).to_contain_text(f"2027-01-15 {hour}")
    expect(page.locator("#period")).to_contain_text(name)

    def written():
        return page.evaluate("""() => {
          const texts = [], pen = CanvasRenderingContext2D.prototype, { fillText } = pen;
          pen.fillText = function (text) { texts.push([this.canvas.id, text]); };
          drawFrame();
          renderCharts();
          return Promise.resolve().then(() => { pen.fillText = fillText; return texts; });
        }""")

    times = [(canvas, text) for canvas, text in written() if ":" in text]
    assert {canvas for canvas, _ in times} == {"lanes", ""}
    assert all(text.startswith(hour) for _, text in times)
    assert times[0][1].endswith(f" {name}")
    if zone != "UTC":
        page.select_option("#zone", "utc")
        expect(page.locator("#period")).to_contain_text("08:01:10 UTC to 08:04:21 UTC")


def test_the_view_survives_a_sort_a_culprit_leaving_and_a_reload(busy, recording):
    drag_over(busy, *(recording.origin + time for time in LONG_PROMPTS))
    busy.click("#zoom-out")
    chosen, listed = period(busy), lanes(busy)
    busy.select_option("#order", "slowest")
    assert period(busy) == chosen and sorted(lanes(busy)) == sorted(listed) != lanes(busy)
    busy.select_option("#tenant", "chat")
    busy.select_option("#role", "victim")
    busy.fill("#slower", "0.5")
    busy.evaluate(
        "change({ selected: view.lanes.find(request => request.culprit) })"  # Not a tenant's.
    )

    def view():
        controls = busy.locator("select, input").evaluate_all("all => all.map(c => c.value)")
        texts = busy.locator("#period, #summary, #shown, #panel").all_text_contents()
        return address(busy), lanes(busy), controls, texts

    before, victim = view(), title(busy).text_content()
    assert {"tenant": "chat", "role": "victim", "order": "slowest"}.items() < before[0].items()
    busy.click("#to-culprit")
    expect(title(busy)).not_to_have_text(victim)
    busy.go_back()
    expect(title(busy)).to_have_text(victim)
    assert view() == before
    busy.goto("about:blank")
    busy.go_back()
    wait_until_open(busy)
    assert view() == before
    busy.reload()
    wait_until_open(busy)
    assert view() == before


def test_a_whole_zoom_is_one_step_for_back(open_report):
    page = open_report(incidents().values())
    page.evaluate("for (let n = 0; n < 5; n++) zoom(0.8)")
    assert "axis" in address(page)
    page.go_back()
    expect(page.locator("#follow")).to_have_attribute("aria-pressed", "true")


def test_the_search_finds_what_explain_finds_and_enter_opens_it(open_report, tmp_path):
    journeys = [
        journey("req-1", 0),
        journey("req-10", 1, values={"vllm.request.custom_id": "row-7"}),
        journey("chatcmpl-mine", 2, core_values={"vllm.request.id": "engine-side-9f"}),
        journey("chatcmpl-mine-too", 3, trace_id="ab" * 16),
        journey("sibling", 4, trace_id="ab" * 16),
        journey("earlier", 5, trace_id="1016" * 8),
        journey("cmpl-chat1016", 6),
    ]
    path = tracefile.write(tmp_path / "t.jsonl", journeys)
    page, requests = open_report(path=path), read_traces([path]).requests
    for query, expected in [
        ("req-1", ["req-1"]),
        ("REQ", ["req-1", "req-10"]),
        ("req-10-0", ["req-10"]),
        ("1016", ["cmpl-chat1016"]),
        ("10161", ["earlier"]),
        ("row-7", ["req-10"]),
        ("engine-side-9f", ["chatcmpl-mine"]),
        ("mine", ["chatcmpl-mine"]),
        ("chat…too", ["chatcmpl-mine-too"]),
        (f"00-{'ab' * 16}-{journeys[4].span_id}-01", ["sibling"]),
        (f" 00-{'ab' * 16}-{'1' * 16}-01", ["chatcmpl-mine-too", "sibling"]),
        (journeys[0].span_id[:6], ["req-1"]),
    ]:
        page.fill("#search", query)
        assert lanes(page) == expected == [each.id for each in find_requests(requests, query)]
        page.press("#search", "Enter")
        expect(title(page)).to_have_text(expected[0])
        page.get_by_label("Close").click()


def test_the_search_says_when_a_filter_hides_the_request(open_report):
    page = open_report(incidents().values())
    page.select_option("#outcome", "success")
    page.fill("#search", "gone")
    expect(page.locator("#empty")).to_contain_text("hide 1 request with that id: “success”")
    page.press("#search", "Enter")
    expect(title(page)).to_have_text("gone")


@pytest.mark.parametrize("width", [360, 850])
def test_a_narrow_window_shows_whole_names_and_the_panel(open_report, width):
    journeys = [*incidents().values(), journey("chatcmpl-0123456789abcdef", 4)]
    page = open_report(journeys, size=(width, 800), has_touch=True)
    assert fits_sideways(page)
    assert [name for name, *_ in runs(page, 1) if name in ("prefill", "decode")][-1] == "decode"
    assert page.evaluate("[...names].every(([request, name]) => name === request.id)")
    click_lane(page, 0)
    expect(page.locator(".sentence")).to_be_in_viewport(ratio=1)
    page.tap("#to-culprit")
    expect(title(page)).to_have_text("big-prompt")
    page.get_by_label("Close").tap()
    expect(page.locator("#panel")).to_be_hidden()


def test_a_busy_page_fits_a_phone(open_page, recorded_report):
    page = open_page(recorded_report, size=(360, 800))
    page.locator(".incident").first.click()
    assert fits_sideways(page) and page.locator("#bands").bounding_box()["width"] > 250


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ("#request=00000000000000ff", "Request 00000000000000ff is not in this report"),
        ("#tenant=nobody", "has no tenant “nobody”"),
        ("#from=2001-01-01T00:00Z&to=2001-01-02T00:00Z", "period in the address is not in"),
        ("#from=noon&slower=x", "a time that cannot be read"),
    ],
)
def test_a_link_to_something_missing_says_so(open_report, link, message):
    page = open_report(incidents().values(), address=link)
    expect(page.locator("#message")).to_contain_text(message)
    expect(page.locator("#message")).to_be_in_viewport()
    assert len(lanes(page)) == 7


def test_a_link_opens_its_request(open_report):
    journeys = incidents()
    page = open_report(journeys.values(), address=f"#request={journeys['queued'].span_id}")
    expect(title(page)).to_have_text("queued")
    expect(title(page)).to_be_in_viewport()


def test_a_failed_request_whose_bar_fills_the_plot_is_marked(open_report):
    phases = [*CALM[:2], ("decode", 30)]
    page = open_report([journey("a", 0, phases, outcome="engine_error"), journey("b", 0.1, phases)])
    failed, fine = runs(page, 0), runs(page, 1)
    bar = next(left for name, left, _ in failed if name == "decode")
    assert any(name == "bad" and left > bar and right - left > 40 for name, left, right in failed)
    assert "bad" not in [name for name, *_ in fine]
