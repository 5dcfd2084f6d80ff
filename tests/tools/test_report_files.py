"""What `report` writes, and where it refuses to. tests/browser/ opens the page."""

import json
import os
import stat
from collections import defaultdict
from pathlib import Path

import pytest

from tests.tools import processes, tracefile
from tests.tools.pages import readable
from vllm_tracing import timeline
from vllm_tracing.analysis.errors import Refused
from vllm_tracing.cli.output import REPORT, write
from vllm_tracing.schema import names
from vllm_tracing.schema.steps import EngineSecond


@pytest.mark.parametrize(
    ("words", "name"), [([], "report.html"), (["--perfetto"], "report.perfetto.json")]
)
def test_output_is_private_even_over_a_public_file(tool, incident_file, monkeypatch, words, name):
    monkeypatch.chdir(Path(incident_file).parent)
    assert tool("report", incident_file, *words).code == 0
    os.chmod(name, 0o644)
    result = tool("report", incident_file, *words)
    assert result.code == 0 and f"Wrote 7 requests to {name}" in result.err
    assert stat.S_IMODE(os.stat(name).st_mode) == 0o600
    assert "big-prompt" in readable(Path(name).read_text())
    assert sorted(os.listdir()) == [name, "traces.jsonl"]


@pytest.mark.parametrize("alias", [None, os.symlink, os.link])
def test_the_input_is_never_overwritten(tool, incident_file, tmp_path, alias):
    before, output = Path(incident_file).read_bytes(), incident_file
    if alias:
        alias(incident_file, output := tmp_path / "alias.html")
    result = tool("report", incident_file, "-o", output)
    assert result.code == 1 and "not an earlier report" in result.err
    assert Path(incident_file).read_bytes() == before


def test_nor_is_another_trace_file(tool, incident_file, tmp_path):
    """As when the shell expands `report -o traces.jsonl*`."""
    rotated = tracefile.write(tmp_path / "traces.jsonl.1", [tracefile.journey("old")])
    result = tool("report", "-o", incident_file, rotated)
    assert result.code == 1 and "not an earlier report" in result.err
    assert tool("explain", incident_file, "--json").json["requests"] == 7


@pytest.mark.parametrize("command", ["report", "workload"])
@pytest.mark.parametrize("name", ["index.html", "index.html.gz"])
def test_nor_is_a_file_of_the_users(tool, incident_file, tmp_path, command, name):
    (mine := tmp_path / name).write_text(text := "<!doctype html>\n<title>Mine</title>")
    result = tool(command, incident_file, "-o", mine)
    assert result.code == 1 and f"not an earlier {command}" in result.err
    assert mine.read_text() == text


@pytest.mark.parametrize(
    ("output", "message"), [("", "it is a directory"), ("no/r.html", "directory does not exist")]
)
def test_a_bad_destination_is_named(tool, incident_file, tmp_path, output, message):
    result = tool("report", incident_file, "-o", tmp_path / output)
    assert result.code == 1 and message in result.err


def test_a_failure_leaves_the_earlier_report(tmp_path):
    def chunks():
        yield b"half"
        raise OSError("No space left on device")

    (report := tmp_path / "report.html").write_text(
        earlier := "<!doctype html><title>vLLM requests"
    )
    with pytest.raises(Refused, match="No space"):
        write(str(report), REPORT, chunks())
    assert (report.read_text(), os.listdir(tmp_path)) == (earlier, ["report.html"])


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(str(pipe), REPORT, [b"page"])
        assert reader.read() == b"page" and pipe.is_fifo()


def test_the_page_holds_no_path_and_no_captured_content(tmp_path):
    request = tracefile.journey("r", values={"gen_ai.input.messages": "SECRET"})
    (path := tmp_path / "t.jsonl").write_text(tracefile.text_of([request]) + "{")
    page = readable(processes.run("report", path, "-o", "-").stdout.decode())
    assert "t.jsonl: the last line" in page and page.rstrip().endswith("</html>")
    assert str(tmp_path) not in page and "SECRET" not in page


