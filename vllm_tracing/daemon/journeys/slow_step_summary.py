"""What more can be said of a request's slow steps: the worker, the kernel, what they came with."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from vllm_tracing.daemon.causes.slow_step_log import SlowStepLog, Trait, Visit
from vllm_tracing.daemon.causes.slow_steps import LATE, NO_CPU, UNEXPLAINED, Clue
from vllm_tracing.daemon.causes.verdict import Causes
from vllm_tracing.daemon.journeys.summary import CoreSummary, Summary
from vllm_tracing.schema.causes import SLOW_STEPS

# Seconds. Any worker of a busy host is a little late now and then, so that needs more.
_LEAST_FOR_A_RANK, _LEAST_IF_ONLY_LATE = 0.025, 0.05
# Parameters that add work to a step which its tokens do not show, by the fields of `Request`.
_KINDS = {
    "logprobs": "logprobs",
    "prompt_logprobs": "prompt logprobs",
    "structured_output": "structured output",
    "seed": "a seed",
    **{f"{kind}_penalty": "a penalty" for kind in ("frequency", "presence", "repetition")},
}


def note_visit(core: CoreSummary) -> None:
    ran, handoff = core.child.core, core.child.handoff
    if ran is None or not (log := ran.engine.history.timer.slow_steps).has_runs:
        return
    if ran.scheduled and ran.first_token and handoff:
        traits = {Trait(_KINDS[field]) for field in _KINDS.keys() & (handoff.shape or {})}
        if handoff.lora:
            traits.add(Trait(f"the adapter {handoff.lora}", is_a_name=True))
        log.visited(Visit(ran.usage, ran.scheduled[1], ran.first_token[1], core.end, traits))


def clues_of(summary: Summary, causes: Causes) -> Mapping[Clue, float]:
    if causes.times.keys().isdisjoint(SLOW_STEPS) or (log := _log_of(summary)) is None:
        return {}
    clues = log.clues_between(summary.start, summary.end)
    return {clue: seconds for clue, seconds in clues.items() if clue.cause in causes.times}


def rank_of(clues: Mapping[Clue, float], causes: Causes) -> int | None:
    seconds: dict[int, float] = defaultdict(float)
    for clue, lost in clues.items():
        if clue.rank is not None and clue.engine is None:
            seconds[clue.rank] += min(lost, causes.times[clue.cause])
    half = sum([causes.times.get(cause, 0.0) for cause in SLOW_STEPS]) / 2
    for rank, lost in seconds.items():
        is_only_late = all(clue.cause in (LATE, NO_CPU) for clue in clues if clue.rank == rank)
        if lost > max(half, _LEAST_IF_ONLY_LATE if is_only_late else _LEAST_FOR_A_RANK):
            return rank
    return None


def asides(
    summary: Summary,
    causes: Causes,
    clues: Mapping[Clue, float],
    may_see: Callable[[str | None], bool],
) -> tuple[dict[str, str], str | None]:
    """The words that follow each cause's clause, and the detail of the largest."""
    found, main_detail = {}, None
    for clue in sorted(clues, key=clues.__getitem__):
        of_its_cause = sum([lost for other, lost in clues.items() if other.cause == clue.cause])
        if clues[clue] > of_its_cause / 2:
            # An adapter may be any tenant's.
            main_detail = clue.detail if clue.cause != "slow_step_lora" or may_see(None) else None
            places = {"engine": clue.engine, "rank": clue.rank}
            where = ", ".join([f"{kind} {n}" for kind, n in places.items() if n is not None])
            if words := ": ".join(filter(None, (where, main_detail))):
                found[clue.cause] = f" ({words})"
    if UNEXPLAINED in causes.times and (company := _company(summary, may_see)):
        found[UNEXPLAINED] = f"; they came and went with {company}"
    return found, main_detail


def _company(summary: Summary, may_see: Callable[[str | None], bool]) -> str | None:
    log = _log_of(summary)
    if (found := log.came_and_went_with(summary.start, summary.end) if log else None) is None:
        return None
    if isinstance(found, Trait):
        is_shown = not found.is_a_name or may_see(None)
        return f"the requests with {found.words if is_shown else 'one adapter'}"
    if any(core.child.core and core.child.core.usage is found for core in summary.followed):
        return "this request"
    is_shown = found.request_id is not None and may_see(found.tenant)
    return f"request {found.request_id}" if is_shown else "one other request"


def _log_of(summary: Summary) -> SlowStepLog | None:
    ran = summary.last_run
    return ran.engine.history.timer.slow_steps if ran else None
