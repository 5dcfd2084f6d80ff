"""A finished journey's spans."""

import random
from collections.abc import Sequence

from vllm_tracing import content, guard, names, settings
from vllm_tracing.journeys.core import Milestone
from vllm_tracing.journeys.journey import NATURAL_ENDINGS
from vllm_tracing.journeys.outcome import ending_of
from vllm_tracing.journeys.summary import CoreSummary, RequestSummary, Summary
from vllm_tracing.otlp.model import KIND_INTERNAL, KIND_SERVER, Attributes, Event, Link, Span
from vllm_tracing.records import CORE_SPAN_ID, NO_SPAN, REQUEST_SPAN_ID, TRACE_ID, CallEnd

MAX_CORES = 128
_PHASE_SPANS = {phase: f"vllm.{phase}" for phase in names.CORE_PHASES}
_TIME_ATTRIBUTES = {part: f"vllm.time.{part}" for part in names.TIME_PARTS}
_FINISH_REASONS = {"engine_error": "error", "validation_error": "error", "error": "error"}
_DETAILS = {"SCHEDULED": "schedule.kind", "FINISHED": "finish.status"}


def new_id(size: int = 8) -> str:
    return random.randbytes(size).hex()


def _seconds(end: int | None, start: int | None = 0) -> float | None:
    return None if end is None or start is None else max(end - start, 0) / 1e9


class SpanBuilder:
    def __init__(self) -> None:
        self._name_culprits = settings.NAME_CULPRITS.get()
        self._content_limit = settings.content_limit()

    def build(self, summary: Summary, wall: int, kept_for: str | None = None) -> list[Span]:
        """`wall` is added to monotonic times. A span that cannot be built costs only itself."""
        spans: list[Span] = []
        request, cores = summary.request, summary.cores
        state = request.parent[1] if request and request.parent else ""
        if len(cores) > MAX_CORES:
            cores = [*cores[: MAX_CORES - 1], request and request.last_core or cores[-1]]
            cores = list({id(core): core for core in cores}.values())
        if request is not None:
            with guard.guarded("the llm_request span"):
                extra: Attributes = {
                    "vllm.kept_for": kept_for,
                    "vllm.cores.omitted": len(summary.cores) - len(cores) or None,
                }
                spans.append(self._request(request, summary.journey.call_end, wall, extra))
        for core in cores:
            with guard.guarded("the llm_core span"):
                spans += self._core(core, wall, state, summary.journey.foreign)
        return spans

    def _request(
        self, request: RequestSummary, call: CallEnd | None, wall: int, extra: Attributes
    ) -> Span:
        outcome, error_type = request.verdict
        status = call.status if call else None
        failed = outcome == "engine_error" or (status or 0) >= 500
        attributes = _gen_ai(request, call)
        if call is not None:
            attributes["http.route"] = call.start.route
            attributes["http.response.status_code"] = status
            attributes.update(call.start.attributes or ())
        attributes["error.type"] = (error_type or str(status)) if failed else None
        attributes["vllm.outcome"] = outcome
        for part, time in request.parts.items():
            attributes[_TIME_ATTRIBUTES[part]] = time / 1e9
        if request.parts:
            attributes["vllm.bottleneck"] = max(request.parts, key=request.parts.__getitem__)
        attributes["vllm.partial"] = request.partial or None
        attributes.update(extra)
        if self._content_limit:
            with guard.guarded("content capture"):
                attributes.update(self._content(request, call))
        parent_id, state, is_remote = request.parent or ("", "", False)
        return Span(
            request.request_key[TRACE_ID],
            request.request_key[REQUEST_SPAN_ID],
            parent_id,
            names.REQUEST_SPAN,
            request.start + wall,
            request.end + wall,
            attributes,
            _request_events(request, wall),
            kind=KIND_SERVER if call and call.start.attributes else KIND_INTERNAL,
            failed=failed,
            trace_state=state,
            parent_is_remote=is_remote,
        )

    def _content(self, request: RequestSummary, call: CallEnd | None) -> Attributes:
        asked, answered = call and call.content or (None, None)
        notes = [
            child.api_end.content
            for child in request.children
            if child.api_end and child.api_end.content
        ]
        if call is None and notes:
            asked, reasons = notes[0][0], _finish_reasons(request) or ()
            texts = [text for _, text in notes if text is not None]
            if texts and len(texts) == len(reasons):
                choices = list(zip(texts, reasons, strict=True))
                answered = content.output_messages(choices, self._content_limit)
        return {"gen_ai.input.messages": asked, "gen_ai.output.messages": answered}

    def _core(self, core: CoreSummary, wall: int, state: str, foreign: bool) -> list[Span]:
        child, start = core.child, core.child.start
        status = core.milestones[-1].detail
        unconfirmed = (
            status == "aborted" and child.api_end is None and core.verdict.outcome == "abort"
        )
        attributes: Attributes = {
            "vllm.request.id": start.engine_request_id,
            "vllm.abort.reason": core.verdict.outcome
            if status == "aborted" and not unconfirmed
            else None,
            "vllm.abort.unconfirmed": unconfirmed or None,
            "vllm.partial": core.partial or (child.api_end is None and not foreign) or None,
            "error.type": (core.verdict.error_type or "error") if status == "error" else None,
        }
        links = self._add_causes(core, attributes)
        trace_id, span_id = child.join_key[TRACE_ID], child.join_key[CORE_SPAN_ID]
        parent_id = child.join_key[REQUEST_SPAN_ID]
        spans = [
            Span(
                trace_id,
                span_id,
                "" if parent_id == NO_SPAN else parent_id,
                names.CORE_SPAN,
                core.start + wall,
                core.end + wall,
                attributes,
                [
                    _journey_event(milestone, start.max_tokens, wall)
                    for milestone in core.milestones
                ],
                links,
                failed=status == "error",
                trace_state=state,
                parent_is_remote=foreign and parent_id != NO_SPAN,
            )
        ]
        for name, begin, end, waits in core.phases:
            reason: Attributes = {}
            if name in ("queue", "preempted"):
                reason["vllm.wait.reason"] = (
                    max(waits, key=waits.__getitem__) if waits else "unknown"
                )
            times = begin + wall, end + wall
            span = _PHASE_SPANS[name]
            spans.append(Span(trace_id, new_id(), span_id, span, *times, reason, trace_state=state))
        return spans

    def _add_causes(self, core: CoreSummary, attributes: Attributes) -> Sequence[Link]:
        core_request = core.child.core
        if core_request is None or core_request.end is None:
            return ()
        attributes["vllm.engine.index"] = core_request.engine.rank
        attributes["vllm.preemption.count"] = (
            core_request.preemptions if core_request.followed else None
        )
        attributes["vllm.preemption.recomputed_tokens"] = (
            core_request.recomputed if core.phases else None
        )
        if hits := core_request.end.cache_hits:
            attributes["vllm.cache.local_tokens"], attributes["vllm.cache.external_tokens"] = hits
        if drafts := core_request.end.drafts:
            attributes["vllm.spec_decode.drafted_tokens"] = drafts[0]
            attributes["vllm.spec_decode.accepted_tokens"] = drafts[1]
        stall = core_request.stall
        if stall is None:
            return ()
        attributes["vllm.stall.longest_gap"] = _seconds(stall.longest_gap)
        attributes["vllm.stall.time"] = _seconds(stall.lost)
        attributes["vllm.stall.culprit.prefill_tokens"] = stall.culprit_tokens
        if stall.culprit is None or not self._name_culprits:
            return ()
        attributes["vllm.stall.culprit.request_id"] = stall.culprit.request_id
        if stall.culprit.span_id == NO_SPAN:
            return ()
        return [Link(stall.culprit.trace_id, stall.culprit.span_id)]


