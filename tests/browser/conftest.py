import pytest

from tests.browser.chromium import chromium
from tests.browser.driving import wait_until_open
from tests.browser.recording import record
from tests.tools import tracefile
from vllm_tracing.cli.main import main


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """The test fails on any error in the page, and on any request that it makes."""
    pages, problems = [], []

    def open_page(report, address="", size=(1400, 900), **options):
        options = {"timezone_id": "UTC", **options}
        page = browser.new_page(viewport={"width": size[0], "height": size[1]}, **options)
        pages.append(page)
        page.on("pageerror", lambda error: problems.append(error.stack))
        # A request that the page's policy blocks is reported here.
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda r: r.url.startswith(report.as_uri()) or problems.append(r.url))
        page.goto(report.as_uri() + address)
        wait_until_open(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_report(journeys=(), *, path=None, resource=None, words=(), **options):
        path = path or tracefile.write(tmp_path / "traces.jsonl", journeys, resource)
        assert main(["report", str(path), *words, "-o", str(tmp_path / "report.html")]) == 0
        return open_page(tmp_path / "report.html", **options)

    return open_report


@pytest.fixture(scope="package")
def recording(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recording") / "traces.jsonl")


@pytest.fixture(scope="package")
def recorded_report(recording, tmp_path_factory):
    report = tmp_path_factory.mktemp("report") / "report.html"
    assert main(["report", recording.path, "--slo", "ttft=1s,tpot=50ms", "-o", str(report)]) == 0
    return report


@pytest.fixture
def busy(open_page, recorded_report):
    """The page of the recording."""
    return open_page(recorded_report)
