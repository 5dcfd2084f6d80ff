"""The metric that compares replicas tells a slower device from a busier one."""

import pytest

from tests.unit.busy import Busy
from tests.unit.scenario import ORIGIN, START
from vllm_tracing.daemon.causes.step_curve import Work
from vllm_tracing.daemon.export.metrics.equal_work import measure_speed, nearest_standard
from vllm_tracing.daemon.export.otlp.instruments import Instruments
from vllm_tracing.daemon.journeys.source import Source
from vllm_tracing.daemon.journeys.table import JourneyTable
from vllm_tracing.schema import names

RATE = 4


def replica(seed, rate=RATE, factor=1.0):
    """Steps and seconds, by standard batch."""
    busy = Busy("stairs")
    busy.random.seed(seed)
    busy.factor = factor
    busy.chat(40, rate)
    metrics, sources = Instruments(enabled=True), {"api": Source(), "core": Source()}
    table = JourneyTable(
        ORIGIN, lambda _: None, lambda *_: None, lambda *timed: measure_speed(metrics, *timed)
    )
    for side, record in busy.script.notes:
        table.feed(sources[side], record, START)
    tables = metrics.take()
    steps, time = tables[names.EQUAL_WORK_STEPS], tables[names.EQUAL_WORK_TIME]
    return {batch: (series.total, time[batch].total) for batch, series in steps.items()}


@pytest.fixture(scope="module")
def peer():
    return replica(seed=1)


@pytest.mark.parametrize(
    ("difference", "expected"),
    [({}, 1.0), ({"factor": 1.3}, 1.3), ({"rate": 1.5 * RATE}, 1.0)],
    ids=["equal", "slower", "busier"],
)
def test_only_the_devices_speed_moves_it(peer, difference, expected):
    own = replica(seed=2, **difference)
    shared = [batch for batch in own.keys() & peer.keys() if peer[batch][0] >= 5]
    peers_time = sum(own[batch][0] * peer[batch][1] / peer[batch][0] for batch in shared)
    assert sum(own[batch][1] for batch in shared) / peers_time == pytest.approx(expected, rel=0.03)


def test_the_largest_engine_has_a_bounded_number_of_batches():
    works = [
        Work(min(tokens, 1024), tokens, 0.0, context, has_prefill)
        for tokens in range(1, 16_385, 7)
        for context in (0, *(round(1.5**power) for power in range(15, 38)))
        for has_prefill in (False, True)
    ]
    assert len({nearest_standard(work).label for work in works}) < 300
