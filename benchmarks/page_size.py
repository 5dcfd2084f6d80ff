"""The report of a fleet's hour and of one server's day: its cost, its size, and whether it opens.

    python -m benchmarks.page_size TRACES [--only fleet|day]

TRACES is as for `benchmarks.fleet_files`, and both are simulated from copies of it. It needs
Playwright, Chromium and 6 GB of temporary disk, and exits with 1 on a miss.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from benchmarks import fleet_files
from benchmarks.readers import run
from benchmarks.targets import conclude
from tests.browser.chromium import chromium
from tests.browser.driving import wait_until_open

MOST_MEGABYTES = 20
STEPS = {
    "opens": "0",
    "a bad period": "chooseIncident(incidents.find(({ kind }) => kind === 'bad'))",
    "another period": "change({ ...EVERYTHING, period: [SECOND, 900 * SECOND] })",
}


def open_page(report: Path, requests: int) -> list[str]:
    with chromium() as browser:
        page, used = browser.new_page(viewport={"width": 1920, "height": 1080}), 0.0
        page.goto(report.as_uri(), timeout=0)
        wait_until_open(page)
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")
        is_whole = f"{requests:,} requests" in page.inner_text("#latency")
        for name, script in STEPS.items():
            page.evaluate(script)
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            now = next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")
            print(f"  {name}: {now - used:.1f} s of the browser's CPU", flush=True)
            used = now
    return [] if is_whole else ["the page lost requests"]


def measure(name: str, lines: list[str], folder: Path) -> list[str]:
    each = sum(fleet_files.kind_of(line) == "traces" for line in lines)
    replicas, least = (fleet_files.REPLICAS, 10**6) if name == "fleet" else (1, fleet_files.A_DAY)
    rounds = math.ceil(least / each / replicas)
    path, report, requests = folder / name, folder / f"{name}.html", each * rounds * replicas
    with path.open("w") as file:
        kept = fleet_files.sampled(lines) if name == "fleet" else lines
        file.writelines(fleet_files.copies(kept, each, rounds, replicas))
    cost, _ = run("report", path, "--slo", "ttft=1s,tpot=75ms", "-o", report)
    megabytes = report.stat().st_size / 1e6
    print(
        f"{name}: {requests:,} requests in {path.stat().st_size / 1e9:.1f} GB. report takes "
        f"{cost.cpu_seconds:.0f} s of CPU and {cost.megabytes:.0f} MB, for {megabytes:.1f} MB.",
        flush=True,
    )
    path.unlink()
    return open_page(report, requests) + [f"the {name}'s size"] * (megabytes > MOST_MEGABYTES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument("--only", choices=("fleet", "day"))
    args = parser.parse_args()
    lines, missed = args.traces.read_text().splitlines(True), []
    with tempfile.TemporaryDirectory() as folder:
        for name in [args.only] if args.only else ["fleet", "day"]:
            missed += measure(name, lines, Path(folder))
    return conclude(missed)


if __name__ == "__main__":
    sys.exit(main())
