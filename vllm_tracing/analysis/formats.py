"""The spans of a document in OTLP's form, whichever program saved it."""

from collections.abc import Iterator
from typing import Any

from vllm_tracing.analysis.scanner import Json


def batches_of(document: Json) -> list[Any]:
    """OTLP's `resourceSpans`, which Tempo and Grafana call `batches`."""
    batches = document.get("resourceSpans", document.get("batches"))
    if batches is None and isinstance(spans := document.get("spans"), list):
        return [_JaegerBatch(span=span, processes=document.get("processes")) for span in spans]
    return batches if isinstance(batches, list) else []


class _JaegerBatch(dict[str, Any]):
    """One of Jaeger's spans, which is converted where a malformed one can be skipped alone."""


def unpack(batch: Any) -> tuple[Json, Iterator[Json]]:
    """A batch's resource and spans. Raises one of `otlp.MALFORMED` for any other shape."""
    if isinstance(batch, _JaegerBatch):
        span = batch["span"]
        process = span.get("process") or (batch["processes"] or {}).get(span.get("processID")) or {}
        service = {"key": "service.name", "value": process.get("serviceName")}
        resource = {"attributes": _attributes([service, *(process.get("tags") or ())])}
        return resource, iter([_from_jaeger(span)])
    # The second is its name before OTLP 0.15, which Grafana still writes.
    scopes = batch.get("scopeSpans") or batch.get("instrumentationLibrarySpans") or ()
    spans = (span for scope in scopes for span in scope.get("spans") or ())
    return batch.get("resource") or {}, spans


def _attributes(tags: list[Json] | None) -> list[Json]:
    return [{"key": tag.get("key"), "value": {"value": tag.get("value")}} for tag in tags or ()]


def _from_jaeger(span: Json) -> Json:
    """Jaeger counts in microseconds, and has both the parent and the links as references."""
    parent, links = span.get("parentSpanID"), []
    for reference in span.get("references") or ():
        if reference.get("refType") == "CHILD_OF" and reference.get("traceID") == span["traceID"]:
            parent = parent or reference.get("spanID")
        else:
            links.append({"traceId": reference.get("traceID"), "spanId": reference.get("spanID")})
    events = [
        {
            "name": next((f.get("value") for f in fields if f.get("key") == "event"), None),
            "timeUnixNano": int(log["timestamp"]) * 1000,
            "attributes": _attributes(fields),
        }
        for log in span.get("logs") or ()
        for fields in [log.get("fields") or []]
    ]
    start = int(span["startTime"]) * 1000
    return {
        "traceId": span["traceID"],
        "spanId": span["spanID"],
        "parentSpanId": parent,
        "name": span.get("operationName"),
        "startTimeUnixNano": start,
        "endTimeUnixNano": start + int(span.get("duration") or 0) * 1000,
        "attributes": _attributes(span.get("tags")),
        "events": events,
        "links": links,
    }
