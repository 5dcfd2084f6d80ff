"""Which advice fits a verdict, given what the request met. Often none does."""

from collections import Counter
from typing import NamedTuple

from vllm_tracing.daemon.causes.ledger import FOR_ROOM, FOR_STEPS, queue_causes
from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.causes.wording import Details, notable_losses
from vllm_tracing.schema import advice
from vllm_tracing.schema.causes import CAPACITY, LONG_PROMPT, ROUTING, TOKENIZER, WAIT_REASONS
from vllm_tracing.schema.records import NO_ROOM

_BEHIND_PREFILLS = ("others_prefill", "queue_running_step", "queue_token_budget")
_LIMITS = queue_causes((*FOR_STEPS, *FOR_ROOM))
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


def remedy(
    causes: Causes, details: Details, history: StepHistory | None, start: int, end: int
) -> Remedy:
    if not causes.is_notable:
        cause = "api_blocked" if details.hold and details.hold.by == "api_busy" else ""
    else:
        cause = notable_losses(causes)[0][0]
    if cause in ("api_blocked", ""):
        # More processes are no use to a loop that got no CPU.
        return Remedy(cause if cause and not details.loop_was_idle else None)
    seconds = causes.times[cause]
    if cause.removeprefix("queue_") in WAIT_REASONS and causes.slow_while_waiting >= seconds / 2:
        return Remedy()  # No limit would have helped against a step that stood still.
    if cause in _LIMITS and (details.room_elsewhere or 0.0) >= seconds / 2:
        return Remedy(ROUTING)
    if cause == "cache_miss" and details.miss is not None:
        return Remedy(details.miss.reason)
    if cause == "preempted" or (cause == "queue_kv_cache" and NO_ROOM in details.preempted_for):
        return Remedy("preempted" if NO_ROOM in details.preempted_for else None)
    if cause == TOKENIZER and details.waited_for_media:
        return Remedy()  # No setting gives media more than their one thread.
    if history is not None and cause in _BEHIND_PREFILLS:
        return _behind_prefills(cause, causes, history, start, end)
    return Remedy(cause)


def _behind_prefills(
    cause: str, causes: Causes, history: StepHistory, start: int, end: int
) -> Remedy:
    settings = history.settings
    budget = settings.get(advice.token_limit(settings))
    if not budget or settings.get("enable_chunked_prefill") is False:
        return Remedy(cause)
    first, last = history.prefills_since(start), history.prefills_since(end)
    costs = history.prefill_costs[first : last + 1]
    culprit = causes.culprit.usage if causes.culprit and cause in causes.culprit.causes else None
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
