"""Which advice fits a verdict, given what the request met. Often none does."""

from collections import Counter
from typing import NamedTuple

from vllm_tracing.daemon.causes.blame import QUEUE_FOR_LIMITS
from vllm_tracing.daemon.causes.ledger import WAITS
from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.usage import prefills_within
from vllm_tracing.daemon.causes.verdict import Finding
from vllm_tracing.daemon.causes.wording import Details, notable_losses
from vllm_tracing.schema import advice
from vllm_tracing.schema.causes import CAPACITY, LONG_PROMPT, ROUTING, TOKENIZER
from vllm_tracing.schema.records import NO_ROOM

_BEHIND_PREFILLS = ("others_prefill", "queue_running_step", "queue_token_budget")
# A chunk is worth cutting from this many tokens on, or from half of a smaller budget.
_LONG_CHUNK = 1024
# Lowering a limit helps only if the steps reached this share of it.
_NEAR = 0.75
# A higher budget saves only the part of a step that is not prefill. Past this, that is too little.
_MOSTLY_PREFILL = 0.7
_MOST_LOOKED_AT = 512  # Prefills.


class Remedy(NamedTuple):
    subject: str | None = None  # See `schema.causes.advice_for`.
    longest_chunk: int = 0


def remedy(finding: Finding, details: Details) -> Remedy:
    if not finding.is_notable:
        cause = "api_blocked" if details.hold and details.hold.by == "api_busy" else ""
    else:
        cause = notable_losses(finding)[0][0]
    if cause in ("api_blocked", ""):
        # More processes are no use to a loop that got no CPU.
        return Remedy(cause if cause and not details.loop_was_idle else None)
    seconds = finding.ledger.times[cause]
    if cause in WAITS and finding.ledger.slow_while_waiting >= seconds / 2:
        return Remedy()  # No limit would have helped against a step that stood still.
    if cause in QUEUE_FOR_LIMITS and details.room_elsewhere >= seconds / 2:
        return Remedy(ROUTING)
    if cause == "cache_miss" and details.miss is not None:
        return Remedy(details.miss.reason)
    if cause == "preempted" or (cause == "queue_kv_cache" and NO_ROOM in details.preempted_for):
        return Remedy("preempted" if NO_ROOM in details.preempted_for else None)
    if cause == TOKENIZER and details.waited_for_media:
        return Remedy()  # No setting gives media more than their one thread.
    if finding.history is not None and cause in _BEHIND_PREFILLS:
        return _behind_prefills(cause, finding, finding.history)
    return Remedy(cause)


def _behind_prefills(cause: str, finding: Finding, history: StepHistory) -> Remedy:
    settings = history.settings
    budget = settings.get(advice.token_limit(settings))
    if not budget or settings.get("enable_chunked_prefill") is False:
        return Remedy(cause)
    costs = prefills_within(history.prefill_costs, finding.ledger.start, finding.ledger.end)
    culprit = finding.culprit.usage if finding.culprit and cause in finding.culprit.causes else None
    chunk = max([cost.tokens for cost in costs if cost.usage is culprit], default=0)
    if culprit and chunk // max(culprit.members, 1) >= min(_LONG_CHUNK, budget / 2):
        return Remedy(LONG_PROMPT, chunk)
    costs = costs[-_MOST_LOOKED_AT:]
    tokens: Counter[tuple[int, int]] = Counter()  # By the step's start and end.
    for cost in costs:
        tokens[cost.start, cost.end] += cost.tokens
    if cause == "queue_token_budget":
        in_steps = sum([end - start for start, end in tokens]) / 1e9
        is_saturated = sum([cost.share for cost in costs]) > _MOSTLY_PREFILL * in_steps
        return Remedy(CAPACITY if is_saturated else cause)
    return Remedy(cause if max(tokens.values(), default=0) >= _NEAR * budget else None)
