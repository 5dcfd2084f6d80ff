import json
import time
from typing import NamedTuple

import pytest

from tests.tools import tracefile
from vllm_tracing.cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def prose(self):
        """The output without its line wrapping and padding."""
        return " ".join(self.out.split())


@pytest.fixture(autouse=True)
def _plain_terminal(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture(autouse=True)
def local_zone():
    """Times are printed and read in the local zone: UTC, unless a test sets another."""
    with pytest.MonkeyPatch.context() as patch:

        def set_zone(name):
            patch.setenv("TZ", name)
            time.tzset()

        set_zone("UTC")
        yield set_zone
    time.tzset()


@pytest.fixture
def tool(capsys):
    def run(*words):
        return Result(main([str(word) for word in words]), *capsys.readouterr())

    return run


@pytest.fixture
def incidents():
    return tracefile.incidents()


@pytest.fixture
def incident_file(tmp_path, incidents):
    return tracefile.write(tmp_path / "traces.jsonl", incidents.values())


@pytest.fixture
def explain(tool, tmp_path):
    def run(journeys, *words, resource=None):
        return tool("explain", tracefile.write(tmp_path / "t.jsonl", journeys, resource), *words)

    return run
