"""The curved device under a live engine."""

from itertools import pairwise

import pytest

from tests.simulator.live import script
from tests.support.script import run_script
from vllm_tracing import simulator
from vllm_tracing.simulator.curves import Member
from vllm_tracing.simulator.timing import Device, DeviceSettings

SETTINGS = {"curve": "stairs", "scale": 2, "sliding_window": 256}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    env = {**simulator.device(**SETTINGS), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return run_script(script.__file__, tmp_path_factory.mktemp("device"), env=env, activation=None)


def only_step_with(run, field):
    (step,) = [step for step in run.device_steps() if field in step]
    return step


def test_each_price_follows_from_the_logged_members(run):
    device = Device(DeviceSettings(**SETTINGS))
    steps = [step for step in run.device_steps() if "crashed" not in step]
    assert max(step["price"] for step in steps) > 2 * min(step["price"] for step in steps)
    for step in steps:
        members = [Member(at, tokens, tokens > 1) for at, tokens in step["requests"].values()]
        assert step["price"] == pytest.approx(device.price(members))


def test_the_cache_is_hybrid(run):
    assert run.results["managers"] == ["FullAttentionManager", "SlidingWindowManager"]


def test_pipelined_steps_overlap_and_every_answer_is_whole(run):
    assert any(later["start"] < step["end"] for step, later in pairwise(run.device_steps()))
    assert run.results["lengths"] == [20] * 4


def test_a_request_gets_the_text_that_it_ordered(run):
    assert (run.results["text"], run.results["finish_reason"]) == (script.TEXT, "stop")


def test_the_interpreter_sees_the_garbage_collection(run):
    began, ended = only_step_with(run, "gc")["gc"]
    inside = [end - start for start, end in run.results["collections"] if began <= start <= ended]
    assert max(inside) > 0.2


def test_a_frozen_step_keeps_its_price(run):
    step = only_step_with(run, "frozen")
    assert list(step["requests"].values()) == [[13, 1]]
    assert step["frozen"] == 0.2
    assert step["end"] - step["start"] - 0.2 == pytest.approx(step["price"], rel=0.15)


def test_a_slowdown_lasts(run):
    steps = [step for step in run.device_steps() if "crashed" not in step]
    first = next(index for index, step in enumerate(steps) if "slowed" in step)
    assert list(steps[first]["requests"].values()) == [[15, 1]]
    assert len(steps[first:]) == 7  # Five of its own, and two of the next request.
    for step in steps[first:]:
        assert step["end"] - step["start"] == pytest.approx(2 * step["price"], rel=0.15)


def test_the_log_names_the_step_that_crashed(run):
    assert "simulated device fault" in run.results["error"]
    step = only_step_with(run, "crashed")
    assert (list(step["requests"].values()), step["answered"]) == ([[15, 1]], [])
