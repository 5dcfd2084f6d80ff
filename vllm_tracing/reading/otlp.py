"""Spans in OTLP's JSON form to the readers' own types. A value of the wrong type counts as unknown.

A span with no usable id or time raises one of `MALFORMED`.
"""

import base64
import re
from sys import intern
from typing import Any

from vllm_tracing import names
from vllm_tracing.reading.model import Core, Phase, Request, pack_times

Json = dict[str, Any]

MALFORMED = (AttributeError, KeyError, TypeError, ValueError, OverflowError)
PHASE_SPANS = {f"vllm.{phase}": phase for phase in names.CORE_PHASES}
_TIME_ATTRIBUTES = [(part, f"vllm.time.{part}") for part in names.TIME_PARTS]
_MAX_TEXT = 256
_is_hex = re.compile("[0-9a-f]+").fullmatch


def attributes_of(owner: Json) -> Json:
    """Each attribute's bare value. OTLP writes 64-bit integers as strings, and they stay so."""
    return {
        pair.get("key"): value
        for pair in owner.get("attributes") or ()
        for value in (pair.get("value") or {}).values()
    }


def _text(value: object) -> str | None:
    return value[:_MAX_TEXT] if isinstance(value, str) and value else None


def _word(value: object) -> str | None:
    """Text that many spans share."""
    return intern(value[:_MAX_TEXT]) if isinstance(value, str) and value else None


def _seconds(value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < 2.0**63 else None


def _count(value: Any) -> int | None:
    number = _seconds(value)
    return None if number is None else int(number)


def is_true(value: object) -> bool:
    return value is True or value == "true"


def _id(text: str, digits: int) -> str:
    if len(text) <= digits and _is_hex(lower := text.lower()):
        return lower.zfill(digits)  # Jaeger and Tempo drop leading zeros.
    # Protobuf's generic JSON printer writes ids in base64.
    decoded = base64.b64decode(text, validate=True).hex()
    if len(decoded) != digits:
        raise ValueError("not an id")
    return decoded


def key_of(span: Json, field: str = "spanId") -> str:
    return _id(span["traceId"], 32) + _id(span[field], 16)


def _has_parent(span: Json) -> bool:
    """Grafana gives a root span a parent of zeros."""
    return bool(str(span.get("parentSpanId") or "").strip("0"))


def _interval(span: Json) -> tuple[int, int]:
    start, end = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
    if not (0 < start < 2**64 and 0 < end < 2**64):
        raise ValueError("not a time")
    return start, max(start, end)


def phase_from(span: Json) -> Phase:
    reason = attributes_of(span).get("vllm.wait.reason") if span.get("attributes") else None
    return Phase(*_interval(span), PHASE_SPANS[span["name"]], _word(reason))


def core_from(span: Json) -> Core:
    get = attributes_of(span).get
    events = span.get("events") or ()
    finished = [event for event in events if event.get("name") == "journey.FINISHED"]
    last = attributes_of((finished or events or [{}])[-1]).get
    # Grafana can drop the events' names, so the last event's own count comes first.
    preempted = _count(last("num_preemptions")) or sum(
        event.get("name") == "journey.PREEMPTED" for event in events
    )
    culprit_key = None
    if links := span.get("links"):
        try:
            culprit_key = key_of(links[0])
        except MALFORMED:
            pass  # The culprit's id still finds it.
    return Core(
        key_of(span),
        key_of(span, "parentSpanId") if _has_parent(span) else "",
        *_interval(span),
        id=_text(get("vllm.request.id")),
        engine=_count(get("vllm.engine.index")),
        finish_status=_word(last("finish.status")),
        last_phase=_word(last("phase")),
        abort_reason=_word(get("vllm.abort.reason")),
        abort_unconfirmed=is_true(get("vllm.abort.unconfirmed")),
        error_type=_word(get("error.type")),
        partial=is_true(get("vllm.partial")),
        prompt_tokens=_count(last("prefill.total_tokens")),
        output_tokens=_count(last("decode.done_tokens")),
        local_cached_tokens=_count(get("vllm.cache.local_tokens")),
        external_cached_tokens=_count(get("vllm.cache.external_tokens")),
        drafted_tokens=_count(get("vllm.spec_decode.drafted_tokens")),
        accepted_tokens=_count(get("vllm.spec_decode.accepted_tokens")),
        preemptions=_count(get("vllm.preemption.count")) or preempted,
        recomputed_tokens=_count(get("vllm.preemption.recomputed_tokens")),
        longest_gap=_seconds(get("vllm.stall.longest_gap")),
        stall_time=_seconds(get("vllm.stall.time")),
        culprit_id=_text(get("vllm.stall.culprit.request_id")),
        culprit_tokens=_count(get("vllm.stall.culprit.prefill_tokens")),
        culprit_key=culprit_key,
    )


def request_from(span: Json) -> Request | None:
    """None for another tracer's span of the same name, such as vLLM's built-in one."""
    get = attributes_of(span).get
    times = {
        part: seconds
        for part, attribute in _TIME_ATTRIBUTES
        if (seconds := _seconds(get(attribute))) is not None
    }
    outcome = _word(get("vllm.outcome"))
    if outcome is None and not times:
        return None
    key = key_of(span)
    return Request(
        key,
        _text(get("gen_ai.request.id")) or _text(get("gen_ai.response.id")) or key[32:],
        *_interval(span),
        outcome=outcome or "unknown",
        packed_times=pack_times(times),
        model=_word(get("gen_ai.request.model")),
        operation=_word(get("gen_ai.operation.name")),
        route=_word(get("http.route")),
        http_status=_count(get("http.response.status_code")),
        error_type=_word(get("error.type")),
        kept_for=_word(get("vllm.kept_for")),
        partial=is_true(get("vllm.partial")),
        has_caller=_has_parent(span),
        input_tokens=_count(get("gen_ai.usage.input_tokens")),
        output_tokens=_count(get("gen_ai.usage.output_tokens")),
        cached_tokens=_count(get("gen_ai.usage.cache_read.input_tokens")),
        first_token=_seconds(get("gen_ai.latency.time_to_first_token")),
        cores_omitted=_count(get("vllm.cores.omitted")) or 0,
    )
