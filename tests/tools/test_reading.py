"""Every form of the same spans reads the same, and damage costs only the damaged part."""

import base64
import codecs
import copy
import gzip
import json
import random
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from zstandard import compress as zstd

from tests.support.examples import any_of
from tests.support.receiver import parse_json
from tests.tools import tracefile
from tests.tools.pages import readable
from tests.tools.tracefile import journey, line, text_of
from vllm_tracing.analysis import scanner
from vllm_tracing.analysis.as_json import summary_json
from vllm_tracing.analysis.errors import UnreadableFile
from vllm_tracing.analysis.investigation import investigate
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.analysis.request_json import request_json
from vllm_tracing.analysis.selection import Selection
from vllm_tracing.cli.overview import overview
from vllm_tracing.cli.terminal import Terminal
from vllm_tracing.cli.waterfall import waterfall
from vllm_tracing.daemon.export.spans.values import span_of
from vllm_tracing.report.page import page
from vllm_tracing.report.perfetto import perfetto
from vllm_tracing.schema.attributes import as_written
from vllm_tracing.schema.causes import CAUSES
from vllm_tracing.schema.names import OUTCOMES
from vllm_tracing.schema.request import Request
from vllm_tracing.schema.verdict import Verdict

METRICS = '{"resourceMetrics":[{"scopeMetrics":[]}]}\n'
LOGS = '{"resourceLogs":[{"scopeLogs":[]}]}\n'


