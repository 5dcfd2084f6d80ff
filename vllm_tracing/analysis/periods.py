"""Finds the periods in which a server was much worse than usual, what had changed, and who did it.

Periods are found from symptoms, and each server is measured against its own better times. The
cause is a fall in the server's efficiency, or else the loss that grew most.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from vllm_tracing.analysis.culprits import culprit_ids
from vllm_tracing.analysis.model import Server, Timed, Timeline, Traces
from vllm_tracing.analysis.symptoms import SECOND, Symptom, can_be_judged, is_of_node, symptoms_of
from vllm_tracing.analysis.table import Table
from vllm_tracing.timeline import Second

_JOIN_NS, _START = 10 * SECOND, attrgetter("start_ns")
_OF_AN_ENGINE = ("slow_steps", "queue", "per_token", "speed")
_OWN = ("own_prefill", "own_decode", "idle")  # Longer prompts and answers are no trouble.
# The symptoms that make a request's own work take longer: each one's cause, and what it grows.
FALLS = {
    "cache": ("cache_hit_rate", ("own_prefill", "cache_miss")),
    "drafts": ("draft_acceptance", ("own_decode",)),
    "speed": ("device_speed", ("own_prefill", "own_decode", "slow_step_unexplained", "unknown")),
}


class ExtraLoss(Struct):
    """What the period's requests lost to a cause, beyond what such requests usually do."""

    cause: str
    seconds: float
    share: float


class BadPeriod(Timed, eq=False):
    server: Server
    start_ns: int
    end_ns: int
    symptoms: list[Symptom]
    requests: int = 0  # In flight at some moment of it.
    unfinished: int = 0  # Those of them that were in flight when the traces end.
    lost: float = 0.0  # Seconds, for all of them.
    causes: list[ExtraLoss] = []  # The main one first.
    culprit_id: str | None = None
    culprit_tenant: str | None = None

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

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
    periods, unjudged, used = [], [], 0
    for server, table in traces.on_each_server():
        timelines, used = traces.timelines_of(server), used + bool(table.size)
        symptoms = [
            Symptom(event.kind, event.start_ns, event.end_ns, value=event.seconds)
            for event in traces.events
            if event.server is server and event.kind != "startup"
        ]
        # Each symptom of split requests goes to the node where it arose.
        is_a_node = table.has("prefill_server").any()
        symptoms += [
            each
            for each in symptoms_of(table, timelines)
            if not is_a_node
            or (timelines and each.kind in _OF_AN_ENGINE)
            or is_of_node(server, each, table)
        ]
        if found := _join(server, symptoms):
            _explain(found, table, timelines)
            periods += found
        elif table.size and not can_be_judged(table, timelines):
            unjudged.append(server)
    periods.sort(key=lambda period: period.start_ns)
    return Periods(periods if periods or len(unjudged) < used else None, unjudged)


def _join(server: Server, symptoms: Iterable[Symptom]) -> list[BadPeriod]:
    periods: list[BadPeriod] = []
    for symptom in sorted(symptoms, key=lambda symptom: symptom.start_ns):
        if not periods or symptom.start_ns > periods[-1].end_ns + _JOIN_NS:
            periods.append(BadPeriod(server, symptom.start_ns, symptom.end_ns, symptoms=[]))
        periods[-1].end_ns = max(periods[-1].end_ns, symptom.end_ns)
        periods[-1].symptoms.append(symptom)
    return periods


