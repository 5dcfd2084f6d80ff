"""What a request asks of the simulator, through `vllm_xargs` or `SamplingParams.extra_args`."""

import dataclasses
import math
from typing import Any

from vllm_tracing import guard

PREFIX = "sim_"


@dataclasses.dataclass(frozen=True)
class Orders:
    # The device fails, or stands still, in the step that follows this many output tokens.
    crash_after: float | None = None
    freeze_after: float | None = None
    freeze_seconds: float = 0.0
    # The worker's process, which by default is the core, collects garbage before that step.
    gc_after: float | None = None
    gc_seconds: float = 0.0
    # From that step on, for `slow_seconds`, every step takes `slow_factor` times as long.
    slow_after: float | None = None
    slow_factor: float = 1.0
    slow_seconds: float = math.inf
    # How many tokens of each of its drafts are right.
    right_drafts: float | None = None
    # Its answer, which the end-of-sequence token follows.
    text: str | None = None
    # Added to the time that its grammar takes to compile.
    grammar_seconds: float = 0.0
    # How much of its prompt the simulated KV connector holds, how long loading that takes, and
    # that the load fails: (1) a synchronous one, (2) an asynchronous one.
    remote_tokens: float = 0.0
    remote_seconds: float = 0.0
    remote_fails: float = 0.0
    # For how long after its end the connector keeps its blocks, as a prefill node does.
    keep_seconds: float = 0.0


NONE = Orders()
_TEXT = PREFIX + "text"
_KNOWN = [PREFIX + field.name for field in dataclasses.fields(Orders)]


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def of(sampling_params: Any) -> Orders:
    extra = getattr(sampling_params, "extra_args", None)
    if not extra:
        return NONE
    values: dict[str, Any] = {}
    for name, value in extra.items():
        if name in _KNOWN and (isinstance(value, str) if name == _TEXT else _is_amount(value)):
            values[name.removeprefix(PREFIX)] = value
        elif name.startswith(PREFIX):
            guard.warn(
                "simulator orders",
                f"The simulator ignores {name[:40]!r}: it takes a string for {_TEXT}, and a number "
                f"of 0 or more for {', '.join(known for known in _KNOWN if known != _TEXT)}.",
            )
    return Orders(**values) if values else NONE
