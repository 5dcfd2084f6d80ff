"""A journey whose records are in, worked out into what its spans and metrics will say."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tracing.journeys.core import CoreRequest, Milestone
from vllm_tracing.journeys.journey import NATURAL_ENDINGS, EngineRequest, Journey
from vllm_tracing.journeys.outcome import Verdict, ending_of, judge, judge_child
from vllm_tracing.records import Parent

_BEAM = re.compile(r"-beam-\d+(-[0-9a-f]{8})?$")
_FINISH_STATUS = {"stop": "stopped", "repetition": "stopped", "length": "length"}


class TimedPhase(NamedTuple):
    name: str
    start: int
    end: int
    waits: dict[str, int] | None


@dataclass(slots=True)
class CoreSummary:
    child: EngineRequest
    start: int
    end: int
    phases: list[TimedPhase]  # They fill start to end exactly, or there are none.
    milestones: list[Milestone]
    verdict: Verdict
    partial: bool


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


class Summary(NamedTuple):
    journey: Journey
    request: RequestSummary | None
    cores: list[CoreSummary]


def summarize(journey: Journey) -> Summary:
    children = list(journey.children.values())
    verdicts = [judge_child(child, journey.stopped) for child in children]
    overall = judge(journey, verdicts)
    cores = []
    for child, verdict in zip(children, verdicts, strict=True):
        # vLLM cancels the rest of a request that fails or is refused; name the real cause.
        if verdict.outcome == "client_disconnect":
            verdict = overall
        if child.core is not None:
            cores.append(_recorded_core(child, child.core, verdict))
        elif child.api_end is not None and not journey.remote_cores and not _never_ran(child):
            cores.append(_unrecorded_core(child, verdict, journey.cores_in_step_since))
    has_request = not journey.core_only and (journey.call or journey.first)
    return Summary(journey, _request(journey, overall, cores) if has_request else None, cores)


def _never_ran(child: EngineRequest) -> bool:
    """vLLM refused it after the hand-off, and before the scheduler."""
    if child.core is not None or child.api_end is None or child.api_end.first_output is not None:
        return False
    return child.api_end.ending == "validation_error" or child.api_end.error_type == "engine_paused"


def _finish_status(child: EngineRequest, verdict: Verdict, cores_own: str | None) -> str | None:
    if child.api_end is not None and child.api_end.ending in NATURAL_ENDINGS:
        return _FINISH_STATUS[child.api_end.ending]  # Only the API side knows of a stop string.
    if cores_own in ("stopped", "length", "ignored"):
        return cores_own
    if verdict.outcome == "engine_error":
        return "error"
    if verdict.outcome in (None, "success"):
        return cores_own if cores_own == "error" else None
    return "error" if cores_own == "error" and verdict.outcome != "shutdown" else "aborted"


def _recorded_core(
    child: EngineRequest, core_request: CoreRequest, verdict: Verdict
) -> CoreSummary:
    assert core_request.end is not None
    api_end, queued_at = child.api_end, core_request.queued.time
    start = min(child.handoff.time, queued_at) if child.handoff else queued_at
    end = max(
        core_request.end.at[1], core_request.phases[-1].start, core_request.milestones[-1].time
    )
    tokens = core_request.decode_done
    if api_end is not None and api_end.output_tokens is not None:
        # After a stop string the core runs on a little; those tokens are in no response.
        if tokens is None or api_end.ending in NATURAL_ENDINGS or api_end.output_tokens > tokens:
            tokens = api_end.output_tokens
    answered = bool(tokens) or (api_end is not None and api_end.first_output is not None)
    contradicted = (tokens and core_request.first_token is None) or (
        answered and not core_request.scheduled
    )
    phases = []
    if (
        core_request.followed
        and not contradicted
        and not (core_request.partial and core_request.preemptions)
    ):
        starts = [start, *(phase.start for phase in core_request.phases[1:]), end]
        phases = [
            TimedPhase(phase.name, starts[n], starts[n + 1], phase.waits)
            for n, phase in enumerate(core_request.phases)
        ]
        _book_input_queue(phases[0].waits, start, queued_at, core_request.busy_on_arrival)
    unsure_of_prefill = contradicted or (core_request.partial and not core_request.first_token)
    finished = Milestone(
        "FINISHED",
        end,
        core_request.end.at[0] if core_request.end.status else None,
        core_request.phase if phases else None,
        None if unsure_of_prefill else core_request.prefill_done,
        core_request.prefill_total,
        tokens,
        core_request.preemptions if core_request.followed else None,
        _finish_status(child, verdict, core_request.end.status),
    )
    partial = core_request.partial or not phases or core_request.end.status is None
    milestones = [*core_request.milestones, finished]
    if not core_request.followed:
        milestones = [milestone._replace(step=None) for milestone in milestones]
    return CoreSummary(child, start, end, phases, milestones, verdict, partial)


def _book_input_queue(
    waits: dict[str, int] | None, start: int, queued_at: int, busy: tuple[int, int]
) -> None:
    """The core reads its input only between steps."""
    if waits is not None:
        behind_step = max(min(queued_at, busy[1]) - max(start, busy[0]), 0)
        rest = queued_at - start - behind_step
        for reason, time in (("running_step", behind_step), ("unknown", rest)):
            if time:
                waits[reason] = waits.get(reason, 0) + time


def _unrecorded_core(
    child: EngineRequest, verdict: Verdict, in_step_since: int | None
) -> CoreSummary:
    """The core died or froze before it told of this one, or its records were lost."""
    assert child.api_end is not None
    handoff = child.api_end.start
    end = max(child.api_end.time, handoff.time)
    status = _finish_status(child, verdict, None)
    if in_step_since and in_step_since <= handoff.time and child.api_end.first_output is None:
        # The core reads its input between steps, and has finished none since this came.
        queue = TimedPhase("queue", handoff.time, end, {"running_step": end - handoff.time})
        counts = 0, handoff.prompt_tokens, child.api_end.output_tokens, 0
        finished = Milestone("FINISHED", end, None, "queue", *counts, status)
        return CoreSummary(child, handoff.time, end, [queue], [finished], verdict, partial=True)
    progress = None, handoff.prompt_tokens, child.api_end.output_tokens, None
    finished = Milestone("FINISHED", end, None, None, *progress, status)
    return CoreSummary(child, handoff.time, end, [], [finished], verdict, partial=True)


def _request(journey: Journey, verdict: Verdict, cores: list[CoreSummary]) -> RequestSummary:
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
        _never_ran(child) and not journey.remote_cores for child in journey.children.values()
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