def test_a_period_and_a_condition_narrow_the_report(tool, tmp_path):
    path = tracefile.write(tmp_path / "t.jsonl", tracefile.two_tenants())
    words = ["--until", str(tracefile.EPOCH_NS // 10**9 + 10), "--where", "tenant=batch"]
    assert "Wrote 10 requests" in tool("report", path, *words, "-o", tmp_path / "r.html").err
    refused = tool("report", path, "--where", "tenant=nobody", "-o", tmp_path / "r.html")
    assert refused.code == 1 and "No request has tenant=nobody" in refused.err


def test_perfetto_has_a_track_for_each_request_and_a_flow_to_the_victim(tool, tmp_path, incidents):
    choices = incidents["calm"]
    choices.spans += tracefile.core_spans(choices.spans[0], "calm-1", 3.005, [("decode", 9)])
    simulated = {"vllm.device.simulated": "true"}
    path = tracefile.write(tmp_path / "t.jsonl", incidents.values(), simulated)
    assert "simulated" in tool("report", path, "--perfetto", "-o", tmp_path / "p.json").err
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    assert "simulated" in events[0]["args"]["name"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert sorted(tracks.values()) == sorted([*incidents, "calm core 1", "calm core 2"])
    slices = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            slices[tracks[event["tid"]]].append((event["name"], event["ts"], event["dur"]))
    assert slices["big-prompt"] == [
        ("llm_request", 500_000, 1_300_000),
        ("preprocess", 500_000, 5_000),
        ("queue", 505_000, 10_000),
        ("prefill", 515_000, 1_200_000),
        ("decode", 1_715_000, 80_000),
        ("respond", 1_795_000, 5_000),
    ]
    # Perfetto drops a slice that overlaps its parent's end.
    for (_, start, length), *children in slices.values():
        assert all(start <= ts and ts + dur <= start + length for _, ts, dur in children)
    source, target = (event for event in events if event["ph"] in "sf")
    assert (tracks[source["tid"]], tracks[target["tid"]]) == ("big-prompt", "victim")
    assert source["id"] == target["id"] and 515_000 < source["ts"] < target["ts"] < 1_715_000


def test_perfetto_has_the_engines_counters_and_its_freeze(tool, tmp_path):
    def seconds(start, *each):
        values = timeline.encode(each)
        return tracefile.engine_span(names.TIMELINE_SPAN, start, start + len(each), values)

    spans = [
        seconds(0, EngineSecond(running=8, waiting=3, kv_usage=0.25), EngineSecond(running=9)),
        seconds(60, EngineSecond(running=1, slow_step_times={"slow_step_gc": 0.4})),
        tracefile.engine_span(names.FREEZE_SPAN, 20, 35, {"vllm.freeze.state": "recovered"}),
        tracefile.journey("r", 0.5),
    ]
    path = tracefile.write(tmp_path / "t.jsonl", spans)
    events = tool("report", path, "--perfetto", "-o", "-").json["traceEvents"]
    counters = defaultdict(dict)
    for event in events:
        if event["ph"] == "C":
            counters[event["name"]][event["ts"] / 1e6] = event["args"]["value"]
    assert counters["running requests"] == {0: 8, 1: 9, 2: 0, 60: 1, 61: 0}
    assert (counters["waiting requests"][0], counters["KV cache use (%)"][0]) == (3, 25)
    assert counters["slow steps (ms/s)"][60] == 400
    slices = {event["name"]: event for event in events if event["ph"] == "X"}
    freeze = slices["vllm.engine.freeze"]
    assert (freeze["ts"], freeze["dur"], slices["llm_request"]["ts"]) == (20e6, 15e6, 0.5e6)
    assert {event["pid"] for event in events if event["ph"] == "C"} == {freeze["pid"]}


def test_the_page_carries_its_chart_librarys_licence(tool, incident_file):
    page = tool("report", incident_file, "-o", "-").out
    assert "Leon Sorokin" in page and "Permission is hereby granted" in page
