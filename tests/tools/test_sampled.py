"""A sampled file gives the figures of the whole traffic, and its table answers the manual's SQL."""

import json
import re
import stat
from pathlib import Path

import duckdb
import pytest

from tests.tools import tracefile
from tests.tools.tracefile import decided, engine_span, logged, two_tenants, write
from vllm_tracing.analysis.reader import read_traces
from vllm_tracing.schema import names

RESOURCE = {"host.name": "node1", "service.version": "7"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    every = two_tenants(lambda number, is_slow: "slow" if is_slow else None)
    exported = [each for number, each in enumerate(every) if number % 20 in (0, 3, 13)]
    counts = {"vllm.coverage.ratio": 0.05, "vllm.coverage.unsampled_requests": 510}
    note = engine_span(names.COVERAGE_SPAN, 0, 60, counts)
    whole = two_tenants()
    contents = {
        "whole": whole,
        "100%": logged(folder, whole, whole, RESOURCE),
        "0%": logged(folder, whole, [], RESOURCE),
        "5%": [note, *logged(folder, whole, whole[::20] + whole[3::10], RESOURCE)],
        "no log": [note, *exported],
    }
    return {name: write(folder / name, own, RESOURCE) for name, own in contents.items()}


def flat(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, each in items for k, v in flat(each, f"{path}/{key}").items()}
    return {path: value} if isinstance(value, int | float) else {f"{path}={value}": 0}


@pytest.mark.parametrize("ratio", ["0%", "5%"])
@pytest.mark.parametrize(
    "words",
    [
        (),
        ("--by", "cause"),
        ("--by", "service.version"),
        ("--where", "vllm.tenant=batch"),
        ("--where", "tenant!=batch", "--since", "08:00:20", "--until", "08:00:40"),
    ],
    ids=" ".join,
)
def test_the_figures_are_those_of_the_whole(tool, files, ratio, words):
    def figures(name):
        found = tool("explain", files[name], "--json", *words).json
        keys = "requests outcomes latency causes tenants groups arrivals_a_second with_culprit"
        return flat(
            {key: found[key] for key in keys.split()}
            | {"rows": (found["against_the_rest"] or {}).get("rows")}
            | {"culprits": [each["seconds"] for each in found["worst_culprits"]]}
            | {"slowest": [each["duration"] for each in found["slowest"]]}
        )

    assert figures(ratio) == pytest.approx(figures("whole"), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("words", [(), ("--where", "tenant=batch"), ("--since", "08:00:30")])
@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("name", ["100%", "no log"])
def test_skimming_the_traces_changes_no_answer(tool, files, monkeypatch, words, copies, name):
    def answer():
        found = tool("explain", *[files[name]] * copies, "--json", *words).json
        return flat(found | {"spans": None})

    assert not read_traces([files[name]], keep=0).requests
    skimmed = answer()
    monkeypatch.setattr("vllm_tracing.cli.trace_files.rows_have", lambda *_: False)
    assert skimmed == pytest.approx(answer(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("spans_in_a_batch", [3, 5, 9, 14, 1000])
@pytest.mark.parametrize("has_log", [False, True])
def test_a_trace_that_a_collector_cut_in_two_is_skimmed_whole(tmp_path, spans_in_a_batch, has_log):
    made = [decided(f"r{n}", n) for n in range(12)]
    for number, each in list(enumerate(made))[::3]:
        phases = [("queue", 1), ("preempted", 1), ("decode", 0.1)]
        each.spans += tracefile.core_spans(each.spans[0], "second", number + 0.01, phases)
    spans = [s for each in (logged(tmp_path, made, made) if has_log else made) for s in each.spans]
    batches = [spans[at : at + spans_in_a_batch] for at in range(0, len(spans), spans_in_a_batch)]
    (path := tmp_path / "cut").write_text("".join(map(tracefile.line, batches)))
    traces = read_traces([str(path)], keep=0)
    assert traces.table["preemptions"].tolist() == [1, 0, 0] * 4 and not traces.warnings
    assert traces.table["id"].tolist() == [each.id for each in made]


def test_the_notes_count_partial_requests_whose_traces_were_not_sampled(explain, tmp_path):
    values = {"vllm.partial": True, "vllm.core_only": True}
    made = [decided(f"r{n}", n, values=values if n < 4 else None) for n in range(9)]
    notes = " ".join(explain(logged(tmp_path, made, made[:1]), "--json").json["notes"])
    assert "side is known for 4 requests" in notes and "were missing for 4 requests" in notes


def test_the_same_traffic_compares_as_equal(tool, files):
    rows = tool("compare", files["whole"], files["5%"], "--json").json["rows"]
    assert len(rows) > 15 and all(row["ratio"] == pytest.approx(1, rel=1e-3) for row in rows)


def test_without_the_log_kept_traces_are_listed_but_not_counted(tool, files):
    whole, found = (tool("explain", files[name], "--json").json for name in ("whole", "no log"))
    assert found["requests"] == 30 and found["latency"]["first_token"]["p99"] < 0.4
    assert found["arrivals_a_second"] == pytest.approx(10, rel=0.01)
    assert [each["id"] for each in found["slowest"]] == [each["id"] for each in whole["slowest"]]
    assert found["worst_culprits"][0]["id"] == "r592"


def test_an_attribute_that_only_traces_have_is_said_to_be_sampled(tool, files):
    found = tool("explain", files["5%"], "--json", "--by", "http.request.header.x-team").json
    assert found["requests"] == found["traces"] == 90 and len(found["groups"]) == 2
    assert "only the sampled traces have http.request.header.x-team" in " ".join(found["notes"])


def test_a_damaged_part_of_the_log_is_a_hole(tool, files, tmp_path):
    lines = Path(files["0%"]).read_text().splitlines(True)
    lines[2] = lines[2].replace("[0,", '[\\"x\\",', 1)
    (path := tmp_path / "damaged").write_text("".join(lines))
    done = tool("explain", path, "--json")
    assert "1 malformed span" in done.err and done.json["requests"] == 500
    assert [hole["requests"] for hole in done.json["holes"]] == [100]


def test_json_lists_only_the_top_of_many_tenants(tool, tmp_path):
    crowd = [decided(f"r{n}", n / 10, values={"vllm.tenant": f"t{n}"}) for n in range(150)]
    path = write(tmp_path / "t.jsonl", crowd)
    for words, listed in (((), 100), (("--top", 3), 3)):
        found = tool("explain", path, "--json", *words).json
        assert (len(found["tenants"]), found["tenants_omitted"]) == (listed, 150 - listed)


def test_the_manuals_queries_run_on_the_table(tool, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # It replaces an earlier table.
        assert "Wrote 600 requests" in tool("table", files["5%"], "-o", "requests.parquet").err
    assert stat.S_IMODE(Path("requests.parquet").stat().st_mode) == 0o600
    manual = (Path(__file__).parents[2] / "docs" / "tables.md").read_text()
    tenants, minutes = (
        duckdb.sql(sql).fetchall() for sql in re.findall("```sql(.*?)```", manual, re.S)
    )
    truth = {
        each["value"]: each for each in tool("explain", files["whole"], "--json").json["tenants"]
    }
    assert len(tenants) == 2
    for name, requests, p99, device_time in tenants:
        own = truth[name]
        expected = own["requests"], own["latency"]["first_token"]["p99"], own["device_time"]
        assert (requests, p99, device_time) == pytest.approx(expected, rel=1e-4)
    assert minutes == [("08:00", "node1", 60, pytest.approx(4.0))]
    assert duckdb.sql("SELECT count(request_id) FROM 'requests.parquet'").fetchall() == [(90,)]


def test_a_table_keeps_client_text_and_replaces_no_other_file(tool, tmp_path):
    names = tracefile.HOSTILE_IDS[:4]
    path = write(
        tmp_path / "t", [decided(n, i, values={"vllm.tenant": n}) for i, n in enumerate(names)]
    )
    assert tool("table", path, "-o", table := tmp_path / "t.parquet").code == 0
    rows = duckdb.read_parquet(str(table)).select("request_id, tenant").fetchall()
    assert rows == [(name, name) for name in names]
    assert "not an earlier table" in tool("table", path, "-o", path).err
    assert json.loads(Path(path).read_text().splitlines()[0])


def test_an_attribute_that_only_traces_have(tool, files, tmp_path):
    refusal = tool("explain", files["0%"], "--by", "gen_ai.request.top_p")
    assert refusal.code == 1 and "no trace was sampled" in refusal.err
    # By its name it would be on the resource, for which no trace is decoded.
    made = [decided(f"r{n}", n, values={"service.tier": "gold"}) for n in range(9)]
    path = write(tmp_path / "tiers", logged(tmp_path, made, made))
    assert tool("explain", path, "--where", "service.tier=gold", "--json").json["requests"] == 9


@pytest.mark.parametrize("column", ["ledger.own_decode", "priority"])
def test_a_damaged_column_costs_only_its_own_rows(tool, tmp_path, column):
    made = [decided(f"r{n}", n, own=(0.1, 1 + n // 100)) for n in range(200)]
    first, second = logged(tmp_path, made, [])
    value = f"[{10**400}]" if column == "priority" else "[null]"
    first.spans[0]["attributes"] += tracefile.attributes({f"vllm.log.{column}": value})
    found = tool("explain", write(tmp_path / "log", [first, second]), "--json").json
    assert found["requests"] == 100 and "1 malformed span" in found["warnings"][0]
    assert found["latency"]["duration"]["p50"] == pytest.approx(2.11)


def test_traces_whose_rows_are_late_count_once(files, monkeypatch):
    monkeypatch.setattr("vllm_tracing.analysis.skimming._MOST_HELD", 50)
    traces = read_traces([files["100%"]], keep=0)
    assert traces.rows.size == traces.table.size == traces.traced == 600 and not traces.warnings
