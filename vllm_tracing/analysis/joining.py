"""Puts a request together: its cores, their phases, a verdict if it has none, and its culprit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import cast

from msgspec.structs import astuple

from vllm_tracing.analysis.model import Core, Request, Server
from vllm_tracing.analysis.otlp import Span
from vllm_tracing.analysis.upgrade import Upgrade
from vllm_tracing.schema import names
from vllm_tracing.schema.attributes import from_attributes, name_of
from vllm_tracing.schema.causes import NO_LOSS, advice_for, threshold
from vllm_tracing.schema.core import Milestone, Phase
from vllm_tracing.schema.verdict import Verdict

_PHASE_SPANS = {f"vllm.{phase}": phase for phase in names.CORE_PHASES}
_WAITS, _WAIT_REASON = ("queue", "preempted"), name_of(Phase, "wait_reason")
_CAUSE_OF_PART = {"prefill": "own_prefill", "decode": "own_decode", "recompute": "preempted"}


class Joiner:
    """Spans are kept by their trace id followed by their span id, so a repeated one counts once."""

    def __init__(self) -> None:
        self._requests: dict[str, Request] = {}
        self._cores: dict[str, Core] = {}
        self._phases: defaultdict[str, list[Phase]] = defaultdict(list)  # By their core.
        self._upgrade = Upgrade()
        self.has_met_namesakes = False  # Spans of another tracer, under our names.
        self.has_late_cores = False  # They came after their request's row had been made.

    def add(self, span: Span, server: Server) -> bool:
        """False if it is no part of a request."""
        if name := _PHASE_SPANS.get(span.name or ""):
            phase = Phase(*span.identity(), name)
            if name in _WAITS and (reason := span.bare_attributes().get(_WAIT_REASON)):
                phase.wait_reason = str(reason)
            self._phases[phase.trace_id + phase.parent_id].append(phase)
            return True
        if span.name not in (names.CORE_SPAN, names.REQUEST_SPAN):
            return False
        add = self._add_core if span.name == names.CORE_SPAN else self._add_request
        self.has_met_namesakes |= not (is_ours := add(span, server))
        return is_ours

    def _add_request(self, span: Span, server: Server) -> bool:
        request = from_attributes(Request, span.bare_attributes(), *span.identity())
        if not request.outcome and not request.times:
            return False
        request.server, request.verdict = server, request.verdict or Verdict()
        request.id = request.id or request.response_id or request.span_id
        request.outcome = request.outcome or "unknown"
        # No tool shows captured content, which could be most of a file.
        request.input_messages = request.output_messages = None
        if (blame := request.blame) and request.culprit_id and (link := span.first_link()):
            request.linked_trace_id, blame.span_id = link.trace_id, blame.span_id or link.span_id
        self._requests.setdefault(request.trace_id + request.span_id, request)
        return True

    def _add_core(self, span: Span, server: Server) -> bool:
        attributes = span.bare_attributes()
        core = from_attributes(Core, attributes, *span.identity())
        if core.id is None and core.engine is None:
            return False
        last = from_attributes(Milestone, span.last_event(), "", 0)
        core.server, core.finish_status, core.last_phase = server, last.finish_status, last.phase
        core.prompt_tokens, core.output_tokens = last.prefill_total, last.decode_done
        if core.preemptions is None:
            core.preemptions = last.preemptions or 0
        self._cores.setdefault(core.trace_id + core.span_id, core)
        self._upgrade.note(core, span, attributes)
        return True

    @property
    def stray_phases(self) -> int:
        """After `finish`, those whose core is missing."""
        return sum(map(len, self._phases.values()))

    def finish(self, skimmed: Mapping[str, bool]) -> list[Request]:
        """In order of arrival."""
        for key, core in self._cores.items():
            phases = {phase.span_id: phase for phase in self._phases.pop(key, ())}.values()
            core.phases = tuple(sorted(phases, key=attrgetter("start_ns", "end_ns", "name")))
            if parent := self._requests.get(core.trace_id + core.parent_id):
                parent.cores, parent.main_core = parent.cores or [], core
                cast(list[Core], parent.cores).append(core)
            elif core.parent_id in skimmed:
                self.has_late_cores |= not skimmed[core.parent_id]
            else:
                self._requests[key] = _request_for(core)
        # Two passes, since a tuple for each request would raise the peak.
        requests = [self._requests[key] for key in sorted(self._requests)]
        requests.sort(key=attrgetter("start_ns"))
        for request in requests:
            if len(request.cores) > 1:
                request.cores = sorted(request.cores, key=attrgetter("start_ns", "span_id"))
                request.main_core = _main_core(request)
        self._upgrade.finish(requests)
        for request in requests:
            if not request.verdict.ledger:
                _derive_verdict(request, self._upgrade.stalls.get(request.main_core, 0.0))
        link_culprits(requests)
        return requests


def _main_core(request: Request) -> Core:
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


def _request_for(core: Core) -> Request:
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


def _derive_verdict(request: Request, others_prefill: float) -> None:
    """The nearest that its phases give. `others_prefill` is taken out of its decode."""
    verdict, request.is_derived = request.verdict, True
    phases = request.main_core.phases if request.main_core else ()
    ledger: defaultdict[str, float] = defaultdict(float)
    for part, seconds in request.times.items():
        if part in _WAITS:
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
