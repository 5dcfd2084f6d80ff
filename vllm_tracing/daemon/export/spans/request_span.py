"""`llm_request`: what was asked, how long it took and how it ended."""

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.model import (
    KIND_INTERNAL,
    KIND_SERVER,
    Attributes,
    Event,
    Span,
)
from vllm_tracing.daemon.export.spans.api_attributes import api_attributes, shape_attributes
from vllm_tracing.daemon.export.spans.values import MAX_CORES, seconds
from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.daemon.journeys.outcome import ending_of
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema import messages, names
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import PROBE, REQUEST_SPAN_ID, TRACE_ID, CallEnd

_TIME_ATTRIBUTES = {part: f"vllm.time.{part}" for part in names.TIME_PARTS}


def request_span(
    request: RequestSummary, call: CallEnd | None, wall: int, extra: Attributes, content_limit: int
) -> Span:
    outcome, error_type = request.result.outcome, request.result.error_type
    status = call.status if call else None
    ending = request.result.ending
    failed = ending is Ending.ENGINE_ERROR or (
        (status or 0) >= 500 and ending is not Ending.OVERLOADED
    )
    attributes = _gen_ai(request, call)
    if call is not None:
        attributes["http.route"] = call.start.route
        attributes["http.response.status_code"] = status
        attributes.update(call.start.attributes or ())
        attributes.update(call.attributes or ())
        attributes.update(api_attributes(request))
    attributes.update(shape_attributes(request))
    attributes["error.type"] = (error_type or str(status)) if failed else None
    attributes["vllm.outcome"] = outcome
    attributes["vllm.tenant"] = request.tenant
    for part, time in request.parts.items():
        attributes[_TIME_ATTRIBUTES[part]] = time / 1e9
    if request.parts:
        attributes["vllm.bottleneck"] = max(request.parts, key=request.parts.__getitem__)
    attributes["vllm.partial"] = request.partial or None
    attributes.update(extra)
    if content_limit:
        with guard.guarded("content capture"):
            attributes.update(_content(request, call, content_limit))
    parent_id, state, is_remote = request.parent[:3] if request.parent else ("", "", False)
    return Span(
        request.request_key[TRACE_ID],
        request.request_key[REQUEST_SPAN_ID],
        parent_id,
        names.REQUEST_SPAN,
        request.start + wall,
        request.end + wall,
        attributes,
        _request_events(request, wall),
        kind=KIND_SERVER if "http.request.method" in attributes else KIND_INTERNAL,
        failed=failed,
        trace_state=state,
        parent_is_remote=is_remote,
    )


def _content(request: RequestSummary, call: CallEnd | None, content_limit: int) -> Attributes:
    asked, answered = call and call.content or (None, None)
    notes = [
        child.api_end.content
        for child in request.children
        if child.api_end and child.api_end.content
    ]
    if notes:
        asked, reasons = notes[0][0], _finish_reasons(request) or ()
        texts = [text for _, text in notes if text is not None]
        if texts and len(texts) == len(reasons):
            choices = list(zip(texts, reasons, strict=True))
            answered = messages.output_messages(choices, content_limit)
    return {"gen_ai.input.messages": asked, "gen_ai.output.messages": answered}


def _finish_reasons(request: RequestSummary) -> list[str] | None:
    endings = [ending_of(child) for child in request.children[:MAX_CORES]]
    if request.is_beam_search or not endings or None in endings:
        return None
    first = request.children[0].handoff
    if first and first.choices is None and first.arrival is not None:
        return None  # Without HTTP, nothing shows that these are all of its choices.
    return [ending.finish_reason for ending in endings if ending is not None]


def _gen_ai(request: RequestSummary, call: CallEnd | None) -> Attributes:
    api_end = request.children[0].api_end if request.children else None
    first = api_end.start if api_end else None
    name = call and (call.response_id or call.start.request_id) or first and first.request_id
    usage = request.usage
    attributes: Attributes = {
        "gen_ai.operation.name": request.operation,
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.id": name or None,
        "gen_ai.request.model": first and first.lora or request.model,
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cached,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning,
        "gen_ai.usage.prompt_tokens": usage.input,
        "gen_ai.usage.completion_tokens": usage.output,
        "gen_ai.latency.e2e": seconds(request.last_output, request.start),
    }
    if api_end is None or first is None:
        return attributes
    attributes["gen_ai.response.id"] = name or None
    attributes["vllm.lora.name"] = first.lora
    if request.operation == "embeddings":
        attributes["gen_ai.embeddings.dimension.count"] = api_end.dimensions
    if request.is_beam_search:
        return attributes  # The engine saw single steps, not what the client asked for.
    attributes["gen_ai.latency.time_to_first_token"] = seconds(request.first_output, request.start)
    if first.max_tokens is not None or api_end.output_tokens is not None:
        attributes["gen_ai.request.temperature"] = first.temperature
        attributes["gen_ai.request.top_p"] = first.top_p
        attributes["gen_ai.request.max_tokens"] = first.max_tokens
        attributes["gen_ai.request.choice.count"] = attributes["gen_ai.request.n"] = first.choices
        attributes["gen_ai.response.finish_reasons"] = _finish_reasons(request)
    # Engine requests that ran in turn add up. A probe is not what the client asked for.
    latencies: dict[str, float] = {}
    for core in request.followed:
        if core.child.handoff and core.child.handoff.role != PROBE:
            for name, time in _engine_latencies(core).items():
                if time is not None:
                    latencies[name] = latencies.get(name, 0) + time
    attributes.update(latencies)
    return attributes


def _engine_latencies(core: CoreSummary) -> dict[str, float | None]:
    """As vLLM's built-in span defines them."""
    core_request, api_end = core.child.core, core.child.api_end
    if core_request is None or api_end is None or core_request.scheduled is None:
        return {}
    scheduled, end = core_request.scheduled[1], min(core.end, api_end.time)
    generates = api_end.start.operation in ("text_completion", "chat", None)
    pooled = not generates and api_end.first_output is not None
    first_token = core_request.first_token[1] if core_request.first_token else None
    last = None if core_request.had_turns else end
    return {
        "gen_ai.latency.time_in_queue": seconds(scheduled, core_request.queued.time),
        "gen_ai.latency.time_in_model_prefill": seconds(end if pooled else first_token, scheduled),
        "gen_ai.latency.time_in_model_decode": seconds(last, first_token),
        "gen_ai.latency.time_in_model_inference": seconds(last, scheduled),
    }


def _request_events(request: RequestSummary, wall: int) -> list[Event]:
    events = [Event("api.ARRIVED", request.start + wall, {})]
    handoff = request.children[0].handoff if request.children else None
    if handoff is not None:
        time = min(max(handoff.time, request.start), request.end)
        events.append(Event("api.HANDOFF_TO_CORE", time + wall, {}))
    if request.first_output is not None:
        events.append(Event("api.FIRST_RESPONSE_FROM_CORE", request.first_output + wall, {}))
    outcome = request.result.outcome
    if request.result.succeeded:
        events.append(Event("api.DEPARTED", request.end + wall, {}))
    elif outcome is not None:
        events.append(Event("api.ABORTED", request.end + wall, {"reason": outcome}))
    return events
