"""Runs the device on the wall clock, stages what requests order, and writes the device log."""

import gc
import json
import os
import time
from typing import Any

from vllm_tracing import simulator
from vllm_tracing.simulator.curves import Member
from vllm_tracing.simulator.lock_step import Peers
from vllm_tracing.simulator.model import BatchResult
from vllm_tracing.simulator.timing import Booking, Device


class DeviceClock:
    def __init__(
        self, engine_index: int, *, stages: int, keeps_log: bool, peers: Peers | None = None
    ) -> None:
        settings, meet = simulator.device_settings(), peers.meet if peers else None
        self.device = Device(settings, stages=stages, meet=meet)
        self._is_linear = not os.environ.get(simulator.DEVICE)
        self._engine_index = engine_index
        path = os.environ.get(simulator.LOG) if keeps_log else None
        # One appending write for each line, so that several engines can share the file.
        self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600) if path else None

    def book(self, batch: Any, answer: BatchResult) -> float:
        """Take the batch on, and return the wall-clock time at which it will be done."""
        notes: dict[str, Any] = {"submitted": time.time()}
        if answer.gc_seconds:
            notes["gc"] = _collect_garbage_for(answer.gc_seconds)
        now = time.time()
        if answer.crashes:
            self._write(batch, answer, Booking(now, now, 0.0, 0.0, now), {**notes, "crashed": True})
            raise RuntimeError("simulated device fault")
        if slowdown := answer.slowdown:
            self.device.slow_down(slowdown.slow_factor, until=now + slowdown.slow_seconds)
        booking = self.device.book(now, self._members(batch, answer), answer.frozen_seconds)
        if answer.frozen_seconds:
            notes["frozen"] = answer.frozen_seconds
        if booking.slowed:
            notes["slowed"] = booking.slowed
        self._write(batch, answer, booking, notes)
        sleep_until(booking.launched)
        return booking.end

    def book_dummy_batch(self) -> None:
        """An idle rank takes part in its peers' step, and stays one step ahead of the device."""
        now = time.time()
        booking = self.device.book(now, [Member(0, 1, is_prefill=False)])
        self._write(None, BatchResult([], []), booking, {"submitted": now, "dummy": True})
        sleep_until(max(booking.launched, booking.start))

    def _members(self, batch: Any, answer: BatchResult) -> list[Member]:
        if self._is_linear:
            # Only the total counts. The cost benchmarks need a device that does next to nothing.
            return [Member(0, batch.total_num_scheduled_tokens, is_prefill=False)]
        scheduled, drafts = batch.num_scheduled_tokens, batch.scheduled_spec_decode_tokens
        return [
            Member(position, scheduled[id_], scheduled[id_] - len(drafts.get(id_, ())) > 1)
            for id_, position in zip(answer.ids, answer.computed, strict=True)
        ]

    def _write(
        self, batch: Any, answer: BatchResult, booking: Booking, notes: dict[str, Any]
    ) -> None:
        """One line of the device log. Its moments are seconds since the epoch.

        `submitted` is when the core handed the batch over, `launched` when the worker's thread was
        free again, and `start` and `end` are the device's. `price` is what the work costs with no
        noise and nothing staged. `requests` has each one's tokens computed before and scheduled
        now, and `drafts` its tokens drafted and accepted. `answered` lists those that got a result.
        `frozen` and `slowed` are staged seconds, and `gc` a staged collection's start and end.
        `dummy` marks an idle rank's part in a step, and `crashed` the step that raised.
        """
        if self._log is None:
            return
        results: list[Any] = answer.tokens or [vector is not None for vector in answer.vectors]
        answered = [id_ for id_, result in zip(answer.ids, results, strict=True) if result]
        line = {
            "start": booking.start,
            "end": booking.end,
            "launched": booking.launched,
            "price": booking.price,
            "engine": self._engine_index,
            "requests": {
                request_id: [computed, batch.num_scheduled_tokens[request_id]]
                for request_id, computed in zip(answer.ids, answer.computed, strict=True)
            },
            "answered": [] if answer.crashes else answered,
            "drafts": answer.drafts,
            **notes,
        }
        os.write(self._log, (json.dumps(line) + "\n").encode())

    def close(self) -> None:
        if self._log is not None:
            os.close(self._log)
            self._log = None


def sleep_until(moment: float) -> None:
    if (wait := moment - time.time()) > 0:
        time.sleep(wait)


class _SlowGarbage:
    """Only the cycle collector can free it, and freeing it keeps the CPU busy."""

    def __init__(self, until: float) -> None:
        self._until, self._cycle = until, self

    def __del__(self) -> None:
        while time.time() < self._until:
            pass


def _collect_garbage_for(seconds: float) -> tuple[float, float]:
    """Run a real collection that takes this long, and return when it began and ended.

    A heap that is large enough would take longer to build than to collect.
    """
    start = time.time()
    _SlowGarbage(until=start + seconds)
    gc.collect()
    return start, time.time()
