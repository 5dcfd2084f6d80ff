"""What `llm_request` says of its engine requests: what was asked, its tokens and its times."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_tracing.daemon.journeys.progress import clamp
from vllm_tracing.daemon.journeys.summary import MAX_CORES, CoreSummary, Stage, Summary, seconds
from vllm_tracing.schema import messages
from vllm_tracing.schema.endings import Ending
from vllm_tracing.schema.records import BEAM, MEDIA, PROBE, REQUEST_SPAN_ID, TRACE_ID, ApiEnd
from vllm_tracing.schema.request import Request


def request_of(summary: Summary) -> Request:
    """All but what only its call can tell, and its verdict."""
    journey, call, result = summary.journey, summary.journey.call_end, summary.result
    api_ends, answers, last_output = journey.api_ends, [], 0
    if len(api_ends) > 1:
        api_ends.sort(key=lambda api_end: api_end.start.time)
    for api_end in api_ends:
        if api_end.time > last_output:
            last_output = api_end.time
        if api_end.start.role != PROBE and not (call and api_end.start.join_key in call.discarded):
            answers.append(api_end)
    if call is not None:
        start, end, tenant = call.start.time, call.time, call.start.tenant
        operation = call.start.operation or (answers[0].start.operation if answers else None)
        model = call.start.model or (answers[0].start.model if answers else None)
        if last_output > end and journey.runs_in_background:
            end = last_output
    else:
        handoff = api_ends[0].start
        start, end, tenant = handoff.arrival or handoff.time, last_output, handoff.tenant
        operation, model = handoff.operation, handoff.model
    end = end if end > start else start
    summary.start, summary.end, summary.model, summary.answers = start, end, model, answers
    summary.followed = _followed_cores(api_ends, summary.cores)
    summary.stages = _stages(summary, is_session=operation == "realtime")

    parent_id = summary.parent.span_id if summary.parent else ""
    key, wall = summary.key, summary.wall
    request = Request(key[TRACE_ID], key[REQUEST_SPAN_ID], parent_id, start + wall, end + wall)
    request.operation, request.provider, request.tenant = operation, "vllm", tenant
    request.model, request.outcome, request.core_only = model, result.outcome, journey.has_stand_in
    if result.failed:
        request.error_type = result.error_type or str(call and call.status)
    if call is not None:
        request.id = call.response_id or call.start.request_id or None
        if usage := call.usage:
            request.input_tokens, request.output_tokens = usage.input, usage.output
            request.cached_tokens, request.reasoning_tokens = usage.cached, usage.reasoning
    request.last_token = seconds(clamp(last_output, start, end), start) if api_ends else None
    times = request.times
    for stage in summary.stages:
        times[stage.name] = times.get(stage.name, 0.0) + (stage.end - stage.start) / 1e9
    request.partial = journey.lost_records
    if answers:
        _add_answers(request, summary)
    _add_cores(request, summary)
    return request


def _followed_cores(api_ends: list[ApiEnd], cores: list[CoreSummary]) -> list[CoreSummary]:
    """The cores that the request waited for, in order; none if one of them is unknown.

    Engine requests that overlap form a round, which lasts as long as its slowest member. Choices
    and a batch of prompts are one round. Beam search, long audio and a tool loop are several.
    """
    if len(api_ends) == len(cores) == 1 and cores[0].child.api_end:
        return cores
    slowest: list[ApiEnd] = []
    for api_end in api_ends:
        if not slowest or api_end.start.time > slowest[-1].time:
            slowest.append(api_end)
        elif api_end.time > slowest[-1].time:
            slowest[-1] = api_end
    by_key = {core.child.join_key: core for core in cores}
    found = [by_key[key] for api_end in slowest if (key := api_end.start.join_key) in by_key]
    return found if len(found) == len(slowest) else []


def _stages(summary: Summary, *, is_session: bool) -> Sequence[Stage]:
    """Its time with no gap or overlap. A core can outlast its request, so all is clipped to that.

    Outside the engine, a session (a WebSocket) is waiting for its client.
    """
    reached, end = summary.start, summary.end
    if not summary.followed:
        is_refused = not summary.result.succeeded and summary.journey.reached_no_core
        return [Stage("preprocess", reached, end)] if is_refused else ()
    before, after = ("idle", "idle") if is_session else ("preprocess", "respond")
    stages = []
    for core in summary.followed:
        if not core.phases or core.child.api_end is None:
            return ()
        limit = clamp(core.child.api_end.time, reached, end)
        stages.append(Stage(before, reached, reached := clamp(core.start, reached, limit)))
        for phase in core.phases:
            if (until := phase.end if phase.end < limit else limit) > reached:
                stages.append(Stage(phase.name, reached, until, core, phase))
                reached = until
    stages.append(Stage(after, reached, end))
    return stages


def _add_answers(request: Request, summary: Summary) -> None:
    answers, first = summary.answers, summary.answers[0].start
    request.id = request.response_id = request.id or first.request_id or None
    request.model = request.response_model = first.lora or request.model
    request.lora, summary.is_beam_search = first.lora, first.role == BEAM
    if request.operation == "embeddings":
        request.dimensions = answers[0].dimensions
    if first.choices is None:
        request.partial |= summary.journey.call_end is None
    elif len(answers) < first.choices:
        request.partial |= summary.result.succeeded
    # With some of its engine requests missing, a sum or a first time would be wrong.
    for api_end in () if request.partial else answers:
        if output := api_end.first_output:
            summary.first_output = clamp(output, summary.start, summary.first_output or summary.end)
    if summary.is_beam_search:
        return  # The engine saw single steps, not what the client asked for.
    endings = _endings(summary)
    if not request.partial:
        _add_usage(request, answers, endings)
    request.first_token, request.tpot = seconds(summary.first_output, summary.start), _tpot(summary)
    if first.max_tokens is not None or answers[0].output_tokens is not None:
        request.temperature, request.top_p = first.temperature, first.top_p
        request.max_tokens, request.choices = first.max_tokens, first.choices
        request.finish_reasons = _finish_reasons(summary, endings)
    if shapes := [api_end.start.shape for api_end in answers if api_end.start.shape]:
        _add_shape(request, shapes)
    for core in summary.followed:
        _add_engine_latencies(request, core)


def _endings(summary: Summary) -> list[Ending | None]:
    children = summary.journey.children
    return [end.ending or children[end.start.join_key].ending for end in summary.answers]


def _add_usage(request: Request, answers: Sequence[ApiEnd], endings: list[Ending | None]) -> None:
    """The response's own figures where vLLM keeps them; otherwise the sum over the prompts."""
    inputs, outputs, cached, hits = [], [], [], []
    for api_end in answers:
        if api_end.start.choice is None:
            return
        outputs.append(api_end.output_tokens)
        # The choices of one prompt count it once, and the later ones find it cached by the first.
        if not api_end.start.choice:
            inputs.append(api_end.prompt_tokens)
            cached.append(api_end.cached_tokens)
        if api_end.cached_tokens is not None:
            hits.append(api_end.cached_tokens)
    for ending in endings:
        if not (ending and ending.is_natural):  # A handler that was cut short may count only some.
            request.input_tokens = request.output_tokens = None
            request.cached_tokens = request.reasoning_tokens = None
    if request.input_tokens is None:
        request.input_tokens = _total(inputs)
    if request.output_tokens is None:
        request.output_tokens = _total(outputs)
    if request.cached_tokens is None:
        request.cached_tokens = (
            min(hits) if hits and len(inputs) == 1 < len(answers) else _total(cached)
        )


