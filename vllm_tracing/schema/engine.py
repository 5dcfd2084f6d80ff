"""The spans that are about an engine as a whole: its start, freezes and crashes."""

from typing import Any

from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import (
    Amount,
    Attributed,
    Count,
    Seconds,
    Spanned,
    Tokens,
    attribute,
    family,
)


class EngineSpan(Spanned):
    engine: Count | None = attribute("vllm.engine.index")
    """The engine's data-parallel rank."""


class Batch(Attributed):
    """The steps that were unfinished at a freeze or a crash."""

    steps: list[str] | None = attribute("vllm.batch.steps")
    """The unfinished steps, oldest first."""
    size: Count | None = attribute("vllm.batch.size")
    """Engine requests in them."""
    prefill_tokens: Tokens | None = attribute("vllm.batch.prefill_tokens")
    """Their prompt and recomputed tokens."""
    decode_tokens: Tokens | None = attribute("vllm.batch.decode_tokens")
    """Their other tokens."""
    request_ids: list[str] | None = attribute("vllm.batch.request_ids")
    """Up to 128 of their requests, newest first. Each sampled one also has a link."""
    joined_ids: list[str] | None = attribute("vllm.batch.joined_request_ids")
    """Those that had just joined: no step of theirs had finished."""
    joined: Count | None = attribute("vllm.batch.joined")
    """How many had just joined."""
    running: Count | None = attribute("vllm.queue.running")
    """Engine requests that were running."""
    waiting: Count | None = attribute("vllm.queue.waiting")
    """Engine requests that were waiting in the scheduler."""
    kv_usage: Amount | None = attribute("vllm.kv.usage")
    """The share of the KV cache in use."""


class Incident(EngineSpan):
    """A start or one of its stages, a freeze or a crash."""

    error_type: str | None = attribute("error.type")
    """The class of the exception that ended it, or `process_died`."""
    pid: Count | None = attribute("process.pid")
    """The process that stood still or died."""
    batch: Batch | None = None


class Startup(Incident):
    span_name = names.STARTUP_SPAN

    version: str | None = attribute("vllm.version")
    """vLLM's version."""
    config: dict[str, Any] = family("vllm.config.<setting>")
    """A setting that bears on latency, by the name of its flag, such as `max_num_seqs`; and
    `model`, the served name."""
    failed_stage: str | None = attribute("vllm.startup.failed_stage")
    """The stage in which the start failed."""
    stack: str | None = attribute("vllm.startup.stack")
    """`file:line function` for each frame of its exception, innermost last."""
    observed: bool = attribute("vllm.startup.observed", True)
    """`false` if only the settings are known, as after a restart of the export process. The span
    then has no length."""


class Freeze(Incident):
    span_name = names.FREEZE_SPAN

    id: str | None = attribute("vllm.freeze.id")
    """The same on both spans of one freeze. Both begin when it did."""
    of: str | None = attribute("vllm.freeze.of")
    """What stood still: `step`, or `event_loop` in an API server."""
    state: str | None = attribute("vllm.freeze.state")
    """`ongoing` on the first span. On the second, which has its whole length: `recovered`, `died`,
    or `unknown` if tracing was paused or stopped first."""
    text: str | None = attribute("vllm.freeze.text")
    """The sentence in the log."""
    expected: Seconds | None = attribute("vllm.freeze.expected")
    """What the step should have taken, if the step model fits."""
    stacks: list[str] | None = attribute("vllm.freeze.stacks")
    """One text for each thread: its name, then `file:line function` for each frame, innermost last.
    Then the main thread of each worker, as `rank N: name`. A silent process has none."""
    ranks: list[Count] | None = attribute("vllm.freeze.ranks")
    """The workers that the others were waiting for, if some stood out."""
    threads: list[str] | None = attribute("vllm.freeze.threads")
    """What the kernel says of the process and its workers."""


class Crash(Incident):
    span_name = names.CRASH_SPAN

    id: str | None = attribute("vllm.crash.id")
    """Also on each request that it ended."""
    kind: str | None = attribute("vllm.crash.kind")
    """`exception`, or `killed` if the process ended without a word."""
    text: str | None = attribute("vllm.crash.text")
    """The sentence in the log."""
    stack: str | None = attribute("vllm.crash.stack")
    """`file:line function` for each frame of the exception, innermost last."""
    signal: str | None = attribute("vllm.crash.signal")
    """The signal that killed it, such as `SIGSEGV`, if its parent could tell."""
    out_of_memory: bool = attribute("vllm.crash.out_of_memory", False)
    """`true` if the kernel killed a process of this control group for lack of memory just then."""


class CrashMark(Attributed):
    """On the `llm_request` and `llm_core` spans of the requests that a crash ended."""

    id: str | None = attribute("vllm.crash.id")
    """The crash that ended it. A link leads there."""
    role: str | None = attribute("vllm.crash.role")
    """`in_step` if it was in an unfinished step, else `running`, `waiting` or `other_engine`.
    `unknown` if a killed core had not reported it yet."""
    just_joined: bool | None = attribute("vllm.crash.just_joined")
    """With `in_step`: whether no step of its own had finished yet."""
