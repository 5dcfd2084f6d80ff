import math

import numpy as np
import pytest

from vllm_tracing.schema.slo import Slo, parse_slo


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ttft=1s,tpot=50ms", Slo(1.0, 0.05)),
        (" TTFT = .5 s , duration=2min", Slo(ttft=0.5, duration=120.0)),
    ],
)
def test_limits_are_read_and_written_back(text, expected):
    assert parse_slo(text) == expected
    assert parse_slo(str(expected)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    ["", "ttft", "ttft=1", "ttft=-1s", "ttft=0s", "itl=1s", "ttft.p99=1s", "ttft=1s,ttft=2s"],
)
def test_a_bad_limit_shows_the_right_form(text):
    with pytest.raises(ValueError, match="ttft=1s,tpot=50ms"):
        parse_slo(text)


def test_one_request_and_a_column_are_judged_alike():
    rows = [(0.5, 0.01, 3.0), (1.5, math.nan, 1.5), (math.nan, math.nan, 2.0), (0.1, 0.06, 9.0)]
    expected = {"ttft": [False, True, True, False], "tpot": [False, False, False, True]}
    slo = Slo(ttft=1.0, tpot=0.05)
    assert {k: list(v) for k, v in slo.exceeded(*np.array(rows).T).items()} == expected
    assert {k: [slo.exceeded(*row)[k] for row in rows] for k in expected} == expected
