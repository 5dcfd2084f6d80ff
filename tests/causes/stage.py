"""One engine on which every limit of the scheduler can be reached, and the means to load it."""

import contextlib
import functools
import importlib.util
import math
import random
from pathlib import Path

from tests.causes.device import DeviceLog
from tests.support.process import require_vllm
from tests.support.server import Server
from tests.support.traces import Caller
from tests.support.waiting import eventually
from vllm_tracing import simulator

MAX_LENGTH, SEQUENCES, TOKEN_BUDGET, BLOCKS = 8192, 4, 1024, 520
KV_TOKENS = (BLOCKS - 1) * 16  # vLLM keeps one block back.
ADAPTERS = ("first-adapter", "second-adapter")


@functools.cache
def has_option(name):
    """Whether this release's engine takes the option; found without importing vLLM."""
    require_vllm()
    source = Path(importlib.util.find_spec("vllm").origin).parent / "engine" / "arg_utils.py"
    return f'"{name}"' in source.read_text()


def lora_args(directory):
    modules = [f"{name}={simulator.make_adapter(directory / name)}" for name in ADAPTERS]
    return ["--enable-lora", "--max-loras", "1", "--lora-modules", *modules]


@contextlib.contextmanager
def open_stage(directory, *args, env=None, seed=0, **speed):
    limits = {
        "--max-model-len": MAX_LENGTH,
        "--max-num-seqs": SEQUENCES,
        "--max-num-batched-tokens": TOKEN_BUDGET,
        "--num-gpu-blocks-override": BLOCKS,
    }
    fixed = [f"{option}={value}" for option, value in limits.items()]
    fixed += [*simulator.CONNECTOR_ARGS, *lora_args(directory)]
    # The mode opens /pause and /resume. A forked core starts sooner.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork", **(env or {})}
    with Server(directory, *fixed, *args, env=env, **speed) as server:
        stage = Stage(server, seed)
        # The first grammar also builds the compiler, for a second or more.
        stage.finish(stage.send(8, 2, structured_outputs={"choice": ["warm", "up"]}))
        yield stage


class Stage:
    def __init__(self, server, seed):
        self.server, self.device = server, DeviceLog(server.device_log_path)
        self._random = random.Random(seed)
        self._open = []

    def send(self, prompt_tokens, max_tokens, *, caller=None, headers=None, **fields):
        """Stream the answer to a new prompt. The reply's `name` is in the request's id."""
        caller = caller or Caller()
        orders = {name: fields.pop(name) for name in list(fields) if name.startswith("sim_")}
        reply = self.server.complete(
            self._random.choices(range(1000, 40000), k=prompt_tokens),
            max_tokens=max_tokens,
            stream=True,
            wait=False,
            vllm_xargs=orders,
            caller=caller,
            headers={"X-Request-Id": caller.trace_id, "X-Tenant": "ours", **(headers or {})},
            **fields,
        )
        reply.name = caller.trace_id
        self._open.append(reply)
        return reply

    def hold(self, prompt_tokens=16, **fields):
        """Start a stream that decodes until it is released. Its cache loads in no time."""
        max_tokens = min(MAX_LENGTH - prompt_tokens, 2000)
        reply = self.send(prompt_tokens, max_tokens, sim_remote_tokens=prompt_tokens, **fields)
        reply.next_event()
        return reply

    def release(self, *replies):
        for reply in replies:
            self._open.remove(reply)
            reply.hang_up()

    def finish(self, *replies):
        for reply in replies:
            self._open.remove(reply)
            assert reply.status == 200 and reply.text.rstrip().endswith("[DONE]"), reply.text

    def free_tokens(self):
        """The room in the KV cache, if the latest step had every running request in it."""
        lengths = map(sum, self.device.steps[-1]["requests"].values())
        return KV_TOKENS - sum(16 * math.ceil(length / 16) for length in lengths)

    def until(self, probe, what):
        return eventually(probe, what, timeout=60, interval=0.01)

    def until_scheduled(self, reply):
        self.until(lambda: self.device.turns(reply.name), f"{reply} to reach the device")

    def command(self, path):
        reply = self.server.post(path, {})
        assert reply.status == 200, reply.text

    def preempt_all(self):
        """As before a weight update: the running requests stay, and lose their cache."""
        self.command("/pause?mode=keep&clear_cache=true")
        self.command("/resume")

    def clear(self):
        """Hang up on whatever still runs, and wait until the engine is empty."""
        self.release(*self._open)
        self.server.assert_no_state_left()
