"""Files that a released version wrote must open in every later one. Add fixtures, never edit them.

`0.1.0-demo` is the demo's trace file, from vLLM 0.35.0 on the simulated device. `-client` is what
the demo's HTTP client saw. `-collector` is the same spans after an OpenTelemetry Collector cut them
into batches of seven and wrote them as JSON, one body of its otlphttp exporter to a line.
"""

import gzip
import json

import pytest

from tests.tools.tracefile import FIXTURES
from vllm_tracing.reading.reader import read_traces


@pytest.fixture(params=["0.1.0-demo", "0.1.0-demo-collector"])
def recorded(request):
    return FIXTURES / f"{request.param}.jsonl.gz"


def test_it_agrees_with_what_the_client_saw(tool, recorded):
    with gzip.open(FIXTURES / "0.1.0-demo-client.jsonl.gz") as file:
        calls = [json.loads(line) for line in file]
    summary = tool("explain", recorded, "--json").json
    assert (summary["requests"], summary["simulated"]) == (len(calls), True)
    assert (summary["warnings"], summary["spans"]["other"]) == ([], 0)
    for call in calls:
        found = tool("explain", recorded, "--request", call["name"], "--json").json
        assert found["http_status"] == call["status"]
        assert (found["outcome"] == "client_disconnect") == call["hung_up"]
        if usage := call["usage"]:
            assert found["input_tokens"] == usage["prompt_tokens"]
            # A client that hangs up misses what was on its way.
            unseen = found["output_tokens"] - usage["completion_tokens"]
            assert unseen >= 0 if call["hung_up"] else unseen == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stalled-stream", "above all that of cmpl-long-prompt (6,000 tokens)"),
        ("long-prompt", "Its prefill stalled 1 other request."),
        ("queued", "because every sequence slot was taken. Setting: --max-num-seqs"),
        ("preempted", "It was preempted once with the KV cache full"),
        ("four-choices", "48 tokens in 4 sequences"),
    ],
)
def test_the_staged_incidents_are_explained(tool, recorded, name, words):
    assert words in tool("explain", recorded, "--request", name).prose


def test_each_waterfall_equals_the_exported_times(recorded):
    for request in read_traces([str(recorded)]).requests:
        timeline = request.timeline()
        drawn = {part: sum(p.seconds for p in timeline if p.name == part) for part in request.times}
        assert drawn == pytest.approx(request.times, abs=1e-6)
        assert sum(drawn.values()) == pytest.approx(request.seconds)


@pytest.mark.parametrize("words", [[], ["--perfetto"]])
def test_it_becomes_a_report(tool, recorded, tmp_path, words):
    assert tool("report", recorded, *words, "-o", tmp_path / "out").code == 0
    assert "Its prefill stalled 1 other request." in (tmp_path / "out").read_text()
