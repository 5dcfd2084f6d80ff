"""Metrics in OTLP, through the official classes: this runs too rarely for speed to matter."""

import json
from base64 import b64decode
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from vllm_tracing import __version__
from vllm_tracing.daemon.export.otlp.encoding import Plain, plain, utf8
from vllm_tracing.daemon.export.otlp.instruments import OVERFLOW, Labels, Series, SeriesTable
from vllm_tracing.daemon.export.otlp.model import Attributes
from vllm_tracing.daemon.export.otlp.resource import SCOPE_NAME
from vllm_tracing.schema.names import Metric

_DELTA, _CUMULATIVE = 1, 2


class Period(NamedTuple):
    start_ns: int
    # When a series that is new in this export was last known to be zero.
    zero_ns: int
    end_ns: int
    delta: bool


def build(
    resource: Attributes, tables: Iterable[SeriesTable], period: Period, known: Container[Series]
) -> Any:
    """`known` holds the series that the back end has seen."""
    request = ExportMetricsServiceRequest()
    group = request.resource_metrics.add()
    _set_attributes(group.resource, resource.items())
    scope = group.scope_metrics.add()
    scope.scope.name, scope.scope.version = SCOPE_NAME, __version__
    for table in tables:
        metric = table.metric
        message = scope.metrics.add(name=metric.name, description=metric.meaning, unit=metric.unit)
        data = getattr(message, "sum" if metric.kind == "counter" else metric.kind)
        if metric.kind != "gauge":
            data.aggregation_temporality = _DELTA if period.delta else _CUMULATIVE
        if metric.kind == "counter":
            data.is_monotonic = True
        for labels, series in table.items():
            # Prometheus' rate() cannot see the value that a series is born with, which would
            # hide the first error of each kind. So a new series begins with a zero.
            if metric.kind != "gauge" and not period.delta and series not in known:
                _add_point(data, metric, labels, Series(metric), period.start_ns, period.zero_ns)
            _add_point(data, metric, labels, series, period.start_ns, period.end_ns)
    return request


def to_json(request: Any) -> bytes:
    from google.protobuf.json_format import MessageToJson

    def ids_to_hex(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {
            k: b64decode(fields[k]).hex() for k in ("traceId", "spanId") if k in fields
        }

    text = MessageToJson(request, indent=None, use_integers_for_enums=True)
    return json.dumps(json.loads(text, object_hook=ids_to_hex), separators=(",", ":")).encode()


def _add_point(
    data: Any, metric: Metric, labels: Labels, series: Series, start_ns: int, time_ns: int
) -> None:
    point = data.data_points.add(start_time_unix_nano=start_ns, time_unix_nano=time_ns)
    if labels == OVERFLOW:
        _set_attributes(point, [("otel.metric.overflow", True)])
    else:
        _set_attributes(point, zip(metric.labels, labels, strict=False))
    if metric.kind != "histogram":
        # By unit and not by value, so that a series never changes its type.
        if metric.unit.startswith("{"):
            point.as_int = min(round(series.total), 2**63 - 1)
        else:
            point.as_double = series.total
        return
    point.count, point.sum = sum(series.buckets), series.total
    point.explicit_bounds.extend(metric.bounds)
    point.bucket_counts.extend(series.buckets)
    if point.count:
        point.min, point.max = series.lowest, series.highest
    for (trace_id, span_id, at_ns), value in series.exemplars.values():
        point.exemplars.add(
            trace_id=bytes.fromhex(trace_id),
            span_id=bytes.fromhex(span_id),
            time_unix_nano=at_ns,
            as_double=value,
        )


def _set_attributes(message: Any, attributes: Iterable[tuple[str, object]]) -> None:
    for key, value in attributes:
        if value is not None:
            _set_value(message.attributes.add(key=utf8(key).decode()).value, plain(value))


def _set_value(target: Any, value: Plain) -> None:
    if isinstance(value, str):
        target.string_value = utf8(value).decode()
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int):
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    else:
        target.array_value.SetInParent()
        for item in value:
            _set_value(target.array_value.values.add(), item)
