"""What the tests do to a report's page, and what they read back from its text and pixels."""

import re
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit

LANE = 22
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
# The runs of phase colours along a lane, as [name, first x, last x].
RUNS = """lane => {
  const canvas = document.getElementById("lanes"), scale = devicePixelRatio;
  const style = getComputedStyle(document.body), names = {}, runs = [];
  for (const name of ["queue", "prefill", "decode", "preempted", "recompute", "stall", "bad"])
    names[style.getPropertyValue("--" + name)] = name;
  const copy = new OffscreenCanvas(canvas.width, 1).getContext("2d");
  copy.drawImage(canvas, 0, -(26 + lane * view.lane + barMiddle()) * scale);
  const row = copy.getImageData(0, 0, canvas.width, 1).data;
  for (let x = 0; x < canvas.width; x++) {
    const hex = [...row.slice(4 * x, 4 * x + 3)].map(n => n.toString(16).padStart(2, "0"));
    const name = names["#" + hex.join("")], last = runs.at(-1);
    if (name && last?.[0] === name) last[2] = x / scale;
    else if (name) runs.push([name, x / scale, x / scale]);
  }
  return runs;
}"""


def wait_until_open(page):
    page.wait_for_selector("#loading", state="detached", timeout=120_000)


def runs(page, lane):
    page.evaluate(TWO_FRAMES)
    return page.evaluate(RUNS, lane)


def extent(page, lane, phase):
    return next((left, right) for name, left, right in runs(page, lane) if name == phase)


def click_lane(page, lane, x=40, **options):
    page.locator("main").scroll_into_view_if_needed()
    page.click("#scroller", position={"x": x, "y": lane * LANE + LANE / 2}, **options)


def title(page):
    return page.locator("#panel .title h2")


def lanes(page):
    return page.evaluate("view.lanes.map(request => request.id)")


def rows(page, section):
    """The cells of a table, by the first of each row."""
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return {name: rest for name, *rest in page.locator(f"#{section} tbody tr").evaluate_all(cells)}


def seconds(text):
    units = {"ms": 0.001, "s": 1, "min": 60, "h": 3600}
    return sum(float(n) * units[unit] for n, unit in re.findall(r"([\d.]+) (ms|min|s|h)", text))


def address(page):
    page.evaluate("async () => { while (settleTimer) await new Promise(requestAnimationFrame); }")
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def period(page):
    """The one in the address, in Unix seconds."""
    fields = address(page)
    return [
        datetime.fromisoformat(fields[name].replace("Z", "+00:00")).timestamp()
        for name in ("from", "to")
    ]


def point_on_charts(page, unix_seconds):
    box = page.locator("#bands").bounding_box()
    share = page.evaluate(
        "ms => shareOfCharts((ms - overview.originMs) * 1000)", unix_seconds * 1e3
    )
    return box["x"] + box["width"] * share, box["y"] + 20


def drag_over(page, start, end):
    page.evaluate("scrollTo(0, 0)")
    page.mouse.move(*point_on_charts(page, start))
    page.mouse.down()
    page.mouse.move(*point_on_charts(page, end), steps=3)
    page.mouse.up()


def read_chart(page, chart, unix_seconds):
    """The values beside a chart while the pointer is at that time."""
    page.mouse.move(*point_on_charts(page, unix_seconds))
    parts = "keys => keys.map(key => [key.childNodes[1].data, key.lastChild.textContent])"
    return dict(page.locator(f"#chart-{chart} .key").evaluate_all(parts))


def cut_texts(page):
    """Those that their own box, a box around them or the window cuts off at the side or clamps."""
    return page.evaluate("""() => [...document.querySelectorAll(
      "header *, nav b, .incident *, #summary :is(th, td, button, .wrapped), #panel *"
    )].filter(node => {
      const box = node.getBoundingClientRect(), around = node.closest("#summary > *, .card");
      const right = Math.min(around?.getBoundingClientRect().right ?? innerWidth, innerWidth);
      const hides = getComputedStyle(node).overflow !== "visible";
      return node.textContent && box.width && (box.right > right + 5 || hides
        && (node.scrollWidth > node.clientWidth + 1 || node.scrollHeight > node.clientHeight + 1));
    }).map(node => node.textContent)""")


def fits_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
