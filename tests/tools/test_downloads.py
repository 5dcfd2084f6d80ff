"""Traces as Grafana and Jaeger save them, and files that are no traces at all."""

import gzip
import json
import random
import resource
import subprocess

import pytest

from tests.tools import processes, tracefile

RECORDED = gzip.decompress((tracefile.FIXTURES / "format-1-demo.jsonl.gz").read_bytes())
BATCHES = [batch for row in RECORDED.splitlines() for batch in json.loads(row)["resourceSpans"]]
SPANS = [span for batch in BATCHES for span in batch["scopeSpans"][0]["spans"]]


def from_grafana():
    """Times are doubles, events have no names, roots a parent of zeros, and it is indented."""
    spans = [
        span
        | {
            "kind": "SPAN_KIND_INTERNAL",
            "parentSpanId": span.get("parentSpanId", "0" * 16),
            "startTimeUnixNano": float(span["startTimeUnixNano"]),
            "endTimeUnixNano": float(span["endTimeUnixNano"]),
            "events": [event | {"name": ""} for event in span.get("events", ())],
        }
        for span in SPANS
    ]
    scope = {"spans": spans, "instrumentationLibrary": {"name": "vllm_tracing"}}
    batch = {"resource": BATCHES[0]["resource"], "instrumentationLibrarySpans": [scope]}
    return json.dumps({"batches": [batch]}, indent=2)


def tags(owner):
    kinds = {"intValue": ("int64", int), "doubleValue": ("float64", float)}
    kinds |= {"boolValue": ("bool", bool), "stringValue": ("string", str)}
    kinds["arrayValue"] = ("string", lambda v: json.dumps([x["stringValue"] for x in v["values"]]))
    return [
        {"key": pair["key"], "type": kinds[kind][0], "value": kinds[kind][1](value)}
        for pair in owner.get("attributes", ())
        for kind, value in pair["value"].items()
    ]


def jaeger_span(span):
    def reference(kind, trace_id, span_id):
        return {"refType": kind, "traceID": trace_id.lstrip("0"), "spanID": span_id.lstrip("0")}

    references = [
        reference("FOLLOWS_FROM", link["traceId"], link["spanId"]) for link in span.get("links", ())
    ]
    if "parentSpanId" in span:
        references.insert(0, reference("CHILD_OF", span["traceId"], span["parentSpanId"]))
    start, end = (int(span[f"{edge}TimeUnixNano"]) for edge in ("start", "end"))
    return {
        "traceID": span["traceId"].lstrip("0"),
        "spanID": span["spanId"].lstrip("0"),
        "operationName": span["name"],
        "references": references,
        "startTime": start // 1000,
        "duration": (end - start) // 1000,
        "tags": tags(span),
        "logs": [
            {
                "timestamp": int(event["timeUnixNano"]) // 1000,
                "fields": [{"key": "event", "type": "string", "value": event["name"]}]
                + tags(event),
            }
            for event in span.get("events", ())
        ],
        "processID": "p1",
        "warnings": None,
    }


def from_jaeger(**style):
    traces = [
        {
            "traceID": trace_id.lstrip("0"),
            "spans": [jaeger_span(span) for span in SPANS if span["traceId"] == trace_id],
            "processes": {"p1": {"serviceName": "vllm", "tags": tags(BATCHES[0]["resource"])}},
            "warnings": None,
        }
        for trace_id in dict.fromkeys(span["traceId"] for span in SPANS)
    ]
    return json.dumps({"data": traces, "total": 0, "errors": None}, **style)


DOWNLOADS = {
    "Grafana": from_grafana,
    "Jaeger": from_jaeger,
    "Jaeger, through jq -S": lambda: from_jaeger(indent=2, sort_keys=True),
}


def leaves(node, path=()):
    if not isinstance(node, dict | list):
        return {path: node}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {at: leaf for key, child in items for at, leaf in leaves(child, (*path, key)).items()}


