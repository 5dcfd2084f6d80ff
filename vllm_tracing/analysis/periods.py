"""Finds the periods in which a server was much worse than usual, what had changed, and who did it.

Periods are found from symptoms, and each server is measured against its own better times. The
cause is a fall in the server's efficiency, or else the loss that grew most.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from vllm_tracing.analysis.model import Second, Server, Timeline, Traces
from vllm_tracing.analysis.split_rows import is_of_node
from vllm_tracing.analysis.symptoms import SECOND, Symptom, can_be_judged, symptoms_of
from vllm_tracing.analysis.table import Table

_JOIN_NS, _START = 10 * SECOND, attrgetter("start_ns")
_OF_AN_ENGINE = ("slow_steps", "queue", "per_token", "speed")
# The symptoms that make a request's own work take longer: each one's cause, and what it grows.
FALLS = {
    "cache": ("cache_hit_rate", ("own_prefill", "cache_miss")),
    "drafts": ("draft_acceptance", ("own_decode",)),
    "speed": ("device_speed", ("own_prefill", "own_decode", "slow_step_unexplained")),
}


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
    requests: int = 0  # In flight at some moment of it.
    unfinished: int = 0  # Those of them that were in flight when the traces end.
    lost: float = 0.0  # Seconds, for all of them.
    causes: list[Excess] = field(default_factory=list)  # The main one first.
    culprit_id: str | None = None
    culprit_tenant: str | None = None

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def edges(self) -> tuple[int, int]:
        return self.start_ns, self.end_ns

    @property
    def severity(self) -> float:
        """The seconds lost, where a request that failed counts as a minute."""
        return self.lost + 60 * sum(s.value for s in self.of_kind("failures", "shed"))

    def of_kind(self, *kinds: str) -> list[Symptom]:
        return [symptom for symptom in self.symptoms if symptom.kind in kinds]


class Periods(NamedTuple):
    found: list[BadPeriod] | None  # In order. None if no server had the traffic to tell.
    unjudged: list[Server]  # Those with none, and too little traffic for that to mean anything.


def bad_periods(traces: Traces) -> Periods:
    periods, unjudged, rows = [], [], traces.table.groups("server")
    # A split request counts on both of its nodes, and each symptom goes to the one where it arose.
    prefilled, none = traces.table.groups("prefill_server"), np.arange(0)
    for server in traces.servers:
        table = traces.table.rows(np.union1d(rows.get(server, none), prefilled.get(server, none)))
        timelines = [timeline for timeline in traces.timelines if timeline.server is server]
        symptoms = [
            Symptom(event.kind, event.start_ns, event.end_ns, value=event.seconds)
            for event in traces.events
            if event.server is server and event.kind != "startup"
        ]
        symptoms += [
            each
            for each in symptoms_of(table, timelines)
            if (timelines and each.kind in _OF_AN_ENGINE) or is_of_node(server, each, table)
        ]
        if found := _join(server, symptoms):
            _explain(found, table, timelines, traces)
            periods += found
        elif table.size and not can_be_judged(table, timelines):
            unjudged.append(server)
    periods.sort(key=lambda period: period.start_ns)
    used = {*rows, *prefilled} - {None}
    return Periods(periods if periods or len(unjudged) < len(used) else None, unjudged)


def _join(server: Server, symptoms: Iterable[Symptom]) -> list[BadPeriod]:
    periods: list[BadPeriod] = []
    for symptom in sorted(symptoms, key=lambda symptom: symptom.start_ns):
        if not periods or symptom.start_ns > periods[-1].end_ns + _JOIN_NS:
            periods.append(BadPeriod(server, symptom.start_ns, symptom.end_ns, symptoms=[]))
        periods[-1].end_ns = max(periods[-1].end_ns, symptom.end_ns)
        periods[-1].symptoms.append(symptom)
    return periods


def _explain(
    periods: list[BadPeriod], table: Table, timelines: list[Timeline], traces: Traces
) -> None:
    starts, ends = table.columns["start_ns"], table.columns["end_ns"]
    inside = [np.flatnonzero((starts <= p.end_ns) & (ends >= p.start_ns)) for p in periods]
    calm = np.setdiff1d(np.arange(table.size), np.concatenate(inside))
    # A few thousand give the usual well enough.
    usual = table.rows(calm[:: calm.size // 5000 + 1])
    has_all = (table.columns["weight"] == 1).all()
    for period, rows in zip(periods, inside, strict=True):
        own, seconds, unseen = table.rows(rows), [], Counter[str]()
        for timeline in (each for each in timelines if each.seconds and has_all):
            first, last = (bisect_left(timeline.seconds, t, key=_START) for t in period.edges)
            seconds += timeline.seconds[first:last]
            if last + 5 > len(timeline.seconds):
                period.unfinished += _left_in_flight(timeline, table)
        period.requests = own.size + period.unfinished
        # Failures and crashes make no one slower, so what their ledgers differ by is chance.
        if len(period.of_kind("failures", "shed", "crash")) == len(period.symptoms):
            continue
        if period.unfinished:  # The ledgers of those are not written yet, but the engine saw them.
            unseen = _losses_in(seconds) - _ledger(own)
        _name_causes(period, dict(_growth(own, usual) + unseen))
        if period.causes and not is_no_ones_doing(period.causes[0].cause):
            _name_culprit(period, own, usual, seconds, traces)


def _growth(own: Table, usual: Table) -> Counter[str]:
    usually = _ledger(usual)
    return _ledger(own) - Counter(
        {cause: s * _work(own, cause) / (_work(usual, cause) or 1) for cause, s in usually.items()}
    )


def _ledger(table: Table) -> Counter[str]:
    ledger = Counter({cause: column.sum() for cause, column in table.ledger.items()})
    # The ledger has a blocked loop only before and after the engine's work.
    return ledger + Counter(api_blocked=np.nansum(table.columns["held_by_api"]))


def _work(table: Table, cause: str) -> float:
    """What the cause grows with. Long requests are the likeliest to be in flight in a period."""
    if cause.startswith(("own_", "others_", "slow_step", "unknown")):
        return float(
            np.nansum(table.columns[f"{'in' if cause == 'own_prefill' else 'out'}put_tokens"])
        )
    return float((~table.columns["turned_away"]).sum())


def _left_in_flight(timeline: Timeline, table: Table) -> int:
    """Those of its last second, less those that are known to have ended since."""
    last, columns = timeline.seconds[-1], table.columns
    if last.busy < 0.9 and last.waiting < 1:
        return 0
    ended = (columns["start_ns"] < last.start_ns + SECOND) & (columns["end_ns"] >= last.start_ns)
    is_its_own = columns["engine"] == timeline.engine
    return max(round(last.running + last.waiting) - int((ended & is_its_own).sum()), 0)


def _losses_in(seconds: list[Second]) -> Counter[str]:
    losses: Counter[str] = Counter()
    for second in seconds:
        losses.update({f"queue_{second.wait_reason or 'unknown'}": second.waiting})
        losses.update({c: lost * second.running for c, lost in second.slow_step_times.items()})
        losses.update({"others_prefill": second.prefill * max(second.running - 1, 0)})
    return losses


def _name_causes(period: BadPeriod, grown: dict[str, float]) -> None:
    def is_root(kind: str) -> bool:
        """The queue behind it may cost more. But it must come first, and fill much of the time."""
        own = period.of_kind(kind)
        seconds = sum(
            s.value if kind == "slow_steps" else (s.end_ns - s.start_ns) / 1e9 for s in own
        )
        return seconds > period.seconds / 4 and own[0].start_ns <= period.start_ns + _JOIN_NS

    slow = [cause for cause in grown if cause.startswith("slow_step") and grown[cause] > 0]
    root = max(slow, key=grown.__getitem__) if slow and is_root("slow_steps") else None
    if root is None and (kind := next(filter(is_root, FALLS), None)):
        root, parts = FALLS[kind]
        grown[root] = sum(max(grown.pop(part, 0.0), 0.0) for part in parts)
    # Longer prompts and answers are no trouble.
    losses = {
        c: float(s) for c, s in grown.items() if c not in ("own_prefill", "own_decode", "idle")
    }
    period.lost = sum(losses.values())
    shares = {cause: seconds / (period.lost or 1) for cause, seconds in losses.items()}

    def rank(cause: str) -> tuple[bool, bool, float]:
        # A full engine also has more requests in each step: the two losses are one change.
        is_full = cause in ("queue_max_num_seqs", "queue_kv_cache")
        share = shares[cause] + is_full * shares.get("others_decode", 0.0)
        # Time that could not be priced explains nothing, so it leads only if it is most.
        return cause != root, cause == "unknown" and share < 0.6, -share

    main = sorted((cause for cause in shares if cause == root or shares[cause] >= 0.1), key=rank)
    period.causes = [Excess(cause, losses[cause], shares[cause]) for cause in main]


def is_no_ones_doing(cause: str) -> bool:
    return cause.startswith("slow_step") or cause in [name for name, _ in FALLS.values()]


def _sums(table: Table, by: str, column: str) -> Counter[str]:
    amounts = np.nan_to_num(table.columns[column])
    return Counter({key: amounts[rows].sum() for key, rows in table.groups(by).items()})


def _name_culprit(
    period: BadPeriod, own: Table, usual: Table, seconds: list[Second], traces: Traces
) -> None:
    enough = period.causes[0].seconds / 3
    named = _sums(own, "culprit_span_id", "culprit_time")
    for span_id, owed in named.most_common(1):
        if span_id and owed >= max(enough, period.lost / 4):
            victims = own.columns["trace"][own.columns["culprit_span_id"] == span_id]
            name = brief.id if (brief := traces.briefs.get(span_id)) else f"span {span_id}"
            period.culprit_id = next((v.culprit_id for v in victims if v), name)
    # A tenant is named by its victims, or by what it cost others, or by what it holds while they
    # wait. The largest one leads each of these at any time, so it must stand out from its usual.
    holding: Counter[str] = Counter()
    for second in seconds:
        share = second.holder_share
        holding.update({second.holder: second.waiting * share, "": second.waiting * (1 - share)})
    costs = _sums(usual, "tenant", "delayed_others")
    for owed_by, usually in (
        (_sums(own, "culprit_tenant", "culprit_time"), costs),
        (_sums(own, "tenant", "delayed_others"), costs),
        (holding, _sums(usual, "tenant", "duration")),
    ):
        for tenant, owed in owed_by.most_common(2):
            rise = owed / (owed_by.total() or 1) - usually[tenant] / (usually.total() or 1)
            if tenant and owed >= enough and rise >= 0.25:
                period.culprit_tenant = tenant
                return