def _finish_reasons(request: RequestSummary) -> list[str] | None:
    endings = [ending_of(child) for child in request.children[:MAX_CORES]]
    if request.is_beam_search or not endings or None in endings:
        return None
    first = request.children[0].handoff
    if first and first.choices is None and first.arrival is not None:
        return None  # Without HTTP, nothing shows that these are all of its choices.
    return [
        ending if ending in NATURAL_ENDINGS else _FINISH_REASONS.get(ending, "abort")
        for ending in endings
        if ending is not None
    ]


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
        "gen_ai.usage.prompt_tokens": usage.input,
        "gen_ai.usage.completion_tokens": usage.output,
        "gen_ai.latency.e2e": _seconds(request.last_output, request.start),
    }
    if api_end is None or first is None:
        return attributes
    attributes["gen_ai.response.id"] = name or None
    attributes["vllm.lora.name"] = first.lora
    if request.operation == "embeddings":
        attributes["gen_ai.embeddings.dimension.count"] = api_end.dimensions
    if request.is_beam_search:
        return attributes  # The engine saw single steps, not what the client asked for.
    attributes["gen_ai.latency.time_to_first_token"] = _seconds(request.first_output, request.start)
    if first.max_tokens is not None or api_end.output_tokens is not None:
        attributes["gen_ai.request.temperature"] = first.temperature
        attributes["gen_ai.request.top_p"] = first.top_p
        attributes["gen_ai.request.max_tokens"] = first.max_tokens
        attributes["gen_ai.request.choice.count"] = attributes["gen_ai.request.n"] = first.choices
        attributes["gen_ai.response.finish_reasons"] = _finish_reasons(request)
    if request.last_core is not None:
        attributes.update(_engine_latencies(request.last_core))
    return attributes


def _engine_latencies(core: CoreSummary) -> Attributes:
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
        "gen_ai.latency.time_in_queue": _seconds(scheduled, core_request.queued.time),
        "gen_ai.latency.time_in_model_prefill": _seconds(end if pooled else first_token, scheduled),
        "gen_ai.latency.time_in_model_decode": _seconds(last, first_token),
        "gen_ai.latency.time_in_model_inference": _seconds(last, scheduled),
    }


def _request_events(request: RequestSummary, wall: int) -> list[Event]:
    events = [Event("api.ARRIVED", request.start + wall, {})]
    handoff = request.children[0].handoff if request.children else None
    if handoff is not None:
        time = min(max(handoff.time, request.start), request.end)
        events.append(Event("api.HANDOFF_TO_CORE", time + wall, {}))
    if request.first_output is not None:
        events.append(Event("api.FIRST_RESPONSE_FROM_CORE", request.first_output + wall, {}))
    outcome = request.verdict.outcome
    if outcome == "success":
        events.append(Event("api.DEPARTED", request.end + wall, {}))
    elif outcome is not None:
        events.append(Event("api.ABORTED", request.end + wall, {"reason": outcome}))
    return events


def _journey_event(milestone: Milestone, max_tokens: int | None, wall: int) -> Event:
    name, time, step, phase, prefill_done, prefill_total, decode_done, preemptions, detail = (
        milestone
    )
    attributes: Attributes = {
        "scheduler.step": step,
        "phase": phase,
        "prefill.done_tokens": prefill_done,
        "prefill.total_tokens": prefill_total,
        "decode.done_tokens": decode_done,
        "decode.max_tokens": max_tokens,
        "num_preemptions": preemptions,
    }
    if detail is not None:
        attributes[_DETAILS[name]] = detail
    return Event("journey." + name, time + wall, attributes)
