"""Time and memory of the readers up to a million spans, and the page's frame times.

Run from the repository's root, with Playwright and Chromium as for tests/browser/:

    python -m benchmarks.readers
    python -m benchmarks.readers --against CHECKOUT TRACES

The first needs 1.3 GB of temporary disk. The second only sets `explain` on TRACES, ten busy minutes
or so, beside that of another checkout, such as one of 0.2.0. Both exit with 1 on a miss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.targets import conclude
from tests.tools import tracefile
from vllm_tracing.schema.names import REQUEST_LOG_SPAN

MOST_MEGABYTES = 1000
MOST_GROWTH = 1.5  # Of the time for each span, from the smallest file to the largest.
MOST_OF_THE_OTHER = 0.5
FRAME_BUDGET_MS = 1000 / 60
PAGE_REQUESTS = 10_000
SPANS_IN_A_LINE = 512

# Sends an input on each frame. Reading a pixel back makes the time include the painting.
DRIVE = """async (gesture) => {
  const box = scroller.getBoundingClientRect(), search = document.getElementById("search");
  const wheel = (more) => scroller.dispatchEvent(
    new WheelEvent("wheel", { clientX: box.left + 600, clientY: box.top + 99, ...more }));
  const act = {
    scroll: (n) => (scroller.scrollTop = n * 700),
    zoom: (n) => wheel({ ctrlKey: true, deltaY: n % 100 < 50 ? 15 : -15 }),
    pan: (n) => wheel({ deltaX: n % 100 < 50 ? 10 : -10 }),
    filter: (n) => {
      search.value = "chatcmpl-a1".slice(0, 8 + (n % 4));
      search.dispatchEvent(new Event("input"));
    },
  }[gesture];
  const work = [], frames = [];
  redraw = () => {};
  for (let n = 0; n <= 300; n++) {
    frames.push(await new Promise(requestAnimationFrame));
    const start = performance.now();
    act(n);
    drawFrame();
    canvas.getContext("2d").getImageData(0, 0, 1, 1);
    work.push(performance.now() - start);
  }
  return { work, perSecond: 300e3 / (frames[300] - frames[0]) };
}"""
CHOOSE_PERIODS = """async () => {
  change({ search: "" });
  for (let n = 0; n < 20; n++) {
    change({ period: [n * 20e6, n * 20e6 + 100e6] });
    await new Promise(requestAnimationFrame);
  }
  return 20;
}"""


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float


def write(path: Path, journeys: Iterable[Any], spans: int) -> tuple[int, int]:
    """Batches cut across requests, as a Collector's do. Returns the spans and requests written."""
    pending: list[Any] = []
    written = requests = 0
    with path.open("w") as file:
        for journey in journeys:
            pending += journey.spans
            written, requests = written + len(journey.spans), requests + 1
            if len(pending) >= SPANS_IN_A_LINE:
                file.write(tracefile.line(pending[:SPANS_IN_A_LINE]))
                del pending[:SPANS_IN_A_LINE]
            if written >= spans:
                break
        file.write(tracefile.line(pending))
    return written, requests


def run(*words: object, cwd: Path | None = None) -> tuple[Cost, bytes]:
    command = [sys.executable, "-m", "vllm_tracing", *map(str, words)]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, cwd=cwd, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        if process.returncode:
            sys.exit(process.returncode)
        return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6), output.read()


