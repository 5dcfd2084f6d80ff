"""What `llm_request` says of its call: the time before the engine, the event loop, the stream."""

from collections import Counter
from collections.abc import Sequence

from vllm_tracing.daemon.causes.wording import StreamHold
from vllm_tracing.daemon.journeys.event_loop import Block, LoopLog
from vllm_tracing.daemon.journeys.holds import block_behind, longest_hold
from vllm_tracing.daemon.journeys.request_facts import add_noted
from vllm_tracing.daemon.journeys.summary import Summary, seconds, time_within
from vllm_tracing.schema import settings
from vllm_tracing.schema.causes import threshold
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import (
    BY_GC,
    BY_REQUEST,
    MEDIA,
    THREAD_WAITS,
    CallEnd,
    PreprocessPart,
)
from vllm_tracing.schema.request import Hold, Request


def add_call(request: Request, summary: Summary, call: CallEnd, loop: LoopLog) -> None:
    request.route, request.http_status = call.start.route, call.status
    request.retries = len(call.discarded)
    add_noted(request, call.start.attributes)
    add_noted(request, call.attributes)
    if (call.status or 0) >= 500 and summary.result.ending is not Ending.OVERLOADED:
        request.error_type = request.error_type or str(call.status)
    parts = _in_preprocess(call.preprocess, summary)
    waits = summary.thread_waits = [part for part in parts if part.name in THREAD_WAITS]
    blocks = loop.blocks_during(summary.start, summary.end, summary.key)
    if blocks and (blocks := _outside(blocks, waits)):
        _add_blocks(request, summary, loop, blocks)
    _add_preprocess(request, summary, parts)
    if blocking := loop.blocking_by(summary.key):
        # A job that keeps the GIL blocks the loop too, for the same calls that wait for its thread.
        summary.blocked_others = max(blocking.others_time, blocking.others_queued)
        request.blocking_time = seconds(blocking.time or None)
        blocks = loop.blocks_during(summary.start, summary.end)
    if (stream := call.stream) is None:
        return
    request.first_chunk = seconds(stream.first_content, summary.start)
    request.stream_gap = seconds(stream.gap_end, stream.gap_start)
    if summary.is_beam_search:  # Its tokens are not the client's until the search ends.
        return
    if held := longest_hold(stream, summary.stages, blocks, summary.first_output):
        request.held = Hold(held.by, held.at, held.time / 1e9)
        if request.held.seconds >= threshold(request.seconds):
            hold = summary.hold = StreamHold(held.by, held.at == "first_chunk", held.time / 1e9)
            if block := block_behind(held, summary.blocks, request.seconds):
                hold.blocker, hold.by_collection = block.blocker, block.by == BY_GC


def _in_preprocess(parts: Sequence[PreprocessPart], summary: Summary) -> list[PreprocessPart]:
    """As far as nothing of the call was in an engine meanwhile."""
    found = []
    for stage in summary.stages:
        for part in parts if stage.name == "preprocess" else ():
            if stage.start <= part.start and part.end <= stage.end:
                found.append(part)
            elif part.start <= stage.end and stage.start <= part.end:
                start, end = max(part.start, stage.start), min(part.end, stage.end)
                found.append(PreprocessPart(part.name, start, end))
    return found


def _outside(blocks: list[Block], waits: list[PreprocessPart]) -> list[Block]:
    """A call that waits for a thread has no need of the loop, and loses nothing to its blocks."""
    for wait in waits:
        before = [b._replace(end=min(b.end, wait.start)) for b in blocks if b.start < wait.start]
        after = [b._replace(start=max(b.start, wait.end)) for b in blocks if b.end > wait.end]
        blocks = before + after
    return blocks


def _add_blocks(request: Request, summary: Summary, loop: LoopLog, blocks: list[Block]) -> None:
    summary.blocks, blocked, routes = blocks, Counter[str](), Counter[str | None]()
    for block in blocks:
        blocked[block.by] += block.end - block.start
        if block.blocker is not None:
            routes[block.blocker.route] += block.end - block.start
    request.blocked_time, request.blocked_by = blocked.total() / 1e9, blocked.most_common(1)[0][0]
    if request.blocked_by == BY_REQUEST and routes and settings.names_culprits():
        request.blocked_route = routes.most_common(1)[0][0]
        tenants = {block.blocker.tenant for block in blocks if block.blocker}
        is_own = request.tenant is not None and tenants == {request.tenant}
        summary.hides_route = not is_own and bool(summary.parent) and settings.shields_tenants()
    # Time up to the first hand-off was attributed then, as a call may long outlive its blocker.
    until = summary.answers[0].start.time if summary.answers else summary.start
    for stage in summary.stages:
        if stage.name in ("preprocess", "respond") and stage.end > until:
            loop.attribute_wait(max(stage.start, until), stage.end, summary.key)


def _add_preprocess(request: Request, summary: Summary, parts: list[PreprocessPart]) -> None:
    """The time of each part, less its waits and others' blocks."""
    times, blocks, waits = request.preprocess, summary.blocks, summary.thread_waits
    for part in parts:
        name, time = part.name, part.end - part.start
        if name in THREAD_WAITS:
            name = "wait"
        elif blocks or waits:
            time -= time_within([*blocks, *waits], part.start, part.end)
        times[name] = times.get(name, 0.0) + time / 1e9
    if "fetch" in times:  # It is a part of `render`.
        request.media_fetch_time = max(min(times.pop("fetch"), times.get("render", 0.0)), 0.0)
    if "media" in times and not any(MEDIA.keys() & (a.start.shape or ()) for a in summary.answers):
        del times["media"]
