"""Holds each request's verdict against its truth, for every measure."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.blame import incidents
from benchmarks.blame.recording import Period, Recording, Sent, name_in, request_spans
from benchmarks.blame.truth import DECODE, PREFILL, Truth, Truths

# A loss matters from a tenth of the request, or from half a second. A culprit's share matters, and
# is a third of one way's loss. Near those lines either verdict is fair: a named culprit is right
# from LENIENT times them, and a culprit is plain from PLAIN times them.
MATTERS_SHARE, MATTERS_SECONDS, CULPRIT_SHARE = 0.1, 0.5, 1 / 3
# A decoder's share must also be this much of the victim's time.
DECODER_SHARE = 0.2
LENIENT, PLAIN = 0.75, 1.5
# An error is relative to the true loss, or to this many seconds if that is more.
SMALLEST_LOSS = 0.05
OWED_CAUSES = (
    PREFILL,
    DECODE,
    "preempted",
    "queue_running_step",
    *(f"queue_{reason}" for reason in ("max_num_seqs", "token_budget", "kv_cache", "priority")),
)
# The ways in which others cost a request time: they fill its steps, hold the room, or overtake it.
WAYS = (
    (PREFILL, "queue_token_budget", "queue_running_step"),
    ("queue_max_num_seqs", "queue_kv_cache"),
    ("queue_priority",),
    (DECODE,),
)
OWN_WORK = ("own_prefill", "own_decode", "preprocess", "respond")
TIME = "vllm.cause.time."


class Case(NamedTuple):
    request: Sent
    truth: Truth
    span: dict[str, Any]  # Empty if it has no trace.
    during: str

    @property
    def matters(self) -> float:
        return min(MATTERS_SECONDS, MATTERS_SHARE * (self.request.ended - self.request.sent))

    def said(self, cause: str) -> float:
        return self.span.get(TIME + cause, 0.0)

    def error(self, cause: str) -> float:
        truth = self.truth.losses[cause]
        return (self.said(cause) - truth) / max(truth, SMALLEST_LOSS)

    @property
    def culprit(self) -> str | None:
        request_id = self.span.get("vllm.culprit.request_id")
        return name_in(request_id) if request_id else self.span.get("vllm.culprit.tenant")


@dataclasses.dataclass
class Tally:
    right: int = 0
    misses: list[Case] = dataclasses.field(default_factory=list)

    def add(self, case: Case, *, right: bool) -> None:
        if right:
            self.right += 1
        else:
            self.misses.append(case)

    @property
    def total(self) -> int:
        return self.right + len(self.misses)


@dataclasses.dataclass
class Score:
    recording: Recording
    truths: Truths
    cases: list[Case]
    warm: list[Case]  # Those that ended after the first step that only decoded.
    cold: list[Case]
    named: Tally
    plain: Tally
    ordinary: Tally  # Right means that it has no culprit.
    quiet: Tally  # The same requests. Right means that its `vllm.cause.name` is its own work.
    slow_steps: Tally  # Right means that no request was charged for one.
    causes: dict[str, Tally]
    lost: float
    owed: float
    tenants: dict[str, tuple[float, float]]  # What each owes by the traces, and in truth.
    device: dict[str, tuple[float, float]]  # Likewise each tenant's device time.


def of(recording: Recording, spans_path: Path) -> Score:
    truths = Truths(recording)
    spans = {name_in(span["gen_ai.request.id"]): span for span in request_spans(spans_path)}
    cases = [
        Case(request, truths.of[name], spans.get(name, {}), _during(request, recording.periods))
        for name, request in recording.requests.items()
    ]
    staged = [period for period in recording.periods if period.kind in incidents.INCIDENTS]
    staging = {recording.requests[name].tenant for period in staged for name in period.requests}
    (calm,) = (period for period in recording.periods if period.kind == incidents.ORDINARY)
    warm_from = truths.first_decode_only_step()
    named, plain, ordinary, quiet, slow_steps = (Tally() for _ in range(5))
    for case in cases:
        request, truth = case.request, case.truth
        if case.culprit:
            named.add(case, right=_names_a_true_culprit(case))
        if party := _plain_culprit(case, staging):
            parties = case.culprit, case.span.get("vllm.culprit.tenant")
            plain.add(case, right=party in parties)
        if calm.start <= request.sent and request.ended <= calm.end:
            ordinary.add(case, right=not case.culprit)
            quiet.add(case, right=case.span.get("vllm.cause.name") in OWN_WORK)
        if truth.staged_excess > 0.2 or truth.excess_beside_its_prefill > 0.2:
            slow_steps.add(case, right=not _charged_for_a_slow_step(case))
    tenants = _by_tenant(cases, "vllm.delayed_others.time", lambda truth: truth.owes)
    return Score(
        recording,
        truths,
        cases,
        warm=[case for case in cases if case.request.ended >= warm_from],
        cold=[case for case in cases if case.request.ended < warm_from],
        named=named,
        plain=plain,
        ordinary=ordinary,
        quiet=quiet,
        slow_steps=slow_steps,
        causes={period.kind: _causes(period, cases) for period in staged},
        lost=sum(span.get(TIME + cause, 0.0) for span in spans.values() for cause in OWED_CAUSES),
        owed=sum(said for said, _ in tenants.values()),
        tenants=tenants,
        device=_by_tenant(cases, "vllm.device.time", lambda truth: truth.device),
    )


def _by_tenant(
    cases: list[Case], attribute: str, in_truth: Callable[[Truth], float]
) -> dict[str, tuple[float, float]]:
    said: Counter[str] = Counter()
    true: Counter[str] = Counter()
    for case in cases:
        said[case.request.tenant] += case.span.get(attribute, 0.0)
        true[case.request.tenant] += in_truth(case.truth)
    return {tenant: (said[tenant], seconds) for tenant, seconds in true.most_common()}


def _during(request: Sent, periods: list[Period]) -> str:
    return ", ".join(p.kind for p in periods if p.start < request.ended and request.sent < p.end)


def culprits(
    case: Case, *, tenants: bool, margin: float, ways: Sequence[Sequence[str]] = WAYS
) -> Counter[str]:
    """Those who meet the rule for a culprit at `margin` times its lines, with their shares."""
    found: Counter[str] = Counter()
    shares = case.truth.by_tenant if tenants else case.truth.by_request
    for way in ways:
        lost = sum(case.truth.losses[cause] for cause in way)
        least = margin * max(case.matters, CULPRIT_SHARE * lost)
        if DECODE in way:
            least = max(least, margin * DECODER_SHARE * (case.request.ended - case.request.sent))
        for party, seconds in sum((shares[cause] for cause in way), Counter()).items():
            if seconds >= least:
                found[party] = max(
                    found[party], true_share(case, party, tenants=tenants, like=way[0])
                )
    return found


def true_share(case: Case, party: str, *, tenants: bool, like: str | None = None) -> float:
    """What its decoding cost the victim, or what all else did: whichever `like` is a cause of."""
    shares = case.truth.by_tenant if tenants else case.truth.by_request
    return sum(shares[cause][party] for cause in shares if (cause == DECODE) == (like == DECODE))


def _names_a_true_culprit(case: Case) -> bool:
    """It meets the rule, and no other culprit of its kind cost the victim far more.

    A tenant's rivals are those in the same way of loss. On a busy server the large tenants always
    fill a third of the steps, which does not make it wrong to name the one that held the slots.
    """
    tenants = "vllm.culprit.request_id" not in case.span
    for ways in [[way] for way in WAYS] if tenants else [WAYS]:
        share = culprits(case, tenants=tenants, margin=LENIENT, ways=ways)[case.culprit or ""]
        largest = max(culprits(case, tenants=tenants, margin=1, ways=ways).values(), default=0)
        if share > 0 and share >= LENIENT * largest:
            return True
    return False


def _plain_culprit(case: Case, staging_tenants: set[str]) -> str | None:
    """A request, or another tenant that staged an incident, that stands out from all others."""
    requests = culprits(case, tenants=False, margin=PLAIN)
    tenants = culprits(case, tenants=True, margin=PLAIN)
    for tenant in tenants.keys() - (staging_tenants - {case.request.tenant}):
        del tenants[tenant]
    if not requests and not tenants:
        return None
    # A tenant with one request has that request's share, and the request comes first.
    party, share = max([*requests.items(), *tenants.items()], key=lambda item: round(item[1], 2))
    rivals = culprits(case, tenants=False, margin=1)
    # A request's name begins with its tenant's.
    rival = max((s for name, s in rivals.items() if not name.startswith(party)), default=0)
    return party if share >= PLAIN * rival else None


def _charged_for_a_slow_step(case: Case) -> bool:
    """Whether a figure exceeds its truth by a fair error and by part of the slow step too."""
    span, truth = case.span, case.truth

    def inflated(said: float, true: float, excess: float) -> bool:
        return excess > 0.2 and said > 1.25 * true + 0.1 * excess + SMALLEST_LOSS

    is_tenant, cause = "vllm.culprit.request_id" not in span, span.get("vllm.culprit.cause")
    share = true_share(case, case.culprit or "", tenants=is_tenant, like=cause)
    owes = span.get("vllm.delayed_others.time", 0.0)
    return (
        any(inflated(case.said(c), truth.losses[c], truth.staged_excess) for c in (PREFILL, DECODE))
        or inflated(span.get("vllm.culprit.time", 0.0), share, truth.staged_excess)
        or inflated(owes, truth.owes, truth.excess_beside_its_prefill)
    )


def _causes(period: Period, cases: list[Case]) -> Tally:
    """Scores `vllm.cause.name` on the requests whose largest loss was plainly this incident."""
    tally, causes = Tally(), incidents.INCIDENTS[period.kind].causes
    for case in cases:
        request, said = case.request, case.span.get("vllm.cause.name")
        if period.kind == "many prompts" and request.name in period.requests:
            lost = max(case.truth.losses.values(), default=0)
            if lost < LENIENT * case.matters:
                tally.add(case, right=said in OWN_WORK and not case.culprit)
            continue
        if request.ended < period.start or period.end < request.sent:
            continue
        # Every request shares its steps with decoders, whatever else happens to it.
        losses = [loss for loss in case.truth.losses.most_common(3) if loss[0] != DECODE]
        (cause, seconds), (_, second), *_ = [*losses, ("", 0), ("", 0)]
        if cause not in causes or seconds < PLAIN * max(second, case.matters):
            continue
        if cause == PREFILL:
            shares = case.truth.by_request[PREFILL]
            if sum(shares[name] for name in period.requests) < seconds / 2:
                continue  # It lost this to ordinary traffic.
        tally.add(case, right=said == cause)
    return tally
