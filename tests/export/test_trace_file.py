import contextlib
import fcntl
import gzip
import os
import subprocess
import sys

import pytest

from tests.export.samples import eventually, numbers, sink, trace, warnings
from tests.support import waiting
from tests.support.receiver import parse_json, spans_in_file, spans_of

ONLY_THE_FILE = {"OTEL_TRACES_EXPORTER": "none"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traces.jsonl"


def child(script, path, *arguments, **variables):
    head = """
import resource, sys
from tests.export.samples import eventually, trace
from vllm_tracing.daemon.export.otlp.exporter import Exporter
exporter = Exporter()
"""
    variables |= {"TRACE_VLLM_FILE": str(path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", head + script, *arguments]
    return subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True)


def test_a_private_file_with_a_line_for_each_trace(start, receiver, tmp_path):
    path = tmp_path / "new" / "folder" / "traces.jsonl"
    exporter = start(TRACE_VLLM_FILE=path)
    for number in range(3):
        exporter.export(trace(number), important=False)
    assert exporter.flush(10)
    assert len(receiver.spans) == 15 and spans_in_file(path) == receiver.spans
    assert path.read_text().count("\n") == 3
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_earlier_torn_line_does_not_swallow_the_next(start, path):
    path.write_text('{"resourceSp')
    path.chmod(0o644)
    exporter = start(TRACE_VLLM_FILE=path, **ONLY_THE_FILE)
    exporter.export(trace(1), important=False)
    assert exporter.flush(10)
    torn, line = path.read_text().splitlines()
    assert (torn, numbers(spans_of(parse_json(line)))) == ('{"resourceSp', [1] * 5)
    assert path.stat().st_mode & 0o777 == 0o600


def when_compressed(path):
    """Each file's spans, the oldest file first."""

    def read():
        with contextlib.suppress(FileNotFoundError):
            rotated = sorted(set(path.parent.iterdir()) - {path})
            if all(file.name.startswith(path.name) and file.suffix == ".gz" for file in rotated):
                return {file: numbers_in(file) for file in (*rotated, path)}

    return waiting.eventually(read, "compression")


def numbers_in(file):
    data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    assert len(data) <= 2 << 20
    return numbers([span for line in data.splitlines() for span in spans_of(parse_json(line))])


def test_rotation_compresses_and_keeps_the_newest_within_its_budget(start, receiver, path):
    exporter = start(TRACE_VLLM_FILE=path, TRACE_VLLM_FILE_MAX_SIZE="10KB")
    exporter.export(trace(5000, spans=1), important=False, file_only=True, repeat_as="settings")
    for number in range(1500):
        exporter.export(trace(number, spans=1), important=False, file_only=True)
        assert number % 100 or exporter.flush(10)
    assert exporter.flush(10) and receiver.calls == []

    def is_settled():
        files = when_compressed(path)
        deleted = sink(exporter, "file")["traces_deleted_by_rotation"]
        gone = 1500 - sum(len(own) - 1 for own in files.values())
        with contextlib.suppress(FileNotFoundError):
            fits = sum(file.stat().st_size for file in files if file != path) <= 3 * 10240
            return fits and 0 < gone <= deleted and files

    files = waiting.eventually(is_settled, "the oldest to go")
    assert all(file.stat().st_mode & 0o777 == 0o600 for file in files)
    assert {(own[0], own.count(5000)) for own in files.values()} == {(5000, 1)}
    kept = [number for own in files.values() for number in own[1:]]
    assert len(kept) > 300 and kept == list(range(1500 - len(kept), 1500))


def test_the_next_rotation_completes_one_that_an_exit_cut_short(start, path):
    exporter = start(TRACE_VLLM_FILE=path, TRACE_VLLM_FILE_MAX_SIZE="4KB", **ONLY_THE_FILE)
    for number in range(3):
        exporter.export(trace(number, spans=1, padding=2500), important=False)
        assert exporter.flush(10)
        if number == 0:
            left = path.rename(f"{path}.20200101T000000.000000Z")
            left.with_name(f".{left.name}.gz").write_bytes(b"half")
    assert list(when_compressed(path).values()) == [[0], [1], [2]]


def test_a_deleted_file_is_made_again(start, path):
    exporter = start(TRACE_VLLM_FILE=path, **ONLY_THE_FILE)
    for number in range(2):
        exporter.export(trace(number, spans=1), important=False)
        assert exporter.flush(10)
        assert numbers(spans_in_file(path)) == [number]
        path.unlink()


def test_two_servers_share_a_file_through_its_rotations(path):
    script = """
for number in range(int(sys.argv[1]), 600, 2):
    exporter.export(trace(number, spans=1, padding=9000), important=False)
    exporter.flush(30)
exporter.shutdown(30)
"""
    for process in [child(script, path, first, TRACE_VLLM_FILE_MAX_SIZE="2MB") for first in "01"]:
        process.communicate(timeout=90)
        assert process.returncode == 0
    files = list(path.parent.glob(f"{path.name}*"))
    assert len(files) == 3
    assert sorted(number for file in files for number in numbers_in(file)) == list(range(600))


def test_a_write_cut_short_is_taken_back_and_made_again(path):
    script = """
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, most))
for number in range(4):
    exporter.export(trace(number), important=False)
assert not exporter.flush(10)
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
eventually(lambda: exporter.flush(10))
"""
    process = child(script, path)
    _, log = process.communicate(timeout=60)
    assert process.returncode == 0 and log.count("WARNING") == 1 and "too large" in log
    assert numbers(spans_in_file(path)) == sorted([0, 1, 2, 3] * 5)


def test_a_full_disk_gives_one_warning_while_otlp_goes_on(start, receiver, logged):
    exporter = start(TRACE_VLLM_FILE="/dev/full", TRACE_VLLM_QUEUE_SIZE="4KB")
    for number in range(10):
        exporter.export(trace(number), important=False)
        assert not exporter.flush(10)
    exporter.shutdown(10)
    assert len(receiver.spans) == 50 and sink(exporter, "file")["dropped"] == 50
    [warning] = warnings(logged)
    assert "/dev/full: No space left on device" in warning
    assert "50 spans dropped" in logged[-1]


def test_an_unwritable_file_recovers_with_nothing_lost(start, tmp_path, logged):
    (tmp_path / "folder").write_text("a file is in the way")
    path = tmp_path / "folder" / "traces.jsonl"
    exporter = start(TRACE_VLLM_FILE=path, **ONLY_THE_FILE)
    exporter.export(trace(0), important=False)
    assert not exporter.flush(10) and not exporter.flush(10)
    (tmp_path / "folder").unlink()
    eventually(lambda: exporter.flush(10))
    assert len(spans_in_file(path)) == 5
    [warning] = warnings(logged)
    assert "Not a directory" in warning


def test_a_file_that_stays_locked(start, path, logged):
    exporter = start(TRACE_VLLM_FILE=path, **ONLY_THE_FILE)
    with path.open("w") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        exporter.export(trace(0), important=False)
        assert not exporter.flush(10)
    eventually(lambda: exporter.flush(10))
    assert len(spans_in_file(path)) == 5
    [warning] = warnings(logged)
    assert "locked" in warning


def test_a_blocked_pipe_holds_up_nothing_else(start, receiver, path, logged):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDWR), "rb") as pipe:
        exporter = start(TRACE_VLLM_FILE=path)
        exporter.export(trace(0, padding=100_000), important=False)
        receiver.wait_for(lambda spans: len(spans) == 5)
        eventually(lambda: sink(exporter, "file")["last_error"])
        assert len(spans_of(parse_json(pipe.readline()))) == 5
        assert exporter.flush(10)
    [warning] = warnings(logged)
    assert "blocked" in warning


