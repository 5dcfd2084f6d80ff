"""Offline batches on an instant device. benchmarks/scale.py runs the same at 200,000."""

import pytest

from tests.faults.batches import run_batches, tally

# More than `status` lists, and than a snapshot holds rows for.
QUEUED, INTERRUPTED = 9000, 6000


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    batches = f"queued={QUEUED}", f"ctrl_c={INTERRUPTED}"
    script, watch = run_batches(tmp_path_factory.mktemp("batches"), *batches)
    return script, watch, tally(script)


def test_every_prompt_has_one_trace_and_the_finished_ones_are_whole(run):
    script, _, found = run
    assert set(found.traces) == set(map(str, range(QUEUED + INTERRUPTED)))
    assert found.traced_once == QUEUED + INTERRUPTED
    assert (found.repeated_span_ids, found.wrong[:1], script.warnings()) == (0, [], [])


def test_status_gives_the_true_counts(run):
    seen = run[0].results["batch-0"]["status"]
    assert (seen["in_flight"], seen["waiting"]) == (QUEUED, QUEUED)


def test_ctrl_c_closes_the_rest_as_shutdown(run):
    script, watch, found = run
    assert script.results["interrupted"]
    assert set(found.outcomes) == {"success", "shutdown"}
    assert 0 < found.outcomes["shutdown"] <= watch.in_flight_at_ctrl_c
