"""The commands on real terminals and pipes."""

import gzip
import io
import os
import re
import shlex
import subprocess
import time

import pytest

from tests.tools import processes, tracefile
from tests.tools.tracefile import HOSTILE_IDS, journey
from vllm_tracing.analysis.wording import duration, escape
from vllm_tracing.cli.terminal import Progress, Terminal, width_of


@pytest.mark.parametrize(
    ("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_colour_on_a_terminal(incident_file, env, coloured):
    with processes.OnTerminal("explain", incident_file, env=env) as session:
        code, screen = session.finish()
    assert code == 0 and "Slowest requests" in screen
    assert bool(re.search("\x1b\\[[0-9;]+m", screen)) == coloured


def test_a_pipe_gets_colour_only_when_forced(incident_file):
    assert b"\x1b" not in processes.run("explain", incident_file).stdout
    assert b"\x1b[1m" in processes.run("explain", incident_file, env={"FORCE_COLOR": "1"}).stdout


@pytest.mark.parametrize("hostile", HOSTILE_IDS, ids=range(len(HOSTILE_IDS)))
def test_client_text_stays_text(tool, tmp_path, hostile):
    fields = dict.fromkeys(("gen_ai.request.model", "http.route", "error.type"), hostile)
    culprit = journey(hostile, values=fields, outcome="engine_error")
    phases = [("queue", 1, hostile), ("decode", 1)]
    victim = journey(hostile, 0, phases, outcome=hostile, culprit=culprit, stall=0.2)
    path = tracefile.write(tmp_path / "t.jsonl", [culprit, victim])
    for words in ([], ["-r", culprit.span_id], ["-r", victim.span_id], [f"-r={hostile}"]):
        for form in ([], ["--json"]):
            result = tool("explain", path, *words, *form)
            assert (result.out + result.err).replace("\n", "").isprintable()
            assert "\nforged" not in result.out + result.err
    assert tool("explain", path, "-r", culprit.span_id, "--json").json["id"] == hostile


def test_escapes_show_what_was_there():
    assert escape("a\x1b[2J\n\u202e\x9b\ud800 é宽😀") == r"a\x1b[2J\n\u202e\x9b\ud800 é宽😀"


def test_wide_characters_keep_columns_straight():
    terminal = Terminal()
    assert terminal.table((), [["宽字", "1"], ["abc", "22"]], "<>") == ["  宽字   1", "  abc   22"]
    cut = terminal.text("宽" * 50 + "end", 21)
    assert width_of(cut) <= 21 and cut.endswith("end")


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp1252"])
def test_a_terminal_without_utf8(tmp_path, encoding):
    path = tracefile.write(tmp_path / "t.jsonl", [journey("宽-1")])
    for words in ([], ["--request=-1"]):
        result = processes.run("explain", path, *words, env={"PYTHONIOENCODING": encoding})
        text = result.stdout.decode("ascii")
        assert result.returncode == 0 and "####" in text
        assert set(re.findall(r"\\u....", text)) == {r"\u5bbd"}


def test_eighty_columns_are_enough(tool, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    journeys = list(tracefile.traffic(120))
    path = tracefile.write(tmp_path / "t.jsonl", journeys)
    for words in ([], *(["-r", journeys[index].id] for index in (0, 1, 50))):
        assert max(map(len, tool("explain", path, *words).out.splitlines())) <= 80


@pytest.mark.parametrize("words", [["explain"], ["report", "-o", "-"]])
def test_a_closed_pipe_ends_it_quietly(incident_file, words):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*processes.COMMAND, *words, incident_file]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_standard_input(incidents):
    data = gzip.compress(tracefile.text_of(incidents.values()).encode())
    assert processes.run("explain", "-", input=data).stdout.startswith(b"7 requests")


def test_a_long_read_shows_progress_and_wipes_it():
    chunk = tracefile.text_of(tracefile.traffic(100)).encode()
    with processes.OnTerminal("explain", "-", stdin=subprocess.PIPE) as session:
        with session.process.stdin as pipe:
            for _ in range(200):
                pipe.write(chunk)
                if session.read(0.1):
                    break
        code, screen = session.finish()
    assert code == 0
    progress, _, result = screen.rpartition("\x1b[2K")
    assert re.search(r"Reading: [\d,]+ spans", progress) and "100 requests" in result


def test_progress_tells_a_pipe_now_and_then_how_long_is_left(monkeypatch):
    second, log = 0, io.StringIO()
    monkeypatch.setattr(time, "monotonic", lambda: second)
    with Progress("Replaying:", stream=log) as progress:
        for second in range(60):
            progress.update(None if second < 20 else (second - 20) / 40, "[red]\a")
    assert log.getvalue().splitlines() == [
        r"Replaying: [red]\x07 (15 s so far)",
        r"Replaying: [red]\x07 (25%, about 30 s left)",
        r"Replaying: [red]\x07 (62%, about 15 s left)",
    ]


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_nothing_is_read_as_markup():
    text, terminal = r"[bold]a[/] :smile: [/x] \[ {0} 'b' 12 http://c", Terminal(Screen())
    for lines in (terminal.wrap(text), terminal.flow([text]), terminal.table((), [[text]], "<")):
        assert lines == [f"  {text}"]
    assert terminal.table([text], [["a"]], "<")[0] == f"  {terminal.paint(text, 'dim')}"
    with terminal.screen() as show:
        show([text])
    assert text in terminal.stream.getvalue()
    with Progress(text[:30], delay=0, stream=(bar := Screen())) as progress:
        progress.update(0.5)
    assert text[:30] in bar.getvalue()


def test_a_narrow_terminal_cuts_no_word(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("NO_COLOR", "1")
    path, terminal = "/a-long/path" * 8, Terminal(Screen())
    assert terminal.wrap(f"see {path} there") == ["  see", f"  {path}", "  there"]
    assert terminal.wrap("the longest stage took 35.2 ms") == [
        "  the longest stage took",
        "  35.2 ms",
    ]
    assert terminal.table((), [["see", path]], "<<") == [f"  see  {path}"]
    assert terminal.fields([["file", path, "3 sent", "0 queued"], ["note", "word " * 6]]) == [
        f"  file  {path}",
        "        3 sent · 0 queued",
        "  note  word word word word",
        "        word word",
    ]


def test_help_and_json_import_no_rich(incident_file):
    for words in (["--help"], ["status", "--help"], ["explain", "--json", incident_file]):
        result = processes.run(*words, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = set(re.findall(r"\| +(\w+)", result.stderr.decode()))
        assert result.returncode == 0 and "vllm_tracing" in imported and "rich" not in imported


def test_the_readers_import_nothing_of_the_server(incident_file, tmp_path):
    for words in (["explain"], ["report", "-o", tmp_path / "r.html"]):
        result = processes.run(*words, incident_file, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = set(re.findall(r"\| +(\w+)", result.stderr.decode()))
        assert result.returncode == 0 and "vllm_tracing" in imported
        assert not imported & {"vllm", "opentelemetry", "wrapt", "grpc"}


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.00042, "0.42 ms"),
        (0.0042, "4.2 ms"),
        (0.9996, "1.00 s"),
        (42.42, "42.4 s"),
        (179.7, "3 min 0 s"),
        (7260, "2 h 1 min"),
        (None, "-"),
    ],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize(("redirect", "code"), [(">/dev/full", 1), (">&-", 0)])
def test_an_unwritable_output_gives_no_traceback(incident_file, redirect, code):
    command = shlex.join([*processes.COMMAND, "explain", str(incident_file)])
    done = subprocess.run(f"{command} {redirect}", shell=True, capture_output=True, text=True)
    assert done.returncode == code and len(done.stderr.splitlines()) == code
    assert ("No space left" in done.stderr) == bool(code)
