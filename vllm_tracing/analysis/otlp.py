"""The parts of OTLP's JSON that the readers use, whichever program saved it."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from sys import intern
from typing import Any

import msgspec
from msgspec import Raw, Struct

Json = dict[str, Any]
# What a span raises that has no usable id or time, or is of another shape.
# msgspec's errors are no ValueErrors in its older releases.
MALFORMED = (
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    OverflowError,
    RecursionError,
    msgspec.DecodeError,
)
LATEST_NS = 9 * 10**18  # Within 64 bits, also after rounding.
_is_hex = re.compile("[0-9a-f]+").fullmatch


class _OtlpMessage(Struct, rename="camel", gc=False):
    pass


class Value(_OtlpMessage, omit_defaults=True):
    string_value: str | None = None
    double_value: float | None = None
    int_value: int | None = None
    bool_value: bool | None = None
    array_value: "Array | None" = None

    def bare(self) -> Any:
        if text := self.string_value:
            # Spans share most of their short texts, which are then stored once.
            return intern(text) if len(text) <= 256 else text
        if self.array_value:
            return [value.bare() for value in self.array_value.values]
        if self.int_value is not None:
            return self.int_value
        return self.bool_value if self.double_value is None else self.double_value


class Array(_OtlpMessage):
    values: Sequence[Value] = ()


class Pair(_OtlpMessage):
    key: str
    value: Value | None = None


def _bare(pairs: Sequence[Pair] | None) -> Json:
    return {
        pair.key: value.double_value or value.int_value or value.bare()
        for pair in pairs or ()
        if (value := pair.value) is not None
    }


class Event(_OtlpMessage):
    attributes: Sequence[Pair] | None = None
    name: str | None = None


class Link(_OtlpMessage):
    trace_id: str = ""
    span_id: str = ""


class Span(_OtlpMessage):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    name: str | None = None
    start_time_unix_nano: int | float = 0  # Grafana writes doubles.
    end_time_unix_nano: int | float = 0
    events: Sequence[Raw] | None = None  # They are a third of a file, and few are needed.
    links: Sequence[Link] | None = None
    attributes: Raw = Raw(b"[]")  # Decoded when they are asked for.

    def bare_attributes(self) -> Json:
        return _bare(decode_pairs(self.attributes))

    def last_event(self) -> Json:
        """The attributes of FINISHED, or else of the last: Grafana can drop the events' names."""
        found = None
        for event in map(_decode_event, reversed(self.events or ())):
            if event.name == "journey.FINISHED":
                return _bare(event.attributes)
            found = found or event
        return _bare(found.attributes if found else None)

    def identity(self) -> tuple[str, str, str, int, int]:
        """The fields that every `Spanned` begins with."""
        start, end = int(self.start_time_unix_nano), int(self.end_time_unix_nano)
        if not (0 < start < LATEST_NS and 0 < end < LATEST_NS):
            raise ValueError("not a time")
        # Grafana gives a root span a parent of zeros.
        parent = self.parent_span_id
        parent = _id(parent, 16) if parent and parent.strip("0") else ""
        return _id(self.trace_id, 32), _id(self.span_id, 16), parent, start, max(start, end)

    def first_link(self) -> Link | None:
        try:
            link = (self.links or ())[0]
            return Link(_id(link.trace_id, 32), _id(link.span_id, 16))
        except MALFORMED:
            return None


class Scope(_OtlpMessage):
    spans: Sequence[Span] = ()


class ResourceSpans(_OtlpMessage):
    resource: Raw = Raw(b"{}")  # A file repeats a few, and each is decoded once.
    scope_spans: Sequence[Scope] = ()


class Document(_OtlpMessage):
    resource_spans: Sequence[ResourceSpans]
    malformed: int = 0  # Spans that were left out of it.


decode_document = msgspec.json.Decoder(Document, strict=False).decode
decode_pairs = msgspec.json.Decoder(list[Pair] | None, strict=False).decode
_decode_event = msgspec.json.Decoder(Event, strict=False).decode


def attributes_of(resource: bytes) -> Json:
    try:
        return _bare(_decode_event(resource).attributes)
    except MALFORMED:
        return {}


def raw(value: Any) -> Raw:
    try:
        return Raw(msgspec.json.encode(value))
    except UnicodeError:  # Half of a surrogate pair, which becomes "?".
        return Raw(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def _id(value: str, digits: int) -> str:
    if len(value) == digits and _is_hex(value):
        return intern(value)
    if len(value) <= digits and _is_hex(lower := value.lower()):
        return lower.zfill(digits)  # Jaeger and Tempo drop leading zeros.
    # Protobuf's generic JSON printer writes ids in base64.
    decoded = base64.b64decode(value, validate=True).hex()
    if len(decoded) != digits:
        raise ValueError("not an id")
    return decoded


def document_from(parsed: Json) -> Document:
    """From any other form than a sound line of OTLP. A malformed span costs only itself."""
    batches, malformed = [], 0
    for resource, span in _spans_in(parsed):
        try:
            span = _from_jaeger(span) if "spans" in parsed else span
            span["attributes"] = raw(span.get("attributes"))
            span["events"] = list(map(raw, span.get("events") or ()))
            batches.append(
                ResourceSpans(resource, [Scope([msgspec.convert(span, Span, strict=False)])])
            )
        except MALFORMED:
            malformed += 1
    return Document(batches, malformed)


def _spans_in(parsed: Json) -> Iterator[tuple[Raw, Any]]:
    """Each with its resource. A batch of another shape counts as one span, which is None."""
    # Tempo and Grafana say `batches`. Jaeger has the spans alone, and each names its process.
    batches = parsed.get("spans", parsed.get("resourceSpans", parsed.get("batches")))
    for batch in batches if isinstance(batches, list) else ():
        try:
            if "spans" in parsed:
                process = batch.get("process") or parsed["processes"][batch["processID"]]
                service = {"key": "service.name", "value": process.get("serviceName")}
                tags = _attributes([service, *(process.get("tags") or ())])
                yield raw({"attributes": tags}), batch
                continue
            resource = raw(batch.get("resource"))
            # The second is its name before OTLP 0.15, which Grafana still writes.
            for scope in batch.get("scopeSpans") or batch.get("instrumentationLibrarySpans") or ():
                yield from ((resource, span) for span in scope.get("spans") or ())
        except MALFORMED:
            yield Raw(), None


def _attributes(tags: list[Json] | None) -> list[Json]:
    kinds = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}
    return [
        {"key": tag.get("key"), "value": {kind: tag["value"]}}
        for tag in tags or ()
        if (kind := kinds.get(type(tag.get("value"))))
    ]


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