def _total(counts: list[Any]) -> int | None:
    return sum(counts) if counts and None not in counts else None


def _tpot(summary: Summary) -> float | None:
    time = gaps = 0
    for api_end in summary.answers:
        ran, tokens = summary.journey.children[api_end.start.join_key].core, api_end.output_tokens
        # With streaming input, the time between two tokens can be the client's.
        if api_end.first_output and tokens and tokens > 1 and not (ran and ran.had_turns):
            time += api_end.time - clamp(api_end.first_output, 0, api_end.time)
            gaps += tokens - 1
    return time / gaps / 1e9 if gaps else None


def _finish_reasons(summary: Summary, endings: list[Ending | None]) -> list[str] | None:
    endings, first = endings[:MAX_CORES], summary.answers[0].start
    if summary.is_beam_search or summary.result.ending is None or None in endings:
        return None
    if first.choices is None and first.arrival is not None:
        return None  # Without HTTP, nothing shows that these are all of its choices.
    return [ending.finish_reason for ending in endings if ending is not None]


def add_noted(request: Request, facts: Mapping[str, Any] | None) -> None:
    """The probe notes these by the names of their fields."""
    for field, value in facts.items() if facts else ():
        setattr(request, field, value)


def _add_shape(request: Request, shapes: list[dict[str, Any]]) -> None:
    """The first engine request's parameters, and the media of all of its prompts."""
    add_noted(request, shapes[0])
    for shape in shapes[1:]:
        for kind in MEDIA.keys() & shape:
            setattr(request, kind, (getattr(request, kind) or 0) + shape[kind])
    if request.structured_output in ("json", "json_object"):
        request.output_type = "json"