def measure_reading(folder: Path, most_spans: int) -> list[str]:
    path, missed, per_span = folder / "traces.jsonl", [], []
    print("| Command | Spans | Requests | File | CPU | CPU per span | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")

    def measure(command: str, spans: int, requests: int, *words: object) -> Cost:
        cost, output = run(*command.split(), path, *words)
        if command == "explain" and json.loads(output)["requests"] != requests:
            missed.append(f"explain did not find all {requests:,} requests")
        if cost.megabytes > MOST_MEGABYTES:
            missed.append(f"{command} took {cost.megabytes:.0f} MB for {spans:,} spans")
        print(
            f"| `{command}` | {spans:,} | {requests:,} | {path.stat().st_size / 1e6:,.0f} MB "
            f"| {cost.cpu_seconds:.1f} s | {cost.cpu_seconds / spans * 1e6:.0f} us "
            f"| {cost.megabytes:.0f} MB |",
            flush=True,
        )
        return cost

    for size in (most_spans // 10, most_spans * 3 // 10, most_spans):
        spans, requests = write(path, tracefile.traffic(size), size)
        per_span.append(measure("explain", spans, requests, "--json").cpu_seconds / spans)
    for command in ("report", "report --perfetto"):
        measure(command, spans, requests, "-o", os.devnull)
    if per_span[-1] > MOST_GROWTH * per_span[0]:
        missed.append("the time for each span grows with the file")
    # The worst case for memory: each span is a whole request.
    refusals = (
        tracefile.journey(f"chatcmpl-{n:032x}", n / 20, (), outcome="validation_error")
        for n in range(most_spans)
    )
    measure("explain", *write(path, refusals, most_spans), "--json")
    return missed


def measure_against(checkout: Path, traces: Path, folder: Path) -> list[str]:
    """In turns, and the median of each, so that a crowded host costs both alike."""
    # Neither may pay for compiling, as a read-only checkout would.
    os.environ.update(PYTHONPYCACHEPREFIX=str(folder), PYTHONDONTWRITEBYTECODE="")
    without_log, missed = folder / "without-log.jsonl", []
    with traces.open() as lines, without_log.open("w") as file:
        file.writelines(line for line in lines if f'"name":"{REQUEST_LOG_SPAN}"' not in line)
    for kind, path in (("With", traces.resolve()), ("Without", without_log)):
        turns = [[run("explain", path, cwd=cwd)[0] for cwd in (None, checkout)] for _ in range(12)]
        ours, theirs = (median(c.cpu_seconds for c in own) for own in zip(*turns, strict=True))
        print(f"{kind} the log: {ours:.2f} s of CPU against {theirs:.2f} s: {ours / theirs:.2f}")
        if ours > MOST_OF_THE_OTHER * theirs:
            missed.append(f"explain's time beside the other's, {kind.lower()} the log")
    return missed


def measure_page(folder: Path) -> list[str]:
    from tests.browser.chromium import chromium  # Only this part needs Playwright.

    report, missed = folder / "report.html", []
    run("report", tracefile.write(folder / "page", tracefile.traffic(PAGE_REQUESTS)), "-o", report)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        devtools = page.context.new_cdp_session(page)

        def cpu_seconds() -> float:
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

        started = time.monotonic()
        page.goto(report.as_uri())
        page.wait_for_selector("#loading", state="detached")
        page.evaluate("new Promise(requestAnimationFrame)")
        print(
            f"\n{PAGE_REQUESTS:,} requests: a page of {report.stat().st_size / 1e6:.1f} MB, drawn "
            f"after {time.monotonic() - started:.2f} s in Chromium {browser.version}.\n"
        )
        page.evaluate("bringListIntoView()")
        devtools.send("Performance.enable")
        print("| Gesture | CPU per frame | Elapsed, p50 | p95 | Frames per second |")
        print("|---|--:|--:|--:|--:|")
        for gesture in ("scroll", "zoom", "pan", "filter"):
            before = cpu_seconds()
            result = page.evaluate(DRIVE, gesture)
            work = sorted(result["work"])
            cpu = (cpu_seconds() - before) * 1000 / len(work)
            p50, p95 = work[len(work) // 2], work[len(work) * 95 // 100]
            print(
                f"| {gesture} | {cpu:.1f} ms | {p50:.1f} ms | {p95:.1f} ms "
                f"| {result['perSecond']:.0f} |",
                flush=True,
            )
            # CPU time is the judge, since elapsed time also counts the machine's other work.
            if cpu > FRAME_BUDGET_MS:
                missed.append(f"{gesture} took {cpu:.1f} ms of CPU a frame")
        before = cpu_seconds()
        periods = page.evaluate(CHOOSE_PERIODS)
        cpu = (cpu_seconds() - before) * 1000 / periods
        print(f"\nA new period, with its charts and summary, takes {cpu:.0f} ms of CPU.")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spans", type=int, default=1_000_000, help="in the largest file")
    parser.add_argument("--only", choices=("reading", "page"))
    parser.add_argument("--against", nargs=2, type=Path, metavar=("CHECKOUT", "TRACES"))
    args = parser.parse_args()
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        if args.against:
            return conclude(measure_against(args.against[0], args.against[1], Path(folder)))
        if args.only != "page":
            missed += measure_reading(Path(folder), args.spans)
        if args.only != "reading":
            missed += measure_page(Path(folder))
    return conclude(missed)


if __name__ == "__main__":
    sys.exit(main())
