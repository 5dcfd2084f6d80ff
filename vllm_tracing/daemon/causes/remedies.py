"""Which advice fits a verdict, given what the request met. Often none does."""

from collections import Counter
from typing import NamedTuple

from vllm_tracing.daemon.causes.ledger import FOR_ROOM, FOR_STEPS, queue_causes
from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.causes.wording import Details, losses_to_mention
from vllm_tracing.schema import advice
from vllm_tracing.schema.causes import FULL_BATCHES, LONG_PROMPT, ROUTING, TOKENIZER, WAIT_REASONS
from vllm_tracing.schema.records import NO_ROOM

_BEHIND_PREFILLS = ("others_prefill", "queue_running_step", "queue_token_budget")
_LIMITS = queue_causes((*FOR_STEPS, *FOR_ROOM))
# A chunk is worth cutting from this many tokens on, or from half of a smaller budget.
_LONG_CHUNK = 1024
# Lowering a limit helps only if the steps reached this share of it.
_NEAR = 0.75
_MOST_LOOKED_AT = 512  # Prefills.


class Remedy(NamedTuple):
    subject: str | None = None  # See `schema.causes.advice_for`.
    longest_chunk: int = 0


def remedy(
    causes: Causes, details: Details, history: StepHistory | None, start: int, end: int
) -> Remedy:
    if causes.culprit is None and causes.unusual is None:
        return Remedy("api_blocked" if details.hold and details.hold.by == "api_busy" else None)
    cause = losses_to_mention(causes)[0]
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
    if history is not None and cause == "others_decode":
        slots = history.settings.get(advice.slot_limit(history.settings))
        if slots and history.holders.held().holders >= _NEAR * slots:
            return Remedy(FULL_BATCHES)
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
    tokens: Counter[int] = Counter()
    for cost in costs[-_MOST_LOOKED_AT:]:
        tokens[cost.end] += cost.tokens
    is_reached = cause == "queue_token_budget" or max(tokens.values(), default=0) >= _NEAR * budget
    return Remedy(cause if is_reached else None)
