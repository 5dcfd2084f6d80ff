"""Prints the scores as Markdown, with the smallest examples of each miss."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.blame import incidents
from benchmarks.blame.score import TIME, Case, Score, Tally, true_share
from benchmarks.blame.steps import BUSY_HOST
from benchmarks.blame.truth import DECODE, PREFILL

# With fewer requests than this, a measure was not staged, and counts as missed.
FEWEST = 20
# A tenant with few requests and less than this part of the total has too few steps to compare.
SMALLEST_TENANT = 0.005


class Result(NamedTuple):
    text: str
    met: bool
    misses: Sequence[Case] = ()


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]


def _warm(score: Score, cause: str) -> Result:
    error = percentile((abs(case.error(cause)) for case in score.warm), 0.9)
    bias = statistics.median(case.error(cause) for case in score.warm)
    misses = [case for case in score.warm if abs(case.error(cause)) > 0.15]
    later = [abs(case.error(cause)) for case in score.warm if incidents.RUSH not in case.during]
    text = f"{error:.1%} (median {bias:+.1%}; after the rush {percentile(later, 0.9):.1%})"
    return Result(text, error <= 0.15, misses)


def _cold_prefill(score: Score) -> Result:
    if len(score.cold) < FEWEST:
        return Result(f"not staged: {len(score.cold)} requests", met=False)
    errors = [case.error(PREFILL) for case in score.cold]
    low, high = percentile(errors, 0.05), percentile(errors, 0.95)
    misses = [case for case in score.cold if not -0.3 <= case.error(PREFILL) <= 0.15]
    met = len(misses) <= 0.1 * len(errors)
    return Result(f"{low:+.0%} to {high:+.0%} of {len(errors)}", met, misses)


def _mostly_right(tally: Tally) -> Result:
    if not tally.total:
        return Result("none", met=False)
    share = tally.right / tally.total
    return Result(f"{share:.1%} of {tally.total}", share >= 0.95, tally.misses)


def _rarely(tally: Tally, limit: float) -> Result:
    share = len(tally.misses) / max(1, tally.total)
    met = share < limit and tally.total >= FEWEST
    return Result(f"{share:.1%} of {tally.total}", met, tally.misses)


def _slow_steps(score: Score) -> Result:
    tally = score.slow_steps
    return Result(f"{len(tally.misses)} of {tally.total}", not tally.misses, tally.misses)


def _balance(score: Score) -> Result:
    if not score.lost:
        return Result("nothing lost", met=False)
    error = score.owed / score.lost - 1
    return Result(f"{error:+.1%}", abs(error) <= 0.05)


def _worst_tenant(score: Score, totals: dict[str, tuple[float, float]], limit: float) -> Result:
    least = SMALLEST_TENANT * sum(true for _, true in totals.values())
    requests = Counter(case.request.tenant for case in score.cases)
    errors = {
        tenant: said / true - 1
        for tenant, (said, true) in totals.items()
        if true >= least or requests[tenant] >= FEWEST
    }
    worst = max(errors, key=lambda tenant: abs(errors[tenant]))
    return Result(f"{errors[worst]:+.1%} ({worst})", abs(errors[worst]) <= limit)


def _causes(score: Score) -> Result:
    """Each incident counts the same, however many victims it had."""
    shares = [tally.right / tally.total for tally in score.causes.values() if tally.total]
    mean = statistics.mean(shares)
    return Result(f"{mean:.1%} over {len(shares)}", mean >= 0.95)


def _traced(score: Score) -> Result:
    misses = [case for case in score.cases if not case.span]
    return Result(f"{len(score.cases) - len(misses)} of {len(score.cases)}", not misses, misses)


MEASURES: list[tuple[str, str, Callable[[Score], Result]]] = [
    ("Requests with a trace", "all", _traced),
    ("Error in time lost to others' prefill, at p90", "15%", lambda score: _warm(score, PREFILL)),
    ("The same before any decode-only step, p5 to p95", "-30% to +15%", _cold_prefill),
    ("Error in time lost to others' decoding, at p90", "15%", lambda score: _warm(score, DECODE)),
    ("Named culprits that are right", "95%", lambda score: _mostly_right(score.named)),
    ("Plain culprits that are named", "95%", lambda score: _mostly_right(score.plain)),
    ("Ordinary requests with a culprit", "under 8%", lambda score: _rarely(score.ordinary, 0.08)),
    ("Ordinary requests that name a loss", "under 10%", lambda score: _rarely(score.quiet, 0.1)),
    ("Requests in a slow step where a request was blamed", "0", _slow_steps),
    ("What all owe, against what all lost", "5%", _balance),
    ("What a tenant cost others: the worst", "15%", lambda s: _worst_tenant(s, s.tenants, 0.15)),
    ("A tenant's device time: the worst", "10%", lambda s: _worst_tenant(s, s.device, 0.1)),
    ("The staged incident's cause", "95%", _causes),
]


def show(scores: dict[str, Score], examples: int) -> bool:
    """Returns whether every target is met."""
    results = {title: [measure(s) for s in scores.values()] for title, _, measure in MEASURES}
    causes = {
        kind: [_mostly_right(score.causes.get(kind, Tally())) for score in scores.values()]
        for kind in incidents.INCIDENTS
    }
    for title, row in {**results, **causes}.items():
        for name, result in zip(scores, row, strict=True):
            if not result.met:
                _show_examples(f"{name}: {title}", result.misses, examples)
    _table(
        ["Measure (a miss is bold)", "Target", *scores],
        [[title, target, *map(_cell, results[title])] for title, target, _ in MEASURES],
    )
    _table(
        ["Victims given the right cause", *scores],
        [[kind, *(result.text for result in row)] for kind, row in causes.items()],
    )
    _table(
        ["Seconds owed: traces / truth", *scores],
        [
            [
                tenant,
                *(
                    "{:.0f} / {:.0f}".format(*s.tenants.get(tenant, (0, 0)))
                    for s in scores.values()
                ),
            ]
            for tenant in next(iter(scores.values())).tenants
        ],
    )
    _table(["The run", *scores], list(zip(_RUN, *map(_describe, scores.values()), strict=True)))
    return all(result.met for row in results.values() for result in row)


_RUN = (
    "vLLM, seed",
    "Steps",
    "Running: p10, median, p90",
    "Requests preempted",
    "Time in which a busy host held the device up",
)


def _describe(score: Score) -> list[str]:
    truths, recording = score.truths, score.recording
    until = recording.periods[-1].end
    busy = [(s, n) for s, n in zip(truths.steps, truths.running, strict=True) if s.end < until]
    running = [percentile((n for _, n in busy), share) for share in (0.1, 0.5, 0.9)]
    idle = sum(step.excess.get(BUSY_HOST, 0.0) for step, _ in busy)
    return [
        f"{recording.vllm}, {recording.seed}",
        str(len(truths.steps)),
        ", ".join(map(str, running)),
        str(truths.preemptions),
        f"{idle / (until - truths.steps[0].since):.1%}",
    ]


def _cell(result: Result) -> str:
    return result.text if result.met else f"**{result.text}**"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |")


def _show_examples(title: str, misses: Sequence[Case], count: int) -> None:
    if not misses or not count:
        return
    periods = Counter(case.during or "between incidents" for case in misses).most_common(3)
    print(f"\n{title}: {len(misses)} misses ({'; '.join(f'{n} in {p}' for p, n in periods)})")
    for case in sorted(misses, key=lambda case: case.request.ended - case.request.sent)[:count]:
        request, truth, span = case.request, case.truth, case.span
        parties = {name for shares in truth.by_request.values() for name in shares}
        shares = Counter({name: true_share(case, name, tenants=False) for name in parties})
        times = Counter({k.removeprefix(TIME): v for k, v in span.items() if k.startswith(TIME)})
        print(
            f"  {request.name}: {request.prompt_tokens} + {request.output_tokens} tokens in "
            f"{request.ended - request.sent:.2f} s, during {case.during or 'no incident'}\n"
            f"    truth: {_listed(truth.losses)}; by {_listed(shares)}; owes {truth.owes:.2f}\n"
            f"    trace: {span.get('vllm.cause.name')}; {_listed(times)}; culprit {case.culprit} "
            f"{span.get('vllm.culprit.time', 0):.2f}; "
            f"owes {span.get('vllm.delayed_others.time', 0):.2f}"
        )


def _listed(seconds: Counter[str]) -> str:
    return ", ".join(
        f"{name} {value:.2f}" for name, value in seconds.most_common(5) if value > 0.005
    )
