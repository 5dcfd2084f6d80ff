"""The verdict on `llm_request`: why it took as long as it did, and who caused that."""

from vllm_tracing.schema import causes
from vllm_tracing.schema.attributes import Attributed, Count, Seconds, Tokens, attribute, family


class Culprit(Attributed):
    """A request, a tenant or both. `TRACE_VLLM_NAME_CULPRITS` decides who learns which."""

    seconds: Seconds = attribute("vllm.culprit.time", 0.0)
    """The culprit's own share of the loss."""
    cause: str | None = attribute("vllm.culprit.cause")
    """The cause under which the culprit cost it that time."""
    span_id: str | None = attribute("vllm.culprit.span_id")
    """The id of the `llm_request` that cost it most, which an operator can search for."""
    request_id: str | None = attribute("vllm.culprit.request_id")
    """That request's own id. A span link leads to it."""
    tenant: str | None = attribute("vllm.culprit.tenant")
    """That request's tenant, or a tenant whose requests did so together."""
    prefill_tokens: Tokens | None = attribute("vllm.culprit.prefill_tokens")
    """That request's prompt tokens in the steps that they shared."""


class Verdict(Attributed):
    ledger: dict[str, Seconds] = family("vllm.cause.time.<cause>")
    """Its time for each cause; they add up to the span's length."""
    cause: str | None = attribute("vllm.cause.name")
    """Its largest loss, if that matters; else its own work. Sharing steps is the name only if it
    was unusual, has a culprit, or tripled the request's time."""
    slowdown: float | None = attribute("vllm.slowdown")
    """Its length over its own work: 1 if it had the engine to itself. Absent if it never ran."""
    ttft_ledger: dict[str, Seconds] = family("vllm.cause.ttft.<cause>")
    """The part of the ledger before the first token. The rest explains its time between tokens."""
    ttft_cause: str | None = attribute("vllm.cause.ttft_name")
    """The main cause of its time to first token."""
    text: str | None = attribute("vllm.cause.text")
    """The verdict in words, for a culprit, an unusual loss, a stall or a held stream."""
    unusual: bool = attribute("vllm.cause.unusual", False)
    """`true` if it lost far more than its engine's requests have lately."""
    advice: str | None = attribute("vllm.cause.advice")
    """What to change, given the server's settings; only beside a sentence."""
    advice_for: str | None = attribute("vllm.cause.advice_for")
    """What the advice is about: a cause, the reason for a cache miss, `long_prompt`, `capacity`
    or `routing`."""
    shared_by: Count | None = attribute("vllm.cause.shared_by")
    """How many requests caused its unusual loss, if none is the culprit."""
    unpriced: str | None = attribute("vllm.cause.unpriced")
    """Why the step model could not price some of its steps: `too_few_steps`, `poor_fit`,
    `encoder`, `lock_step` or `untraced`."""
    slow_step_rank: Count | None = attribute("vllm.slow_step.rank")
    """The worker that the evidence for most of its slow steps' time points to."""
    slow_step_detail: str | None = attribute("vllm.slow_step.detail")
    """The kernel, adapter or call behind that time, or a KV `load` or `save`; beside a sentence."""
    delayed_others: Seconds | None = attribute("vllm.delayed_others.time")
    """The time that it cost all other requests."""
    device_time: Seconds | None = attribute("vllm.device.time")
    """Its share of its steps' expected time, without slow steps and the host's delays."""
    culprit: Culprit | None = None

    @property
    def lost(self) -> float:
        return causes.time_lost(self.ledger)
