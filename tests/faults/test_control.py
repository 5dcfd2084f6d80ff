"""`vllm-tracing set` and `dump` against a real export process. Its records are made up."""

import gzip
import os
import shutil
import signal
import stat
import subprocess

import pytest

from tests.faults.rig import names_in, request_lines, requests_in, running_rig
from tests.support.waiting import eventually
from tests.tools import processes
from vllm_tracing.probe import context
from vllm_tracing.schema import attributes, names, settings
from vllm_tracing.schema import records as r
from vllm_tracing.schema.coverage import CoverageNote
from vllm_tracing.transport.query import QueryError, choose_server, running_servers
from vllm_tracing.transport.sender import RecordSender

RATIO = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traces.jsonl"


@pytest.fixture
def rig(file):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        yield rig


def tool(*words, **options):
    return processes.run(*words, text=True, **options)


def exported(rig, path):
    assert rig.flush()
    return request_lines(path)


def decision(policy):
    return policy.new_join_key(None)[r.DECISION]


def test_a_change_is_in_force_when_the_command_returns_and_is_logged_and_shown(capfd, file):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        policy = context.Policy()
        done = tool("set", *(f"{name}={value}" for name, value in RATIO.items()), "--for", "10m")
        assert (done.returncode, done.stderr) == (0, "") and "1 of 1 processes" in done.stdout
        assert decision(policy) == r.OUTSIDE_RATIO
        shown = tool("status").stdout
        assert "OTEL_TRACES_SAMPLER_ARG=0 for another " in shown and "sampling   0%" in shown
        assert "first settings" in tool("set", "--reset").stdout
        assert decision(policy) == r.SAMPLED and rig.status()["settings"] == []
    assert "OTEL_TRACES_SAMPLER_ARG='0', for 600 s" in capfd.readouterr().err


def test_a_timed_change_gives_way_to_the_one_before_it(rig):
    rig.set(TRACE_VLLM_KEEP_SLOWER_THAN="7")
    answer = rig.set(seconds=0.5, TRACE_VLLM_KEEP_SLOWER_THAN="1", TRACE_VLLM_ENABLED="no")
    assert answer["paused"] and rig.sender.was_just_paused()
    eventually(lambda: not rig.sender.paused, "the pause to end")
    assert settings.KEEP_SLOWER_THAN.get() == 7
    (left,) = rig.status()["settings"]
    assert left == {"name": "TRACE_VLLM_KEEP_SLOWER_THAN", "value": "7", "seconds_left": None}


def test_changes_outlast_the_export_process_and_reach_a_later_sender(rig, file, tmp_path):
    other = tmp_path / "other.jsonl"
    rig.set(TRACE_VLLM_FILE=str(other))
    rig.set(seconds=600, TRACE_VLLM_ENABLED="false")
    killed = rig.status()["export_pid"]
    os.kill(killed, signal.SIGKILL)
    (status,) = eventually(lambda: [s for s in running_servers(20) if s["settings"]], "another")
    assert status["export_pid"] != killed and status["paused"]
    assert 0 < status["settings"][1]["seconds_left"] < 600
    assert dict.fromkeys(rig.serve(), 1) == names_in(exported(rig, other))
    assert not request_lines(file)

    later = RecordSender()
    later.start()
    try:
        eventually(lambda: later.paused, "the later sender to pause")
    finally:
        later.stop()


@pytest.mark.parametrize("first", ["/dev/stdout", "pipe"])
def test_a_stream_is_back_after_a_timed_change_of_file(tmp_path, file, capfd, first):
    os.mkfifo(pipe := tmp_path / "pipe")
    # This reader leaves at the first end-of-file, as most do.
    with subprocess.Popen(["cat", pipe if first == "pipe" else os.devnull]):
        with running_rig(TRACE_VLLM_FILE=tmp_path / first) as rig:
            before = rig.serve()
            assert rig.flush()
            rig.set(seconds=600, TRACE_VLLM_FILE=str(file))
            assert rig.serve() == list(names_in(exported(rig, file)))
            rig.set(reset=True)
            rig.set(seconds=0.2, TRACE_VLLM_FILE=str(file))
            eventually(lambda: not rig.status()["settings"], "the change to end")
            after = rig.serve()
            assert rig.flush()
    assert list(names_in(capfd.readouterr().out.splitlines())) == before + after


@pytest.mark.parametrize(
    ("variable", "value", "why"),
    [
        ("OTEL_TRACES_SAMPLER", "xray", "expected one of always_on"),
        ("OTEL_TRACES_SAMPLER_ARG", "1.5", "from 0 to 1"),
        ("OTEL_TRACES_SAMPLER_ARG", "0.5", "takes no ratio"),
        ("TRACE_VLLM_ENABLED", "maybe", "true or false"),
        ("TRACE_VLLM_FILE", "notes.txt", "trace file"),
        ("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true", "cannot be changed"),
    ],
)
def test_a_bad_value_changes_nothing_and_says_why(rig, tmp_path, variable, value, why):
    (notes := tmp_path / "notes.txt").write_text("Mine.\n")
    done = tool("set", "TRACE_VLLM_STEP_SAMPLE_RATE=1", f"{variable}={value}", cwd=tmp_path)
    assert done.returncode == 1 and why in done.stderr and "Nothing was changed" in done.stderr
    assert rig.status()["settings"] == [] and settings.STEP_SAMPLE_RATE.get() == 0
    assert notes.read_text() == "Mine.\n"


