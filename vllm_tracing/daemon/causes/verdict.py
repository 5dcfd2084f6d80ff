"""From a request's ledger to its verdict: the cause that matters, and its culprit if it has one."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vllm_tracing.daemon.causes import blame
from vllm_tracing.daemon.causes.baseline import EndedRequest
from vllm_tracing.daemon.causes.blame import QUEUE_FOR_LIMITS, Interference, KnownShares, Share
from vllm_tracing.daemon.causes.ledger import Ledger, total_of
from vllm_tracing.daemon.causes.slow_step_log import late_rank
from vllm_tracing.daemon.causes.slow_steps import Clue
from vllm_tracing.daemon.causes.step_history import StepHistory
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.schema.causes import OWN_WORK, ROUTINE, SHARED_STEPS, SLOW_STEPS, threshold
from vllm_tracing.schema.verdict import Verdict

PRIORITY = "queue_priority"
# A culprit's share is at least this much of what the victim lost to that kind of delay.
CULPRIT_SHARE = 1 / 3
# Below this, timing noise could pass for a culprit.
_LEAST_BLAME = 0.01
# A tenant is a culprit if it caused this much of a loss, or far more of it than it usually does.
_TENANT_SHARE = 2 / 3
# Decoding makes a culprit only if it took this much of the victim's time.
_DECODER_SHARE = 0.2
# Seconds. A busy host's jitter takes less.
_LEAST_STALL = 0.25
# With more than this share of a request unaccounted for, its own work is not known.
_MOST_UNKNOWN = 0.1
_OWN_WORK, _SLOW_STEPS = frozenset(OWN_WORK), frozenset(SLOW_STEPS)


class Blame(NamedTuple):
    cause: str
    causes: Sequence[str]  # All that its share is a part of. `cause` is the largest.
    seconds: float  # Its own share.
    tenant: str | None
    usage: RequestUsage | None = None  # None if only a tenant's requests together are to blame.
    tokens: int = 0  # Its prefill tokens in the steps that they shared.
    parked: str | None = None  # Why it held room without running, if that was most of its share.


class Finding(Struct, gc=False):
    """Why a request took as long as it did. Amounts are seconds."""

    verdict: Verdict  # With its figures and names. `disclosure` adds the culprit and the words.
    ledger: Ledger
    history: StepHistory | None = None  # Of the last engine that it ran on.
    tenant: str | None = None
    own_work: float = 0.0
    unusual: str | None = None  # The largest cause whose loss was unusual.
    stall: str | None = None  # Its main cause if that is slow steps: a fault, however usual.
    culprit: Blame | None = None
    by_own_tenant: bool = False  # Its own tenant's other requests caused most of the unusual loss.
    passed_over: float = 0.0  # The share of its waits that went to later, more urgent requests.
    clues: Mapping[Clue, float] | None = None  # To its slow steps.

    @property
    def is_notable(self) -> bool:
        return bool(self.culprit or self.unusual or self.stall)


def decide(
    verdict: Verdict, ledger: Ledger, history: StepHistory | None, tenant: str | None
) -> Finding:
    """`verdict` comes with the request's costs, and is filled in."""
    times, seconds = ledger.times, ledger.seconds
    verdict.ledger, verdict.ttft_ledger = times, ledger.until_first_token
    finding = Finding(verdict, ledger, history, tenant, own_work := total_of(times, OWN_WORK))
    if sum(times.values()) - own_work >= max(threshold(seconds), _LEAST_BLAME):
        _look_into_losses(finding)
    _name(finding)
    has_run = "own_prefill" in times or "own_decode" in times
    if has_run and times.get("unknown", 0.0) + ledger.unsplit <= _MOST_UNKNOWN * seconds:
        verdict.slowdown = max(seconds / own_work, 1.0)
    if history is not None:
        ended = EndedRequest(seconds, times, tenant, verdict.delayed_others or 0.0)
        history.baseline.add(ledger.end, ended)
        if ledger.unpriced + ledger.unsplit and history.last_problem:
            when, problem = history.last_problem
            verdict.unpriced = problem if when >= ledger.start else None
        if not _SLOW_STEPS.isdisjoint(times):
            finding.clues = history.timer.slow_steps.clues_between(ledger.start, ledger.end, times)
            verdict.slow_step_rank = late_rank(finding.clues, times)
    return finding


