"""A request's spans, from OTLP's JSON form to the readers' own types."""

import functools
from typing import NamedTuple

from vllm_tracing.analysis.engines import Server
from vllm_tracing.analysis.model import (
    ApiNotes,
    Blame,
    Core,
    CrashRole,
    Held,
    Phase,
    Request,
    Seconds,
    Verdict,
)
from vllm_tracing.analysis.scanner import Json
from vllm_tracing.analysis.values import (
    attributes_of,
    first_link,
    has_parent,
    interval,
    is_true,
    key_of,
    label,
    number,
    sentence,
    text,
    whole,
    word,
)
from vllm_tracing.schema import names

PHASE_SPANS = {f"vllm.{phase}": phase for phase in names.CORE_PHASES}
_API_NOTES = {"vllm.request.custom_id", "vllm.stream.held.by", "vllm.refusal.kind"}
_API_NOTES |= {"vllm.api.blocked.time", "vllm.api.blocking.time", "vllm.media.fetch_time"}


class _Family(NamedTuple):
    """The attributes under one prefix, and their names without it."""

    keys: tuple[str, ...]
    names: tuple[str, ...]


class _Layout(NamedTuple):
    times: _Family
    ledger: _Family
    preprocess: _Family
    shape: _Family
    has_api_notes: bool


@functools.lru_cache(maxsize=4096)
def _layout(keys: tuple[str, ...]) -> _Layout:
    """Spans share a few sets of keys, so each set is searched for the prefixes only once."""

    def family(prefix: str) -> _Family:
        found = [key for key in keys if isinstance(key, str) and key.startswith(prefix)]
        found = [key for key in found if key not in _API_NOTES]
        return _Family(tuple(found), tuple(key[len(prefix) :][:64] for key in found))

    parts = tuple(part for part in names.TIME_PARTS if f"vllm.time.{part}" in keys)
    return _Layout(
        times=_Family(tuple(f"vllm.time.{part}" for part in parts), parts),
        ledger=family("vllm.cause.time."),
        preprocess=family("vllm.preprocess."),
        shape=family("vllm.request."),
        has_api_notes=not _API_NOTES.isdisjoint(keys),
    )


def _seconds(family: _Family, attributes: Json) -> Seconds:
    values = list(map(attributes.__getitem__, family.keys))
    try:
        # The usual case, checked at once: a NaN or an infinity spoils the sum.
        if min(values) >= 0 and sum(values) < 2.0**63:
            return Seconds(family.names, values)
    except (TypeError, ValueError, OverflowError):
        pass
    pairs = zip(family.names, map(number, values), strict=True)
    return Seconds.of({name: value for name, value in pairs if value is not None})