@pytest.mark.parametrize("program", DOWNLOADS)
@pytest.mark.parametrize("request_id", ["stalled-stream", "long-prompt", "preempted"])
def test_a_download_reads_as_the_file_that_it_came_from(tool, tmp_path, program, request_id):
    path = tmp_path / "traces"

    def read(content):
        path.write_bytes(content)
        found = leaves(tool("explain", path, "--request", request_id, "--json").json)
        return {at: v / 1e9 if "unix_nano" in str(at[-1]) else v for at, v in found.items()}

    assert read(DOWNLOADS[program]().encode()) == pytest.approx(read(RECORDED), abs=1e-5)


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        (b"", b"{},", "not a trace file"),
        (b'{"resourceSpans":[', b"{},", "line 1 is over"),
        (b"", b"\n", "holds no spans"),
        (b"", b'{"resourceSpans":[', "too much damage"),
    ],
)
def test_a_small_gzip_of_a_huge_nothing_is_refused_cheaply(tmp_path, start, filler, message):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    megabyte = gzip.compress(filler * (10**6 // len(filler)))
    (path := tmp_path / "bomb.gz").write_bytes(gzip.compress(start) + megabyte * 80)
    command = [*processes.COMMAND, "explain", path]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    # On a crowded host it can last long enough to tell its progress.
    said = [line for line in result.stderr.splitlines() if not line.startswith("Reading:")]
    assert (result.returncode, len(said)) == (1, 1)
    assert message in result.stderr


def test_one_huge_batch_is_refused_for_its_size(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (600 * 10**6,) * 2)

    spans = json.dumps(SPANS)[1:-1].encode() + b","
    start = gzip.compress(b'{"resourceSpans":[{"scopeSpans":[{"spans":[')
    middle = gzip.compress(spans) * (150 * 10**6 // len(spans))
    (path := tmp_path / "batch.gz").write_bytes(start + middle + gzip.compress(b"{}]}]}]}\n"))
    command = [*processes.COMMAND, "explain", path]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    assert result.returncode == 1 and "line 1 is over 96 MB" in result.stderr
    assert "holds no spans" not in result.stderr


def mutate(rng, data):
    data = bytearray(data)
    pieces = [b"\0", b"\xff\xfe", b'"', b"\\", b"\n", b"{", b"[" * 2000, b"-", b"9" * 30, b"e999"]
    for _ in range(rng.choice([1, 3, 30])):
        at, length = rng.randrange(len(data) + 1), rng.choice([0, 1, 8, 3000])
        elsewhere = rng.randrange(len(data) + 1)
        choices = [rng.choice(pieces), rng.randbytes(rng.randrange(4)), data[elsewhere:][:length]]
        data[at : at + rng.choice([0, 1, length])] = rng.choice(choices)
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.2 else data)


@pytest.mark.parametrize("seed", range(4))
def test_no_bytes_give_a_traceback(tool, tmp_path, seed):
    rng, path, codes = random.Random(seed), tmp_path / "input", set()
    samples = [RECORDED[:40_000], from_jaeger().encode()[:40_000], b'{"resourceSpans":[]}']
    samples += [gzip.decompress(each.read_bytes())[-60_000:] for each in tracefile.RECORDINGS]
    samples += [gzip.compress(samples[0]), samples[0].decode().encode("utf-16"), rng.randbytes(99)]
    for _ in range(40):
        path.write_bytes(mutate(rng, rng.choice(samples)))
        words = rng.choice(COMMANDS)
        result = tool(*(path if word == "FILE" else word for word in words))
        assert result.code == 0 or (result.code == 1 and "error: " in result.err)
        codes.add(result.code)
    assert codes == {0, 1}


COMMANDS = [
    ["explain", "FILE"],
    ["explain", "FILE", "--json"],
    ["explain", "FILE", "--by", "vllm.engine.index", "--where", "outcome!=abort"],
    ["explain", "FILE", "--since", "2026-12-25 05:03:35"],
    ["compare", "FILE", "FILE"],
    ["explain", "FILE", "--request", "plain-chat"],
    ["report", "FILE", "-o", "/dev/null"],
    ["report", "FILE", "--perfetto", "-o", "/dev/null"],
]
