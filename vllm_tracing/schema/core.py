"""`llm_core`, its phases and its events: one engine request's way through the scheduler."""

from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import Attributed, Count, Seconds, Spanned, Tokens, attribute
from vllm_tracing.schema.engine import CrashMark, EngineSpan


class Core(EngineSpan):
    span_name = names.CORE_SPAN

    id: str | None = attribute("vllm.request.id")
    """The engine's id for this prompt and choice."""
    error_type: str | None = attribute("error.type")
    """As on `llm_request`."""
    partial: bool = attribute("vllm.partial", False)
    """As on `llm_request`."""
    abort_reason: str | None = attribute("vllm.abort.reason")
    """The outcome that cut it short."""
    abort_unconfirmed: bool = attribute("vllm.abort.unconfirmed", False)
    """`true` if only the core reported it, to which a stop string looks like an abort."""
    followed: bool = attribute("vllm.followed", False)
    """`true` on those of several cores that the request's phases follow."""
    preemptions: Count | None = attribute("vllm.preemption.count")
    """How often it was preempted."""
    recomputed_tokens: Tokens | None = attribute("vllm.preemption.recomputed_tokens")
    """Tokens computed again because of preemption."""
    local_cached_tokens: Tokens | None = attribute("vllm.cache.local_tokens")
    """Prompt tokens found in the local prefix cache."""
    external_cached_tokens: Tokens | None = attribute("vllm.cache.external_tokens")
    """Prompt tokens loaded by a KV connector."""
    miss_reason: str | None = attribute("vllm.cache.miss.reason")
    """Why the prefix cache lacked part of its prompt: see the reasons."""
    missed_tokens: Tokens | None = attribute("vllm.cache.miss.tokens")
    """Tokens that it computed, and that had been computed before."""
    miss_age: Seconds | None = attribute("vllm.cache.miss.age")
    """The time since those tokens were last in use."""
    prefix_parts: str | None = attribute("vllm.cache.prefix.parts")
    """In the trace file only: a serial number for each part of the prompt, such as `1-4,90`. Within
    one run of a server, equal numbers mean an equal prefix."""
    prefix_stride: Tokens | None = attribute("vllm.cache.prefix.stride")
    """In the trace file only: the tokens in each such part."""
    drafted_tokens: Tokens | None = attribute("vllm.spec_decode.drafted_tokens")
    """Draft tokens, if every step drafted in full, or with `--per-request-spec-decode-metrics`."""
    accepted_tokens: Tokens | None = attribute("vllm.spec_decode.accepted_tokens")
    """Accepted draft tokens. Without that flag, only those in the output, and not after a
    preemption."""
    other_engine_had_room: Seconds | None = attribute("vllm.wait.other_engine_had_room")
    """The part of its wait in the queue during which another engine on the host had no queue and a
    free slot."""
    longest_gap: Seconds | None = attribute("vllm.stall.longest_gap")
    """The longest time between two of its tokens, preemption included."""
    phases_omitted: Count = attribute("vllm.phases.omitted", 0)
    """Phase spans left out, past the first 1,024. Totals include them."""
    events_omitted: Count = attribute("vllm.events.omitted", 0)
    """Events left out, past the first 2,048."""
    crash: CrashMark | None = None


class Phase(Spanned):
    """The span `vllm.<name>`, for each of `names.CORE_PHASES`."""

    name: str
    wait_reason: str | None = attribute("vllm.wait.reason")
    """On `vllm.queue` and `vllm.preempted`: what held it longest."""


class Milestone(Attributed):
    """The event `journey.<name>`, with how far the request had come."""

    name: str
    time: int
    step: Count | None = attribute("scheduler.step")
    """Counts `schedule()` calls from 1."""
    phase: str | None = attribute("phase")
    """The phase that it entered, such as `prefill`; on FINISHED, the one it ended in."""
    prefill_done: Tokens | None = attribute("prefill.done_tokens")
    """A high-water mark, cached tokens included: preemption never lowers it."""
    prefill_total: Tokens | None = attribute("prefill.total_tokens")
    """The prompt's length."""
    decode_done: Tokens | None = attribute("decode.done_tokens")
    """Tokens generated so far."""
    preemptions: Count | None = attribute("num_preemptions")
    """Preemptions so far."""
    schedule_kind: str | None = attribute("schedule.kind")
    """On SCHEDULED: `FIRST` or `RESUME`."""
    max_tokens: Tokens | None = attribute("decode.max_tokens")
    """The most that it may generate."""
    finish_status: str | None = attribute("finish.status")
    """On FINISHED: `stopped`, `length`, `aborted`, `ignored` or `error`."""
