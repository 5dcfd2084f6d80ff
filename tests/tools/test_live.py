"""`--live`, against a real export process that is fed made-up records."""

import os
from unittest import mock

import pytest

from tests.faults.rig import running_rig
from tests.tools.pages import readable


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


def test_it_reads_the_recorder(tool, tmp_path):
    with running_rig(TRACE_VLLM_FILE=tmp_path / "t.jsonl") as rig:
        assert "holds no spans" in tool("explain", "--live").err
        names = rig.serve(3)
        assert rig.flush()
        assert tool("explain", "--live", "--last", "1h", "--json").json["requests"] == 3
        assert tool("explain", "--live", "-r", names[1], "--json").json["id"] == names[1]
        assert tool("report", "--live", "-o", tmp_path / "r.html").code == 0
    assert names[2] in readable((tmp_path / "r.html").read_text())


def test_no_server_is_an_error(tool, tmp_path):
    os.environ["TRACE_VLLM_RUNTIME_DIR"] = str(tmp_path / "none")
    result = tool("explain", "--live")
    assert (result.code, result.out) == (1, "") and "server" in result.err


@pytest.mark.parametrize("words", [[], ["t.jsonl", "--live"], ["t.jsonl", "--last", "1m"]])
def test_a_file_and_a_server_do_not_mix(tool, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        tool("explain", *words)
    assert "--live" in capsys.readouterr().err.splitlines()[-1]
