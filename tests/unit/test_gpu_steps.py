"""The benchmark on real GPUs' steps, with made-up files of the same form."""

import gzip
import json

import pytest
from msgspec.structs import replace

from benchmarks import gpu_steps
from tests.unit import gpu

HEADER = (
    "counter_id,workload_segment,num_prefill_requests,sum_prefill_tokens,sum_prefill_kv_tokens,"
    "num_decode_requests,sum_decode_kv_tokens,latency_ms\n"
)


def as_csv(rows):
    lines = [
        [row.number, "real" if row.is_real else "sweep", *row[2:-1], row.seconds * 1000]
        for row in rows
    ]
    return HEADER + "".join(",".join(map(str, line)) + "\n" for line in lines)


def test_it_scores_each_file_of_a_folder(tmp_path, capsys):
    rows = [row._replace(is_real=row.number > 100) for row in gpu.run(gpu.Card(), steps=900)]
    rows[50], rows[500] = rows[50]._replace(seconds=2), rows[500]._replace(seconds=2)
    (tmp_path / "a [red].csv.gz").write_bytes(gzip.compress(as_csv(rows).encode()))
    (tmp_path / "unlisted.csv").write_text(as_csv(rows), encoding="utf-8-sig")
    (tmp_path / "runs.json").write_text('{"a [red].csv.gz": {"tensor_parallel_size": 2}}')
    gpu_steps.main([str(tmp_path), "--json"])
    printed = capsys.readouterr()
    scores = json.loads(printed.out)
    assert list(scores) == ["a [red].csv.gz", "unlisted.csv"] and "unlisted.csv" in printed.err
    for score in scores.values():
        assert 0 < score.pop("prefill_error_p90") < 0.12
        assert abs(score.pop("prefill_cost_error")) < 0.05
        assert score == {"false_slow_steps": 0, "stalls": 1, "stalls_found": 1}
    gpu_steps.main([str(tmp_path)])
    assert "a [red].csv.gz" in capsys.readouterr().out


def test_an_unpriced_step_is_wholly_wrong():
    rows = gpu.run(gpu.Card(), steps=900)
    timings = [replace(one, curve=None) for one in gpu_steps.play(rows, gpu.Card().settings)]
    score = gpu_steps.score(rows, gpu_steps.truth_of(rows), timings, on_one_card=False)
    assert score[:2] == (1, -1)


def test_the_worse_of_two_scores():
    cold, warm = gpu_steps.Score(0.1, -0.2, 0, 9, 9), gpu_steps.Score(0.3, 0.1, 2, 9, 8)
    assert cold.or_worse(warm) == warm.or_worse(cold) == (0.3, -0.2, 2, 9, 8)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "", "no .csv or .csv.gz file"),
        ("a.csv", "counter_id\n1\n", "a.csv: it has no column 'num_prefill_requests'"),
        ("a.csv", HEADER, "a.csv: it has no step of real traffic"),
        ("a.csv", HEADER + "1,real,x,0,0,1,9,3\n", "a.csv: .*'x'"),
        ("a.csv.gz", HEADER, "a.csv.gz: Not a gzipped file"),
    ],
)
def test_a_bad_folder_is_refused_with_the_reason(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        gpu_steps.main([str(tmp_path)])
