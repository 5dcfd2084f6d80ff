"""A request's time from arrival to its last byte, as stages with no gap or overlap."""

from msgspec import Struct

from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.schema.records import ApiEnd


class Stage(Struct, frozen=True):
    """`name` is `preprocess`, `respond`, or a phase of `core`. Without a core, `idle` too."""

    name: str
    start: int
    end: int
    core: CoreSummary | None = None


def followed_cores(api_ends: list[ApiEnd], cores: list[CoreSummary]) -> list[CoreSummary]:
    """The cores that the request waited for, in order; none if one of them is unknown.

    Engine requests that overlap form a round, which lasts as long as its slowest member. Choices
    and a batch of prompts are one round. Beam search, long audio and a tool loop are several.
    `api_ends` are in the order of their hand-offs.
    """
    slowest: list[ApiEnd] = []
    for api_end in api_ends:
        if not slowest or api_end.start.time > slowest[-1].time:
            slowest.append(api_end)
        elif api_end.time > slowest[-1].time:
            slowest[-1] = api_end
    by_key = {core.child.join_key: core for core in cores}
    found = [by_key[key] for api_end in slowest if (key := api_end.start.join_key) in by_key]
    return found if len(found) == len(slowest) else []


def stages_along(
    followed: list[CoreSummary], start: int, end: int, *, is_session: bool
) -> list[Stage]:
    """A core can outlast its request, so everything is clipped to the request.

    Outside the engine, a session (a WebSocket) is waiting for its client.
    """
    if not followed or not all(core.phases for core in followed):
        return []
    before, after = ("idle", "idle") if is_session else ("preprocess", "respond")
    stages = []
    reached = start
    for core in followed:
        limit = min(core.child.api_end.time, end) if core.child.api_end else end
        until = max(min(core.start, limit), reached)
        stages.append(Stage(before, reached, until))
        reached = until
        for phase in core.phases:
            if (until := min(phase.end, limit)) > reached:
                stages.append(Stage(phase.name, reached, until, core))
                reached = until
    return [*stages, Stage(after, reached, end)]


def time_by_stage(stages: list[Stage]) -> dict[str, int]:
    parts: dict[str, int] = {}
    for stage in stages:
        parts[stage.name] = parts.get(stage.name, 0) + stage.end - stage.start
    return parts
