"""Files that a released version wrote must open in every later one. Add fixtures, never edit them.

`format-1-demo` is the demo's trace file, from vLLM 0.35.0 on the simulated device. `-client` is
what the demo's HTTP client saw. `-collector` is the same spans after an OpenTelemetry Collector cut
them into batches of seven and wrote them as JSON, one body of its otlphttp exporter to a line.

`format-2-prefill-node` and `-decode-node` are two servers of vLLM 0.35.0 on the simulated device,
with verdicts, tenants and timelines. One request goes to both, through the simulated KV connector
with a load of 0.3 s. The decode node then meets a long prompt, slot holders, a freeze of 14 s and a
crash. `format-2-nodes-client` is what their client saw.

`format-2-demo` and its `-client` are the demo of 0.2.0. `format-2-dump` and `-freeze-dump` are what
`vllm-tracing dump` and a freeze saved of such a server.
"""

import gzip
import json

import pytest

from tests.tools.tracefile import FIXTURES, RECORDINGS
from vllm_tracing.analysis.reader import read_traces


@pytest.fixture(params=["format-1-demo", "format-1-demo-collector", "format-2-demo"])
def recorded(request):
    return FIXTURES / f"{request.param}.jsonl.gz"


def test_it_agrees_with_what_the_client_saw(tool, recorded):
    with gzip.open(FIXTURES / f"{recorded.name[:8]}-demo-client.jsonl.gz") as file:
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
        ("stalled-stream", "Culprit: cmpl-long-prompt"),
        ("long-prompt", "It is the culprit for 1 request."),
        ("queued", "because every sequence slot was taken. Setting: --max-num-seqs"),
        ("preempted", "because the KV cache was full. It was preempted 1 time."),
        ("four-choices", "48 tokens in 4 sequences"),
    ],
)
def test_a_request_of_format_1_gets_the_nearest_verdict(tool, name, words):
    assert words in tool("explain", FIXTURES / "format-1-demo.jsonl.gz", "--request", name).prose


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name)
def test_every_recording_opens_whole(path):
    text, traces = gzip.decompress(path.read_bytes()).decode(), read_traces([str(path)])
    assert (traces.spans, traces.other_spans) == (text.count('"endTimeUnixNano"'), 0)
    assert (len(traces.requests), traces.warnings) == (text.count('"llm_request"'), [])
    for request in traces.requests:
        assert sum(request.verdict.ledger.values()) == pytest.approx(request.seconds, abs=1e-6)
        assert request.is_derived == path.name.startswith("format-1") and not request.others
        assert not request.culprit_id or request.culprit.span_id == request.blame.span_id


def test_each_waterfall_equals_the_exported_times(recorded):
    for request in read_traces([str(recorded)]).requests:
        timeline = request.timeline()
        drawn = {part: sum(p.seconds for p in timeline if p.name == part) for part in request.times}
        assert drawn == pytest.approx(request.times, abs=1e-6)
        assert sum(drawn.values()) == pytest.approx(request.seconds)


@pytest.mark.parametrize("words", [[], ["--perfetto"]])
def test_it_becomes_a_report(tool, recorded, tmp_path, words):
    assert tool("report", recorded, *words, "-o", tmp_path / "out").code == 0
    assert "It is the culprit for" in (tmp_path / "out").read_text()


NODES = [FIXTURES / f"format-2-{node}-node.jsonl.gz" for node in ("prefill", "decode")]


def calls_to_the_nodes():
    with gzip.open(FIXTURES / "format-2-nodes-client.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def test_two_nodes_agree_with_what_their_client_saw(tool):
    calls, summary = calls_to_the_nodes(), tool("explain", *NODES, "--json").json
    assert (summary["requests"], summary["warnings"]) == (len(calls) - 1, [])  # Two are one.
    assert summary["spans"]["other"] == 0
    assert {s["name"]: s["settings"]["max_num_seqs"] for s in summary["servers"]} == {
        "prefill-node": 8,
        "decode-node": 4,
    }
    for call in calls:
        words = ["-r", call["name"], "--where", f"server={call['node']}", "--json"]
        found = tool("explain", *NODES, *words).json
        assert found["http_status"] == call["status"]
        assert sum(found["verdict"]["ledger"].values()) == pytest.approx(found["duration"])
        if call["usage"]:
            assert [found["input_tokens"], found["output_tokens"]] == call["usage"]
    # Every output but a request's first ends a gap. The client got no count for one stream.
    gaps = sum(call["usage"][1] - 1 for call in calls if call["usage"])
    assert summary["latency"]["token_gap"]["samples"] == pytest.approx(gaps, abs=20)


def test_the_hand_over_agrees_with_the_clients_clock(tool):
    first, second = (call for call in calls_to_the_nodes() if call["name"] == "split")
    handover = tool("explain", *NODES, "-r", "split", "--json").json["handover"]
    times = [handover[name] for name in ("between", "duration", "kv_load")]
    expected = [second["start"] - first["end"], second["end"] - first["start"], 0.3]
    assert times == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["-r", "stalled"], "Culprit: cmpl-long-prompt (tenant research"),
        (["-r", "queued"], "Culprit: tenant batch"),
        (["-r", "refused"], "Setting: --max-model-len"),
        (["-r", "poison"], "in which the engine crashed, and had just joined."),
        (["-r", "bystander"], "and had been in steps before it too."),
        ([], "14:55:24 on decode-node freeze The engine stood still for 14.0 s"),
        ([], "14:55:38 on decode-node crash The engine died of an exception (RuntimeError)."),
    ],
)
def test_what_was_staged_on_the_decode_node_is_explained(tool, words, expected):
    assert expected in tool("explain", *NODES, *words).prose


def test_a_culprit_in_a_file_without_verdicts_is_not_called_routine(tool):
    prose = tool("explain", FIXTURES / "format-1-demo.jsonl.gz").prose
    assert "Culprit Victims Its share Through cmpl-long-prompt" in prose
