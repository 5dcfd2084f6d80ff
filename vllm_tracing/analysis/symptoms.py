"""The stretches of time in which one of a server's measures was far from its usual level."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, cast

from vllm_tracing.analysis.model import Event, Request, Timeline

_SECOND = 10**9
# What is usual comes from windows of at least this length and this many requests.
_WINDOW_NS, _WINDOW_REQUESTS, _ENOUGH_WINDOWS = 10 * _SECOND, 10, 6
_ENOUGH_SECONDS = 60
# A bad request scores this and a good one -1, so a run goes on while over a fifth are bad.
_BAD = 4
# A run ends once its score has not risen for this long and this many points.
_PATIENCE_NS, _PATIENCE_POINTS = 10 * _SECOND, 5
_SHORTEST_NS = 5 * _SECOND

Kind = Literal[
    "first_token", "per_token", "slow_steps", "held", "failures", "shed", "freeze", "crash"
]


class Symptom(NamedTuple):
    kind: Kind
    start_ns: int
    end_ns: int
    value: float  # Seconds, but a count of requests for "failures" and "shed".
    usual: float | None = None


class _Point(NamedTuple):
    start_ns: int
    end_ns: int
    score: float
    value: float


def _runs(points: Iterable[_Point], enough: float) -> Iterator[list[_Point]]:
    """The stretches, of points in order, whose scores add up to `enough`: a cumulative sum test."""
    run: list[_Point] = []
    total = best = 0.0
    length = 0
    for point in points:
        if run:
            is_stale = point.start_ns - run[length - 1].start_ns > _PATIENCE_NS
            is_far = point.start_ns - run[-1].start_ns > 6 * _PATIENCE_NS
            if total <= 0 or is_far or (is_stale and len(run) - length >= _PATIENCE_POINTS):
                if best >= enough:
                    yield run[:length]
                run, total, best = [], 0.0, 0.0
        if run or point.score > 0:
            run.append(point)
            total += point.score
            if total > best:
                best, length = total, len(run)
    if best >= enough:
        yield run[:length]


def _quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1) + 0.5)]


def _usual_p90(samples: Sequence[tuple[int, float]]) -> float | None:
    """The p90 of a fairly good window, so that trouble may fill more than half of the file."""
    window: list[float] = []
    levels, opened = [], samples[0][0] if samples else 0
    for time_ns, value in samples:
        if time_ns - opened >= _WINDOW_NS and len(window) >= _WINDOW_REQUESTS:
            levels.append(_quantile(window, 0.9))
            window, opened = [], time_ns
        window.append(value)
    return _quantile(levels, 0.4) if len(levels) >= _ENOUGH_WINDOWS else None


def _wait_for_first_token(request: Request) -> float:
    """Without its own prefill where that is known, as a long prompt's wait is no incident."""
    if request.first_token is None:
        return (request.times.get("preprocess") or 0.0) + (request.times.get("queue") or 0.0)
    own = None if request.is_derived else request.verdict.ledger.get("own_prefill")
    return max(request.first_token - (own or 0.0), 0.0)


def _late_first_tokens(requests: list[Request]) -> Iterator[Symptom]:
    waits = [_wait_for_first_token(request) for request in requests]
    sampled = [(r, wait) for r, wait in zip(requests, waits, strict=True) if not r.kept_for]
    usual = _usual_p90([(request.start_ns, wait) for request, wait in sampled])
    if usual is None:
        return
    limit = max(4 * usual, usual + 0.5)
    if sum([wait > limit for wait in waits]) < 10:
        return
    usual_ttft = _usual_p90([(r.start_ns, r.first_token or wait) for r, wait in sampled])
    points = (
        _Point(
            start_ns=request.start_ns,
            end_ns=request.start_ns + int(wait * 1e9),
            score=_score(request, is_bad=wait > limit),
            value=request.first_token or wait,
        )
        for request, wait in zip(requests, waits, strict=True)
    )
    for run in _runs(points, enough=10 * _BAD):
        # The last few, since a request that starves for minutes should not stretch the period.
        end_ns = max(point.end_ns for point in run[-5:])
        if end_ns - run[0].start_ns >= _SHORTEST_NS:
            worst = _quantile([point.value for point in run], 0.9)
            yield Symptom("first_token", run[0].start_ns, end_ns, value=worst, usual=usual_ttft)


def _score(request: Request, *, is_bad: bool) -> float:
    """A request that sampling kept for its trouble stands for itself, and any other for many."""
    if request.kept_for:
        return 1 if is_bad else 0
    return _BAD if is_bad else -1


