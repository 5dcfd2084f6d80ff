"""What is written of an engine's steps: each second's sums, single steps, and their model."""

from collections.abc import Mapping
from typing import Any

import msgspec

from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import (
    Amount,
    Attributed,
    Count,
    Seconds,
    Tokens,
    attribute,
    family,
)
from vllm_tracing.schema.engine import EngineSpan

_NOT_SUMS = ("kv_usage", "speed_change", "clock_steps")
_OF_ONE_WAIT = ("wait_reason", "holder", "holder_share")
_MOST_BUSY = 1.1  # Seconds in the parts of one second, with room for a drifting clock.


class EngineSecond(Attributed):
    """One second of the timeline. `vllm_tracing.timeline` puts several on one span."""

    running: Amount = attribute("vllm.timeline.running", 0.0)
    """Mean engine requests running."""
    waiting: Amount = attribute("vllm.timeline.waiting", 0.0)
    """Mean engine requests waiting."""
    kv_usage: Amount = attribute("vllm.timeline.kv_usage", 0.0)
    """The highest share of the KV cache in use."""
    steps: Count = attribute("vllm.timeline.steps", 0)
    """Steps that ended."""
    prefill_tokens: Tokens = attribute("vllm.timeline.prefill_tokens", 0)
    """Their prompt and recomputed tokens."""
    decode_tokens: Tokens = attribute("vllm.timeline.decode_tokens", 0)
    """Their other tokens, drafts included."""
    preemptions: Count = attribute("vllm.timeline.preemptions", 0)
    """Preemptions."""
    busy: Seconds = attribute("vllm.timeline.busy", 0.0)
    """The time spent in steps."""
    prefill: Seconds = attribute("vllm.timeline.prefill", 0.0)
    """The part of that which the step model gives to prefill."""
    slow_steps: Count = attribute("vllm.timeline.slow_steps", 0)
    """Slow steps that ended."""
    slow_step_times: dict[str, Seconds] = family("vllm.timeline.<slow_step_cause>")
    """The excess time of slow steps, for each cause whose name begins with `slow_step_`."""
    speed_change: Amount = attribute("vllm.timeline.speed_change", 0.0)
    """A lasting change: steps now take this many times as long."""
    clock_steps: Count = attribute("vllm.timeline.clock_steps", 0)
    """How often the wall clock has stepped back. Of a second that came twice, the later counts."""
    work_steps: Count = attribute("vllm.timeline.work.steps", 0)
    """The steps whose whole work is known. The `work` series compare speeds at equal work."""
    work_time: Seconds = attribute("vllm.timeline.work.time", 0.0)
    """Their time, without the excess of slow steps that has a known cause."""
    work_prefills: Count = attribute("vllm.timeline.work.prefills", 0)
    """Those of them that held a prefill."""
    work_sequences: Count = attribute("vllm.timeline.work.sequences", 0)
    """The sum of their sequences."""
    work_tokens: Tokens = attribute("vllm.timeline.work.tokens", 0)
    """The sum of their tokens."""
    work_attention: Count = attribute("vllm.timeline.work.attention", 0)
    """The pairs of tokens that their prefills attended to."""
    work_context: Tokens = attribute("vllm.timeline.work.context", 0)
    """The sum of their decoding requests' lengths."""
    wait_reason: str = attribute("vllm.timeline.wait_reason", "")
    """What the scheduler first left a request waiting for. A list, with a text for each second."""
    holder: str = attribute("vllm.timeline.holder", "")
    """In a wait for slots or KV blocks, the tenant that held most of them. A list too."""
    holder_share: Amount = attribute("vllm.timeline.holder_share", 0.0)
    """Its share of them."""
    gaps: dict[int, int] = msgspec.field(name="vllm.timeline.gaps", default_factory=dict)
    """The gaps between tokens, as a text for each second: `bucket:count` pairs, each bucket after
    the first counted from the one before. Bucket b is 1.04^b µs."""

    @property
    def slow_time(self) -> float:
        """The excess time of slow steps, whatever its cause."""
        return sum(self.slow_step_times.values())

    def add(self, other: "EngineSecond") -> None:
        """A second can come in parts, as when a step is found to be slow only later."""
        if other.clock_steps < self.clock_steps:
            return
        # Format 2 does not count the clock's steps, but a second that is too full shows one.
        came_again = other.clock_steps > self.clock_steps or self.busy + other.busy > _MOST_BUSY
        has_wait = bool(self.wait_reason)
        for name in self.__struct_fields__:
            mine, theirs = getattr(self, name), getattr(other, name)
            if came_again:
                setattr(self, name, theirs)
            elif name in _OF_ONE_WAIT:
                setattr(self, name, mine if has_wait else theirs)
            elif isinstance(mine, dict):
                mine.update({key: mine.get(key, 0) + amount for key, amount in theirs.items()})
            else:
                setattr(self, name, max(mine, theirs) if name in _NOT_SUMS else mine + theirs)


class StepModelNote(EngineSpan):
    """What an engine has learned of its step times."""

    span_name = names.STEP_MODEL_SPAN

    curve: str | None = attribute("vllm.step_model.curve")
    """Its coefficients in seconds, as JSON."""
    launch: str | None = attribute("vllm.step_model.launch")
    """Pairs of tokens and seconds, as JSON: launching a larger batch delays the step before it."""
    continued: Seconds | None = attribute("vllm.step_model.continued")
    """What a step with a prefill takes longer right after another."""
    steps: Count | None = attribute("vllm.step_model.steps")
    """The steps that it has learned from."""
    error: Amount | None = attribute("vllm.step_model.error")
    """The median relative error of recent steps."""
    prefill_error: Amount | None = attribute("vllm.step_model.prefill_error")
    """The same, of those that held a prefill."""
    balance: Amount | None = attribute("vllm.step_model.balance")
    """The last minute's expected step times over the real ones, without stalls. It should be 1."""
    problem: str | None = attribute("vllm.step_model.problem")
    """Why it should not be relied on, if so."""
    seen: str | None = attribute("vllm.step_model.seen")
    """The least and most `sequences`, `tokens`, `attention` and `context` in the batches that it
    has learned from, as JSON."""
    version: str | None = attribute("vllm.version")
    """vLLM's version."""
    config: dict[str, Any] = family("vllm.config.<setting>")
    """The engine's settings again, as a Collector's later files do not hold its start."""


class SampledSteps(EngineSpan):
    """Carries a `StepEvent` for each of up to 100 steps."""

    span_name = names.STEPS_SPAN


class StepEvent(Attributed):
    step: Count | None = attribute("step.id")
    """The same count as `scheduler.step`."""
    seconds: Seconds | None = attribute("step.duration")
    """With the forward pass. Overlapped steps count their shared time once."""
    running: Count | None = attribute("queue.running")
    """Requests running."""
    waiting: Count | None = attribute("queue.waiting")
    """Requests waiting."""
    prefill_tokens: Tokens | None = attribute("batch.prefill_tokens")
    """Prompt and recomputed tokens in the batch."""
    decode_tokens: Tokens | None = attribute("batch.decode_tokens")
    """The other tokens in the batch, drafts included."""
    finished: Count | None = attribute("batch.finished")
    """Requests that finished in this step."""
    preempted: Count | None = attribute("batch.preempted")
    """Requests preempted to plan this step."""
    kv_usage: Amount | None = attribute("kv.usage")
    """The share of the KV cache in use, from 0 to 1."""


def ranks_in_lock_step(settings: Mapping[str, Any]) -> int:
    """How many engines share each step, by a server's settings."""
    return int(settings.get("data_parallel_size", 1)) if settings.get("is_moe") else 1
