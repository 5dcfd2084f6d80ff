"""What a request asks of the simulator, through `vllm_xargs` or `SamplingParams.extra_args`."""

import math
from typing import Any

import msgspec

from vllm_tracing import guard
from vllm_tracing.simulator.curves import Amount

PREFIX = "sim_"


class Orders(msgspec.Struct, forbid_unknown_fields=True, rename=lambda name: PREFIX + name):
    # The device fails, or stands still, in the step that follows this many output tokens.
    crash_after: Amount | None = None
    freeze_after: Amount | None = None
    freeze_seconds: Amount = 0.0
    # The worker's process, which by default is the core, collects garbage before that step.
    gc_after: Amount | None = None
    gc_seconds: Amount = 0.0
    # From that step on, for `slow_seconds`, every step takes `slow_factor` times as long.
    slow_after: Amount | None = None
    slow_factor: Amount = 1.0
    slow_seconds: Amount = math.inf
    # How many tokens of each of its drafts are right.
    right_drafts: Amount | None = None
    # Its answer, which the end-of-sequence token follows.
    text: str | None = None
    # Added to the time that its grammar takes to compile.
    grammar_seconds: Amount = 0.0
    # How much of its prompt the simulated KV connector holds, how long loading that takes, and
    # that the load fails: (1) a synchronous one, (2) an asynchronous one.
    remote_tokens: Amount = 0.0
    remote_seconds: Amount = 0.0
    remote_fails: Amount = 0.0
    # For how long after its end the connector keeps its blocks, as a prefill node does.
    keep_seconds: Amount = 0.0


NONE = Orders()


def of(sampling_params: Any) -> Orders:
    extra = getattr(sampling_params, "extra_args", None) or {}
    given = {name: value for name, value in extra.items() if name.startswith(PREFIX)}
    try:
        return msgspec.convert(given, Orders) if given else NONE
    except msgspec.ValidationError as problem:
        guard.warn("simulator orders", f"The simulator ignores a request's orders: {problem}")
        return NONE
