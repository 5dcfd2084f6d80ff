"""What the demo does before it has a server. The rest is in tests/demo."""

import pytest

from tests.cli.support import TOOL, run
from vllm_tracing.analysis.errors import Refused
from vllm_tracing.demo.output import claimed


@pytest.mark.parametrize(
    "env, cause",
    [({}, "-m pip install vllm"), ({"OTEL_SDK_DISABLED": "true"}, "OTEL_SDK_DISABLED switches")],
)
def test_it_names_what_is_missing_and_writes_nothing(tmp_path, env, cause):
    done = run(TOOL, "demo", cwd=tmp_path, **env)
    assert done.returncode == 1 and cause in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_rerun_removes_only_the_demos_files(tmp_path):
    with claimed(tmp_path):
        (tmp_path / "traces.jsonl").write_text("old")
        (tmp_path / "notes.txt").write_text("mine")
    with claimed(tmp_path):
        assert [file.name for file in tmp_path.glob("[!.]*")] == ["notes.txt"]


def test_a_users_own_traces_are_not_replaced(tmp_path):
    (tmp_path / "traces.jsonl").write_text("production")
    with pytest.raises(Refused, match="traces.jsonl is not from a demo"), claimed(tmp_path):
        pass
    assert (tmp_path / "traces.jsonl").read_text() == "production"


def test_two_demos_do_not_share_a_directory(tmp_path):
    with claimed(tmp_path), pytest.raises(Refused, match="Another demo"), claimed(tmp_path):
        pass


def test_a_file_is_no_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refused, match="Cannot write to"), claimed(tmp_path / "file"):
        pass
