"""Times our hooks in a live worker, around methods that do nothing. See `benchmarks.workers`."""

import inspect
import statistics
import time
from types import SimpleNamespace

from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_tracing.probe.hooks.patching import patcher
from vllm_tracing.simulator.connector import SimulatedConnector

ROUNDS = 30


def instance_of(kind, methods, *, is_hooked, **fields):
    hooked = {name: inspect.getattr_static(kind, name) for name in methods}
    plain = {name: method.__wrapped__ for name, method in hooked.items()}
    made = object.__new__(type(kind.__name__, (kind,), {} if is_hooked else plain))
    vars(made).update(fields)
    return made


def step_of(*, is_hooked, has_extras):
    """The calls of one step. No hook looks at the batch, so it is empty."""
    idle = SimpleNamespace(execute_model=lambda _: None)
    fields = {"is_hooked": is_hooked, "worker": idle, "mm_receiver_cache": None}
    worker = instance_of(WorkerWrapperBase, ["execute_model"], **fields)
    fields = {"is_hooked": is_hooked, "_adapter_manager": SimpleNamespace(lora_slots=1)}
    adapters = instance_of(LRUCacheWorkerLoRAManager, ["_apply_adapters"], **fields)
    transfers = ["start_load_kv", "wait_for_save"]
    connector = instance_of(SimulatedConnector, transfers, is_hooked=is_hooked)

    def step():
        worker.execute_model(None)
        if has_extras:
            adapters._apply_adapters(())
            connector.start_load_kv(None)
            connector.wait_for_save()

    return step


def added_microseconds(*, has_extras, steps, pause):
    def timed(step):
        time.sleep(pause)
        began = time.thread_time()
        for _ in range(steps):
            step()
        return (time.thread_time() - began) / steps * 1e6

    hooked, plain = (step_of(is_hooked=each, has_extras=has_extras) for each in (True, False))
    return statistics.median([timed(hooked) - timed(plain) for _ in range(ROUNDS)])


class HookTimer:
    def time_hooks(self):
        if self.rank != 0:
            return None
        patcher.follow_overrides(SimulatedConnector)  # As when one is built.
        return {
            "plain": added_microseconds(has_extras=False, steps=2000, pause=0),
            "with adapters and a connector": added_microseconds(
                has_extras=True, steps=2000, pause=0
            ),
            "after 20 ms asleep": added_microseconds(has_extras=False, steps=1, pause=0.02),
            "after 60 ms asleep, so with a report": added_microseconds(
                has_extras=False, steps=1, pause=0.06
            ),
        }
