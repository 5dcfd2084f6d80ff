"""`llm_request`: what was asked, how long it took and how it ended."""

from typing import Any

from vllm_tracing import guard
from vllm_tracing.daemon.export.otlp.model import KIND_INTERNAL, KIND_SERVER, Event, Span
from vllm_tracing.daemon.export.spans.api_attributes import add_call, add_shape
from vllm_tracing.daemon.export.spans.values import MAX_CORES, seconds, span_of
from vllm_tracing.daemon.journeys.core_summary import CoreSummary
from vllm_tracing.daemon.journeys.latency import latency_of
from vllm_tracing.daemon.journeys.outcome import ending_of
from vllm_tracing.daemon.journeys.request_summary import RequestSummary
from vllm_tracing.schema import messages
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import PROBE, REQUEST_SPAN_ID, TRACE_ID, CallEnd
from vllm_tracing.schema.request import Request


def request_of(
    summary: RequestSummary, call: CallEnd | None, wall: int, content_limit: int
) -> Request:
    """All but its verdict."""
    request = Request(
        trace_id=summary.request_key[TRACE_ID],
        span_id=summary.request_key[REQUEST_SPAN_ID],
        parent_id=summary.parent.span_id if summary.parent else "",
        start_ns=summary.start + wall,
        end_ns=summary.end + wall,
        operation=summary.operation,
        provider="vllm",
        tenant=summary.tenant,
        outcome=summary.result.outcome,
        partial=summary.partial,
        input_tokens=summary.usage.input,
        output_tokens=summary.usage.output,
        cached_tokens=summary.usage.cached,
        reasoning_tokens=summary.usage.reasoning,
        times={part: time / 1e9 for part, time in summary.parts.items()},
        last_token=seconds(summary.last_output, summary.start),
    )
    _add_engine_requests(request, summary, call)
    add_shape(request, summary)
    if call is not None:
        add_call(request, summary, call)
    ending, status = summary.result.ending, request.http_status or 0
    if ending is Ending.ENGINE_ERROR or (status >= 500 and ending is not Ending.OVERLOADED):
        request.error_type = summary.result.error_type or str(request.http_status)
    if content_limit:
        with guard.guarded("content capture"):
            _add_content(request, summary, call, content_limit)
    return request


def request_span(request: Request, summary: RequestSummary, wall: int, **more: Any) -> Span:
    _, state, is_remote = summary.parent[:3] if summary.parent else ("", "", False)
    return span_of(
        request,
        events=_events(summary, wall),
        kind=KIND_SERVER if request.method else KIND_INTERNAL,
        failed=request.error_type is not None,
        trace_state=state,
        parent_is_remote=is_remote,
        **more,
    )


def _add_content(
    request: Request, summary: RequestSummary, call: CallEnd | None, limit: int
) -> None:
    asked, answered = call and call.content or (None, None)
    notes = [
        child.api_end.content
        for child in summary.children
        if child.api_end and child.api_end.content
    ]
    if notes:
        asked, reasons = notes[0][0], _finish_reasons(summary) or ()
        texts = [text for _, text in notes if text is not None]
        if texts and len(texts) == len(reasons):
            answered = messages.output_messages(zip(texts, reasons, strict=True), limit)
    request.input_messages, request.output_messages = asked, answered


def _finish_reasons(summary: RequestSummary) -> list[str] | None:
    endings = [ending_of(child) for child in summary.children[:MAX_CORES]]
    if summary.is_beam_search or not endings or None in (*endings, summary.result.ending):
        return None
    first = summary.children[0].handoff
    if first and first.choices is None and first.arrival is not None:
        return None  # Without HTTP, nothing shows that these are all of its choices.
    return [ending.finish_reason for ending in endings if ending is not None]


def _add_engine_requests(request: Request, summary: RequestSummary, call: CallEnd | None) -> None:
    api_end = summary.children[0].api_end if summary.children else None
    first = api_end.start if api_end else None
    name = call and (call.response_id or call.start.request_id) or first and first.request_id
    request.id, request.model = name or None, first and first.lora or summary.model
    if api_end is None or first is None:
        return
    request.response_id, request.lora = request.id, first.lora
    request.response_model = request.model
    if summary.operation == "embeddings":
        request.dimensions = api_end.dimensions
    if summary.is_beam_search:
        return  # The engine saw single steps, not what the client asked for.
    request.first_token, request.tpot, _ = latency_of(summary)
    if first.max_tokens is not None or api_end.output_tokens is not None:
        request.temperature, request.top_p = first.temperature, first.top_p
        request.max_tokens, request.choices = first.max_tokens, first.choices
        request.finish_reasons = _finish_reasons(summary)
    for core in summary.followed:
        # A probe is not what the client asked for.
        if core.child.handoff and core.child.handoff.role != PROBE:
            _add_engine_latencies(request, core)


def _add_engine_latencies(request: Request, core: CoreSummary) -> None:
    """As vLLM's built-in span defines them. Engine requests that ran in turn add up."""
    ran, api_end = core.child.core, core.child.api_end
    if ran is None or api_end is None or ran.scheduled is None:
        return
    scheduled, end = ran.scheduled[1], min(core.end, api_end.time)
    generates = api_end.start.operation in ("text_completion", "chat", None)
    pooled = not generates and api_end.first_output is not None
    first_token = ran.first_token[1] if ran.first_token else None
    prefilled, last = end if pooled else first_token, None if ran.had_turns else end
    request.time_in_queue = _plus(request.time_in_queue, seconds(scheduled, ran.queued.time))
    request.time_in_prefill = _plus(request.time_in_prefill, seconds(prefilled, scheduled))
    request.time_in_decode = _plus(request.time_in_decode, seconds(last, first_token))
    request.time_in_inference = _plus(request.time_in_inference, seconds(last, scheduled))


def _plus(total: float | None, more: float | None) -> float | None:
    return total if more is None else (total or 0.0) + more


def _events(summary: RequestSummary, wall: int) -> list[Event]:
    events = [Event("api.ARRIVED", summary.start + wall, {})]
    handoff = summary.children[0].handoff if summary.children else None
    if handoff is not None:
        time = min(max(handoff.time, summary.start), summary.end)
        events.append(Event("api.HANDOFF_TO_CORE", time + wall, {}))
    if summary.first_output is not None:
        events.append(Event("api.FIRST_RESPONSE_FROM_CORE", summary.first_output + wall, {}))
    outcome = summary.result.outcome
    if summary.result.succeeded:
        events.append(Event("api.DEPARTED", summary.end + wall, {}))
    elif outcome is not None:
        events.append(Event("api.ABORTED", summary.end + wall, {"reason": outcome}))
    return events