def _name(finding: Finding) -> None:
    verdict, times, early = finding.verdict, finding.ledger.times, finding.ledger.until_first_token
    # Steps that the model cannot price were shared too.
    routine = (*ROUTINE, "unknown") if finding.ledger.unpriced else ROUTINE
    name, ttft_name = _main_cause(times), _main_cause(early)
    if name in routine:
        notable = (finding.unusual, *(finding.culprit.causes if finding.culprit else ()))
        tripling = 2 * finding.own_work
        quiet = [c for c in routine if c not in notable and times.get(c, 0.0) < tripling]
        name = _main_cause(times, quiet)
    if name in _SLOW_STEPS and times[name] >= _LEAST_STALL:
        finding.stall = name
    # Before the first token, sharing is the main cause only if it took longer than its own work.
    if ttft_name in routine and total_of(early, routine) <= total_of(early, OWN_WORK):
        ttft_name = _main_cause(early, routine)
    verdict.cause, verdict.ttft_cause = name, ttft_name


def _main_cause(times: Mapping[str, float], quiet: Container[str] = ()) -> str | None:
    """The largest loss that matters and is not `quiet`, or else most of its own work."""
    own, loss, worked, lost = None, None, 0.0, 0.0
    for cause, seconds in times.items():
        if cause in _OWN_WORK:
            if seconds > worked:
                own, worked = cause, seconds
        elif seconds > lost and cause not in quiet:
            loss, lost = cause, seconds
    if loss and lost >= threshold(sum(times.values())):
        return loss
    return own or max(times, key=times.__getitem__, default=None)


def _look_into_losses(finding: Finding) -> None:
    verdict, ledger = finding.verdict, finding.ledger
    kinds = [blame.FillingSteps(ledger.windows), blame.TakingRoom(ledger.windows)]
    if overtakers := _overtakers(finding, kinds):
        kinds.append(KnownShares(PRIORITY, overtakers))
    kinds.append(blame.Decoding(ledger.windows))
    kinds += [KnownShares(cause, shares) for cause, shares in ledger.shares.items()]
    unsure = _find_unusual(finding)
    found = [culprit for kind in kinds if (culprit := _culprit(finding, kind))]
    culprit = max(found, key=attrgetter("seconds"), default=None)
    # Beside a far larger slow step, a name would be read as the cause of that step.
    if culprit and culprit.seconds >= CULPRIT_SHARE * (
        ledger.total(SLOW_STEPS) + ledger.slow_while_waiting
    ):
        finding.culprit, verdict.shared_by = culprit, None
        if culprit.cause in unsure:
            finding.unusual = finding.unusual or culprit.cause
    verdict.unusual = finding.unusual is not None


def _find_unusual(finding: Finding) -> list[str]:
    """Returns the causes that a young engine has nothing to compare with."""
    ledger, history, unsure = finding.ledger, finding.history, []
    times, matters = ledger.times, threshold(ledger.seconds)
    for cause in sorted(times, key=times.__getitem__, reverse=True):
        if history is None or times[cause] < matters:
            break
        if cause in _OWN_WORK or cause in ("unknown", "queue_unknown"):
            continue
        # Any server's batches grow and shrink, so this is news only once it doubles the time.
        if cause == "others_decode" and times[cause] < finding.own_work:
            continue
        is_unusual = history.baseline.is_unusual(cause, times[cause], ledger.seconds, ledger.start)
        # Only sharing steps is normal on any server.
        if is_unusual or (is_unusual is None and cause not in SHARED_STEPS):
            finding.unusual = cause
            break
        if is_unusual is None:
            unsure.append(cause)
    return unsure