def _explain(periods: list[BadPeriod], table: Table, timelines: list[Timeline]) -> None:
    times = Table({name: table[name] for name in ("start_ns", "end_ns")})
    inside = [np.flatnonzero(times.in_flight(each.start_ns, each.end_ns)) for each in periods]
    calm = np.delete(np.arange(table.size), np.concatenate(inside))
    # A few thousand give the usual well enough.
    usual = _totals(table.rows(calm[:: calm.size // 5000 + 1]))
    has_all = (table["weight"] == 1).all()
    for period, rows in zip(periods, inside, strict=True):
        own, seconds, edges = table.rows(rows), [], (period.start_ns, period.end_ns)
        for timeline in (each for each in timelines if each.seconds and has_all):
            first, last = (bisect_left(timeline.seconds, t, key=_START) for t in edges)
            seconds += timeline.seconds[first:last]
            if last + 5 > len(timeline.seconds):
                period.unfinished += _left_in_flight(timeline, table)
        period.requests = own.size + period.unfinished
        # Failures and crashes make no one slower, so what their ledgers differ by is chance.
        if len(period.of_kind("failures", "shed", "crash")) == len(period.symptoms):
            continue
        totals = _totals(own)
        expected = {c: s * totals.work(c) / (usual.work(c) or 1) for c, s in usual.ledger.items()}
        grown = totals.ledger - Counter(expected)
        if period.unfinished:  # The ledgers of those are not written yet, but the engine saw them.
            waits = [cause for cause, _ in grown.most_common() if cause.startswith("queue_")]
            grown |= _growth_in(seconds, usual, [*waits, "queue_unknown"][0])
        _name_causes(period, dict(grown))
        if period.causes and not is_no_ones_doing(period.causes[0].cause):
            period.culprit_id = _request_to_blame(period, own)
            period.culprit_tenant = _tenant_to_blame(period, totals, usual, seconds)


class _PeriodTotals(NamedTuple):
    ledger: Counter[str]
    served: int
    input_tokens: float
    output_tokens: float
    # Seconds by tenant: that victims named it for, that it cost others, and that it was in flight.
    named: Counter[str]
    cost: Counter[str]
    in_flight: Counter[str]

    def work(self, cause: str) -> float:
        """What the cause grows with. Long requests are the likeliest to be in a period."""
        if cause.startswith(("own_decode", "others_", "slow_step", "unknown")):
            return self.output_tokens
        return self.input_tokens if cause == "own_prefill" else self.served


def _totals(table: Table) -> _PeriodTotals:
    ledger = Counter({cause: column.sum() for cause, column in table.ledger.items()})
    return _PeriodTotals(
        # The ledger has a blocked loop only before and after the engine's work.
        ledger=ledger + Counter(api_blocked=np.nansum(table["held_by_api"])),
        served=table.served.size,
        input_tokens=np.nansum(table["input_tokens"]),
        output_tokens=np.nansum(table["output_tokens"]),
        named=_sums(table, "culprit_tenant", "culprit_time"),
        cost=_sums(table, "tenant", "delayed_others"),
        in_flight=_sums(table, "tenant", "duration"),
    )


def _left_in_flight(timeline: Timeline, table: Table) -> int:
    """Those of its last second, less those that are known to have ended since."""
    last = timeline.seconds[-1]
    if last.busy < 0.9 and last.waiting < 1:
        return 0
    ended = table.in_flight(last.start_ns, last.end_ns - 1)
    is_its_own = table["engine"] == timeline.engine
    return max(round(last.running + last.waiting) - int((ended & is_its_own).sum()), 0)


def _growth_in(seconds: list[Second], usual: _PeriodTotals, likely_wait: str) -> Counter[str]:
    losses: Counter[str] = Counter()
    for second in seconds:
        wait = f"queue_{second.wait_reason}" if second.wait_reason else likely_wait
        losses.update({wait: second.waiting})
        losses.update({c: lost * second.running for c, lost in second.slow_step_times.items()})
        losses.update({"others_prefill": second.prefill * max(second.running - 1, 0)})
    scale = sum(second.running for second in seconds) / (usual.ledger.total() or 1)
    return losses - Counter({cause: lost * scale for cause, lost in usual.ledger.items()})


def _name_causes(period: BadPeriod, grown: dict[str, float]) -> None:
    def is_root(kind: str) -> bool:
        """The queue behind it may cost more. But it must come first, and fill much of the time."""
        own = period.of_kind(kind)
        seconds = sum(
            s.value if kind == "slow_steps" else (s.end_ns - s.start_ns) / 1e9 for s in own
        )
        return seconds > period.seconds / 4 and own[0].start_ns <= period.start_ns + _JOIN_NS

    slow = [cause for cause in grown if cause.startswith("slow_step")]
    root = max(slow, key=grown.__getitem__) if slow and is_root("slow_steps") else None
    if root is None and (kind := next(filter(is_root, FALLS), None)):
        root, parts = FALLS[kind]
        grown[root] = sum(grown.pop(part, 0.0) for part in parts)
    losses = {cause: float(seconds) for cause, seconds in grown.items() if cause not in _OWN}
    period.lost = sum(losses.values())
    shares = {cause: seconds / (period.lost or 1) for cause, seconds in losses.items()}

    def rank(cause: str) -> tuple[bool, bool, float]:
        # A full engine also has more requests in each step: the two losses are one change.
        is_full = cause in ("queue_max_num_seqs", "queue_kv_cache")
        share = shares[cause] + is_full * shares.get("others_decode", 0.0)
        # Time that could not be priced explains nothing, so it leads only if it is most.
        return cause != root, cause == "unknown" and share < 0.6, -share

    main = sorted((cause for cause in shares if cause == root or shares[cause] >= 0.1), key=rank)
    period.causes = [ExtraLoss(cause, losses[cause], shares[cause]) for cause in main]


def is_no_ones_doing(cause: str) -> bool:
    return cause.startswith("slow_step") or cause in [name for name, _ in FALLS.values()]


def _sums(table: Table, by: str, column: str) -> Counter[str]:
    amounts = np.nan_to_num(table[column])
    return Counter({key: amounts[rows].sum() for key, rows in table.groups(by).items()})


def _request_to_blame(period: BadPeriod, own: Table) -> str | None:
    for span_id, owed in _sums(own, "culprit_span_id", "culprit_time").most_common(2):
        if span_id and owed >= max(period.causes[0].seconds / 3, period.lost / 4):
            return culprit_ids(own)[span_id]
    return None


def _tenant_to_blame(
    period: BadPeriod, own: _PeriodTotals, usual: _PeriodTotals, seconds: list[Second]
) -> str | None:
    """By what each held while others waited, or by whom victims name, or by what each cost."""
    lost, held = period.causes[0].seconds, Counter[str]()
    for second in seconds:
        share = second.holder_share
        held.update({second.holder: second.waiting * share, "": second.waiting * (1 - share)})
    # What the unfinished have cost is not known yet, so each is taken to cost the usual.
    unseen = period.unfinished * usual.cost.total() / (usual.served or 1)
    for debts, whole, usually in (
        (held, held.total(), usual.in_flight),
        (own.named, own.named.total(), usual.cost),
        (own.cost, own.cost.total() + unseen, usual.cost),
    ):
        for tenant, owed in debts.most_common(2):
            # The largest tenant leads at any time, so it must stand out from its usual share.
            rise = owed / max(whole, lost) - usually[tenant] / (usually.total() or 1)
            if tenant and owed >= lost / 3 and rise >= 0.25:
                return tenant
    return None
