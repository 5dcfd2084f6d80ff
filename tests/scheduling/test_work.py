"""What our hooks do in a step, counted and not timed."""

import pytest


@pytest.mark.parametrize(
    ("small", "large"),
    [("work_behind_200", "work_behind_4000"), ("work_among_32", "work_among_512")],
    ids=["the length of the queue", "the batch, with pipeline parallelism"],
)
def test_a_steps_work_does_not_grow_with(run, small, large):
    small, large = run.results[small], run.results[large]
    assert 0 < large["lines"] < 1.3 * small["lines"]
    # A table of 512 ids alone would take 8 KB or more.
    assert large["bytes"] < small["bytes"] + 4096


def test_a_pipelined_stream_has_the_gap_that_the_device_gave_it(run):
    gap = run.by_name["piped-stream"].core.attributes["vllm.stall.longest_gap"]
    assert gap == pytest.approx(run.device.longest_gap("piped-stream"), rel=0.1)


def test_every_request_of_a_long_queue_is_whole(run):
    queued = [trace for name, trace in run.by_name.items() if name.startswith("queued-4000-")]
    assert len(queued) == 4000
    assert not [trace for trace in queued if "vllm.partial" in trace.attributes]
