"""The watch on a real event loop."""

import asyncio
import threading
import time

import pytest

from vllm_tracing.probe.hooks import loop_watch as module
from vllm_tracing.probe.hooks.calls import Call
from vllm_tracing.probe.hooks.frontend import FrontendState
from vllm_tracing.probe.hooks.handoffs import FrontendRequest
from vllm_tracing.probe.hooks.owned import ATTRIBUTE
from vllm_tracing.probe.hooks.tenants import TenantSource
from vllm_tracing.schema.records import CallStart, LoopBlocked


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr(module.sender, "note", (noted := []).append)
    return noted


class Processor:
    """It serves everyone, in the context of no call."""

    def process_outputs(self, req_id):
        until = time.thread_time() + 0.4
        while time.thread_time() < until:
            pass


def test_a_watch_needs_nothing_set_from_outside_to_name_the_call_of_a_heavy_output(notes):
    call = Call(CallStart("k" * 57, None, 0), {}, TenantSource())
    processor, state = Processor(), object.__new__(FrontendState)
    state.open = {"heavy": FrontendRequest(None, call, None, None)}
    setattr(processor, ATTRIBUTE, state)
    watch = module.LoopWatch()

    async def serve():
        watch.call_began(time.monotonic_ns())
        processor.process_outputs("heavy")
        watch.call_ending()
        return [sample.call for sample in watch._samples]

    try:
        for _ in range(2):  # A second loop must be watched like the first.
            notes.clear()
            assert call in asyncio.run(serve())
            assert any(isinstance(note, LoopBlocked) for note in notes)
    finally:
        threads = [each for each in threading.enumerate() if each.name == "vllm-tracing-loop"]
        watch.stop()
    for thread in threads:
        thread.join(10)
    assert threads and not any(thread.is_alive() for thread in threads)


def test_a_call_left_open_on_a_closed_loop_does_not_make_the_next_loop_look_blocked(
    notes, monkeypatch
):
    watch, now = module.LoopWatch(), time.monotonic_ns()
    monkeypatch.setattr(module, "monotonic_ns", lambda: now)

    async def begin():
        watch.call_began(now)
        return watch.loop is asyncio.get_running_loop()

    try:
        assert asyncio.run(begin())
        now += 10**9
        assert asyncio.run(begin())
        now += 10**9
        watch.call_ending()  # As when the garbage collector closes an abandoned call.
    finally:
        watch.stop()
    assert notes == []
