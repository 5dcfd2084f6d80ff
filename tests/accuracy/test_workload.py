import itertools
import statistics

import pytest

from benchmarks import workload


def take(arrivals, count):
    return list(itertools.islice(arrivals, count))


def test_it_has_the_shape_of_the_azure_conversation_trace():
    arrivals = take(workload.conversations(seed=1, rate=9), 20_000)
    assert arrivals[-1].time == pytest.approx(20_000 / 9, rel=0.03)
    # The trace's own means, and its 30th, 50th and 95th percentiles.
    for field, mean, percentiles in (
        ("prompt_tokens", 1155, (403, 1020, 4083)),
        ("output_tokens", 211, (91, 129, 451)),
    ):
        lengths = [getattr(arrival, field) for arrival in arrivals]
        cuts = statistics.quantiles(lengths, n=20)
        assert statistics.mean(lengths) == pytest.approx(mean, rel=0.05)
        assert (cuts[5], cuts[9], cuts[18]) == pytest.approx(percentiles, rel=0.12)


def test_the_seed_decides():
    first, again, other = (take(workload.conversations(seed=s, rate=5), 50) for s in (1, 1, 2))
    assert first == again != other


def test_a_file_is_sped_up_and_repeats(tmp_path):
    rows = [f"2023-11-16 18:15:{second}.6805900,{second},7" for second in (10, 12, 18)]
    path = tmp_path / "trace.csv"
    path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    arrivals = take(workload.from_file(path, seed=1, rate=2), 4)
    assert arrivals[-1].time == pytest.approx(2)
    assert sorted(arrival.prompt_tokens for arrival in arrivals) == [12, 12, 18, 18]


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "trace.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="must have the columns TIMESTAMP"):
        workload.from_file(tmp_path / "trace.csv", seed=1, rate=2)
