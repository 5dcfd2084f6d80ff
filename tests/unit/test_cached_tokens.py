"""The order in which cached tokens resolve, for shapes that releases have and may get."""

import enum
from types import SimpleNamespace as Shape

import pytest

from vllm_tracing.probe.extractors import frontend as extract
from vllm_tracing.probe.hooks.frontend import FrontendState

STATS = Shape(num_cached_tokens=32)
STOP = enum.IntEnum("FinishReason", {"STOP": 0}).STOP


def resolved(output, state):
    """What a request ends with, given the fields of its first output and of its state."""
    cached, _ = extract.first_output(Shape(new_token_ids=[1], pooling_output=None, **output))
    request = Shape(first_output=1, cached=cached)
    frontend = Shape(open={"id": request}, end=lambda *_: None)
    FrontendState.finished(frontend, Shape(request_id="id", **state), STOP)
    return request.cached


@pytest.mark.parametrize(
    "output, state, expected",
    [
        ({"num_cached_tokens": 16, "prefill_stats": STATS}, {"num_cached_tokens": 48}, 16),
        ({"num_cached_tokens": 0, "prefill_stats": STATS}, {"num_cached_tokens": 48}, 0),
        ({"num_cached_tokens": -1}, {"num_cached_tokens": 48}, 48),
        ({"prefill_stats": STATS}, {"num_cached_tokens": 48}, 32),
        ({"prefill_stats": None}, {"num_cached_tokens": 48}, 48),
        ({"prefill_stats": STATS}, {"remote_prefill_cached_tokens": 0}, 0),
    ],
)
def test_the_first_source_that_knows_is_used(output, state, expected):
    assert resolved(output, state) == expected


@pytest.mark.guard_fires
def test_with_no_source_it_is_unknown_and_not_zero(capsys):
    assert resolved({}, {}) is None
    assert "RequestState.num_cached_tokens" in capsys.readouterr().err


def test_an_output_that_only_reports_an_abort_is_no_first_output():
    output = Shape(new_token_ids=[], pooling_output=None, num_cached_tokens=0)
    assert extract.first_output(output) is None