def _overtakers(finding: Finding, kinds: Sequence[Interference]) -> list[Share]:
    """What it waited for requests that came later and were more urgent is a cause of its own.

    Takes that out of the ledger and out of the shares of `kinds`.
    """
    ledger, overtakers = finding.ledger, []
    wait = next((window for window in ledger.windows if window.waits), None)
    if wait is None or wait.history.settings.get("scheduling_policy") != "priority":
        return []
    could_be_passed = any(rank.most_urgent < wait.usage.priority for rank in wait.history.ranks)
    waited = ledger.total(QUEUE_FOR_LIMITS)
    if not could_be_passed or waited < threshold(ledger.seconds):
        return []
    for kind in kinds:
        moved = 0.0
        for share in kind.shares:
            if blame.overtakes(share.usage, wait.usage):
                overtakers.append(
                    passed := replace(share, seconds=share.seconds * share.while_waiting)
                )
                share.seconds, moved = share.seconds - passed.seconds, moved + passed.seconds
        ledger.move(moved, [cause for cause in kind.causes if cause != "others_prefill"], PRIORITY)
    # A flood of them holds only some of the room, yet takes every place that comes free.
    held, limited = ledger.total([PRIORITY]), ledger.total(QUEUE_FOR_LIMITS)
    missing = blame.time_passed_over(wait) - held if held else 0.0
    if more := ledger.move(missing, QUEUE_FOR_LIMITS, PRIORITY):
        for share in overtakers:
            share.seconds *= 1 + more / held
        for share in (share for kind in kinds for share in kind.shares if share.while_waiting):
            share.seconds *= 1 - more / limited
    finding.passed_over = ledger.total([PRIORITY]) / waited
    return overtakers


def _culprit(finding: Finding, kind: Interference) -> Blame | None:
    """With none, it notes how many requests shared in an unusual loss, and whose they were."""
    ledger, is_decoding = finding.ledger, isinstance(kind, blame.Decoding)
    lost = ledger.caused_by_others(kind.causes)
    # Any neighbour adds some seconds to a long answer, by adding a little to every step.
    least = _DECODER_SHARE * ledger.seconds if is_decoding else 0.0
    enough = max(threshold(ledger.seconds), CULPRIT_SHARE * lost, _LEAST_BLAME, least)
    if lost < enough:
        return None
    cause = max(kind.causes, key=lambda cause: ledger.times.get(cause, 0.0))
    is_unusual = finding.unusual in kind.causes
    if is_unusual and lost >= ledger.times[cause] / 2:
        finding.verdict.shared_by = len({share.usage.identity for share in kind.shares}) or None
    # Sharing steps with the largest tenant is routine. Waiting for its room is not.
    is_news = is_unusual or kind.causes[0] not in SHARED_STEPS
    is_routine = not is_news and lost < 2 * finding.own_work
    if kind.most() >= enough:
        identity, seconds = _largest(kind.shares, attrgetter("usage.identity"))
        if seconds >= enough:
            own = [share for share in kind.shares if share.usage.identity == identity]
            usage, tokens = own[0].usage, sum([share.tokens for share in own])
            why, while_parked = _largest(own, attrgetter("parked"))
            parked = why if while_parked > seconds / 2 else None
            return Blame(
                cause, kind.causes, min(seconds, lost), usage.tenant, usage, tokens, parked
            )
    if (is_decoding and is_routine) or not any(w.history.has_tenants for w in ledger.windows):
        return None
    tenant, seconds = _largest(kind.shares, attrgetter("usage.tenant"))
    part, is_most = seconds / lost, seconds >= _TENANT_SHARE * lost
    if tenant == finding.tenant:
        finding.by_own_tenant |= is_unusual and is_most
    if tenant is None or tenant == finding.tenant or seconds < enough:
        return None
    # On a busy server some tenant always causes a third of each loss. That is no news.
    usual = finding.history.baseline.usual_share(tenant, ledger.start) if finding.history else None
    is_more = usual is not None and part >= (3 if is_routine else 2) * usual
    stands_out = is_most and is_more if is_routine else is_most or (is_more and is_news)
    return Blame(cause, kind.causes, min(seconds, lost), tenant) if stands_out else None


def _largest(shares: list[Share], key: Callable[[Share], str | None]) -> tuple[str | None, float]:
    """The key whose shares add up to the most, and their sum. Those with none do not count."""
    sums: dict[str | None, float] = defaultdict(float)
    for share in shares:
        sums[key(share)] += share.seconds
    sums[None] = 0.0
    largest = max(sums, key=sums.__getitem__)
    return largest, sums[largest]
