"""A notable verdict with its culprit, words and advice, as far as one reader may see them."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from vllm_tracing.daemon.causes.blame import QUEUE_FOR_LIMITS
from vllm_tracing.daemon.causes.ledger import WAITS
from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.usage import prefills_within
from vllm_tracing.daemon.causes.verdict import Finding
from vllm_tracing.daemon.causes.wording import Details, MaySee, Wording, notable_losses
from vllm_tracing.schema import advice, settings
from vllm_tracing.schema.causes import CAPACITY, LONG_PROMPT, ROUTING, TOKENIZER, advice_for
from vllm_tracing.schema.records import NO_ROOM, NO_SPAN, REQUEST_SPAN_ID
from vllm_tracing.schema.verdict import Culprit, Verdict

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


def shown_to(finding: Finding, details: Details, may_see: MaySee) -> tuple[Verdict, dict[str, str]]:
    """With the keys of its culprit and of whoever held up its stream, by their spans' ids."""
    wording, verdict, keys = Wording(finding, details, may_see), replace(finding.verdict), []
    verdict.text = " ".join(wording.sentences())
    verdict.slow_step_detail = wording.slow_step_detail()
    subject, chunk = _remedy(finding, details)
    known = {**finding.history.settings} if finding.history else {}
    if (blame := finding.culprit) is not None:
        culprit = verdict.culprit = Culprit(blame.seconds, blame.cause)
        usage = blame.usage
        if usage and usage.key[REQUEST_SPAN_ID] != NO_SPAN and settings.names_culprits():
            culprit.span_id = usage.key[REQUEST_SPAN_ID]
        if may_see(blame.tenant):
            culprit.tenant, culprit.prefill_tokens = blame.tenant, blame.tokens or None
            known[advice.LONGEST_CHUNK] = chunk  # It tells of the culprit's prompt.
            if usage is not None:
                culprit.request_id = usage.request_id
                keys.append(usage.key)
    if details.hold and (blocker := details.hold.blocker) and may_see(blocker.tenant):
        keys.append(blocker.request_key)
    if found := advice_for(subject, known):
        verdict.advice, verdict.advice_for = found.text, subject
    return verdict, {key[REQUEST_SPAN_ID]: key for key in keys if key[REQUEST_SPAN_ID] != NO_SPAN}


def _remedy(finding: Finding, details: Details) -> Remedy:
    """Which advice fits, given what the request met. Often none does."""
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