@pytest.fixture
def read(tmp_path):
    def read(*contents, **options):
        paths = [tmp_path / f"file-{index}" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_traces([str(path) for path in paths], **options)

    return read


def explanations(traces):
    return [request_json(request, traces) for request in traces.requests]


def proto(row):
    return parse_json(row).SerializeToString()


def framed(text, encode):
    return b"".join(len(each).to_bytes(4, "big") + each for each in map(encode, text.splitlines()))


def ids(traces):
    return [request.id for request in traces.requests]


def test_spans_become_requests(read, incidents):
    traces = read(text_of(incidents.values()))
    assert ids(traces) == list(incidents)
    victim, big, queued, evicted = traces.requests[:4]
    assert (victim.culprit, big.victims, victim.blame.seconds) == (big, [victim], 1.1)
    assert queued.main_core.phases[0].wait_reason == "max_num_seqs"
    assert [(phase.name, round(phase.seconds, 6)) for phase in evicted.timeline()] == [
        ("preprocess", 0.005),
        ("queue", 0.01),
        ("prefill", 0.08),
        ("decode", 0.2),
        ("preempted", 0.9),
        ("recompute", 0.1),
        ("decode", 0.2),
        ("respond", 0.005),
    ]
    assert (traces.warnings, traces.simulated) == ([], False)


def rewrite_fields(text, fields, change):
    def visit(node):
        return {key: change(value) if key in fields else value for key, value in node.items()}

    rows = (json.loads(row, object_hook=visit) for row in text.splitlines())
    return "\n".join(map(json.dumps, rows))


ID_FIELDS = ("traceId", "spanId", "parentSpanId")
FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip members": lambda text: b"".join(gzip.compress(r.encode()) for r in text.splitlines(True)),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "BOMs from cat": lambda text: text.replace("\n", "\n\ufeff"),
    "gzip, BOM, CRLF": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n\t\n"),
    "no last newline": str.rstrip,
    "metrics and logs": lambda text: METRICS + text.replace("\n", "\n" + LOGS + "{}\n"),
    "indented": lambda text: "\n".join(
        json.dumps(json.loads(row), indent=2) for row in text.splitlines()
    ),
    "an array": lambda text: json.dumps(list(map(json.loads, text.splitlines()))),
    "an indented, sorted array": lambda text: json.dumps(
        list(map(json.loads, text.splitlines())), indent="\t", sort_keys=True
    ),
    "joined with no newline": lambda text: text.replace("\n", ""),
    "CR": lambda text: text.replace("\n", "\r"),
    "behind a log's prefix": lambda text: "".join(
        f"vllm-1  | 2026-12-25T14:05:00.123Z {row}" for row in text.splitlines(True)
    ),
    "protobuf's own field names": lambda text: re.sub(
        r'"\w+":', lambda key: re.sub("[A-Z]", lambda m: "_" + m[0].lower(), key[0]), text
    ),
    "Tempo's first API": lambda text: FORMS["base64 ids"](text).replace("resourceSpans", "batches"),
    "Tempo's second API": lambda text: "\n".join(
        f'{{"trace":{row},"metrics":{{"inspectedBytes":"9"}}}}'
        for row in FORMS["base64 ids"](text).splitlines()
    ),
    "zstd": lambda text: zstd(text[:999].encode()) + zstd(text[999:].encode()),
    "the Collector's proto": lambda text: framed(text, proto),
    "the Collector's proto with zstd": lambda text: framed(text, lambda row: zstd(proto(row))),
    "the Collector's JSON with zstd": lambda text: framed(text, lambda row: zstd(row.encode())),
    "the Collector's proto in one zstd stream": lambda text: zstd(framed(text, proto)),
    "upper-case ids": lambda text: rewrite_fields(text, ID_FIELDS, str.upper),
    "base64 ids": lambda text: rewrite_fields(
        text, ID_FIELDS, lambda value: base64.b64encode(bytes.fromhex(value)).decode()
    ),
    "bare integers": lambda text: rewrite_fields(
        text, ("intValue", "startTimeUnixNano", "endTimeUnixNano"), int
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_the_same(read, incidents, form):
    text = text_of(incidents.values())
    assert explanations(read(FORMS[form](text))) == explanations(read(text))


@pytest.mark.parametrize("seed", range(10))
def test_order_retries_neighbours_and_rotation_change_nothing(read, incidents, seed):
    rng = random.Random(seed)
    ours = [span for each in incidents.values() for span in each.spans]
    trace_id = incidents["victim"].trace_id
    foreign = [tracefile.span(name, trace_id, None, 0, 9) for name in ("GET /", "llm_request")]
    spans = ours + rng.choices(ours, k=15) + foreign
    rng.shuffle(spans)
    lines = [line(spans[start : start + 4]) for start in range(0, len(spans), 4)]
    traces = read("".join(lines[:5]), "", gzip.compress("".join(lines[5:]).encode()))
    assert explanations(traces) == explanations(read(text_of(incidents.values())))
    assert (traces.spans, traces.table.size, traces.other_spans) == (len(spans), len(incidents), 2)


@pytest.mark.parametrize("kept", [1, 9, 300, -2])
def test_a_cut_off_last_line_is_one_warning(read, incidents, kept):
    traces = read(text_of(incidents.values()) + line(journey("late", 9).spans)[:kept])
    assert ids(traces) == list(incidents)
    [warning] = traces.warnings
    assert warning.endswith("the last line (8) is cut off and was skipped.")


@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_an_indented_document_cut_between_its_lines_is_called_cut_off(read, end):
    rows = FORMS["indented"](text_of([journey("whole"), journey("late", 1)])).splitlines()[:-40]
    traces = read("\n".join(rows) + end)
    assert ids(traces) == ["whole"]
    [warning] = traces.warnings
    assert warning.endswith(f"the last line ({len(rows):,}) is cut off and was skipped.")


def test_a_batch_written_after_a_torn_one_is_read(read):
    torn = line(journey("torn").spans)[:500]
    traces = read(torn + text_of([journey("next", 1)]) + "oops\n" + text_of([journey("last", 2)]))
    assert ids(traces) == ["next", "last"]
    assert traces.warnings[0].endswith("2 lines of damage or other text, the first at line 1.")


@pytest.mark.parametrize("joint", ["", "\n"])
def test_wherever_a_line_is_torn_the_next_batch_is_read(read, joint):
    torn, after = text_of([journey("torn")]), text_of([journey("next", 1)])
    for length in range(20, len(torn) - 2, 23):
        traces = read(torn[:length] + joint + after)
        assert ids(traces) == ["next"] and len(traces.warnings) == 1, length


def test_traces_are_found_after_any_length_of_log(read, incidents):
    traces = read("INFO 12-25 14:05:00 Loading {weights}\n" * 5000 + text_of(incidents.values()))
    assert ids(traces) == list(incidents)
    assert traces.warnings[0].endswith("5,000 lines of damage or other text, the first at line 1.")


@pytest.mark.parametrize("cut", range(1, 60, 7))
def test_a_first_line_without_its_start_is_a_warning(read, cut):
    traces = read(text_of([journey("headless"), journey("whole")])[cut:])
    assert ids(traces) == ["whole"]
    assert traces.warnings[0].endswith("1 line of damage or other text, the first at line 1.")


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_may_be_longer_than_a_line_may(read, monkeypatch, indent):
    monkeypatch.setattr(scanner, "MAX_LINE", 50_000)
    rows = text_of(tracefile.traffic(1000 if indent is None else 50)).splitlines()
    traces = read(json.dumps(list(map(json.loads, rows)), indent=indent))
    assert (len(traces.requests), traces.warnings) == (len(rows), [])


def test_cut_off_gzip_gives_what_came_before(read):
    journeys = list(tracefile.traffic(200))
    whole = gzip.compress(text_of(journeys).encode())
    traces = read(whole[: len(whole) // 2])
    assert 80 < len(traces.requests) < 120
    assert ids(traces) == [each.id for each in journeys[: len(traces.requests)]]
    assert "the compressed data is cut off" in traces.warnings[0]


def test_half_of_a_surrogate_pair_from_a_back_end_costs_only_itself(read):
    assert ids(read(text_of([journey("a-HALF")]).replace("HALF", "\\ud800"))) == ["a-?"]


def test_a_line_too_long_to_hold_is_skipped(read, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_LINE", 20_000)
    long = journey("long", values={"gen_ai.input.messages": "x" * 50_000})
    traces = read(text_of([journey("before"), long, journey("after", 1)]))
    assert ids(traces) == ["before", "after"]
    assert "line 2 is over" in traces.warnings[0]


def test_a_long_log_after_a_batch_does_not_make_it_too_long(read, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_LINE", 20_000)
    traces = read("vllm-1 | " + text_of([journey("first")]) + "INFO Avg throughput: 0\n" * 2000)
    assert ids(traces) == ["first"]
    assert [warning.split(": ")[1][:19] for warning in traces.warnings] == ["skipped 2,000 lines"]


NAMESAKES = [tracefile.span(name, "a" * 32, None, 0, 1) for name in ("llm_request", "llm_core")]
NAMESAKES[1]["events"] = journey("r").spans[1]["events"]
BUILT_IN = tracefile.span("llm_request", "a" * 32, None, 0, 1, {"gen_ai.latency.e2e": 1.0})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no spans"),
        (codecs.BOM_UTF8 + b"\r\n", "holds no spans"),
        ("INFO 12-25 Starting vLLM\n" * 2000, "is not a trace file"),
        ("[1, 2]\n", "is not a trace file"),
        ("[" * 200_000, "is not a trace file"),
        ('{"prompt": "hello"}\n', "is JSON, but not a trace file"),
        (METRICS, "holds OTLP metrics, not traces"),
        (LOGS, "holds OTLP logs, not traces"),
        ('{"data": [{"traceID": "a"}]}', "Jaeger"),
        ('{"traceEvents":[\n{}]}', "is a Perfetto trace"),
        ("<!doctype html>\n<html>", "is an HTML page"),
        (b"\x00\x00\x01\x10\n\x8d\x02", "the last batch is cut off"),
        (b"\x00\x00\x00\x03\n\x8d\x02", "skipped 1 piece of damage"),
        (b"\x07\x00\x00\x03\n\x8d\x02", "is over 96 MB"),
        (b"\x01\x02\x03\x04\x05", "is binary"),
        (b"\x28\xb5\x2f\xfd....", "the compressed data is (damaged|cut off)"),
        (b"\x1f\x8bnot really gzip", "the compressed data is damaged"),
        (line([tracefile.span("GET /", "a" * 32, None, 0, 1)]), "1 span, but no vLLM request"),
        (line([BUILT_IN]), "vLLM's built-in one"),
        (line(NAMESAKES), "spans of another tracer"),
        (line(journey("r").spans, {"vllm.tracing.format": 99}), "format 99, from a later release"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_the_wrong_kind_of_file_is_named(read, content, message):
    with pytest.raises(UnreadableFile, match=f"file-0.*{message}"):
        read(content)


def test_a_missing_file_and_a_directory_are_named(tmp_path):
    with pytest.raises(UnreadableFile, match="Cannot read .*absent: No such file"):
        read_traces([str(tmp_path / "absent")])
    with pytest.raises(UnreadableFile, match="is a directory"):
        read_traces([str(tmp_path)])


def test_a_core_without_its_request_stands_alone(read, incidents):
    traces = read(line(incidents["queued"].spans[1:]) + line(incidents["calm"].spans[2:]))
    [request] = traces.requests
    assert (request.core_only, request.outcome, request.output_tokens) == (True, "success", 11)
    assert request.times == pytest.approx({"queue": 2.5, "prefill": 0.08, "decode": 0.4})
    assert "3 phase spans whose llm_core is missing" in traces.warnings[0]


def test_a_core_that_overhangs_is_clipped(read):
    stopped = journey("stopped", edges=(0.005, -0.1))
    [request] = read(text_of([stopped])).requests
    assert request.cores[0].end_ns > request.end_ns == request.timeline()[-1].end_ns


def test_the_span_id_picks_the_culprit_among_namesakes(read):
    innocent, guilty = journey("same", 0.1), journey("same", 0.2)
    victim = journey("victim", culprit=guilty, stall=0.1)
    traces = read(text_of([victim, innocent, guilty]))
    assert traces.requests[0].culprit.span_id == guilty.span_id
    without_it = read(text_of([victim, innocent])).requests[0]
    assert (without_it.culprit, without_it.culprit_id) == (None, "same")


def test_a_back_ends_copy_of_a_callers_trace_leads_to_the_culprit(read):
    culprit = journey("big", values={"vllm.tenant": "batch"})
    withheld = {"vllm.culprit.request_id": None, "vllm.culprit.prefill_tokens": None}
    victim = journey("victim", 0.1, culprit=culprit, stall=0.2, values=withheld)
    del victim.spans[0]["links"]
    big, found = read(text_of([culprit, victim])).requests
    assert (found.culprit, found.culprit_id, found.blame.tenant) == (big, "big", "batch")
    assert read(text_of([victim])).requests[0].culprit_id == f"span {culprit.span_id}"


def ids_of(digits):
    return st.integers(1, 16**digits - 1).map(lambda number: f"{number:0{digits}x}")


WRITTEN = any_of(
    Request,
    trace_id=ids_of(32),
    span_id=ids_of(16),
    parent_id=st.just("") | ids_of(16),
    start_ns=st.integers(1, 2**62),
    end_ns=st.integers(2**62, 8 * 10**18),
    id=st.text('a"\\宽😀', min_size=1),
    outcome=st.sampled_from(list(OUTCOMES)),
    verdict=any_of(
        Verdict, ledger=st.dictionaries(st.sampled_from(list(CAUSES)), st.floats(0, 99), min_size=1)
    ),
    # The reader keeps no captured content.
    input_messages=st.none(),
    output_messages=st.none(),
)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(WRITTEN)
def test_a_written_request_comes_back_equal_and_all_of_it_reaches_the_json(read, written):
    traces = read(tracefile.ENCODER.batch([tracefile.ENCODER.trace([span_of(written)])]) + b"\n")
    [request] = traces.requests
    assert as_written(request) == written
    left_out = {"start_ns", "end_ns", "input_messages", "output_messages"}
    assert set(Request.__struct_fields__) - set(request_json(request, traces)) == left_out


def test_progress_rises_to_the_end(read):
    shares = []
    read(text_of(tracefile.traffic(300)), on_progress=lambda share, _: shares.append(share))
    assert len(set(shares)) > 3 and shares == sorted(shares) and shares[-1] == 1


JUNK = st.sampled_from(
    [None, True, 0, -1, 2**70, 1e308, float("nan"), "", "0", "1", "NaN", "x\x1b", [], [7], {}]
    + [{"a": []}, [{}], str(2**64 - 1), "9" * 5000]
)


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


VICTIM_AND_CULPRIT = json.loads(
    line([span for each in list(tracefile.incidents().values())[:2] for span in each.spans])
)


@settings(
    max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(st.lists(st.tuples(st.randoms(use_true_random=True), JUNK), min_size=1, max_size=30))
def test_junk_in_any_field_spares_the_other_requests(read, changes):
    document = copy.deepcopy(VICTIM_AND_CULPRIT)
    places = list(places_in(document))
    for rng, junk in changes:
        node, key = rng.choice(places)
        node[key] = junk
    traces = read(json.dumps(document) + "\n" + text_of([journey("sound")]))
    assert "sound" in ids(traces)
    summary = investigate(Selection(traces, traces))
    json.dumps([explanations(traces), summary_json(summary)], allow_nan=False)
    lines = overview(summary, Terminal())
    lines += [row for request in traces.requests for row in waterfall(request, Terminal())]
    assert "\x1b" not in "".join([*lines, readable("".join(page(traces)))])
    assert all(e.get("dur", 0) >= 0 for e in json.loads("".join(perfetto(traces)))["traceEvents"])
