"""The simulated worker, with stalls that a request orders for one rank. See `stage.stall`.

Each stall runs inside the real function that our hook is attached to, as far as that goes without
a GPU. The truth is a line in `stalls.jsonl`.
"""

import contextlib
import json
import os
import subprocess
import time
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from vllm.distributed.device_communicators import shm_broadcast
from vllm.distributed.eplb import eplb_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.utils import jit_monitor

from vllm_tracing.simulator import clock
from vllm_tracing.simulator.connector import SimulatedConnector
from vllm_tracing.simulator.worker import SimulatedWorker


@triton.jit
def fused_staged_kernel(values, size: tl.constexpr):
    offsets = tl.arange(0, 64)
    tl.store(values + offsets, tl.load(values + offsets) * size)


class SlowConnector(SimulatedConnector):
    seconds = 0.0

    def start_load_kv(self, forward_context, **more):
        time.sleep(self.seconds)

    def wait_for_save(self):
        time.sleep(self.seconds)


class StallingWorker(SimulatedWorker):
    def init_device(self):
        super().init_device()
        self._orders, self._sizes = {}, iter(range(1 << 30))
        self._connector = SlowConnector(self.vllm_config, KVConnectorRole.WORKER, object())
        # Triton needs no card to compile for one.
        card = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 80, 32))
        card.get_current_device = card.get_current_stream = lambda *_: 0
        triton.runtime.driver.set_active(card)
        self.stall_compile(0)
        self.stall_torch_compile(0)
        # Four workers that spin between steps would starve each other on a small host.
        shm_broadcast.SpinCondition.record_read = lambda condition: None

    def execute_model(self, scheduler_output):
        for new in scheduler_output.scheduled_new_reqs:
            order = new.sampling_params.extra_args or {}
            if "stall" in order and order.get("rank", self.rank) == self.rank:
                self._orders[new.req_id] = dict(order)
        for request_id in self._orders.keys() & scheduler_output.num_scheduled_tokens.keys():
            order = self._orders[request_id]
            order["after"] -= 1
            if -order["steps"] <= order["after"] < 0:
                self._stall(request_id, order["stall"], order["seconds"])
        for request_id in scheduler_output.finished_req_ids:
            self._orders.pop(request_id, None)
        return super().execute_model(scheduler_output)

    def add_lora(self, lora_request):
        if seconds := float(lora_request.lora_name.partition("slow-")[2] or 0):
            self._stall(lora_request.lora_name, "sleep", seconds)
        return super().add_lora(lora_request)

    def _stall(self, request_id, kind, seconds):
        start = time.time()
        getattr(self, f"stall_{kind}")(seconds)
        line = {"request": request_id, "rank": self.rank, "start": start, "end": time.time()}
        with open("stalls.jsonl", "a") as log:
            log.write(json.dumps(line) + "\n")

    def stall_sleep(self, seconds):
        time.sleep(float(seconds))

    def stall_death(self, _):
        os._exit(1)

    def stall_gc(self, seconds):
        clock._collect_garbage_for(seconds)

    def stall_stop(self, seconds):
        subprocess.run(f"kill -STOP $PPID; sleep {seconds}; kill -CONT $PPID", shell=True)

    def stall_real_compile(self, seconds):
        """One small kernel takes no longer than a busy host's jitter."""
        until = time.monotonic() + seconds
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            while time.monotonic() < until:
                fused_staged_kernel.warmup(torch.float32, next(self._sizes), grid=(1,))

    def stall_compile(self, seconds):
        """Triton asks this hook first, and compiles nothing if it answers."""
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = lambda **_: time.sleep(seconds) or True
            self.stall_real_compile(seconds)

    def stall_tuning(self, seconds):
        configs = [triton.Config({"size": 1})]
        tune = triton.autotune(configs, [], do_bench=lambda *_, **__: time.sleep(seconds))
        tuner = tune(fused_staged_kernel)
        tuner.nargs = {}
        tuner._bench(config=configs[0])

    def stall_other_compiler(self, seconds):
        jit_monitor._MonitoredCuteCompile(lambda kernel: time.sleep(seconds))(fused_staged_kernel)

    def stall_torch_compile(self, seconds):
        def fused_staged_kernel(values):
            return values + 1

        # Torch gives up on code that it has compiled several times.
        fused_staged_kernel.__code__ = fused_staged_kernel.__code__.replace()
        compiled = torch.compile(fused_staged_kernel, backend=lambda g, _: time.sleep(seconds) or g)
        assert compiled(torch.zeros(1)).item() == 1

    def stall_lora(self, seconds):
        """A slow disk that turns out not to hold the adapter."""
        manager = object.__new__(WorkerLoRAManager)
        manager.max_position_embeddings = None
        manager._adapter_manager = SimpleNamespace(
            supported_lora_modules=map(time.sleep, [seconds]), packed_modules_mapping={}
        )
        with contextlib.suppress(LoRAAdapterNotFoundError):
            manager._load_adapter(LoRARequest("sql-adapter", 1, os.path.abspath("nothing")))

    def stall_kv_load(self, seconds):
        self._connector.seconds = seconds
        self._connector.start_load_kv(None)

    def stall_kv_save(self, seconds):
        self._connector.seconds = seconds
        self._connector.wait_for_save()

    def stall_rebalance(self, seconds):
        """There are no experts here, so it gets no further than looking for its peers."""

        def slowly():
            time.sleep(seconds)
            raise LookupError

        with mock.patch.object(eplb_state, "get_ep_group", slowly):
            with contextlib.suppress(LookupError):
                object.__new__(eplb_state.EplbState).rearrange()
