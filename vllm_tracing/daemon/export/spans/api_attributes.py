"""The attributes of `llm_request` on its shape, and on what happened outside the engine."""

from collections import Counter

from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.daemon.export.spans.values import seconds
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema import names
from vllm_tracing.schema.records import BY_REQUEST

_PREPROCESS_ATTRIBUTES = {part: f"vllm.preprocess.{part}" for part in names.PREPROCESS_PARTS}


def shape_attributes(request: RequestSummary) -> Attributes:
    """The first engine request's parameters, and the media of all of its prompts."""
    shapes = [c.handoff.shape for c in request.children if c.handoff and c.handoff.shape]
    if not shapes or request.is_beam_search:  # Beams ask for log probabilities of their own.
        return {}
    attributes: Attributes = dict(shapes[0])
    for name in names.MEDIA_COUNTS:
        attributes[name] = sum(shape.get(name, 0) for shape in shapes) or None
    if attributes.get("vllm.request.structured_output") in ("json", "json_object"):
        attributes["gen_ai.output.type"] = "json"
    return attributes


def api_attributes(request: RequestSummary) -> Attributes:
    attributes: Attributes = {
        _PREPROCESS_ATTRIBUTES[part]: time / 1e9 for part, time in request.preprocess.items()
    }
    if request.media_fetch is not None:
        attributes["vllm.media.fetch_time"] = request.media_fetch / 1e9
    if (stream := request.stream) is not None:
        first = seconds(stream.first_content, request.start)
        attributes["gen_ai.response.time_to_first_chunk"] = first
        attributes["vllm.stream.longest_gap"] = seconds(stream.gap_end, stream.gap_start)
    if (held := request.held) is not None:
        attributes["vllm.stream.held.by"] = held.by
        attributes["vllm.stream.held.at"] = held.at
        attributes["vllm.stream.held.time"] = held.time / 1e9
    if request.blocks:
        blocked: Counter[str] = Counter()
        routes: Counter[str | None] = Counter()
        for block in request.blocks:
            blocked[block.by] += block.end - block.start
            if block.blocker is not None:
                routes[block.blocker.route] += block.end - block.start
        attributes["vllm.api.blocked.time"] = blocked.total() / 1e9
        attributes["vllm.api.blocked.by"] = by = blocked.most_common(1)[0][0]
        if by == BY_REQUEST and routes:
            attributes["vllm.api.blocked.route"] = routes.most_common(1)[0][0]
    if request.blocking:
        attributes["vllm.api.blocking.time"] = request.blocking / 1e9
    return attributes
