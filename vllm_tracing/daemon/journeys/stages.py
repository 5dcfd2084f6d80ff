"""A request's time from arrival to its last byte, as stages with no gap or overlap."""

from collections.abc import Iterable, Sequence

from vllm_tracing.daemon.journeys.event_loop import Block
from vllm_tracing.daemon.journeys.summary import CoreSummary, Stage, Summary
from vllm_tracing.schema.records import ApiEnd, PreprocessPart


def followed_cores(api_ends: list[ApiEnd], cores: list[CoreSummary]) -> list[CoreSummary]:
    """The cores that the request waited for, in order; none if one of them is unknown.

    Engine requests that overlap form a round, which lasts as long as its slowest member. Choices
    and a batch of prompts are one round. Beam search, long audio and a tool loop are several.
    `api_ends` are in the order of their hand-offs.
    """
    if len(api_ends) == len(cores) == 1 and cores[0].child.api_end:
        return cores
    slowest: list[ApiEnd] = []
    for api_end in api_ends:
        if not slowest or api_end.start.time > slowest[-1].time:
            slowest.append(api_end)
        elif api_end.time > slowest[-1].time:
            slowest[-1] = api_end
    by_key = {core.child.join_key: core for core in cores}
    found = [by_key[key] for api_end in slowest if (key := api_end.start.join_key) in by_key]
    return found if len(found) == len(slowest) else []


def stages_of(summary: Summary, *, is_session: bool) -> Sequence[Stage]:
    """A core can outlast its request, so everything is clipped to the request.

    Outside the engine, a session (a WebSocket) is waiting for its client.
    """
    reached, end = summary.start, summary.end
    if not summary.followed:
        is_refused = not summary.result.succeeded and summary.journey.reached_no_core
        return [Stage("preprocess", reached, end)] if is_refused else ()
    before, after = ("idle", "idle") if is_session else ("preprocess", "respond")
    stages = []
    for core in summary.followed:
        if not core.phases:
            return ()
        limit = min(core.child.api_end.time, end) if core.child.api_end else end
        until = max(min(core.start, limit), reached)
        stages.append(Stage(before, reached, until))
        reached = until
        for phase in core.phases:
            if (until := phase.end if phase.end < limit else limit) > reached:
                stages.append(Stage(phase.name, reached, until, core, phase))
                reached = until
    stages.append(Stage(after, reached, end))
    return stages


def time_within(intervals: Iterable[Block | Stage | PreprocessPart], start: int, end: int) -> int:
    """How much of `start` to `end` these disjoint intervals cover."""
    return sum(max(min(other.end, end) - max(other.start, start), 0) for other in intervals)