def test_the_file_can_be_changed_while_running(start, tmp_path):
    first, second = tmp_path / "first", tmp_path / "new" / "second"
    exporter = start(OTEL_BSP_SCHEDULE_DELAY="1h", **ONLY_THE_FILE)
    exporter.export(trace(9, spans=1), important=False, repeat_as="settings")
    for number, file in enumerate([first, second, None]):
        exporter.set_file(file and str(file))
        exporter.export(trace(number, spans=1), important=False)
    assert exporter.flush(10) and exporter.health()["sinks"] == []
    assert [numbers(spans_in_file(file)) for file in (first, second)] == [[9, 0], [9, 1]]
    exporter.set_file(str(first))
    assert exporter.file == str(first)


@pytest.mark.parametrize("name", ["notes", "link", "pipe", "folder", "notes/inside"])
def test_a_change_of_file_never_touches_another_kind_of_file(start, path, tmp_path, name):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link").symlink_to("notes")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    exporter = start(TRACE_VLLM_FILE=path, **ONLY_THE_FILE)
    with pytest.raises(ValueError, match="not a trace file|cannot be written"):
        exporter.set_file(str(tmp_path / name))
    assert exporter.file == str(path) and (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("text", ["mine", '{\n  "model": 1\n}', "\n\nmine"])
def test_nor_does_the_file_from_the_start(start, path, logged, text):
    (mine := path).write_text(text)
    mine.chmod(0o644)
    exporter = start(TRACE_VLLM_FILE=path, TRACE_VLLM_FILE_MAX_SIZE="4KB", **ONLY_THE_FILE)
    for number in range(2):
        exporter.export(trace(number, spans=1, padding=2500), important=False)
    assert not exporter.flush(10)
    assert (mine.read_text(), mine.stat().st_mode & 0o777) == (text, 0o644)
    [warning] = warnings(logged)
    assert f"{mine} exists and is not a trace file" in warning
    mine.unlink()
    eventually(lambda: exporter.flush(10))
    assert list(when_compressed(path).values()) == [[0], [1]]
