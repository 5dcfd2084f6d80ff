"""From a request's ledger to its verdict: the cause that matters, and its culprit if it has one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import Struct

from vllm_tracing.daemon.causes import blame
from vllm_tracing.daemon.causes.baseline import Baseline
from vllm_tracing.daemon.causes.blame import CULPRIT_SHARE, Shares, Window
from vllm_tracing.daemon.causes.ledger import FOR_ROOM, FOR_STEPS, Ledger, queue_causes, total_of
from vllm_tracing.daemon.causes.usage import RequestUsage
from vllm_tracing.schema.causes import (
    OWN_WORK,
    ROUTINE,
    SHARED_STEPS,
    SLOW_STEPS,
    threshold,
    time_lost,
)

# Below this, timing noise could pass for a culprit.
_LEAST_BLAME = 0.01
# A tenant is a culprit if it caused this much of a loss, or far more of it than it usually does.
_TENANT_SHARE = 2 / 3
# Decoding makes a culprit only if it took this much of the victim's time.
_DECODER_SHARE = 0.2
# Seconds. A busy host's jitter takes less.
_LEAST_STALL = 0.25

PRIORITY = "queue_priority"
_FILLING_STEPS = ("others_prefill", *queue_causes(FOR_STEPS))
_TAKING_ROOM = tuple(queue_causes(FOR_ROOM))
# With more than this share of a request unaccounted for, its own work is not known.
_MOST_UNKNOWN = 0.1
_LIMITS = (*queue_causes(FOR_STEPS), *_TAKING_ROOM)


class Blame(NamedTuple):
    cause: str
    seconds: float  # Its own share.
    usage: RequestUsage | None  # None if only a tenant's requests together are to blame.
    tenant: str | None
    tokens: int = 0  # Its prefill tokens in the steps that they shared.
    causes: Sequence[str] = ()  # All that its share is a part of. `cause` is the largest.
    parked: str | None = None  # Why it held room without running, if that was most of its share.


class Causes(Struct):
    """Why a request took as long as it did. Amounts are seconds."""

    seconds: float
    times: dict[str, float]
    until_first_token: dict[str, float]
    name: str | None = None
    first_token_name: str | None = None
    slowdown: float | None = None
    unusual: str | None = None  # The largest cause whose loss was unusual.
    culprit: Blame | None = None
    shared_by: int | None = None  # How many caused the unusual loss, if there is no culprit.
    by_own_tenant: bool = False  # Its own tenant's other requests caused most of that.
    slow_while_waiting: float = 0.0
    passed_over: float = 0.0  # The share of its waits that went to later, more urgent requests.
    device_time: float | None = None
    delayed_others: float | None = None
    unpriced: str | None = None  # Why the step model could not price some of its steps.

    @property
    def lost(self) -> float:
        return time_lost(self.times)

    @property
    def own_work(self) -> float:
        return total_of(self.times, OWN_WORK)

    def is_tripled_by(self, lost: float) -> bool:
        return lost >= 2 * self.own_work

    @property
    def is_unusual(self) -> bool:
        return self.unusual is not None

    @property
    def stall(self) -> str | None:
        """Its main cause, if that is slow steps. They are a fault however often they come."""
        name = self.name or ""
        return name if name in SLOW_STEPS and self.times[name] >= _LEAST_STALL else None

    @property
    def is_notable(self) -> bool:
        return bool(self.culprit or self.unusual or self.stall)


class _Interference(NamedTuple):
    """One kind of delay that other requests can cause."""

    causes: Sequence[str]
    most: Callable[[], float]  # A quick upper bound for any one request's share.
    shares: Callable[[], Shares]
    sharers: Callable[[], int]  # How many requests have a share.


class _Tenants(NamedTuple):
    own: str | None
    baseline: Baseline | None
    began: int
    are_known: bool  # Whether any of the engine's requests has had one.

    def stands_out(self, tenant: str, share: float, *, is_routine: bool, is_news: bool) -> bool:
        """On a busy server some tenant always causes a third of each loss. That is no news."""
        usual = self.baseline.usual_share(tenant, self.began) if self.baseline else None
        is_more_than_usual = usual is not None and share >= (3 if is_routine else 2) * usual
        is_most = share >= _TENANT_SHARE
        if is_routine:
            return is_most and is_more_than_usual
        return is_most or (is_more_than_usual and is_news)


def decide(
    ledger: Ledger,
    *,
    start: int,
    end: int,
    tenant: str | None,
    delayed_others: float | None,
    baseline: Baseline | None,
    api_shares: Mapping[str, Shares],
) -> Causes:
    """`api_shares` are by cause, for those outside the engine."""
    seconds = (end - start) / 1e9
    verdict = Causes(seconds, ledger.times, ledger.until_first_token)
    verdict.slow_while_waiting, verdict.delayed_others = ledger.slow_while_waiting, delayed_others
    # Steps that the model cannot price were shared too.
    routine = (*ROUTINE, "unknown") if ledger.unpriced else ROUTINE
    losses = _losses(ledger)
    if sum(losses.values()) >= max(threshold(seconds), _LEAST_BLAME):
        kinds = _interferences(ledger, verdict, api_shares)
        losses = _losses(ledger)
        unsure = _find_unusual(verdict, losses, start, baseline)
        tenants = _Tenants(
            tenant, baseline, start, any(w.history.has_tenants for w in ledger.windows)
        )
        for kind in kinds:
            _look_for_culprit(verdict, kind, ledger.caused_by_others(kind.causes), tenants)
        # Beside a far larger slow step, a name would be read as the cause of that step.
        slow = ledger.total(SLOW_STEPS) + ledger.slow_while_waiting
        if verdict.culprit is not None and verdict.culprit.seconds < CULPRIT_SHARE * slow:
            verdict.culprit = None
        if verdict.culprit is not None:
            verdict.shared_by = None
            if verdict.culprit.cause in unsure:
                verdict.unusual = verdict.unusual or verdict.culprit.cause
    if baseline is not None:
        baseline.add(
            end, seconds=seconds, losses=losses, tenant=tenant, delayed_others=delayed_others or 0.0
        )
    _name(verdict, routine, own := verdict.own_work)
    unknown = ledger.times.get("unknown", 0.0) + ledger.unsplit
    if own and unknown <= _MOST_UNKNOWN * seconds:
        verdict.slowdown = max(seconds / own, 1.0)
    return verdict


def _name(verdict: Causes, routine: Sequence[str], own_work: float) -> None:
    notable = {verdict.unusual, *(verdict.culprit.causes if verdict.culprit else ())}
    times, tripling = verdict.times, 2 * own_work
    quiet = [c for c in routine if c not in notable and times.get(c, 0.0) < tripling]
    verdict.name = _main_cause(times, quiet)
    # Before the first token, sharing is the main cause only if it took longer than its own work.
    early = verdict.until_first_token
    own, shared = total_of(early, OWN_WORK), total_of(early, routine)
    verdict.first_token_name = _main_cause(early, routine if shared <= own else ())


def _main_cause(times: Mapping[str, float], quiet: Sequence[str]) -> str | None:
    """The largest loss that matters and is not `quiet`, or else most of its own work."""
    matters = threshold(sum(times.values()))
    losses = [c for c in times if c not in OWN_WORK and c not in quiet and times[c] >= matters]
    candidates = losses or [cause for cause in times if cause in OWN_WORK] or times
    return max(candidates, key=times.__getitem__) if candidates else None


def _losses(ledger: Ledger) -> dict[str, float]:
    return {cause: time for cause, time in ledger.times.items() if cause not in OWN_WORK}


def _find_unusual(
    verdict: Causes, losses: dict[str, float], start: int, baseline: Baseline | None
) -> list[str]:
    """Returns the causes that a young engine has nothing to compare with."""
    unsure = []
    for cause in sorted(losses, key=losses.__getitem__, reverse=True):
        if losses[cause] < threshold(verdict.seconds):
            break
        if baseline is None or cause in ("unknown", "queue_unknown"):
            continue
        # Any server's batches grow and shrink, so this is news only once it doubles the time.
        if cause == "others_decode" and losses[cause] < verdict.own_work:
            continue
        is_unusual = baseline.is_unusual(cause, losses[cause], verdict.seconds, start)
        # Only sharing steps is normal on any server.
        if is_unusual or (is_unusual is None and cause not in SHARED_STEPS):
            verdict.unusual = cause
            break
        if is_unusual is None:
            unsure.append(cause)
    return unsure


def _interferences(
    ledger: Ledger, verdict: Causes, api_shares: Mapping[str, Shares]
) -> list[_Interference]:
    windows = ledger.windows
    waits = [window for window in windows if window.waits]
    kinds = [
        _Interference(
            _FILLING_STEPS,
            lambda: blame.most_for_filling_steps(windows),
            lambda: blame.for_filling_steps(windows),
            lambda: blame.count_filling_steps(windows),
        ),
        _Interference(
            _TAKING_ROOM,
            lambda: blame.most_for_taking_room(waits),
            lambda: blame.for_taking_room(waits),
            lambda: blame.count_taking_room(waits),
        ),
    ]
    by_priority = waits and waits[0].history.settings.get("scheduling_policy") == "priority"
    if by_priority and (waited := ledger.total(_LIMITS)) >= threshold(verdict.seconds):
        kinds = _with_overtakers_apart(ledger, kinds, waits[0])
        verdict.passed_over = ledger.total([PRIORITY]) / waited
    runs = [window for window in windows if not window.waits]
    decoding = _Interference(
        ("others_decode",),
        lambda: blame.most_for_decoding(runs),
        lambda: blame.for_decoding(runs),
        lambda: blame.count_decoding(runs),
    )
    return [*kinds, decoding, *(_known([cause], shares) for cause, shares in api_shares.items())]


def _known(causes: Sequence[str], shares: Shares) -> _Interference:
    return _Interference(causes, lambda: float("inf"), lambda: shares, shares.__len__)


def _with_overtakers_apart(
    ledger: Ledger, kinds: list[_Interference], wait: Window
) -> list[_Interference]:
    """What it waited for requests that came later and were more urgent is a cause of its own."""
    overtakers: Shares = {}
    rest = []
    for kind in kinds:
        shares, moved = kind.shares(), 0.0
        for identity, share in shares.items():
            if blame.overtakes(share.usage, wait.usage):
                passed = overtakers.setdefault(identity, replace(share, seconds=0.0))
                passed.seconds += share.while_waiting
                moved += share.while_waiting
                share.seconds, share.while_waiting = share.seconds - share.while_waiting, 0.0
        ledger.move(moved, [cause for cause in kind.causes if cause != "others_prefill"], PRIORITY)
        rest.append((kind.causes, shares))
    # A flood of them holds only some of the room, yet takes every place that comes free.
    held, limited = ledger.total([PRIORITY]), ledger.total(_LIMITS)
    if held and (more := ledger.move(blame.time_passed_over(wait) - held, _LIMITS, PRIORITY)):
        for share in overtakers.values():
            share.seconds *= 1 + more / held
        for share in (share for _, shares in rest for share in shares.values()):
            share.seconds -= share.while_waiting * more / limited
    return [*(_known(*kind) for kind in rest), _known((PRIORITY,), overtakers)]


def _look_for_culprit(verdict: Causes, kind: _Interference, lost: float, tenants: _Tenants) -> None:
    enough = max(threshold(verdict.seconds), CULPRIT_SHARE * lost, _LEAST_BLAME)
    is_decoding = "others_decode" in kind.causes
    if is_decoding:
        # Any neighbour adds some seconds to a long answer, by adding a little to every step.
        enough = max(enough, _DECODER_SHARE * verdict.seconds)
    if lost < enough:
        return
    cause = max(kind.causes, key=lambda cause: verdict.times.get(cause, 0.0))
    is_unusual = verdict.unusual in kind.causes
    if is_unusual and lost >= verdict.times.get(cause, 0.0) / 2:
        verdict.shared_by = kind.sharers() or None
    # Sharing steps with the largest tenant is routine. Waiting for its room is not.
    is_routine = kind.causes[0] in SHARED_STEPS and not is_unusual
    is_routine = is_routine and not verdict.is_tripled_by(lost)
    may_be_a_tenant = tenants.are_known and not (is_decoding and is_routine)
    if not may_be_a_tenant and kind.most() < enough:
        return
    shares = kind.shares()
    found = None
    if (share := blame.largest(shares)) is not None and share.seconds >= enough:
        usage, seconds = share.usage, min(share.seconds, lost)
        parked = share.parked if share.while_parked > share.seconds / 2 else None
        found = Blame(cause, seconds, usage, usage.tenant, share.tokens, kind.causes, parked)
    elif may_be_a_tenant and (largest := blame.largest_tenant(shares)) is not None:
        tenant, seconds = largest
        part, is_news = seconds / lost, is_unusual or kind.causes[0] not in SHARED_STEPS
        if tenant == tenants.own:
            verdict.by_own_tenant |= is_unusual and part >= _TENANT_SHARE
        elif seconds >= enough and tenants.stands_out(
            tenant, part, is_routine=is_routine, is_news=is_news
        ):
            found = Blame(cause, min(seconds, lost), None, tenant, causes=kind.causes)
    if found is not None and (verdict.culprit is None or found.seconds > verdict.culprit.seconds):
        verdict.culprit = found
