"""Puts a request together: its cores, a verdict if it has none, and its culprit."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from msgspec.structs import astuple

from vllm_tracing.analysis.model import Core, Request
from vllm_tracing.schema import names
from vllm_tracing.schema.causes import NO_LOSS, advice_for, threshold
from vllm_tracing.schema.verdict import Verdict

_CAUSE_OF_PART = {"prefill": "own_prefill", "decode": "own_decode", "recompute": "preempted"}


def main_core(request: Request) -> Core:
    """The core whose phases `times` gives.

    It need not be the last to end, as a core runs on for a moment after a stop string. Where none
    is marked, take the one whose phases, cut where the response began to end, fit those times best.
    """
    if marked := [core for core in request.cores if core.followed]:
        return marked[-1]
    times = request.times
    limit = request.end_ns - round(times.get("respond", 0.0) * 1e9)

    def misfit(core: Core) -> tuple[float, int]:
        own = dict.fromkeys(names.CORE_PHASES, 0.0)
        for phase in core.phases:
            own[phase.name] += max(min(phase.end_ns, limit) - phase.start_ns, 0) / 1e9
        error = sum(abs(seconds - times.get(name, 0.0)) for name, seconds in own.items())
        return round(error, 5), abs(core.end_ns - limit)

    best = min(request.cores, key=misfit)
    # If none fits, the times follow several in turn.
    return best if misfit(best)[0] < 0.05 else max(request.cores, key=attrgetter("end_ns"))


def request_for(core: Core) -> Request:
    """A core with no `llm_request`: on another host, in a cut file, or in an old format."""
    request = Request(*astuple(core)[:5])
    request.id, request.core_only = core.id or core.span_id, True
    for phase in core.phases:
        request.times[phase.name] = request.times.get(phase.name, 0.0) + phase.seconds
    outcomes = {"stopped": "success", "length": "success", "aborted": "abort"}
    request.outcome = core.abort_reason or outcomes.get(core.finish_status or "", "unknown")
    if not core.abort_reason and (core.error_type or core.finish_status == "error"):
        request.outcome = "engine_error"
    request.server, request.cores, request.main_core = core.server, (core,), core
    request.error_type, request.partial = core.error_type, core.partial
    request.input_tokens, request.output_tokens = core.prompt_tokens, core.output_tokens
    request.verdict = Verdict()
    return request


def derive_verdict(request: Request, others_prefill: float = 0.0) -> None:
    """The nearest that its phases give. `others_prefill` is taken out of its decode."""
    verdict, request.is_derived = request.verdict, True
    phases = request.main_core.phases if request.main_core else ()
    ledger: defaultdict[str, float] = defaultdict(float)
    for part, seconds in request.times.items():
        if part in ("queue", "preempted"):
            waits = [phase for phase in phases if phase.name == part]
            reason = max(waits, key=attrgetter("seconds")).wait_reason if waits else None
            part = f"queue_{reason or 'unknown'}"
        ledger[_CAUSE_OF_PART.get(part, part)] += seconds
    if shared := min(others_prefill, ledger.get("own_decode", 0.0)):
        ledger["own_decode"] -= shared
        ledger["others_prefill"] = shared
    verdict.ledger = dict(ledger)
    worst = max(ledger.keys() - NO_LOSS, key=lambda cause: (ledger[cause], cause), default=None)
    if worst is None or ledger[worst] < threshold(request.seconds):
        verdict.cause = max(ledger, key=ledger.__getitem__, default=None)
        return
    verdict.cause = worst
    # Sharing steps is how a busy server works, so it gets advice only with a culprit.
    if worst not in ("others_prefill", "queue_running_step") or verdict.culprit:
        subject = "preempted" if worst == "queue_kv_cache" and request.preemptions else worst
        if advice := advice_for(subject, request.server.settings):
            verdict.advice, verdict.advice_for = advice.text, subject


def link_culprits(requests: Sequence[Request]) -> None:
    """By the span id, which a back end's copy of a caller's trace has too."""
    blamed = [(request, blame) for request in requests if (blame := request.blame)]
    span_ids = {blame.span_id for _, blame in blamed}
    ids = {blame.request_id for _, blame in blamed}
    by_span = {
        half.span_id: request
        for request in requests
        for half in request.handover or (request,)
        if half.span_id in span_ids
    }
    # Clients can repeat an id, so it stands in for a span id only where it is unique.
    by_id: dict[str | None, Request | None] = {}
    for request in requests:
        if request.id in ids:
            by_id[request.id] = None if request.id in by_id else request
    victims: defaultdict[Request, list[Request]] = defaultdict(list)
    for victim, blame in sorted(blamed, key=lambda pair: -pair[1].seconds):
        culprit = by_span.get(blame.span_id or "")
        if culprit is None and (namesake := by_id.get(blame.request_id)):
            overlaps = namesake.start_ns < victim.end_ns and victim.start_ns < namesake.end_ns
            if overlaps and (blame.span_id is None or namesake.core_only):
                culprit = namesake
        if culprit is not None and culprit is not victim:
            victim.culprit = culprit
            blame.request_id = blame.request_id or culprit.id
            blame.tenant = blame.tenant or culprit.tenant
            victims[culprit].append(victim)
    for culprit, its_victims in victims.items():
        culprit.victims = its_victims
