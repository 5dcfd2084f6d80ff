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


def ours(kind, method):
    return method


def unhooked(kind, method):
    return method.__wrapped__


def empty(kind, method):
    """The least that a hook can cost."""

    def wrapper(wrapped, instance, args, kwargs):
        return wrapped(*args)

    return type(method)(method.__wrapped__, wrapper, None, kind)


def instance_of(kind, names, hooks, **fields):
    methods = {name: hooks(kind, inspect.getattr_static(kind, name)) for name in names}
    made = object.__new__(type(kind.__name__, (kind,), methods))
    vars(made).update(fields)
    return made


def step_of(hooks, has_extras):
    """The calls of one step. No hook looks at the batch, so it is empty."""
    idle = SimpleNamespace(execute_model=lambda _: None)
    fields = {"worker": idle, "mm_receiver_cache": None}
    worker = instance_of(WorkerWrapperBase, ["execute_model"], hooks, **fields)
    fields = {"_adapter_manager": SimpleNamespace(lora_slots=1)}
    adapters = instance_of(LRUCacheWorkerLoRAManager, ["_apply_adapters"], hooks, **fields)
    connector = instance_of(SimulatedConnector, ["start_load_kv", "wait_for_save"], hooks)

    def step():
        worker.execute_model(None)
        if has_extras:
            adapters._apply_adapters(())
            connector.start_load_kv(None)
            connector.wait_for_save()

    return step


def added_microseconds(*, steps=1, pause=0, hooks=ours, has_extras=False):
    def timed(step):
        time.sleep(pause)
        began = time.thread_time()
        for _ in range(steps):
            step()
        return (time.thread_time() - began) / steps * 1e6

    hooked, plain = step_of(hooks, has_extras), step_of(unhooked, has_extras)
    return statistics.median([timed(hooked) - timed(plain) for _ in range(ROUNDS)])


class HookTimer:
    def time_hooks(self):
        if self.rank != 0:
            return None
        patcher.follow_overrides(SimulatedConnector)  # As when one is built.
        return {
            "plain": added_microseconds(steps=2000),
            "with adapters and a connector": added_microseconds(steps=2000, has_extras=True),
            "after 20 ms asleep": added_microseconds(pause=0.02),
            "the same for a wrapper that does nothing": added_microseconds(pause=0.02, hooks=empty),
            "after 60 ms asleep, so with a report": added_microseconds(pause=0.06),
        }