@functools.lru_cache(maxsize=4096)
def _shared(pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    return pairs


def phase_from(span: Json) -> Phase:
    reason = word(attributes_of(span).get("vllm.wait.reason")) if span.get("attributes") else None
    return Phase(*interval(span), PHASE_SPANS[span["name"]], reason)


def core_from(span: Json, attributes: Json, server: Server) -> Core:
    get = attributes.get
    events = span.get("events") or [{}]
    final = events[-1]
    if final.get("name") != "journey.FINISHED":
        final = next((e for e in events if e.get("name") == "journey.FINISHED"), final)
    last = attributes_of(final).get
    preemptions = whole(get("vllm.preemption.count"))
    if preemptions is None:
        # Grafana can drop the events' names, so the last event's own count comes first.
        preemptions = whole(last("num_preemptions")) or sum(
            [event.get("name") == "journey.PREEMPTED" for event in events]
        )
    start_ns, end_ns = interval(span)
    return Core(
        key=key_of(span),
        parent_key=key_of(span, "parentSpanId") if has_parent(span) else "",
        start_ns=start_ns,
        end_ns=end_ns,
        server=server,
        id=text(get("vllm.request.id")),
        engine=whole(get("vllm.engine.index")),
        finish_status=word(last("finish.status")),
        last_phase=word(last("phase")),
        abort_reason=word(get("vllm.abort.reason")),
        abort_unconfirmed=is_true(get("vllm.abort.unconfirmed")),
        error_type=word(get("error.type")),
        partial=is_true(get("vllm.partial")),
        followed=is_true(get("vllm.followed")),
        prompt_tokens=whole(last("prefill.total_tokens")),
        output_tokens=whole(last("decode.done_tokens")),
        local_cached_tokens=whole(get("vllm.cache.local_tokens")),
        external_cached_tokens=whole(get("vllm.cache.external_tokens")),
        miss_reason=word(get("vllm.cache.miss.reason")),
        missed_tokens=whole(get("vllm.cache.miss.tokens")),
        miss_age=number(get("vllm.cache.miss.age")),
        drafted_tokens=whole(get("vllm.spec_decode.drafted_tokens")),
        accepted_tokens=whole(get("vllm.spec_decode.accepted_tokens")),
        preemptions=preemptions,
        recomputed_tokens=whole(get("vllm.preemption.recomputed_tokens")),
        longest_gap=number(get("vllm.stall.longest_gap")),
        stall_time=number(get("vllm.stall.time")),
        culprit_id=text(get("vllm.stall.culprit.request_id")),
        culprit_tokens=whole(get("vllm.stall.culprit.prefill_tokens")),
        culprit_key=first_link(span),
        phases_omitted=whole(get("vllm.phases.omitted")) or 0,
    )


def _verdict(attributes: Json, ledger: _Family) -> Verdict:
    get = attributes.get
    return Verdict(
        ledger=_seconds(ledger, attributes),
        cause=word(get("vllm.cause.name")),
        text=sentence(get("vllm.cause.text")),
        advice=sentence(get("vllm.cause.advice")),
        unusual=is_true(get("vllm.cause.unusual")),
        shared_by=whole(get("vllm.cause.shared_by")),
        unpriced=word(get("vllm.cause.unpriced")),
        delayed_others=number(get("vllm.delayed_others.time")),
        device_time=number(get("vllm.device.time")),
    )


def _blame(span: Json, attributes: Json) -> Blame | None:
    get = attributes.get
    request_id, tenant = text(get("vllm.culprit.request_id")), word(get("vllm.culprit.tenant"))
    if request_id is None and tenant is None:
        return None
    return Blame(
        request_id=request_id,
        tenant=tenant,
        seconds=number(get("vllm.culprit.time")) or 0.0,
        cause=word(get("vllm.culprit.cause")),
        key=first_link(span) if request_id else None,
    )


def _api_notes(attributes: Json) -> ApiNotes:
    get, held = attributes.get, None
    if (by := word(get("vllm.stream.held.by"))) and (time := number(get("vllm.stream.held.time"))):
        held = Held(by=by, at=word(get("vllm.stream.held.at")), seconds=time)
    return ApiNotes(
        custom_id=text(get("vllm.request.custom_id")),
        held=held,
        blocked_time=number(get("vllm.api.blocked.time")),
        blocked_by=word(get("vllm.api.blocked.by")),
        blocking_time=number(get("vllm.api.blocking.time")),
        media_fetch_time=number(get("vllm.media.fetch_time")),
        refusal_kind=word(get("vllm.refusal.kind")),
        refusal_parameter=word(get("vllm.refusal.parameter")),
    )


def request_from(span: Json, attributes: Json, server: Server) -> Request | None:
    """None for another tracer's span of the same name, such as vLLM's built-in one."""
    get, layout = attributes.get, _layout(tuple(attributes))
    outcome = word(get("vllm.outcome"))
    if outcome is None and not layout.times.keys:
        return None
    key, (start_ns, end_ns) = key_of(span), interval(span)
    request = Request(
        key=key,
        id=text(get("gen_ai.request.id")) or text(get("gen_ai.response.id")) or key[32:],
        start_ns=start_ns,
        end_ns=end_ns,
        server=server,
        outcome=outcome or "unknown",
        parts=_seconds(layout.times, attributes),
        model=word(get("gen_ai.request.model")),
        tenant=word(get("vllm.tenant")),
        operation=word(get("gen_ai.operation.name")),
        route=word(get("http.route")),
        http_status=whole(get("http.response.status_code")),
        error_type=word(get("error.type")),
        kept_for=word(get("vllm.kept_for")),
        partial=is_true(get("vllm.partial")),
        has_caller=has_parent(span),
        input_tokens=whole(get("gen_ai.usage.input_tokens")),
        output_tokens=whole(get("gen_ai.usage.output_tokens")),
        cached_tokens=whole(get("gen_ai.usage.cache_read.input_tokens")),
        first_token=number(get("gen_ai.latency.time_to_first_token")),
        first_chunk=number(get("gen_ai.response.time_to_first_chunk")),
        stream_gap=number(get("vllm.stream.longest_gap")),
        cores_omitted=whole(get("vllm.cores.omitted")) or 0,
    )
    if layout.ledger.keys:
        request.verdict = _verdict(attributes, layout.ledger)
        request.blame = _blame(span, attributes)
    if crash_id := word(get("vllm.crash.id")):
        is_new = is_true(get("vllm.crash.just_joined"))
        request.crash = CrashRole(
            id=crash_id, role=word(get("vllm.crash.role")), just_joined=is_new
        )
    if layout.has_api_notes:
        request.api = _api_notes(attributes)
    if layout.preprocess.keys:
        request.preprocess_parts = _seconds(layout.preprocess, attributes)
    if layout.shape.keys:
        values = [label(attributes[key]) for key in layout.shape.keys]
        request.shape = _shared(tuple(zip(layout.shape.names, values, strict=True)))
    if finishes := get("vllm.response.finish_reasons"):
        request.client_finish = label(finishes)
    return request
