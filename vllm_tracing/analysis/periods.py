"""Finds the periods in which a server was much worse than usual, and what caused each.

Periods are found from symptoms, and each server is measured against its own better times. The
cause is then whatever grew most in the ledgers of the requests that were in flight.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_tracing.analysis.model import Request, Server, Traces
from vllm_tracing.analysis.symptoms import Symptom, can_be_judged, symptoms_of
from vllm_tracing.schema.causes import NO_LOSS

_JOIN_NS = 10 * 10**9


class Excess(NamedTuple):
    """What the period's requests lost to a cause, beyond what such requests usually do."""

    cause: str
    seconds: float
    share: float


@dataclass(slots=True, eq=False)
class BadPeriod:
    server: Server
    start_ns: int
    end_ns: int
    symptoms: list[Symptom]
    requests: list[Request] = field(default_factory=list)  # In flight at some moment of it.
    causes: list[Excess] = field(default_factory=list)  # The main one first.
    culprit_id: str | None = None
    culprit_tenant: str | None = None

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def severity(self) -> float:
        """The seconds lost beyond the usual, where a request that failed counts as a minute."""
        failed = sum(each.value for each in self.symptoms if each.kind in ("failures", "shed"))
        return sum(excess.seconds for excess in self.causes) + 60 * failed


def bad_periods(traces: Traces) -> list[BadPeriod] | None:
    """In order of time. None if there is too little traffic to know what is usual."""
    by_server: defaultdict[Server, list[Request]] = defaultdict(list)
    for request in traces.requests:
        by_server[request.server].append(request)
    periods, judged = [], False
    for server in traces.servers:
        requests = by_server[server]
        timelines = [timeline for timeline in traces.timelines if timeline.server is server]
        events = [event for event in traces.events if event.server is server]
        judged = judged or can_be_judged(requests, timelines)
        if found := list(_join(server, symptoms_of(requests, timelines, events))):
            _attribute(found, requests)
            periods += found
    return sorted(periods, key=lambda period: period.start_ns) if periods or judged else None


def _join(server: Server, symptoms: Iterable[Symptom]) -> Iterator[BadPeriod]:
    period = None
    for symptom in sorted(symptoms, key=lambda symptom: symptom.start_ns):
        if period and symptom.start_ns <= period.end_ns + _JOIN_NS:
            period.end_ns = max(period.end_ns, symptom.end_ns)
            period.symptoms.append(symptom)
            continue
        if period:
            yield period
        period = BadPeriod(server, symptom.start_ns, symptom.end_ns, symptoms=[symptom])
    if period:
        yield period


class _Totals:
    """Ledgers added up, with the work that each cause grows with."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.delayed_others: defaultdict[str | None, float] = defaultdict(float)
        self._requests = self._input_tokens = self._output_tokens = 0
        for request in requests:
            for cause, seconds in request.verdict.ledger.items():
                self.seconds[cause] += seconds
            # The ledger has a blocked loop only before and after the engine's work.
            if (held := request.held) and held.by == "api_busy":
                self.seconds["api_blocked"] += held.seconds if held.at == "gap" else 0.0
            self._requests += not request.was_turned_away
            self._input_tokens += request.input_tokens or 0
            self._output_tokens += request.output_tokens or 0
            self.delayed_others[request.tenant] += request.verdict.delayed_others or 0.0

    def work(self, cause: str) -> int:
        """Long requests are the likeliest to be in flight, so a mean for each would mislead."""
        if cause in ("own_decode", "others_prefill", "unknown"):
            return self._output_tokens
        return self._input_tokens if cause == "own_prefill" else self._requests

    def tenant_share(self, tenant: str | None) -> float:
        return self.delayed_others.get(tenant, 0.0) / (sum(self.delayed_others.values()) or 1.0)


def _attribute(periods: list[BadPeriod], requests: list[Request]) -> None:
    ends, calm = [period.end_ns for period in periods], []
    for request in requests:
        first = at = bisect.bisect_left(ends, request.start_ns)
        while at < len(periods) and periods[at].start_ns <= request.end_ns:
            periods[at].requests.append(request)
            at += 1
        if at == first:
            calm.append(request)
    # A few thousand give the usual well enough, and a day's traffic would take seconds.
    usual = _Totals(calm[:: len(calm) // 5000 + 1])
    for period in periods:
        totals = _Totals(period.requests)
        period.causes = _excesses(period, totals, usual)
        main = period.causes[0].cause if period.causes else "unknown"
        if main not in NO_LOSS and not main.startswith("slow_step"):
            _name_culprit(period, totals, usual)


def _excesses(period: BadPeriod, totals: _Totals, usual: _Totals) -> list[Excess]:
    excess = {
        cause: seconds - usual.seconds[cause] * totals.work(cause) / (usual.work(cause) or 1)
        for cause, seconds in totals.seconds.items()
    }
    whole = sum(seconds for seconds in excess.values() if seconds > 0)
    ranked = [
        Excess(cause=cause, seconds=seconds, share=seconds / whole)
        for cause, seconds in sorted(excess.items(), key=lambda item: -item[1])
        if seconds > 0
    ]
    # A queue builds up behind slow steps and may cost more than they do, but they are its cause.
    # That takes slow steps from the start, and for a good part of the time.
    slow = [symptom for symptom in period.symptoms if symptom.kind == "slow_steps"]
    is_early = bool(slow) and slow[0].start_ns <= period.start_ns + _JOIN_NS
    is_slow = is_early and sum(symptom.value for symptom in slow) >= period.seconds / 4
    root = next((e for e in ranked if is_slow and e.cause.startswith("slow_step")), None)
    others = [each for each in ranked if each is not root and each.share >= 0.1]
    # Time that could not be priced explains nothing, so it leads only if it is most of the excess.
    others.sort(key=lambda each: each.cause == "unknown" and each.share < 0.6)
    # Failures and crashes make no one slower, so what their ledgers differ by is chance.
    if all(symptom.kind in ("failures", "shed", "crash") for symptom in period.symptoms):
        return []
    return [root, *others] if root else others


def _name_culprit(period: BadPeriod, totals: _Totals, usual: _Totals) -> None:
    lost = sum(each.seconds for each in period.causes if each.cause not in NO_LOSS)
    owed: defaultdict[str, float] = defaultdict(float)
    for request in period.requests:
        if request.blame and request.culprit_id:
            owed[request.culprit_id] += request.blame.seconds
    if max(owed.values(), default=0.0) >= lost / 3:
        period.culprit_id = max(owed, key=owed.__getitem__)
    # The largest tenant costs others most at any time, so it must stand out from its usual share.
    rises = {t: totals.tenant_share(t) - usual.tenant_share(t) for t in totals.delayed_others}
    tenant = max(rises, key=rises.__getitem__, default=None)
    enough = period.causes[0].seconds / 3
    if tenant and rises[tenant] >= 0.25 and totals.delayed_others[tenant] >= enough:
        period.culprit_tenant = tenant
