"""A request whose records are in, worked out into what `llm_request` will say."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple

from vllm_tracing.daemon.journeys.api_side import (
    HeldStream,
    in_preprocess,
    longest_hold,
    outside,
    preprocess_parts,
)
from vllm_tracing.daemon.journeys.core_summary import CoreSummary, never_ran
from vllm_tracing.daemon.journeys.event_loop import Block, LoopLog
from vllm_tracing.daemon.journeys.journey import EngineRequest, Journey
from vllm_tracing.daemon.journeys.outcome import Conclusion, ending_of
from vllm_tracing.daemon.journeys.stages import Stage, followed_cores, stages_along, time_by_stage
from vllm_tracing.schema.records import (
    BEAM,
    PROBE,
    THREAD_WAITS,
    ApiEnd,
    Blocker,
    CallEnd,
    Parent,
    PreprocessPart,
    Stream,
    Usage,
)
from vllm_tracing.schema.request import MEDIA

SESSION_OPERATION = "realtime"


class RequestSummary(Struct):
    request_key: str
    parent: Parent | None
    start: int
    end: int
    result: Conclusion
    operation: str | None
    model: str | None
    tenant: str | None
    # The engine requests that the API side reported, in the order of the choices. Probes and
    # discarded attempts are left out.
    children: list[EngineRequest]
    is_beam_search: bool
    usage: Usage
    first_output: int | None
    last_output: int | None
    followed: list[CoreSummary]  # The cores that `stages` follows, in order.
    last_core: CoreSummary | None  # The one that the API side saw end last.
    stages: list[Stage]  # They fill start to end exactly, or there are none.
    parts: dict[str, int]  # The stages' time, summed by name.
    partial: bool
    # The rest is known only for a call.
    stream: Stream | None = None
    held: HeldStream | None = None
    preprocess: dict[str, int] = {}
    media_fetch: int | None = None  # A part of `preprocess["render"]`.
    blocks: Sequence[Block] = ()  # When something else blocked the event loop.
    thread_waits: Sequence[PreprocessPart] = ()
    thread_holders: Sequence[tuple[Blocker, int]] = ()  # Each with its share of those waits.
    blocking: int = 0  # For how long it blocked the loop itself.
    blocked_others: int = 0  # What other calls lost to that, outside the engine.


def summarize_request(
    journey: Journey, result: Conclusion, cores: list[CoreSummary]
) -> RequestSummary:
    reported = [(child, child.api_end) for child in journey.children.values() if child.api_end]
    reported.sort(key=lambda pair: pair[1].start.time)
    every_end = [api_end for _, api_end in reported]
    call = journey.call_end
    unanswered = {end.start.join_key for end in every_end if end.start.role == PROBE}
    unanswered.update(call.discarded if call else ())
    children = [child for child, _ in reported if child.join_key not in unanswered]
    api_ends = [api_end for api_end in every_end if api_end.start.join_key not in unanswered]
    first = api_ends[0].start if api_ends else None
    last_output = max([api_end.time for api_end in every_end], default=None)
    if call is not None:
        about = call.start
        request_key, parent, start, end = about.request_key, about.parent, about.time, call.time
        operation = about.operation or (first.operation if first else None)
        model, tenant = about.model or (first.model if first else None), about.tenant
        if last_output and journey.runs_in_background:
            end = max(end, last_output)
    else:
        assert last_output is not None
        handoff = every_end[0].start
        request_key, parent = handoff.join_key, handoff.parent
        start, end = handoff.arrival or handoff.time, last_output
        operation, model, tenant = handoff.operation, handoff.model, handoff.tenant
    end = max(start, end)

    followed = followed_cores(every_end, cores)
    is_session = operation == SESSION_OPERATION
    stages = stages_along(followed, start, end, is_session=is_session)
    if not followed and not result.succeeded and _never_reached_a_core(journey):
        stages = [Stage("preprocess", start, end)]

    is_beam_search = first is not None and first.role == BEAM
    missing_choices = first is not None and len(children) < (first.choices or 1)
    unsure = journey.lost_records or (missing_choices and result.succeeded)
    unsure = unsure or (call is None and first is not None and first.choices is None)
    outputs = [api_end.first_output for api_end in api_ends if api_end.first_output]
    stated = call and call.usage or Usage()
    request = RequestSummary(
        request_key=request_key,
        parent=parent,
        start=start,
        end=end,
        result=result,
        operation=operation,
        model=model,
        tenant=tenant,
        children=children,
        is_beam_search=is_beam_search,
        usage=stated if unsure or is_beam_search else _usage(stated, children, api_ends),
        first_output=None if unsure or not outputs else min(max(min(outputs), start), end),
        last_output=last_output and min(max(last_output, start), end),
        followed=followed,
        last_core=followed[-1] if followed else None,
        stages=stages,
        parts=time_by_stage(stages),
        partial=unsure or not stages or any(core.partial for core in cores),
    )
    if call is not None:
        _add_api_side(request, call, getattr(journey.source, "loop", None) or LoopLog())
    return request


def _add_api_side(request: RequestSummary, call: CallEnd, loop: LoopLog) -> None:
    key, parts = request.request_key, in_preprocess(call.preprocess, request.stages)
    waits = [part for part in parts if part.name in THREAD_WAITS]
    blocks = request.blocks = outside(loop.blocks_during(request.start, request.end, key), waits)
    request.thread_waits = waits
    request.thread_holders = [holder for wait in waits for holder in loop.thread_holders(wait, key)]
    if blocks:
        # Time up to the first hand-off was attributed then, as a call may long outlive its blocker.
        until = min((child.start.time for child in request.children), default=request.start)
        for stage in request.stages:
            if stage.name in ("preprocess", "respond") and stage.end > until:
                loop.attribute_wait(max(stage.start, until), stage.end, key)
    if blocking := loop.blocking_by(request.request_key):
        # A job that keeps the GIL blocks the loop too, for the same calls that wait for its thread.
        request.blocked_others = max(blocking.others_time, blocking.others_queued)
        request.blocking = blocking.time
    request.preprocess = preprocess_parts(parts, waits, blocks)
    request.media_fetch = request.preprocess.pop("fetch", None)
    if request.media_fetch is not None:
        request.media_fetch = min(request.media_fetch, request.preprocess.get("render", 0))
    elif "media" in request.preprocess and not _has_media(request):
        del request.preprocess["media"]
    if call.stream is not None:
        request.stream = call.stream
        if not request.is_beam_search:  # Its tokens are not the client's until the search ends.
            if blocking:
                blocks = loop.blocks_during(request.start, request.end)
            request.held = longest_hold(
                request.stream, request.stages, blocks, request.first_output
            )


def _has_media(request: RequestSummary) -> bool:
    shapes = (child.handoff.shape or () for child in request.children if child.handoff)
    return any(name in MEDIA for shape in shapes for name in shape)


def _never_reached_a_core(journey: Journey) -> bool:
    if not journey.children:
        return not journey.lost_records
    return not journey.remote_cores and all(map(never_ran, journey.children.values()))


def _usage(stated: Usage, children: list[EngineRequest], api_ends: list[ApiEnd]) -> Usage:
    """The response's own figures where vLLM keeps them; otherwise the sum over the prompts."""
    if not api_ends or any(api_end.start.choice is None for api_end in api_ends):
        return stated
    # The choices of one prompt count it once, and the later ones find it cached by the first.
    prompts = [api_end for api_end in api_ends if not api_end.start.choice]
    if len(prompts) == 1:
        hits = [api_end.cached_tokens for api_end in api_ends if api_end.cached_tokens is not None]
        cached = min(hits, default=None)
    else:
        cached = _total([api_end.cached_tokens for api_end in prompts])
    added = Usage(
        input=_total([api_end.prompt_tokens for api_end in prompts]),
        output=_total([api_end.output_tokens for api_end in api_ends]),
        cached=cached,
    )
    if not all((ending := ending_of(child)) and ending.is_natural for child in children):
        return added  # A handler that was cut short may have counted only some.
    pairs = zip(astuple(stated), astuple(added), strict=True)
    return Usage(*[ours if theirs is None else theirs for theirs, ours in pairs])


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known and len(known) == len(counts) else None
