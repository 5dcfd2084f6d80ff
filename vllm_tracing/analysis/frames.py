"""The Collector's file with `format: proto` or `compression: zstd`: each batch after its length."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from vllm_tracing.analysis import otlp
from vllm_tracing.analysis.scanner import MAX_LINE, TOO_LARGE
from vllm_tracing.analysis.wording import count

ZSTD = b"\x28\xb5\x2f\xfd"
_FIELD_ONE = b"\n"  # Protobuf's tag for `resource_spans`.


def is_framed(head: bytes) -> bool:
    is_length = 0 < int.from_bytes(head[:4], "big") < 9 << 24  # Text begins with a tab at least.
    return is_length and head[4:].startswith((ZSTD, _FIELD_ONE, b'{"resource'))


def documents_in(file: IO[bytes], warn: Callable[[str], None]) -> Iterator[otlp.Document]:
    import zstandard
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    damaged, unzstd = 0, zstandard.ZstdDecompressor().stream_reader
    while prefix := file.read(4):
        if (length := int.from_bytes(prefix, "big")) > MAX_LINE:
            warn(f"stopped at a batch that {TOO_LARGE}")
            break
        if len(batch := file.read(length)) < length or len(prefix) < 4:
            warn("the last batch is cut off and was skipped.")
            break
        try:
            if batch.startswith(ZSTD):
                batch = unzstd(batch, read_across_frames=True).read(MAX_LINE + 1)
            if len(batch) > MAX_LINE:
                warn(f"a batch {TOO_LARGE}")
            elif batch.startswith(b"{"):
                yield otlp.decode_document(batch)
            else:
                yield _document(TracesData.FromString(batch))
        except (DecodeError, zstandard.ZstdError, *otlp.MALFORMED):
            damaged += 1
    if damaged:
        warn(f"skipped {count(damaged, 'piece')} of damage, or of data other than traces.")


def _document(message: Any) -> otlp.Document:
    """Protobuf's own conversion to a dictionary takes ten times as long."""
    return otlp.Document(
        [
            otlp.ResourceSpans(
                otlp.raw({"attributes": _pairs(batch.resource.attributes)}),
                [otlp.Scope(list(map(_span, scope.spans))) for scope in batch.scope_spans],
            )
            for batch in message.resource_spans
        ]
    )


def _span(span: Any) -> otlp.Span:
    return otlp.Span(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_span_id=span.parent_span_id.hex(),
        name=span.name,
        start_time_unix_nano=span.start_time_unix_nano,
        end_time_unix_nano=span.end_time_unix_nano,
        attributes=otlp.raw(_pairs(span.attributes)),
        # The readers use only the last event.
        events=[
            otlp.raw(otlp.Event(name=event.name, attributes=_pairs(event.attributes)))
            for event in span.events[-1:]
        ],
        links=[otlp.Link(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
    )


def _pairs(attributes: Iterable[Any]) -> list[otlp.Pair]:
    return [otlp.Pair(pair.key, _value(pair.value)) for pair in attributes]


def _value(value: Any) -> otlp.Value:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return otlp.Value(array_value=otlp.Array(list(map(_value, value.array_value.values))))
    return otlp.Value(
        **{kind: getattr(value, kind)} if kind in otlp.Value.__struct_fields__ else {}
    )
