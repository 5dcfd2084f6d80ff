"""`vllm serve` with a real model on the CPU, and a client that times each token.

    with RealServer(directory, "--max-num-seqs", "4", model="openai/whisper-tiny") as server:
        ...  # As with tests.support.server.Server.

There is no device log here, so the truth comes from the client's clock.
"""

import random
import threading
import time
from itertools import pairwise

from benchmarks import workload
from tests.support.server import Server
from tests.support.waiting import eventually
from vllm_tracing import simulator

TENANT_HEADER = "x-tenant"
# For a slow machine: one thread computes every step.
TIMEOUT = 300
_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TRACE_VLLM_TENANT": f"header:{TENANT_HEADER}",
}
_prompts = random.Random(0)


class RealServer(Server):
    def __init__(self, directory, *args, env=None, **options):
        args = ("--dtype=float32", "--block-size=128", *args)
        super().__init__(directory, *args, env={**_CPU, **(env or {})}, **options)

    def environment(self):
        """Without the simulator's switch, vLLM finds the CPU."""
        variables = super().environment()
        del variables["OTEL_RESOURCE_ATTRIBUTES"]  # It says that the device is simulated.
        return {name: v for name, v in variables.items() if not name.startswith(simulator.SWITCH)}


class Stream:
    """A completion that is sent at once, and read by a thread of its own."""

    def __init__(self, server, tenant, prompt_tokens, output_tokens):
        self._server, self._output_tokens = server, output_tokens
        self.sent, self.token_times = time.monotonic(), []
        self._reply = server.complete(
            workload.token_ids(_prompts, prompt_tokens),
            max_tokens=output_tokens,
            ignore_eos=True,
            return_token_ids=True,
            stream=True,
            wait=False,
            headers={TENANT_HEADER: tenant},
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while len(self.token_times) < self._output_tokens:
            event = self._reply.next_event()
            self.id = event["id"]
            self.token_times += [time.monotonic()] * len(event["choices"][0]["token_ids"])
        _ = self._reply.text

    def wait_for_tokens(self, count):
        eventually(lambda: len(self.token_times) >= count, f"{count} tokens", TIMEOUT, 0.01)
        return self

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise(self.token_times)]

    @property
    def time_to_first_token(self):
        return self.token_times[0] - self.sent

    def verdict(self):
        """Wait for the end, and return the attributes of its `llm_request`."""
        self._reader.join(TIMEOUT)
        assert len(self.token_times) == self._output_tokens
        return self._server.trace(self._reply).attributes