def _add_engine_latencies(request: Request, core: CoreSummary) -> None:
    """As vLLM's built-in span defines them. Engine requests that ran in turn add up."""
    ran, api_end = core.child.core, core.child.api_end
    # A probe is not what the client asked for.
    if ran is None or ran.scheduled is None or api_end is None or api_end.start.role == PROBE:
        return
    scheduled, end = ran.scheduled[1], clamp(api_end.time, 0, core.end)
    generates = api_end.start.operation in ("text_completion", "chat", None)
    pooled = not generates and api_end.first_output is not None
    first_token = ran.first_token[1] if ran.first_token else None
    prefilled, last = end if pooled else first_token, None if ran.had_turns else end
    request.time_in_queue = _plus(request.time_in_queue, ran.queued.time, scheduled)
    request.time_in_prefill = _plus(request.time_in_prefill, scheduled, prefilled)
    request.time_in_decode = _plus(request.time_in_decode, first_token, last)
    request.time_in_inference = _plus(request.time_in_inference, scheduled, last)


def _plus(total: float | None, start: int | None, end: int | None) -> float | None:
    if start is None or end is None:
        return total
    return (total or 0.0) + ((end - start) / 1e9 if end > start else 0.0)


def _add_cores(request: Request, summary: Summary) -> None:
    cores, followed = summary.cores, summary.followed
    for core in cores:
        request.partial |= core.span.partial
    request.partial |= not summary.stages
    for core in followed:
        core.span.followed = len(cores) > 1
    if len(cores) > MAX_CORES:
        # Those that the request's phases follow are the last to be left out.
        kept = list(dict.fromkeys(map(id, (*reversed(followed), *cores))))[:MAX_CORES]
        summary.written_cores = [core for core in cores if id(core) in kept]
        request.cores_omitted = len(cores) - MAX_CORES


def add_content(request: Request, summary: Summary, limit: int) -> None:
    call = summary.journey.call_end
    asked, answered = call and call.content or (None, None)
    if notes := [api_end.content for api_end in summary.answers if api_end.content]:
        asked, reasons = notes[0][0], _finish_reasons(summary, _endings(summary)) or ()
        texts = [text for _, text in notes if text is not None]
        if texts and len(texts) == len(reasons):
            answered = messages.output_messages(zip(texts, reasons, strict=True), limit)
    request.input_messages, request.output_messages = asked, answered
