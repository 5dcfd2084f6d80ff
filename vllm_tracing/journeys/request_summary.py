"""A request whose records are in, worked out into what `llm_request` will say."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.journeys.core_summary import (
    CoreSummary,
    never_ran,
)
from vllm_tracing.journeys.journey import NATURAL_ENDINGS, EngineRequest, Journey
from vllm_tracing.journeys.outcome import Verdict, ending_of
from vllm_tracing.records import Parent

_BEAM = re.compile(r"-beam-\d+(-[0-9a-f]{8})?$")


class Usage(NamedTuple):
    input: int | None = None
    output: int | None = None
    cached: int | None = None


@dataclass(slots=True)
class RequestSummary:
    request_key: str
    parent: Parent | None
    start: int
    end: int
    verdict: Verdict
    operation: str | None
    model: str | None
    children: list[EngineRequest]  # Those that the API side told of, in the order of the choices.
    is_beam_search: bool
    usage: Usage
    first_output: int | None
    last_output: int | None
    last_core: CoreSummary | None
    parts: dict[str, int]  # They add up to end - start, or there are none.
    partial: bool


def summarize_request(
    journey: Journey, verdict: Verdict, cores: list[CoreSummary]
) -> RequestSummary:
    children = [child for child in journey.children.values() if child.api_end]
    children.sort(key=lambda child: child.handoff.time if child.handoff else 0)
    api_ends = [child.api_end for child in children if child.api_end]
    call, first = journey.call_end, api_ends[0].start if api_ends else None
    last_output = max([api_end.time for api_end in api_ends], default=None)
    if call is not None:
        about = call.start
        request_key, parent, start, end = about.request_key, about.parent, about.time, call.time
        operation = about.operation or (first.operation if first else None)
        model = about.model or (first.model if first else None)
        if last_output and journey.runs_in_background:
            end = max(end, last_output)
    else:
        assert first is not None and last_output is not None
        request_key, parent, start, end = (
            first.join_key,
            first.parent,
            first.arrival or first.time,
            last_output,
        )
        operation, model = first.operation, first.model
    end = max(start, end)
    is_beam_search = False
    if first is not None and (len(children) > 1 or (call is not None and first.max_tokens == 1)):
        is_beam_search = bool(_BEAM.search(first.engine_request_id))
    timed = [core for core in cores if core.child.api_end]
    last_core = max(timed, key=_api_end_time, default=None)
    turned_away = all(
        never_ran(child) and not journey.remote_cores for child in journey.children.values()
    )
    parts = {"preprocess": end - start} if turned_away and verdict.outcome != "success" else {}
    if last_core is not None and _api_end_time(last_core) == last_output:
        path = _beam_path(timed, last_core) if is_beam_search else [last_core]
        parts = _parts(path, start, end)
    missing_choices = first is not None and len(children) < (first.choices or 1)
    unsure = journey.lost_records or (missing_choices and verdict.outcome == "success")
    unsure = unsure or (call is None and first is not None and first.choices is None)
    outputs = [api_end.first_output for api_end in api_ends if api_end.first_output]
    return RequestSummary(
        request_key,
        parent,
        start,
        end,
        verdict,
        operation,
        model,
        children,
        is_beam_search,
        _usage(journey, children, can_add=not (unsure or is_beam_search)),
        None if unsure or not outputs else min(max(min(outputs), start), end),
        last_output and min(max(last_output, start), end),
        last_core,
        {} if journey.lost_records and not journey.children else parts,
        unsure or not parts or any(core.partial for core in cores),
    )


def _api_end_time(core: CoreSummary) -> int:
    return core.child.api_end.time if core.child.api_end else 0


def _beam_path(cores: list[CoreSummary], last: CoreSummary) -> list[CoreSummary]:
    """Each round of beams waits for the slowest of the round before."""
    path = [last]
    for core in sorted(cores, key=_api_end_time, reverse=True):
        if _api_end_time(core) <= path[-1].start and core is not last:
            path.append(core)
    return path[::-1]


def _parts(path: list[CoreSummary], start: int, end: int) -> dict[str, int]:
    """A core can outlast its request, so everything is clipped to the request."""
    parts: dict[str, int] = {}
    reached = start
    for core in path:
        if not core.phases:
            return {}
        limit = min(_api_end_time(core), end)
        stages = [("preprocess", core.start), *((phase.name, phase.end) for phase in core.phases)]
        for name, until in stages:
            until = max(min(until, limit), reached)
            if until > reached or name == "preprocess":
                parts[name] = parts.get(name, 0) + until - reached
            reached = until
    parts["respond"] = end - reached
    return parts


def _usage(journey: Journey, children: list[EngineRequest], *, can_add: bool) -> Usage:
    """The response's own figures where vLLM keeps them; otherwise the sum over the prompts."""
    told = Usage(*(journey.call_end and journey.call_end.usage or ()))
    api_ends = [child.api_end for child in children if child.api_end]
    if not can_add or not api_ends or any(api_end.start.choice is None for api_end in api_ends):
        return told
    # The choices of one prompt count it once, and the later ones find it cached by the first.
    prompts = [api_end for api_end in api_ends if not api_end.start.choice]
    if len(prompts) == 1:
        hits = [api_end.cached_tokens for api_end in api_ends if api_end.cached_tokens is not None]
        cached = min(hits, default=None)
    else:
        cached = _total([api_end.cached_tokens for api_end in prompts])
    added = Usage(
        _total([api_end.prompt_tokens for api_end in prompts]),
        _total([api_end.output_tokens for api_end in api_ends]),
        cached,
    )
    if any(ending_of(child) not in NATURAL_ENDINGS for child in children):
        return added  # A handler that was cut short may have counted only some.
    return Usage(
        *(ours if theirs is None else theirs for theirs, ours in zip(told, added, strict=True))
    )


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known and len(known) == len(counts) else None
