"""Methods for vLLM's real CPU worker, which a test calls through `/collective_rpc`."""

import time

from vllm_tracing.simulator import clock

_STALLS = {"sleep": time.sleep, "gc": clock._collect_garbage_for}


class Stalls:
    def stall_now(self, seconds):
        time.sleep(float(seconds))

    def stall_next_step(self, rank, kind, seconds):
        """Before the forward pass, so that the other rank waits in a real collective."""

        def stall(*_):
            hook.remove()
            _STALLS[kind](float(seconds))

        if self.rank == int(rank):
            hook = self.model_runner.model.register_forward_pre_hook(stall)
