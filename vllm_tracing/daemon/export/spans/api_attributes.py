"""What `llm_request` says of its shape, and of what happened outside the engine."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm_tracing.daemon.export.spans.values import seconds
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema.records import BY_REQUEST, CallEnd
from vllm_tracing.schema.request import MEDIA, Hold, Request


def _add_facts(request: Request, facts: Mapping[str, Any] | None) -> None:
    """The probe notes these by the names of their fields."""
    for field, value in (facts or {}).items():
        setattr(request, field, value)


def add_shape(request: Request, summary: RequestSummary) -> None:
    """The first engine request's parameters, and the media of all of its prompts."""
    shapes = [c.handoff.shape for c in summary.children if c.handoff and c.handoff.shape]
    if not shapes or summary.is_beam_search:  # Beams ask for log probabilities of their own.
        return
    media = {kind: sum(shape.get(kind, 0) for shape in shapes) or None for kind in MEDIA}
    _add_facts(request, shapes[0] | media)
    if request.structured_output in ("json", "json_object"):
        request.output_type = "json"


def add_call(request: Request, summary: RequestSummary, call: CallEnd) -> None:
    request.route, request.http_status = call.start.route, call.status
    request.retries = len(call.discarded)
    _add_facts(request, call.start.attributes)
    _add_facts(request, call.attributes)
    request.preprocess = {part: time / 1e9 for part, time in summary.preprocess.items()}
    request.media_fetch_time = seconds(summary.media_fetch)
    if (stream := summary.stream) is not None:
        request.first_chunk = seconds(stream.first_content, summary.start)
        request.stream_gap = seconds(stream.gap_end, stream.gap_start)
    if (held := summary.held) is not None:
        request.held = Hold(by=held.by, at=held.at, seconds=held.time / 1e9)
    if summary.blocks:
        blocked: Counter[str] = Counter()
        routes: Counter[str | None] = Counter()
        for block in summary.blocks:
            blocked[block.by] += block.end - block.start
            if block.blocker is not None:
                routes[block.blocker.route] += block.end - block.start
        request.blocked_time = blocked.total() / 1e9
        request.blocked_by = blocked.most_common(1)[0][0]
        if request.blocked_by == BY_REQUEST and routes:
            request.blocked_route = routes.most_common(1)[0][0]
    request.blocking_time = seconds(summary.blocking or None)