def test_with_several_servers_it_asks_which(rig, monkeypatch):
    first = rig.status()["server"]
    monkeypatch.setenv("OTEL_SERVICE_NAME", "second")
    second = RecordSender()
    second.start()
    try:
        assert second.wait_for_delivery(60)
        done = tool("set", "TRACE_VLLM_ENABLED=false")
        assert done.returncode == 1 and "--server" in done.stderr and first in done.stderr
        assert "No server matches" in tool("dump", "-o", "-", "--server", "nonesuch").stderr
        assert tool("set", "TRACE_VLLM_ENABLED=false", "--server", first[:8]).returncode == 0
        assert (rig.sender.paused, second.paused) == (True, False)
    finally:
        second.stop()


def test_a_dump_holds_all_but_what_a_caller_declined(rig, file, tmp_path):
    sampled, left_out = rig.serve(100), rig.serve(100, decision=r.OUTSIDE_RATIO)
    rig.serve(5, decision=r.REFUSED_BY_CALLER)
    assert list(names_in(exported(rig, file))) == sampled
    for name, read in (("dump.jsonl", bytes), ("dump.jsonl.gz", gzip.decompress)) * 2:
        done = tool("dump", "-o", tmp_path / name)
        assert done.returncode == 0 and "Saved 200 requests" in done.stderr
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600
        lines = read((tmp_path / name).read_bytes()).splitlines()
        assert list(names_in(lines)) == sampled + left_out
        assert set(lines) > set(exported(rig, file))
    assert "200" in tool("explain", tmp_path / "dump.jsonl.gz").stdout


def test_a_dump_replaces_no_other_file_and_leaves_no_part(rig, file, tmp_path):
    rig.serve(3)
    before = exported(rig, file)
    shutil.copy(file, rotated := tmp_path / "traces.jsonl.1")
    assert tool("dump", "-o", appended_to := tmp_path / "dump.jsonl").returncode == 0
    rig.set(TRACE_VLLM_FILE=str(appended_to))
    rig.serve()
    assert rig.flush()
    for path in (file, rotated, appended_to):
        done = tool("dump", "-o", path, "--last", "1us")
        assert done.returncode == 1 and "not an earlier dump" in done.stderr
        assert request_lines(path)[:3] == before
    (notes := tmp_path / "notes.txt").write_text("Mine.\n")
    assert "not an earlier dump" in tool("dump", "-o", notes).stderr
    assert "does not exist" in tool("dump", "-o", tmp_path / "missing" / "a.jsonl").stderr
    assert notes.read_text() == "Mine.\n" and not list(tmp_path.glob(".*"))


def test_the_recorder_can_be_switched_off(file):
    with running_rig(TRACE_VLLM_FILE=file, TRACE_VLLM_RECORDER_SIZE=0) as rig:
        assert rig.serve() == list(names_in(exported(rig, file)))
        with pytest.raises(QueryError, match="TRACE_VLLM_RECORDER_SIZE"):
            list(choose_server().recorded_lines())


def test_keeping_is_limited_for_each_reason_and_counted(file):
    """A rate of 0.1 a second allows six at once."""
    with running_rig(TRACE_VLLM_FILE=file, TRACE_VLLM_KEEP_RATE=0.1, **RATIO) as rig:
        rig.serve(50, decision=r.OUTSIDE_RATIO, ending="client_disconnect")
        rig.serve(2, decision=r.OUTSIDE_RATIO, ending="error")
        rig.serve(9, decision=r.OUTSIDE_RATIO, ending="overloaded")
        eventually(lambda: rig.status()["recorder"]["traces"] >= 61, "all to end")
        kept = [request["vllm.kept_for"] for request in requests_in(exported(rig, file))]
        assert sorted(kept) == ["aborted"] * 6 + ["error"] * 2
        shown = tool("status").stdout
    assert "also kept 6 aborted, 2 error" in shown
    assert "not kept 44 aborted (TRACE_VLLM_KEEP_RATE)" in shown


def coverage_in(lines):
    notes = requests_in(lines, names.COVERAGE_SPAN)
    assert all(set(note) <= set(attributes.names_in(CoverageNote)) for note in notes)
    return [{key.rpartition(".")[2]: value for key, value in note.items()} for note in notes]


def test_a_file_and_a_dump_say_what_they_lack(file):
    with running_rig(TRACE_VLLM_FILE=file) as rig:
        rig.serve(3)
        assert rig.flush()
        whole = {"sampler": "parentbased_always_on", "ratio": 1}
        assert coverage_in(file.read_bytes().splitlines()) == [whole]
        rig.set(**RATIO)
        rig.serve(7, decision=r.OUTSIDE_RATIO)
        rig.serve(2, decision=r.REFUSED_BY_CALLER)
        assert rig.flush()
        rig.set(TRACE_VLLM_ENABLED="false")
        assert rig.flush()
        in_dump = coverage_in(rig.recorded())
    in_file = coverage_in(file.read_bytes().splitlines())
    for notes, unsampled, ratios in ((in_file, 9, {0, 1}), (in_dump, 2, {1})):
        assert sum(int(note.get("unsampled_requests", 0)) for note in notes) == unsampled
        assert {note["ratio"] for note in notes} == ratios
        assert any(note.get("paused") for note in notes)