def _slow_answers(requests: list[Request]) -> Iterator[Symptom]:
    """For a file with no timeline. A request's mean stands at the middle of its decoding."""
    paces = sorted(
        (request.end_ns - int((request.times.get("decode") or 0.0) * 5e8), pace)
        for request in requests
        if not request.kept_for and (pace := request.per_token)
    )
    if usual := _usual_p90(paces):
        points = (_Point(at, at, _BAD if pace > 2 * usual else -1, pace) for at, pace in paces)
        for run in _runs(points, enough=20 * _BAD):
            if run[-1].end_ns - run[0].start_ns >= _SHORTEST_NS:
                worst = _quantile([point.value for point in run], 0.9)
                yield Symptom("per_token", run[0].start_ns, run[-1].end_ns, worst, usual)


def _slow_tokens(timeline: Timeline) -> Iterator[Symptom]:
    gaps = [(second.start_ns, gap) for second in timeline.seconds if (gap := second.mean_gap)]
    if len(gaps) < _ENOUGH_SECONDS:
        return
    usual = statistics.median(gap for _, gap in gaps)
    # Tokens come more slowly at the day's peak, which widens the spread and so the limit.
    spread = statistics.median(abs(gap - usual) for _, gap in gaps)
    limit = max(2 * usual, usual + 5 * spread, usual + 0.005)
    points = (_Point(at, at + _SECOND, 1 if gap > limit else -1, gap) for at, gap in gaps)
    for run in _runs(points, enough=8):
        level = statistics.median(point.value for point in run)
        yield Symptom("per_token", run[0].start_ns, run[-1].end_ns, value=level, usual=usual)


def _slow_steps(timeline: Timeline) -> Iterator[Symptom]:
    slow = ((second.start_ns, second.slow_time) for second in timeline.seconds)
    points = (_Point(at, at + _SECOND, lost - 0.15, lost) for at, lost in slow)
    for run in _runs(points, enough=2):
        lost = sum(point.value for point in run)
        yield Symptom("slow_steps", run[0].start_ns, run[-1].end_ns, value=lost)


def _held_streams(requests: list[Request]) -> Iterator[Symptom]:
    """A span says how long a busy API server held its stream, but not when.

    One block holds every open stream, so it lies in the time that those streams have in common.
    """
    held = [
        (request, request.held.seconds)
        for request in requests
        if request.held and request.held.by == "api_busy" and request.held.seconds >= 1
    ]
    held.sort(key=lambda pair: pair[0].end_ns)
    at = 0
    while at < len(held):
        end_ns, first = held[at][0].end_ns, at
        while at < len(held) and held[at][0].start_ns < end_ns:
            at += 1
        if at - first >= 10:
            gap = statistics.median(seconds for _, seconds in held[first:at])
            start_ns = max(request.start_ns for request, _ in held[first:at])
            yield Symptom("held", min(start_ns, end_ns - int(gap * 1e9)), end_ns, value=gap)


def _endings(requests: list[Request], outcome: str, kind: Kind) -> Iterator[Symptom]:
    if sum([request.outcome == outcome for request in requests]) < 5:
        return
    points = sorted(
        _Point(r.end_ns, r.end_ns, _score(r, is_bad=r.outcome == outcome), r.outcome == outcome)
        for r in requests
    )
    for run in _runs(points, enough=5 * _BAD):
        yield Symptom(kind, run[0].start_ns, run[-1].end_ns, sum(point.value for point in run))


def can_be_judged(requests: list[Request], timelines: Sequence[Timeline]) -> bool:
    if any(len(timeline.seconds) >= _ENOUGH_SECONDS for timeline in timelines):
        return True
    return _usual_p90([(r.start_ns, 0.0) for r in requests if not r.kept_for]) is not None


def symptoms_of(
    requests: list[Request], timelines: Sequence[Timeline], events: Sequence[Event]
) -> Iterator[Symptom]:
    """Of one server, whose requests are in order of arrival."""
    served = [request for request in requests if not request.was_turned_away]
    yield from _late_first_tokens(served)
    yield from _held_streams(served)
    yield from _endings(requests, "engine_error", "failures")
    yield from _endings(requests, "overloaded", "shed")
    if not timelines:
        yield from _slow_answers(served)
    for timeline in timelines:
        yield from _slow_tokens(timeline)
        yield from _slow_steps(timeline)
    for event in events:
        if event.kind != "startup":
            yield Symptom(cast(Kind, event.kind), event.start_ns, event.end_ns, value=event.seconds)
